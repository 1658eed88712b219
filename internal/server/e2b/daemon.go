// Package e2b serves the protocols of E2B's SDKs, as a thin layer over package sandbox. There are
// three, whose paths differ from each other and from those of the REST API:
//
//	the control plane  makes and manages sandboxes, under an API key
//	envd               runs processes and handles files in one sandbox, under a token
//	the interpreter    runs code in one sandbox, under a token
//
// A Door finds a request's route in the table of routes.go, and its caller in access.go. In call.go
// the request gets to the daemon that holds its sandbox, and there to the route's handler. Package api
// lends the keys, the audit log and the forwarding, as a Daemon and a Host.
//
// What E2B calls a sandbox's ID is model.Sandbox.ID. A sandbox that is made here has it as its name too.
package e2b

import (
	"context"
	"io"
	"net/http"

	"golang.org/x/sync/semaphore"

	"wsfs/client"
	"wsfs/internal/base/audit"
	"wsfs/internal/server/repl"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox"
	"wsfs/sandbox/build"
	"wsfs/sandbox/policy"
)

// Daemon knows who may call.
type Daemon interface {
	// Identify finds the caller with an API key. A daemon without keys takes any, except from a web page.
	Identify(r *http.Request, key string) (Caller, error)
	// Callers has one for each key, or else the one of a daemon without keys.
	Callers() []Caller
	// Domain is the one beneath which ports have their names.
	Domain() policy.Domain
	// AuditStranger records a request that was not let in.
	AuditStranger(r *http.Request, action string, why error)
}

// Caller is an API key, and what it reaches.
type Caller struct {
	Key       policy.Caller
	Namespace *Namespace
}

// Host audits and forwards the requests of one namespace. Its other methods take only what Serve
// gives to next.
type Host interface {
	// Serve runs next for a caller. The audit entry is written when the reply begins.
	Serve(w http.ResponseWriter, r *http.Request, caller policy.Caller, next http.HandlerFunc)
	// Entry returns that entry.
	Entry(ctx context.Context) *audit.Entry
	// Recorder returns what writes further entries, also after the request has ended.
	Recorder(ctx context.Context) func(audit.Entry)
	// ReadBody reads a small body.
	ReadBody(w http.ResponseWriter, r *http.Request) ([]byte, error)
	// Upload returns a body of any size, which may stall only if it is slow. finish ends the reading.
	Upload(w http.ResponseWriter, r *http.Request, slow bool) (_ io.Reader, finish func())
	// AtHolder runs do. If that returns a *model.HeldElsewhereError, the holder answers the request. If the
	// sandbox has moved on by then, do runs again.
	AtHolder(f Forwardable, do func() error) (answered bool, err error)
	// Explain gives an error its code and status, and logs one that is nobody's mistake.
	Explain(ctx context.Context, err error) client.Error
}

// Forwardable is a request in a form that can be passed on.
type Forwardable struct {
	Request      *http.Request
	Sandbox      string // its name; empty if the request is about a workspace
	Body         []byte // all of it, unless it is an upload
	Upload, Slow bool
	Optional     bool // a holder that cannot be reached is no error
}

// uploadsAtOnce bounds the memory and disk that uploads to volumes and builds take. Others wait.
const uploadsAtOnce = 8

// Namespace is what the calls of one namespace share.
type Namespace struct {
	manager *sandbox.Manager
	store   *volume.Store
	host    Host

	known *knownIDs

	interpreters *repl.Interpreters

	templates *templateStore
	builder   *build.Builder
	builds    *semaphore.Weighted // held by each build that runs or waits here
	uploads   *semaphore.Weighted // held while a file for a volume or a build comes in
}

// NewNamespace returns the namespace of a manager.
func NewNamespace(manager *sandbox.Manager, store *volume.Store, host Host) *Namespace {
	return &Namespace{
		manager: manager, store: store, host: host,
		known: newKnownIDs(manager),

		interpreters: &repl.Interpreters{Manager: manager},

		templates: newTemplateStore(manager, store), builder: build.New(manager, store.Config().StateDir),
		builds: semaphore.NewWeighted(maxBuilds), uploads: semaphore.NewWeighted(uploadsAtOnce),
	}
}
