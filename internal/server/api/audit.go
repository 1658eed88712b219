package api

import (
	"context"
	"encoding/json"
	"net/http"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"wsfs/client"
	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
)

// recorder writes a request's audit entry as soon as its outcome is known: a
// stream may last for longer than the daemon does.
type recorder struct {
	http.ResponseWriter
	record func(audit.Entry)
	entry  audit.Entry
	status int
	done   bool // the entry is written, or is another daemon's to write

	operator bool // the caller is one
	relayed  bool // another daemon has forwarded the request
}

type recorderKey struct{}

func recorderOf(ctx context.Context) *recorder { return ctx.Value(recorderKey{}).(*recorder) }

// entryOf returns the audit entry of a request, for its handler to add to before
// it replies.
func entryOf(ctx context.Context) *audit.Entry { return &recorderOf(ctx).entry }

// describeCall notes what a route's path and query say of a request.
func describeCall(ctx huma.Context, next func(huma.Context)) {
	op, e := ctx.Operation(), entryOf(ctx.Context())
	e.Action = op.OperationID
	for _, target := range []string{ctx.Param("job"), ctx.Param("port"), ctx.Query("path"), ctx.Query("url")} {
		// A URL with keys in it is refused, and must not be kept.
		if target != "" && (!strings.Contains(target, "://") || !strings.Contains(target, "@")) {
			e.Target = target
		}
	}
	if name := ctx.Param("name"); strings.HasPrefix(op.Path, "/v1/sandboxes/") {
		e.Sandbox = name
	} else {
		e.Workspace = name
	}
	next(ctx)
}

// Unwrap is for http.ResponseController.
func (r *recorder) Unwrap() http.ResponseWriter { return r.ResponseWriter }

func (r *recorder) WriteHeader(status int) {
	if r.status = status; status < http.StatusBadRequest {
		r.finish()
	}
	if strings.HasSuffix(r.Header().Get("Content-Type"), "json") && r.Header().Get("Content-Type") != eventsType {
		// Streams see to their own deadlines. A connection that is kept gets a new one.
		_ = http.NewResponseController(r.ResponseWriter).SetWriteDeadline(time.Now().Add(stallLimit))
	}
	r.ResponseWriter.WriteHeader(status)
}

func (r *recorder) Write(b []byte) (int, error) {
	var failure client.Error
	if !r.done && r.status >= http.StatusBadRequest && r.entry.Code == "" && json.Unmarshal(b, &failure) == nil {
		r.entry.Code, r.entry.Reason = string(failure.Code), failure.Message
	}
	r.finish()
	return r.ResponseWriter.Write(b)
}

func (r *recorder) finish() {
	if r.done {
		return
	}
	switch r.done = true; {
	case r.status >= http.StatusBadRequest:
		if r.entry.Code == "" && r.status == http.StatusForbidden {
			r.entry.Code = string(client.CodeForbidden) // a WebSocket's handshake is refused in plain text
		}
		r.entry.Outcome = audit.OutcomeOf(errcode.Code(r.entry.Code))
	case r.entry.Action == "health" || r.entry.Action == "metrics":
		return
	default:
		r.entry.Outcome = audit.OK
	}
	r.record(r.entry)
}
