package api

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"wsfs/client"
	"wsfs/sandbox/model"
)

// A session lets the console call the API without keeping a key. It has two halves, and each is
// worthless alone. Scripts cannot read the cookie, but browsers send it to every port of the host, and
// so to a guest behind `snapd forward`. Only the console's origin can read the proof.
//
// The front door turns a session's request into the one that a program with its key would make. The
// policy, the audit log and other daemons see only that.

const (
	proofHeader = "X-Snapd-Proof"
	// ticketParameter stands in for the proof where a browser can set no header.
	ticketParameter = "ticket"

	apiRoot     = "/v1/"
	sessionPath = apiRoot + "session"

	sessionIdle, sessionLife = 30 * time.Minute, 12 * time.Hour
	codeLife, ticketLife     = time.Minute, 30 * time.Second

	// These bound what one key has at a time.
	maxSessions, maxCodes, maxTickets = 64, 16, 256
)

// sessions is all who are signed in at this daemon, or are about to be.
type sessions struct {
	proofs  *passes[session]
	codes   *passes[string] // each stands for its key
	tickets *passes[ticket]
}

func newSessions() sessions {
	return sessions{newPasses[session](sessionIdle, maxSessions), newPasses[string](codeLife, maxCodes), newPasses[ticket](ticketLife, maxTickets)}
}

type session struct {
	key    string // other daemons need it whole; empty on a daemon without keys
	origin string // the console's, as the browser has named it; may be empty
	ends   time.Time

	cookieName  string
	cookieValue digest
}

// ticket allows one GET.
type ticket struct {
	proof  string
	target digest // see targetOf
}

// withdraw ends all that was issued to the keys for which gone reports true.
func (all sessions) withdraw(gone func(key string) bool) {
	all.proofs.withdraw(gone)
	all.codes.withdraw(gone)
	all.tickets.withdraw(gone)
}

// begin makes a session, and sets its cookie. The cookie's name differs between the daemons of a
// host, and stays the same when one restarts.
func (all sessions) begin(w http.ResponseWriter, r *http.Request, key, daemon string) (_ session, proof string) {
	value := rand.Text()
	s := session{
		key: key, ends: time.Now().Add(sessionLife), cookieValue: digestOf(value),
		cookieName: fmt.Sprintf("%s%.6x", model.SessionCookiePrefix, digestOf(daemon+" "+r.Host)),
	}
	if origin := r.Header.Get("Origin"); hostOf(origin) != "" {
		s.origin = origin
	}
	s.setCookie(w, r, value, int(sessionLife.Seconds()))
	proof, _ = all.proofs.issue(key, s)
	return s, proof
}

func (s session) setCookie(w http.ResponseWriter, r *http.Request, value string, maxAge int) {
	http.SetCookie(w, &http.Cookie{
		Name: s.cookieName, Value: value, Path: apiRoot, MaxAge: maxAge, HttpOnly: true, SameSite: http.SameSiteStrictMode,
		Secure: r.TLS != nil || strings.HasPrefix(s.origin, "https://"), // a proxy may have ended TLS
	})
}

// hasCookie tries each cookie of the session's name, since a page on another port can plant more.
func (s session) hasCookie(r *http.Request) bool {
	return slices.ContainsFunc(r.CookiesNamed(s.cookieName), func(c *http.Cookie) bool { return digestOf(c.Value) == s.cookieValue })
}

// fromOwnOrigin reports false if a browser says that a request is not the console's. own is the
// console's origin if that is known, since a proxy may change the Host.
//
// Sec-Fetch-Site is missing over plain HTTP to another machine, and from some WebSockets. A GET may then
// lack an Origin too. It still needs a proof or a ticket, which no other origin has.
func fromOwnOrigin(r *http.Request, own string) bool {
	switch site, origin := r.Header.Get("Sec-Fetch-Site"), r.Header.Get("Origin"); {
	case site != "":
		return site == "same-origin"
	case origin == "":
		return true
	case own != "":
		return origin == own
	default:
		return strings.EqualFold(hostOf(origin), r.Host) && (r.TLS == nil || strings.HasPrefix(origin, "https://"))
	}
}

// hostOf returns "" for an origin that has no host, such as "null".
func hostOf(origin string) string {
	_, host, _ := strings.Cut(origin, "://")
	return host
}

var (
	errNoSession     = newProblem(client.CodeUnauthorized, "there is no session, or it has ended; sign in again")
	errBadTicket     = newProblem(client.CodeUnauthorized, "the ticket is used, has expired, or is for another request")
	errForeignOrigin = newProblem(client.CodeForbidden, "only the console's own pages can sign in or use a session; a proxy before the daemon must keep the Host header")
	errOutsideAPI    = newProblem(client.CodeForbidden, "a session reaches only %s", apiRoot)
)

// wantsSession reports whether a request is to be let in by a session, or not at all.
func wantsSession(r *http.Request) bool {
	if _, _, hasTicket := cutTicket(r.URL.RawQuery); hasTicket || r.Header.Values(proofHeader) != nil {
		return true
	}
	// A console that has no proof must be told to sign in, even by a daemon without keys.
	return r.Header.Get("Authorization") == "" && (r.URL.Path == sessionPath || r.Header.Get("Sec-Fetch-Site") == "same-origin")
}

// admit checks a session's request, and returns it as a program with the key would have made it.
func (all sessions) admit(r *http.Request) (*http.Request, *problem) {
	proof := r.Header.Get(proofHeader)
	query, text, hasTicket := cutTicket(r.URL.RawQuery)
	if hasTicket {
		t, found := all.tickets.take(text)
		target, err := targetOf(r.URL.Path, query)
		if !found || err != nil || target != t.target || r.Method != http.MethodGet {
			return nil, errBadTicket
		}
		proof = t.proof
	}
	s, found := all.proofs.find(proof)
	switch {
	case !fromOwnOrigin(r, s.origin):
		return nil, errForeignOrigin
	case !found || !s.hasCookie(r) || !time.Now().Before(s.ends):
		return nil, errNoSession
	case !strings.HasPrefix(r.URL.Path, apiRoot):
		return nil, errOutsideAPI
	}
	all.proofs.renew(proof)

	r = r.Clone(context.WithValue(r.Context(), signedInKey{}, signedIn{s, proof}))
	r.URL.RawQuery = query
	r.RequestURI = r.URL.RequestURI()
	for _, name := range []string{"Cookie", proofHeader, "Origin", "Referer", "Sec-Fetch-Site", "Authorization"} {
		r.Header.Del(name)
	}
	if s.key != "" {
		r.Header.Set("Authorization", "Bearer "+s.key)
	}
	return r, nil
}

// signedIn is in the context of a request that a session has let in.
type signedIn struct {
	session
	proof string
}

type signedInKey struct{}

func sessionOf(ctx context.Context) (_ signedIn, ok bool) {
	s, ok := ctx.Value(signedInKey{}).(signedIn)
	return s, ok
}

// cutTicket returns a query without its tickets, and otherwise as it was written.
func cutTicket(query string) (rest, ticket string, found bool) {
	rest = strings.Join(slices.DeleteFunc(strings.Split(query, "&"), func(pair string) bool {
		value, is := strings.CutPrefix(pair, ticketParameter+"=")
		if is {
			ticket, found = value, true
		}
		return is
	}), "&")
	return rest, ticket, found
}

// targetOf identifies what a URL asks for, whichever of its characters a browser has chosen to escape.
func targetOf(path, query string) (digest, error) {
	values, err := url.ParseQuery(escapeSemicolons(query))
	return digestOf(url.PathEscape(path) + "?" + values.Encode()), err
}
