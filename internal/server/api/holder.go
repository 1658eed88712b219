package api

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"wsfs/client"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
)

// Any daemon takes any call. If another daemon holds the sandbox, the engine changes nothing
// and returns a *model.HeldElsewhereError, and atHolder passes the request on to that daemon.

// maxMoves is how often one call follows its sandbox to another daemon.
const maxMoves = 8

// copyingOperations make a lasting copy of a workspace. They fail if its holder cannot be
// reached, since the store may lack writes that the holder has acknowledged.
var copyingOperations = []string{"download-workspace", "persist-workspace", "fork", "export"}

// errAnswered reports that the caller has its reply already, from the holder.
var errAnswered = errors.New("another daemon has answered the call")

// forwardable is a request about one sandbox or workspace, in a form that can be passed on.
type forwardable struct {
	sandbox string // empty if it is about a workspace
	r       *http.Request

	body   []byte // all of it, unless it is an upload
	upload bool   // the body is streamed, and nothing reads it before the call has reached its holder
	slow   bool   // the upload may stall for as long as it likes
}

// keepForForwarding saves a request in its call, where atHolder finds it.
func (s *server) keepForForwarding(p forwardable) {
	c := callOf(p.r.Context())
	c.forwardable = &p
	if p.sandbox != "" && s.daemon.Audit != nil {
		c.findLabels(s.Manager, p.sandbox)
	}
}

// prepareForwarding is the middleware that keeps each request with a {name} in its path for
// forwarding. It forwards at once those that the holder can answer better.
func (s *server) prepareForwarding(ctx huma.Context, next func(huma.Context)) {
	op, name := ctx.Operation(), ctx.Param("name")
	if name == "" {
		next(ctx)
		return
	}
	r, w := humago.Unwrap(ctx)
	p := forwardable{r: r}
	if strings.HasPrefix(op.Path, "/v1/sandboxes/") {
		p.sandbox = name
	}
	var err error
	if op.RequestBody != nil {
		p.upload, p.slow = op.RequestBody.Content[binaryType] != nil, op.OperationID == "write-stdin"
		if !p.upload {
			p.body, err = readBody(w, r)
			r.Body = io.NopCloser(bytes.NewReader(p.body))
		}
	}
	s.keepForForwarding(p)

	// These operations would succeed here, from the store, but the holder knows more.
	switch {
	case err != nil:
	case p.sandbox == "":
		workspace, _, isSnapshot := strings.Cut(name, "@")
		locate := func() error { return s.Manager.LocateWorkspace(r.Context(), workspace) }
		if slices.Contains(copyingOperations, op.OperationID) && !isSnapshot {
			err = s.atHolder(r.Context(), locate)
		} else {
			err = s.preferHolder(r.Context(), locate)
		}
	case op.OperationID == "get-sandbox" || op.OperationID == "list-ports":
		err = s.preferHolder(r.Context(), func() error { return s.Manager.Locate(r.Context(), name) })
	}
	if err != nil {
		s.translate(op.OperationID, err).write(w)
		return
	}
	next(ctx)
}

// atHolder runs do. If do finds that another daemon holds the request's sandbox, atHolder
// forwards the request, relays the reply, and returns errAnswered. If the sandbox has moved
// on by then, it runs do again.
func (s *server) atHolder(ctx context.Context, do func() error) error {
	c := callOf(ctx)
	var unreachable *unreachableError // the last holder that did not answer
	for range maxMoves {
		err := do()
		if wrong, ok := errors.AsType[*model.StateError](err); ok && c.forwardable != nil && wrong.Sandbox == c.forwardable.sandbox {
			c.setLabels(wrong.Labels)
		}
		holder, elsewhere := errors.AsType[*model.HeldElsewhereError](err)
		switch {
		case c.forwardable == nil:
			return err
		case c.forwardedHere && (elsewhere || s.refusedByDrain(c.forwardable.sandbox, err)):
			// A forwarded call is not forwarded further. The daemon that sent it gets errMoved
			// from forward, and looks for the holder again.
			c.misdirected()
			return errAnswered
		case !elsewhere:
			return err
		case unreachable != nil && unreachable.holder.Daemon == holder.Daemon:
			// The daemon that failed its greeting still holds the sandbox, so it has not just
			// released it and exited.
			return &unreachableError{holder, unreachable.cause}
		}
		if err := s.daemon.peers.greet(c.forwardable.r, holder); err != nil {
			unreachable = &unreachableError{holder, err}
		} else if err := s.daemon.peers.forward(c, holder); !errors.Is(err, errMoved) {
			return err
		}
	}
	return newProblem(client.CodeBusy, "the sandbox is changing hands, and no daemon has taken this call; try again")
}

// refusedByDrain reports whether a call has failed only because this daemon is drained, and the
// sandbox has left it. Another daemon can then do what this one will not.
func (s *server) refusedByDrain(name string, err error) bool {
	_, runsHere := s.Manager.RunsHere(name)
	return errors.Is(err, sandbox.ErrDraining) && !runsHere
}

// preferHolder is atHolder for a call that this daemon can answer too. It returns nil if the
// call is to be answered here: because nobody else holds it, or the holder cannot be reached.
func (s *server) preferHolder(ctx context.Context, locate func() error) error {
	err := s.atHolder(ctx, locate)
	if _, ok := errors.AsType[*unreachableError](err); ok {
		return nil
	}
	return err
}

// stepsAtHolder is atHolder for a call that takes several steps, as those of other sandboxes'
// protocols do. It asks for the holder before the first step, since a step may act on what only
// this daemon knows.
func (s *server) stepsAtHolder(ctx context.Context, name string, steps func() error) error {
	return s.atHolder(ctx, func() error {
		if err := s.Manager.Locate(ctx, name); err != nil {
			return err
		}
		return steps()
	})
}
