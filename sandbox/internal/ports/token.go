package ports

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"wsfs/sandbox/model"
)

// A request carries its token in one of these, or in a cookie.
const (
	tokenParameter = "snapd_token"
	tokenHeader    = "Snapd-Token"
)

// cookiePrefix is followed by the host's port, or beneath the domain the guest's. A browser sends
// each cookie to every port of a host, so all of that name are kept from every guest.
const cookiePrefix = "snapd_token_"

// makeToken returns a token that checkToken with this key takes until expires. It is that
// time with a signature, so nothing needs to remember it.
func makeToken(key []byte, expires time.Time) string {
	stamp := binary.BigEndian.AppendUint64(nil, uint64(expires.UnixNano()))
	mac := hmac.New(sha256.New, key)
	mac.Write(stamp)
	return base64.RawURLEncoding.EncodeToString(mac.Sum(stamp)[:30])
}

func checkToken(key []byte, token string) (expires time.Time, err error) {
	raw, err := base64.RawURLEncoding.DecodeString(token)
	if token == "" {
		return expires, errNoToken
	} else if err != nil || len(raw) < 8 {
		return expires, errBadToken
	}
	expires = time.Unix(0, int64(binary.BigEndian.Uint64(raw)))
	if !hmac.Equal([]byte(token), []byte(makeToken(key, expires))) {
		return expires, errBadToken
	} else if time.Now().After(expires) {
		return expires, errExpired
	}
	return expires, nil
}

// takeToken returns a query without its tokens, and otherwise as it was written.
func takeToken(query string) (rest, token string) {
	return strings.Join(slices.DeleteFunc(strings.Split(query, "&"), func(pair string) bool {
		name, value, _ := strings.Cut(pair, "=")
		if name, _ = url.QueryUnescape(name); name != tokenParameter {
			return false
		}
		token = value
		return true
	}), "&"), token
}

// isOurCookie reports whether a cookie is a port's or the console's. A browser sends "=a=b", which has no name, back as "a=b".
func isOurCookie(text string) bool {
	text = strings.TrimLeft(text, "= \t")
	return strings.HasPrefix(text, cookiePrefix) || strings.HasPrefix(text, model.SessionCookiePrefix)
}

// scrub removes tokens from wherever a client or a browser puts them in headers.
func scrub(h http.Header, tokenHeaders []string) {
	for _, name := range tokenHeaders {
		h.Del(name)
	}
	cookies := slices.DeleteFunc(strings.Split(strings.Join(h.Values("Cookie"), "; "), ";"), isOurCookie)
	h.Del("Cookie")
	if rest := strings.TrimSpace(strings.Join(cookies, ";")); rest != "" {
		h.Set("Cookie", rest)
	}
	for i, referer := range h["Referer"] {
		if page, query, ok := strings.Cut(referer, "?"); ok {
			query, _ = takeToken(query)
			h["Referer"][i] = strings.TrimSuffix(page+"?"+query, "?")
		}
	}
}
