// Package api serves snapd's REST API, and describes it as OpenAPI. The work is done by
// the engine, which is package sandbox. Requests and replies have the types of package
// client, which convert.go turns into the engine's.
//
// frontDoor authenticates a request, and passes it to the server of its namespace. There,
// register has wrapped each handler in atHolder, which forwards the request if another
// daemon holds its sandbox.
package api

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"wsfs/client"
	"wsfs/internal/base/audit"
	"wsfs/internal/base/metrics"
	"wsfs/internal/server/e2b"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox"
	"wsfs/sandbox/policy"
)

// Config says what a handler serves, and to whom.
type Config struct {
	Namespaces map[string]Namespace
	Health     client.Health
	Audit      *audit.Log
	Log        *slog.Logger

	// Keys lead callers to their namespaces. With none, the handler serves Home to
	// the programs on this host, and must listen on loopback.
	Keys policy.Keyring
	Home string

	// ConfigProblem, if set, says why the config file is not all in force, or returns "".
	ConfigProblem func() string

	// Dial, if set, replaces the network between daemons. It is for tests.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
}

// Namespace is all that its callers can reach.
type Namespace struct {
	Manager *sandbox.Manager
	Store   *volume.Store
}

// server is the API of one namespace.
type server struct {
	Namespace
	daemon *frontDoor // what all namespaces share
	mux    *http.ServeMux
	api    huma.API
	log    *slog.Logger
	e2b    *e2b.Namespace
}

// New returns the handler of the whole API. Once that is out of use, release frees
// its metrics and its connections to other daemons.
func New(cfg Config) (_ Handler, release func()) {
	g := &frontDoor{
		Health: cfg.Health, Audit: cfg.Audit, Log: cfg.Log, Home: cfg.Home, configProblem: cfg.ConfigProblem,
		peers: newPeers(cfg.Log), sessions: newSessions(), metrics: sync.OnceValue(metrics.Handler),
	}
	if g.configProblem == nil {
		g.configProblem = func() string { return "" }
	}
	if cfg.Dial != nil {
		g.peers.near.DialContext, g.peers.far.DialContext = cfg.Dial, cfg.Dial
	}
	g.strangers.Log, g.probes, g.e2b = cfg.Audit, Probes(g.Ready), e2b.NewDoor(e2bDaemon{g})
	g.access.Store(new(access))
	g.SetAccess(cfg.Keys, cfg.Namespaces)
	forget := g.addMetrics()
	return g, func() {
		forget()
		g.peers.near.CloseIdleConnections()
		g.peers.far.CloseIdleConnections()
	}
}

func newServer(n Namespace, g *frontDoor) *server {
	description := huma.DefaultConfig("snapd", "1")
	description.Info.Description = "MicroVM sandboxes on wsfs workspaces."
	description.Components.SecuritySchemes = map[string]*huma.SecurityScheme{"key": {Type: "http", Scheme: "bearer"}}
	description.Security = []map[string][]string{{"key": {}}, {}}
	// The documentation page would load scripts from the internet.
	description.DocsPath, description.SchemasPath, description.CreateHooks = "", "", nil
	description.RejectUnknownQueryParameters = true

	s := &server{Namespace: n, daemon: g, mux: http.NewServeMux(), log: n.Store.Log()}
	s.e2b = e2b.NewNamespace(n.Manager, n.Store, e2bHost{s})
	n.Manager.RelayPortsBy(g.peers.openTunnel)
	s.api = humago.New(s.mux, description)
	s.api.UseMiddleware(describeCall, checkQuery, nameDownload, s.prepareForwarding)
	route(s, "health", http.MethodGet, "/health", "Say how this daemon runs VMs",
		func(ctx context.Context, _ *struct{}) (client.Health, error) {
			health := g.Health
			health.Draining = n.Manager.Draining()
			if callOf(ctx).operator { // it may name files and other namespaces
				health.ConfigProblem = g.configProblem()
			}
			return health, nil
		})
	s.operatorRoutes()
	s.sessionRoutes()
	s.sandboxRoutes()
	s.updateRoute()
	s.checkpointRoutes()
	s.historyRoutes()
	s.jobRoutes()
	s.eventRoutes()
	s.fileRoutes()
	s.portRoutes()
	s.connectRoutes()
	s.buildRoutes()
	s.imageRoutes()
	s.secretRoutes()
	s.archiveRoutes()
	s.workspaceRoutes()
	s.mergeRoutes()
	s.foreignRoutes()
	s.mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		refuse(w, client.CodeNotFound, "there is no such route; /openapi.json describes them all")
	})
	return s
}

// checkQuery refuses a query that net/url cannot parse, lets a semicolon stand for itself, and keeps
// a list from starting with an empty value. Otherwise huma would silently drop such a parameter, and
// with it a filter or an exclusion.
func checkQuery(ctx huma.Context, next func(huma.Context)) {
	r, w := humago.Unwrap(ctx)
	r.URL.RawQuery = escapeSemicolons(r.URL.RawQuery)
	query, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		refuse(w, client.CodeInvalid, "query: "+err.Error()+"; percent-encode each value, and give fewer than 10,000")
		return
	}
	reordered := false
	for _, values := range query {
		if i := slices.IndexFunc(values, func(value string) bool { return value != "" }); i > 0 {
			values[0], values[i], reordered = values[i], "", true
		}
	}
	if reordered {
		r.URL.RawQuery = query.Encode()
	}
	next(ctx)
}

func escapeSemicolons(query string) string { return strings.ReplaceAll(query, ";", "%3B") }

func operation(id, method, path, summary string) huma.Operation {
	return huma.Operation{OperationID: id, Method: method, Path: "/v1" + path, Summary: summary}
}

// register adds an operation, which is answered by the daemon that holds its sandbox.
func register[In, Out any](s *server, op huma.Operation, handle func(context.Context, *In) (*Out, error)) {
	huma.Register(s.api, op, func(ctx context.Context, in *In) (*Out, error) {
		var out *Out
		err := s.atHolder(ctx, func() (err error) {
			out, err = handle(ctx, in)
			return err
		})
		if err != nil {
			return nil, s.translate(op.OperationID, err)
		}
		return out, nil
	})
}

type reply[T any] struct{ Body T }

// jsonReply adapts a handler that returns the body of its reply.
func jsonReply[In, Out any](handle func(context.Context, *In) (Out, error)) func(context.Context, *In) (*reply[Out], error) {
	return func(ctx context.Context, in *In) (*reply[Out], error) {
		out, err := handle(ctx, in)
		return &reply[Out]{out}, err
	}
}

// route adds an operation that replies with JSON.
func route[In, Out any](s *server, id, method, path, summary string, handle func(context.Context, *In) (Out, error)) {
	register(s, operation(id, method, path, summary), jsonReply(handle))
}

// action adds an operation that replies with no content.
func action[In any](s *server, op huma.Operation, handle func(context.Context, *In) error) {
	register(s, op, func(ctx context.Context, in *In) (*struct{}, error) { return nil, handle(ctx, in) })
}
