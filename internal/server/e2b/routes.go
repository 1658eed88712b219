package e2b

import (
	"net/http"
	"slices"
	"strconv"

	"golang.org/x/sync/semaphore"

	"wsfs/internal/base/errcode"
)

// The ports at which E2B's guests have their servers. Here the daemon answers for both.
const envdPort, interpreterPort = 49983, 49999

// routes is all that a Door serves.
var routes = slices.Concat(
	sandboxRoutes, listRoutes, lifecycleRoutes, snapshotRoutes, networkRoutes, secretRoutes, metricRoutes,

	healthRoutes, processRoutes, transferRoutes, filesRoutes, watchRoutes,

	interpreterRoutes,

	templateRoutes, buildRoutes, volumeRoutes, volumeContentRoutes,

	unsupportedRoutes(),
)

// route is one operation. Only pattern, action and serve are required.
type route struct {
	pattern string // as for http.ServeMux
	action  string // in the audit log, after "e2b-"
	scope   scope
	body    bodyKind
	style   style

	// token, if set, lets a request in by a token from call.token, as well as by an API key. A route of
	// the scope guest has its tokens without this.
	token func(*http.Request) (subject, purpose, token string)
	// trafficToken lets a request to a guest in by the token for its ports, too.
	trafficToken bool
	// signed lets a request to a guest in by a signed URL, too.
	signed bool

	serve func(*call) error
}

// scope says what a route is about, and so which daemon answers it.
type scope int

const (
	// namespace is answered by any daemon.
	namespace scope = iota
	// atHolder is about the sandbox {id}, in whatever state, and is answered by the daemon that holds it.
	atHolder
	// preferHolder is atHolder for a call that any daemon can answer if the holder does not.
	preferHolder
	// guest is a route of envd or the interpreter. When serve begins, the sandbox runs on this daemon.
	guest
)

// bodyKind says how a handler gets the request's body.
type bodyKind int

const (
	small      bodyKind = iota // as call.body, of up to 1 MiB
	upload                     // as call.upload, which may not stall for long
	slowUpload                 // as call.upload, which may
)

// style is the form of a route's errors.
type style int

const (
	plain         style = iota // a status, with its number as the code
	connectUnary               // a status, with a word as the code
	connectStream              // the last message of a stream
)

// unsupportedRoutes refuses the rest of E2B's paths. The SDKs would take a 404 to mean that a sandbox is gone.
func unsupportedRoutes() (all []route) {
	for _, path := range []string{"/sandboxes", "/snapshots", "/templates", "/volumes", "/secrets", "/v2/sandboxes", "/v2/templates", "/v3/templates"} {
		all = append(all, route{pattern: path, action: "unsupported", serve: refuseRoute}, route{pattern: path + "/", action: "unsupported", serve: refuseRoute})
	}
	for _, service := range []string{"/process.Process/", "/filesystem.Filesystem/"} {
		all = append(all, route{pattern: service, action: "unsupported", scope: guest, serve: refuseRoute})
	}
	return all
}

func refuseRoute(c *call) error {
	return withStatus(http.StatusNotImplemented, errcode.Errorf(errcode.Invalid, "snapd does not support %.20s %.200q", c.r.Method, c.r.URL.Path))
}

// Door takes the requests of E2B's SDKs from among those of a daemon.
type Door struct {
	daemon    Daemon
	mux       *http.ServeMux
	routes    map[string]route    // by their patterns
	searching *semaphore.Weighted // held while a signature is tried against sandboxes
}

// NewDoor returns a daemon's door.
func NewDoor(daemon Daemon) *Door {
	d := &Door{daemon: daemon, mux: http.NewServeMux(), routes: map[string]route{}, searching: semaphore.NewWeighted(1)}
	for _, rt := range routes {
		d.routes[rt.pattern] = rt
		d.mux.HandleFunc(rt.pattern, func(w http.ResponseWriter, r *http.Request) { d.serve(w, r, rt) })
	}
	return d
}

// Serve answers a request of E2B's, and reports false for any other. Under the name of a port, it
// takes only those that are for envd or the interpreter.
func (d *Door) Serve(w http.ResponseWriter, r *http.Request) bool {
	_, pattern := d.mux.Handler(r)
	rt, found := d.routes[pattern]
	if !found {
		return false
	} else if _, port, named := d.daemon.Domain().Split(r.Host); named && (rt.scope != guest || !isOwnPort(strconv.Itoa(port))) {
		return false
	}
	// A guest's file must not run as a page of the API's origin.
	w.Header().Set("Content-Security-Policy", "sandbox")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	d.mux.ServeHTTP(w, r)
	return true
}

func isOwnPort(port string) bool {
	return port == strconv.Itoa(envdPort) || port == strconv.Itoa(interpreterPort)
}

func (d *Door) serve(w http.ResponseWriter, r *http.Request, rt route) {
	action := "e2b-" + rt.action
	caller, id, err := d.admit(r, rt)
	if err != nil {
		d.daemon.AuditStranger(r, action, err)
		refuseStranger(w, err)
		return
	}
	n := caller.Namespace
	n.host.Serve(w, r, caller.Key, func(w http.ResponseWriter, r *http.Request) {
		c := &call{Namespace: n, route: rt, key: caller.Key, ctx: r.Context(), r: r, w: &reply{ResponseWriter: w}, entry: n.host.Entry(r.Context())}
		c.entry.Action = action
		c.run(id)
	})
}
