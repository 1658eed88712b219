package api

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync/atomic"
	"time"

	"wsfs/client"
	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
	"wsfs/internal/server/console"
	"wsfs/internal/server/e2b"
	"wsfs/sandbox"
	"wsfs/sandbox/policy"
)

// IsLoopback reports whether a host, with or without a port, certainly means
// this machine. No name but localhost does: DNS is not ours to trust.
func IsLoopback(address string) bool {
	host, _, err := net.SplitHostPort(address)
	if err != nil {
		host = strings.Trim(address, "[]")
	}
	ip, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && ip.IsLoopback()
}

// frontDoor authenticates each request, and hands it to the server of its key's namespace.
type frontDoor struct {
	// These are Config's.
	Health        client.Health
	Audit         *audit.Log
	Log           *slog.Logger
	Home          string
	configProblem func() string

	access    atomic.Pointer[access]
	strangers audit.Limiter
	sessions  sessions
	peers     *peers
	ports     sandbox.PortGateway
	e2b       *e2b.Door
	probes    http.Handler
	metrics   func() http.Handler
}

func (g *frontDoor) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if g.e2b.Serve(w, r) || g.servePort(w, r) { // first, so that no path of a guest's origin is the API's
		return
	}
	makeInert(w.Header())
	if r.URL.Path == tunnelPath && g.serveTunnel(w, r) {
		return
	}
	if r.Method == http.MethodGet && r.URL.Path == microsandboxHealth {
		w.Header().Set("Connection", "close") // as for any stranger
		sendJSON(w, http.StatusOK, map[string]string{"message": "Service is healthy"})
		return
	}
	if r.URL.Path == livePath || r.URL.Path == readyPath {
		g.probe(w, r)
		return
	}
	switch now := g.access.Load(); {
	case console.Has(r.URL.Path):
		g.serveConsole(w, r, now)
	case r.Method == http.MethodPost && r.URL.Path == sessionPath:
		g.signIn(w, r, now)
	case wantsSession(r):
		g.serveBySession(w, r, now)
	default:
		g.serveByKey(w, r, now)
	}
}

func (g *frontDoor) serveConsole(w http.ResponseWriter, r *http.Request, now *access) {
	if refusal := checkHost(r, now.keys); refusal != nil {
		g.refuseStranger(w, r, refusal)
		return
	}
	// A stranger keeps no connection, not even by refusing to read.
	w.Header().Set("Connection", "close")
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(stallLimit))
	console.Serve(w, r)
}

func (g *frontDoor) serveBySession(w http.ResponseWriter, r *http.Request, now *access) {
	if refusal := checkHost(r, now.keys); refusal != nil {
		g.refuseStranger(w, r, refusal)
	} else if keyed, refusal := g.sessions.admit(r); refusal != nil {
		g.refuseStranger(w, r, refusal)
	} else {
		g.serveByKey(w, keyed, now)
	}
}

func (g *frontDoor) serveByKey(w http.ResponseWriter, r *http.Request, now *access) {
	caller, refusal := g.identify(r, now.keys)
	if refusal != nil {
		g.refuseStranger(w, r, refusal)
		return
	}
	s := now.servers[caller.Namespace]
	s.serve(w, r, caller, s.mux)
}

func (g *frontDoor) refuseStranger(w http.ResponseWriter, r *http.Request, refusal *problem) {
	g.auditStranger(r, r.Method+" "+r.URL.Path, refusal)
	if refusal.Code == client.CodeUnauthorized {
		w.Header().Set("WWW-Authenticate", "Bearer")
	}
	// The connection is not kept, so that a stranger's body is never waited for.
	w.Header().Set("Connection", "close")
	refusal.write(w)
}

func (g *frontDoor) auditStranger(r *http.Request, action string, why error) {
	code := errcode.Of(why)
	g.strangers.Record(audit.Entry{
		Actor: "anonymous", Remote: r.RemoteAddr, Action: action, Outcome: audit.OutcomeOf(code), Code: string(code), Reason: why.Error(),
	})
}

// serve gives next a request whose caller is known, with its call in the context.
func (s *server) serve(w http.ResponseWriter, r *http.Request, caller policy.Caller, next http.Handler) {
	g := s.daemon
	c := &call{ResponseWriter: w, record: g.Audit.Record, operator: caller.Operator, tokenKey: caller.TokenKey, entry: audit.Entry{
		Actor: caller.Name, Namespace: caller.Namespace, Remote: r.RemoteAddr, Action: r.Method + " " + r.URL.Path,
	}}
	defer c.finish()
	if meant := r.Header.Get(daemonHeader); meant != "" {
		if meant != sign(s.Manager.ID()) {
			w.Header().Set("Connection", "close")
			refuse(c, client.CodeForbidden, "the call was forwarded to a daemon on which its key leads to another namespace; give all daemons the same keys")
			return
		}
		c.forwardedHere, c.entry.Remote = true, r.Header.Get(callerHeader)+" via "+r.RemoteAddr
	}
	c.record = func(e audit.Entry) {
		g.Audit.Record(e)
		s.Manager.ReportDenial(e)
	}
	next.ServeHTTP(c, r.WithContext(context.WithValue(r.Context(), callKey{}, c)))
}

// probe also answers the greeting of another daemon. Only such a connection is kept open.
func (g *frontDoor) probe(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Connection", "close")
	for _, n := range g.servers() {
		if id := n.Manager.ID(); r.Header.Get(daemonHeader) == sign(id) {
			w.Header().Set(daemonHeader, countersign(id))
			w.Header().Del("Connection")
		}
	}
	g.probes.ServeHTTP(w, r)
}

// identify finds the caller by its bearer token.
func (g *frontDoor) identify(r *http.Request, keys policy.Keyring) (policy.Caller, *problem) {
	return g.identifyBy(bearerOf(r), r, keys)
}

func bearerOf(r *http.Request) string {
	scheme, key, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return ""
	}
	return key
}

// identifyBy finds the caller with a key. A daemon without keys refuses only web pages, which
// can reach loopback directly or by rebinding their own name.
func (g *frontDoor) identifyBy(key string, r *http.Request, keys policy.Keyring) (policy.Caller, *problem) {
	caller, known := g.callerWith(key, keys)
	switch site := r.Header.Get("Sec-Fetch-Site"); {
	case !known:
		return policy.Caller{}, newProblem(client.CodeUnauthorized, "this daemon needs an API key: set SNAPD_API_KEY, or send it as a bearer token")
	case len(keys) == 0 && (r.Header.Get("Origin") != "" || site != "" && site != "none"):
		return policy.Caller{}, newProblem(client.CodeForbidden, "without an API key, this daemon refuses requests from web pages; start it with SNAPD_API_KEY")
	}
	if refusal := checkHost(r, keys); refusal != nil {
		return policy.Caller{}, refusal
	}
	return caller, nil
}

// checkHost refuses a name that a web page may have rebound to a daemon without keys.
func checkHost(r *http.Request, keys policy.Keyring) *problem {
	if len(keys) > 0 || IsLoopback(r.Host) {
		return nil
	}
	return newProblem(client.CodeForbidden, "without an API key, this daemon answers only as localhost or a loopback address; start it with SNAPD_API_KEY")
}

// callerWith returns whom a key stands for, wherever it has come from.
func (g *frontDoor) callerWith(key string, keys policy.Keyring) (_ policy.Caller, known bool) {
	if len(keys) == 0 {
		return g.anonymous(), true
	}
	return keys.Find(key)
}

// anonymous is the caller of a daemon without keys.
func (g *frontDoor) anonymous() policy.Caller {
	return policy.Caller{Name: "anonymous", Namespace: g.Home, Operator: true}
}
