package api

import (
	"bytes"
	"context"
	"io"
	"maps"
	"net/http"
	"strings"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"wsfs/client"
	"wsfs/sandbox"
)

// maxMoves is how often one call follows its sandbox to another place.
const maxMoves = 8

// placed is a call that belongs to the daemon which holds its sandbox or workspace.
//
// It is first tried here, which changes nothing if another daemon holds the
// sandbox, and finds that daemon with no request of its own. That attempt's reply is
// then dropped.
type placed struct {
	sandbox, workspace string // one is set

	body   []byte // all of it, unless it is streamed
	upload bool   // the body is streamed, and unread until the call is where it belongs
	slow   bool   // the upload may stall for as long as it likes

	// fromStore says that the store has an answer too, should the owner have none.
	fromStore bool

	serve func(http.ResponseWriter, *http.Request)
}

// placeOperation is the middleware that places the API's own calls.
func (s *server) placeOperation(ctx huma.Context, next func(huma.Context)) {
	op, name := ctx.Operation(), ctx.Param("name")
	c := placed{serve: func(w http.ResponseWriter, r *http.Request) { next(humago.NewContext(op, r, w)) }}
	switch {
	case name == "":
		next(ctx)
		return
	case strings.HasPrefix(op.Path, "/v1/sandboxes/"):
		c.sandbox, c.fromStore = name, op.OperationID == "get-sandbox" || op.OperationID == "list-ports"
	default:
		c.workspace, _, _ = strings.Cut(name, "@")
		c.fromStore = true
	}
	r, w := humago.Unwrap(ctx)
	var err error
	if op.RequestBody != nil {
		c.upload, c.slow = op.RequestBody.Content[binaryType] != nil, op.OperationID == "write-stdin"
		if !c.upload {
			c.body, err = readBody(w, r)
		}
	}
	if err == nil {
		err = s.place(w, r, c)
	}
	if err != nil {
		s.translate(op.OperationID, err).write(w)
	}
}

// place has a call answered where it belongs. After an error nothing is written.
func (s *server) place(w http.ResponseWriter, r *http.Request, c placed) error {
	relayed := recorderOf(r.Context()).relayed
	var silent *sandbox.Owner // the owner that could not be reached
	var trouble error
	for range maxMoves {
		owner, answered := s.attempt(w, r, c, func(f sandbox.Finding, status int) bool {
			switch {
			case f.Owner != nil:
				return !c.fromStore || silent == nil || silent.Home != f.Owner.Home
			case relayed && status == http.StatusServiceUnavailable && !f.Acted:
				return s.Manager.Draining() // the caller's daemon can do what this one will not
			}
			return f.Outrun && status >= http.StatusBadRequest
		})
		switch {
		case answered:
			return nil
		case relayed:
			misdirected(w, r)
			return nil
		case owner == nil:
			continue
		case silent != nil && silent.Home == owner.Home:
			// The second look has shown that it did not just let go and leave.
			return unreachable(owner, trouble)
		}
		if trouble = s.daemon.peers.greet(r, owner); trouble != nil {
			silent = owner
		} else if moved, err := s.daemon.peers.forward(w, r, c, owner); !moved {
			return err
		}
	}
	return newProblem(client.CodeBusy, "the sandbox is changing hands, and no daemon has taken this call; try again")
}

// attempt serves a call here, unless drop says that it belongs elsewhere. The
// status is zero if no reply has begun.
func (s *server) attempt(w http.ResponseWriter, r *http.Request, c placed, drop func(f sandbox.Finding, status int) bool) (_ *sandbox.Owner, answered bool) {
	serve := func(ctx context.Context, w http.ResponseWriter) {
		r := r.WithContext(ctx)
		if c.body != nil {
			r.Body = io.NopCloser(bytes.NewReader(c.body))
		}
		c.serve(w, r)
	}
	ctx := r.Context()
	if c.sandbox == "" {
		if owner := s.Manager.WorkspaceOwner(ctx, c.workspace); owner != nil && drop(sandbox.Finding{Owner: owner}, 0) {
			return owner, false
		}
		serve(ctx, w)
		return nil, true
	}

	traced, trace := s.Manager.Trace(ctx, c.sandbox)
	var found sandbox.Finding
	headers, entry := w.Header().Clone(), *entryOf(ctx)
	reply := &tentative{ResponseWriter: w, keep: func(status int) bool {
		if found = trace.Finding(); drop(found, status) {
			return false
		}
		if e := entryOf(ctx); e.Labels == nil {
			e.Labels = trace.Labels(ctx)
		}
		return true
	}}
	if serve(traced, reply); reply.kept(0) {
		return nil, true
	}
	clear(w.Header())
	maps.Copy(w.Header(), headers)
	*entryOf(ctx) = entry
	return found.Owner, false
}

// tentative is a reply that is kept or dropped as a whole, when it begins.
type tentative struct {
	http.ResponseWriter
	keep           func(status int) bool
	decided, stays bool
}

func (t *tentative) kept(status int) bool {
	if !t.decided {
		t.decided, t.stays = true, t.keep(status)
	}
	return t.stays
}

func (t *tentative) WriteHeader(status int) {
	if t.kept(status) {
		t.ResponseWriter.WriteHeader(status)
	}
}

func (t *tentative) Write(b []byte) (int, error) {
	if !t.kept(http.StatusOK) {
		return len(b), nil
	}
	return t.ResponseWriter.Write(b)
}

// FlushError is for http.ResponseController.
func (t *tentative) FlushError() error {
	if !t.kept(http.StatusOK) {
		return nil
	}
	return http.NewResponseController(t.ResponseWriter).Flush()
}

// Unwrap is for http.ResponseController.
func (t *tentative) Unwrap() http.ResponseWriter { return t.ResponseWriter }
