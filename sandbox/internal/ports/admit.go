package ports

import (
	"cmp"
	"errors"
	"net/http"
	"net/url"
	"strings"
	"time"

	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// entrance is how a request has come to a port.
type entrance struct {
	port   int // the guest's
	cookie string
	named  bool // by the port's name beneath the domain, rather than on a port of the host
	secure bool // the client uses TLS, if only as far as a load balancer

	refuser model.PortRefuser // may be nil
}

// admission is what has let a request in.
type admission struct {
	exposure string
	token    string // empty if the port is public
	expires  time.Time
	inQuery  bool
	headers  []string // all that may carry a token
	purpose  string   // the TokenPurpose of an exposure, even if it was not let in
}

// admit checks a request against the exposures of its port. The token of any of them will do.
func (k *keys) admit(r *http.Request, at entrance, id string, exposures []record.Exposure, public bool) (admission, error) {
	in := admission{exposure: exposures[0].ID, headers: []string{tokenHeader}}
	for _, e := range exposures {
		if in.purpose = cmp.Or(in.purpose, e.TokenPurpose); e.TokenHeader != "" {
			in.headers = append(in.headers, e.TokenHeader)
		}
	}
	if public {
		return in, nil
	}
	_, given := takeToken(r.URL.RawQuery)
	in.inQuery = given != ""
	for _, header := range in.headers {
		given = cmp.Or(given, r.Header.Get(header))
	}
	tokens := []string{given}
	if given == "" {
		// Another port's page may have planted some of the same name.
		cookies := r.CookiesNamed(at.cookie)
		for _, cookie := range cookies[max(0, len(cookies)-maxCookies):] {
			tokens = append(tokens, cookie.Value)
		}
	}
	var why error = errNoToken
	for _, token := range tokens {
		for _, e := range exposures {
			token := k.exchange(id, e, token)
			expires, err := k.check(e.ID, token)
			switch {
			case err == nil && given == "" && foreign(r):
				return in, errForeign
			case err == nil:
				in.exposure, in.token, in.expires = e.ID, token, expires
				return in, nil
			case !errors.Is(why, errExpired):
				why = err
			}
		}
	}
	return in, why
}

// setCookie lets a page's links work, after a token in its query. It names no domain, so a browser
// sends it to this host alone.
func (in admission) setCookie(w http.ResponseWriter, at entrance) {
	if !in.inQuery {
		return
	}
	cookie := http.Cookie{
		Name: at.cookie, Value: in.token, Path: "/", MaxAge: int(min(time.Until(in.expires), maxCookieLife).Seconds()) + 1,
		HttpOnly: true, Secure: at.secure, SameSite: http.SameSiteLaxMode,
	}
	w.Header().Set("Set-Cookie", cookie.String())
}

// redirects reports whether a browser is about to show the token in a page's address, where the
// guest's scripts could read it.
func (in admission) redirects(r *http.Request) bool { return in.inQuery && navigates(r) }

func redirectWithoutToken(w http.ResponseWriter, r *http.Request) {
	rest, _ := takeToken(r.URL.RawQuery)
	w.Header().Set("Location", (&url.URL{Host: r.Host, Path: r.URL.Path, RawPath: r.URL.RawPath, RawQuery: rest}).String())
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(http.StatusSeeOther)
}

const (
	// maxCookies bounds the cookies that are checked. Browsers send those of the root path last.
	maxCookies = 16
	// maxCookieLife is the longest that browsers keep one.
	maxCookieLife = 400 * 24 * time.Hour
)

// navigates reports whether a browser is opening a page. Over plain HTTP to
// another host it sends only the second header.
func navigates(r *http.Request) bool {
	return r.Method == http.MethodGet && (r.Header.Get("Sec-Fetch-Mode") == "navigate" || r.Header.Get("Upgrade-Insecure-Requests") == "1")
}

// foreign reports whether another origin's page makes a request. To SameSite,
// another sandbox's port is the same site.
func foreign(r *http.Request) bool {
	site := r.Header.Get("Sec-Fetch-Site")
	if site == "same-origin" || site == "none" || navigates(r) {
		return false
	}
	origin := r.Header.Get("Origin")
	_, host, _ := strings.Cut(origin, "://")
	return site != "" || origin != "" && host != r.Host
}
