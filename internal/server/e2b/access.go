package e2b

import (
	"cmp"
	"crypto/subtle"
	"net/http"
	"strings"

	"wsfs/internal/base/errcode"
)

const (
	keyHeader          = "X-API-Key"
	accessTokenHeader  = "X-Access-Token"
	trafficTokenHeader = "E2B-Traffic-Access-Token"
	sandboxHeader      = "E2b-Sandbox-Id"
	portHeader         = "E2b-Sandbox-Port"

	// keyPrefix may come before a key, since some releases of the SDKs demand it.
	keyPrefix = "e2b_"
)

// The purposes of a sandbox's tokens. Those that are out depend on these words.
const (
	forAccess  = "e2b access"  // all of envd and the interpreter
	forTraffic = "e2b traffic" // its ports
)

var (
	errNoKey   = errcode.New(errcode.Unauthorized, "this daemon needs an API key: set E2B_API_KEY to one of its keys")
	errNoToken = errcode.New(errcode.Unauthorized, "the token is missing or wrong, or the API key that asked for it is withdrawn")
)

// token returns what lets its holder act as this caller, on one subject and for one purpose. It is the
// same each time, is good on every daemon that has the key, and starts with its subject.
func (c Caller) token(subject, purpose string) (string, error) {
	token, err := c.Namespace.manager.LastingToken(c.Key.TokenKey, subject, purpose)
	return subject + "." + token, err
}

func equal(a, b string) bool { return subtle.ConstantTimeCompare([]byte(a), []byte(b)) == 1 }

// admit finds a request's caller, and the ID of its sandbox if it has one. Unless the request has only
// a signed URL, the store is not asked.
func (d *Door) admit(r *http.Request, rt route) (_ Caller, id string, _ error) {
	if rt.scope == guest {
		return d.admitToGuest(r, rt)
	}
	refusal := errNoKey
	if rt.token != nil {
		if caller, ok := d.byToken(rt.token(r)); ok {
			return caller, r.PathValue("id"), nil
		}
		refusal = errNoToken
	}
	caller, err := d.byKey(r, refusal)
	return caller, r.PathValue("id"), err
}

func (d *Door) admitToGuest(r *http.Request, rt route) (_ Caller, id string, _ error) {
	token := r.Header.Get(accessTokenHeader)
	ofHost, _, _ := d.daemon.Domain().Split(r.Host)
	ofToken, _, _ := strings.Cut(token, ".")
	id = cmp.Or(ofHost, r.Header.Get(sandboxHeader), ofToken)

	caller, ok := d.byToken(id, forAccess, token)
	if !ok && rt.trafficToken {
		caller, ok = d.byToken(id, forTraffic, r.Header.Get(trafficTokenHeader))
	}
	if ok {
		return caller, id, nil
	}
	refusal := errNoToken
	if rt.signed && r.URL.Query().Has("signature") {
		caller, signed, err := d.bySignature(r, id)
		if err == nil || id == "" {
			return caller, signed, err
		}
		refusal = err
	}
	// Without keys, each daemon has tokens of its own, and so takes a call from another as it takes any.
	caller, err := d.byKey(r, refusal)
	return caller, id, err
}

// byKey returns refusal if the daemon has keys, and the request has none of them.
func (d *Door) byKey(r *http.Request, refusal error) (Caller, error) {
	key := r.Header.Get(keyHeader)
	caller, err := d.daemon.Identify(r, key)
	if bare, prefixed := strings.CutPrefix(key, keyPrefix); err != nil && prefixed {
		caller, err = d.daemon.Identify(r, bare)
	}
	if errcode.Of(err) == errcode.Unauthorized {
		err = refusal
	}
	return caller, err
}

// byToken finds the caller who has asked for a token.
func (d *Door) byToken(subject, purpose, token string) (_ Caller, ok bool) {
	const maxToken = 512
	if len(token) > maxToken || !strings.HasPrefix(token, subject+".") {
		return Caller{}, false
	}
	for _, caller := range d.daemon.Callers() {
		if want, err := caller.token(subject, purpose); err == nil && equal(token, want) {
			return caller, true
		}
	}
	return Caller{}, false
}
