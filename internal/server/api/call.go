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
	"wsfs/sandbox"
	"wsfs/sandbox/policy"
)

// call is the state of one request, and the writer of its reply. It writes the audit entry as
// soon as the outcome is known, because a stream may last for longer than the daemon does.
type call struct {
	http.ResponseWriter
	record func(audit.Entry)
	entry  audit.Entry
	status int

	// labels returns the sandbox's labels, for an entry whose handler has not set them.
	labels func() map[string]string

	forwardable *forwardable // nil unless it is about one sandbox or workspace

	tokenKey policy.TokenKey // the caller's

	operator      bool // the caller is one
	forwardedHere bool // by another daemon
	audited       bool // the entry is written, or is another daemon's to write
	answered      bool // the reply is complete; see errAnswered
}

type callKey struct{}

func callOf(ctx context.Context) *call { return ctx.Value(callKey{}).(*call) }

// entryOf returns the audit entry of a request, for its handler to add to before
// it replies.
func entryOf(ctx context.Context) *audit.Entry { return &callOf(ctx).entry }

// describeCall notes what a route's path and query say of a request.
func describeCall(ctx huma.Context, next func(huma.Context)) {
	op, e := ctx.Operation(), entryOf(ctx.Context())
	e.Action = op.OperationID
	for _, target := range []string{ctx.Param("job"), ctx.Param("port"), ctx.Param("checkpoint"), ctx.Query("path"), ctx.Query("url")} {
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
func (c *call) Unwrap() http.ResponseWriter { return c.ResponseWriter }

func (c *call) WriteHeader(status int) {
	if c.answered {
		return
	}
	c.status = status
	if status < http.StatusBadRequest {
		c.finish()
	} else {
		c.Header().Del(dispositionHeader) // an error is not the file
	}
	if strings.HasSuffix(c.Header().Get("Content-Type"), "json") && !isStream(c.Header()) {
		// Streams set their own deadlines. The server resets this one for the connection's next request.
		_ = http.NewResponseController(c.ResponseWriter).SetWriteDeadline(time.Now().Add(stallLimit))
	}
	c.ResponseWriter.WriteHeader(status)
}

func (c *call) Write(b []byte) (int, error) {
	if c.answered {
		return len(b), nil
	}
	var failure client.Error
	if !c.audited && c.status >= http.StatusBadRequest && c.entry.Code == "" && json.Unmarshal(b, &failure) == nil {
		c.entry.Code, c.entry.Reason = string(failure.Code), failure.Message
	}
	c.finish()
	return c.ResponseWriter.Write(b)
}

func (c *call) finish() {
	if c.audited {
		return
	}
	c.audited = true
	switch {
	case c.status >= http.StatusBadRequest || c.entry.Code != "": // a stream of E2B's fails with the status 200
		if c.entry.Code == "" && c.status == http.StatusForbidden {
			c.entry.Code = string(client.CodeForbidden) // a WebSocket's handshake is refused in plain text
		}
		c.entry.Outcome = audit.OutcomeOf(errcode.Code(c.entry.Code))
	case c.entry.Action == "health" || c.entry.Action == "e2b-health" || c.entry.Action == "metrics":
		return
	default:
		c.entry.Outcome = audit.OK
	}
	if c.entry.Labels == nil && c.labels != nil {
		c.entry.Labels = c.labels()
	}
	c.record(c.entry)
}

// labelsTimeout is how long a reply waits for the labels of its audit entry.
const labelsTimeout = 2 * time.Second

// findLabels sees to it that the audit entry gets a sandbox's labels. It reads the record only
// if the sandbox does not run here, and the call has not come across them.
func (c *call) findLabels(m *sandbox.Manager, name string) {
	if labels, ok := m.RunsHere(name); ok {
		c.setLabels(labels) // now, since the call may pause or remove it
		return
	}
	c.labels = func() map[string]string {
		if labels, ok := m.RunsHere(name); ok {
			return labels
		}
		// The caller may have hung up, and the store may be why the call has failed.
		ctx, cancel := context.WithTimeout(context.Background(), labelsTimeout)
		defer cancel()
		described, _ := m.Get(ctx, name)
		return described.Labels
	}
}

func (c *call) setLabels(labels map[string]string) {
	c.labels = func() map[string]string { return labels }
}

// misdirected tells the daemon that forwarded a call to look for the holder again. That daemon
// writes the audit entry, if there is to be one.
func (c *call) misdirected() {
	c.audited = true
	c.Header().Set("Connection", "close") // or the sender would still send its upload
	(&problem{Status: http.StatusMisdirectedRequest, Code: client.CodeBusy, Message: "the call is not for this daemon"}).write(c)
	c.answered = true
}
