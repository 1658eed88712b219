package api

import (
	"context"
	"io"
	"net/http"
	"net/url"
	"path"
	"reflect"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"wsfs/client"
	"wsfs/sandbox/policy"
)

const (
	signInAction = "sign-in"

	// maxSignIn bounds the only body that is read from a stranger.
	maxSignIn = 2 * policy.MaxSecret
)

// SignIn has a key or a code. A daemon without keys needs neither.
type SignIn struct {
	Key  string `json:"key,omitempty" doc:"An API key"`
	Code string `json:"code,omitempty" doc:"From POST /v1/session/codes"`
}

// Session describes who is signed in.
type Session struct {
	Proof     string    `json:"proof,omitempty" doc:"Only at sign-in. Send it as the header X-Snapd-Proof, with the cookie."`
	Name      string    `json:"name" doc:"The key's"`
	Namespace string    `json:"namespace"`
	Operator  bool      `json:"operator"`
	Expires   time.Time `json:"expires" doc:"When it ends at the latest; 30 minutes without a call end it sooner"`
}

// Ticket is a URL for one GET without the proof.
type Ticket struct {
	URL string `json:"url" doc:"A path beneath /v1/, with its query"`
}

func (s *server) sessionRoutes() {
	s.describeSignIn()
	all := s.daemon.sessions
	route(s, "get-session", http.MethodGet, "/session", "Say who is signed in", func(ctx context.Context, _ *struct{}) (Session, error) {
		by, ok := sessionOf(ctx)
		if !ok {
			return Session{}, errNoSession
		}
		return describeSession(ctx, by.session), nil
	})
	action(s, operation("sign-out", http.MethodDelete, "/session", "End the session"), func(ctx context.Context, in *wholeRequest) error {
		by, ok := sessionOf(ctx)
		if !ok {
			return errNoSession
		}
		all.proofs.take(by.proof)
		by.setCookie(callOf(ctx), in.r, "", -1)
		return nil
	})
	route(s, "make-sign-in-code", http.MethodPost, "/session/codes", "Make a code that signs in once, within a minute, as this key",
		func(ctx context.Context, in *wholeRequest) (client.SignInCode, error) {
			if _, ok := sessionOf(ctx); ok { // or a session could renew itself past sessionLife
				return client.SignInCode{}, newProblem(client.CodeForbidden, "a session cannot make a code; use an API key")
			}
			key := s.daemon.access.Load().keyToKeep(bearerOf(in.r))
			code, expires := all.codes.issue(key, key)
			return client.SignInCode{Code: code, Expires: expires.UTC().Truncate(time.Second)}, nil
		})
	route(s, "make-ticket", http.MethodPost, "/session/tickets", "Let the session GET one URL once, within 30 seconds, without the proof", s.makeTicket)
}

func describeSession(ctx context.Context, s session) Session {
	c := callOf(ctx)
	return Session{Name: c.entry.Actor, Namespace: c.entry.Namespace, Operator: c.operator, Expires: s.ends.UTC().Truncate(time.Second)}
}

// wholeRequest is the input of a handler that needs the request itself.
type wholeRequest struct{ r *http.Request }

// Resolve implements huma.Resolver.
func (in *wholeRequest) Resolve(ctx huma.Context) []error {
	in.r, _ = humago.Unwrap(ctx)
	return nil
}

func (s *server) makeTicket(ctx context.Context, in *struct{ Body Ticket }) (Ticket, error) {
	by, ok := sessionOf(ctx)
	if !ok {
		return Ticket{}, newProblem(client.CodeForbidden, "only a session has tickets; send the API key with the request itself")
	}
	address := in.Body.URL
	u, err := url.Parse(address)
	if err != nil || !strings.HasPrefix(address, apiRoot) || strings.Contains(address, "#") || path.Clean(u.Path) != u.Path {
		return Ticket{}, newProblem(client.CodeInvalid, "url: give a path beneath %s, with its query", apiRoot)
	}
	target, err := targetOf(u.Path, u.RawQuery)
	if _, _, hasTicket := cutTicket(u.RawQuery); err != nil || hasTicket {
		return Ticket{}, newProblem(client.CodeInvalid, "url: percent-encode each value of the query, and give no ticket")
	}
	text, _ := s.daemon.sessions.tickets.issue(by.key, ticket{by.proof, target})
	if u.RawQuery == "" {
		address = strings.TrimSuffix(address, "?") + "?"
	} else {
		address += "&"
	}
	return Ticket{address + ticketParameter + "=" + text}, nil
}

// describeSignIn adds to the description what frontDoor.signIn serves, before there is a namespace.
func (s *server) describeSignIn() {
	content := func(t reflect.Type) map[string]*huma.MediaType {
		return map[string]*huma.MediaType{jsonType: {Schema: s.schema(t)}}
	}
	op := operation(signInAction, http.MethodPost, "/session", "Trade a key or a code for a browser's session")
	op.Description = "The session is a cookie together with the proof. It works only at this daemon, and only from the console's origin."
	op.Security = []map[string][]string{{}}
	op.RequestBody = &huma.RequestBody{Required: true, Content: content(reflect.TypeFor[SignIn]())}
	op.Responses = map[string]*huma.Response{"200": {Description: "OK", Content: content(reflect.TypeFor[Session]())}, "default": s.errorReply()}
	s.api.OpenAPI().AddOperation(&op)
}

func (g *frontDoor) signIn(w http.ResponseWriter, r *http.Request, now *access) {
	key, refusal := g.keyOfSignIn(w, r, now)
	caller, known := g.callerWith(key, now.keys)
	if refusal == nil && !known {
		refusal = newProblem(client.CodeUnauthorized, "this daemon has no such API key; give one, or run `snapd console` for a link")
	}
	if refusal != nil {
		g.refuseStranger(w, r, refusal)
		return
	}
	now.servers[caller.Namespace].serve(w, r, caller, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		entryOf(r.Context()).Action = signInAction
		s, proof := g.sessions.begin(w, r, key, g.Health.Host)
		reply := describeSession(r.Context(), s)
		reply.Proof = proof
		sendJSON(w, http.StatusOK, reply)
	}))
}

// keyOfSignIn returns the key that a request has, or that its code stands for.
func (g *frontDoor) keyOfSignIn(w http.ResponseWriter, r *http.Request, now *access) (string, *problem) {
	if refusal := checkHost(r, now.keys); refusal != nil {
		return "", refusal
	} else if !fromOwnOrigin(r, "") {
		return "", errForeignOrigin
	}
	r = r.WithContext(r.Context()) // a copy, since net/http closes the body that it made
	r.Body = io.NopCloser(io.LimitReader(r.Body, maxSignIn))
	body, err := readBody(w, r)
	var in SignIn
	if err != nil || decodeStrictly(body, &in) != nil || in.Key != "" && in.Code != "" { // the decoder's error may quote a key
		return "", newProblem(client.CodeInvalid, `send {"key": KEY} or {"code": CODE}, or {} to a daemon without keys`)
	}
	if in.Code == "" {
		return now.keyToKeep(strings.TrimSpace(in.Key)), nil
	}
	key, found := g.sessions.codes.take(in.Code)
	if !found {
		return "", newProblem(client.CodeUnauthorized, "the link is used or has expired; run `snapd console` for another")
	}
	return key, nil
}
