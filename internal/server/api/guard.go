package api

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"strings"

	"wsfs/client"
	"wsfs/internal/base/audit"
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

// guard leads each request to the namespace of its key, and records it.
type guard struct {
	Config
	servers   map[string]*server
	strangers audit.Limiter
	peers     *peers
	probes    http.Handler
	metrics   func() http.Handler
}

func (g *guard) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("X-Content-Type-Options", "nosniff")
	if r.Method == http.MethodGet && r.URL.Path == microsandboxHealth {
		w.Header().Set("Connection", "close") // as for any stranger
		sendJSON(w, http.StatusOK, map[string]string{"message": "Service is healthy"})
		return
	}
	if r.URL.Path == livePath || r.URL.Path == readyPath {
		g.probe(w, r)
		return
	}
	call := &recorder{ResponseWriter: w, record: g.Audit.Record, entry: audit.Entry{
		Actor: "anonymous", Remote: r.RemoteAddr, Action: r.Method + " " + r.URL.Path,
	}}
	defer call.finish()
	caller, refusal := g.identify(r)
	if refusal != nil {
		call.record = g.strangers.Record
		if refusal.Code == client.CodeUnauthorized {
			w.Header().Set("WWW-Authenticate", "Bearer")
		}
		// The connection is not kept, so that a stranger's body is never waited for.
		w.Header().Set("Connection", "close")
		refusal.write(call)
		return
	}
	call.entry.Actor, call.entry.Namespace, call.operator = caller.Name, caller.Namespace, caller.Operator
	s := g.servers[caller.Namespace]
	if meant := r.Header.Get(daemonHeader); meant != "" {
		if meant != sign(s.Manager.Home()) {
			w.Header().Set("Connection", "close")
			refuse(call, client.CodeForbidden, "the call was forwarded to a daemon on which its key leads to another namespace; give all daemons the same keys")
			return
		}
		call.relayed, call.entry.Remote = true, r.Header.Get(callerHeader)+" via "+r.RemoteAddr
	}
	s.mux.ServeHTTP(call, r.WithContext(context.WithValue(r.Context(), recorderKey{}, call)))
}

// probe also answers the greeting of another daemon, whose connection alone is kept.
func (g *guard) probe(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Connection", "close")
	for _, n := range g.Namespaces {
		if home := n.Manager.Home(); r.Header.Get(daemonHeader) == sign(home) {
			w.Header().Set(daemonHeader, countersign(home))
			w.Header().Del("Connection")
		}
	}
	g.probes.ServeHTTP(w, r)
}

// identify, for a daemon without keys, keeps out web pages, which can reach
// loopback directly or by rebinding their own name.
func (g *guard) identify(r *http.Request) (policy.Caller, *problem) {
	if len(g.Keys) > 0 {
		scheme, key, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		if caller, ok := g.Keys.Find(key); ok && strings.EqualFold(scheme, "Bearer") {
			return caller, nil
		}
		return policy.Caller{}, newProblem(client.CodeUnauthorized, "this daemon needs an API key: set SNAPD_API_KEY, or send it as a bearer token")
	}
	switch site := r.Header.Get("Sec-Fetch-Site"); {
	case r.Header.Get("Origin") != "" || site != "" && site != "none":
		return policy.Caller{}, newProblem(client.CodeForbidden, "without an API key, this daemon refuses requests from web pages; start it with SNAPD_API_KEY")
	case !IsLoopback(r.Host):
		return policy.Caller{}, newProblem(client.CodeForbidden, "without an API key, this daemon answers only as localhost or a loopback address; start it with SNAPD_API_KEY")
	}
	return policy.Caller{Name: "anonymous", Namespace: g.Home, Operator: true}, nil
}
