package api

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"os"
	"reflect"
	"strings"
	"sync"
	"time"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"wsfs/client"
	"wsfs/internal/server/e2b"
	"wsfs/sandbox/model"
)

const (
	binaryType = "application/octet-stream"
	eventsType = "application/x-ndjson"
	jsonType   = "application/json"

	// arrayBuffer is how much of a streamed array is sent at a time.
	arrayBuffer = 64 << 10

	// stallLimit ends a transfer of an archive or a file that the caller has
	// stopped moving, since it holds a lease or a pin.
	stallLimit = 2 * time.Minute
)

// isStream reports whether a reply is a series of events, whose reader may stall for as long as it likes.
func isStream(h http.Header) bool {
	kind := h.Get("Content-Type")
	return kind == eventsType || kind == e2b.ConnectStreamType
}

func binaryContent() map[string]*huma.MediaType {
	return map[string]*huma.MediaType{binaryType: {Schema: &huma.Schema{Type: "string", Format: "binary"}}}
}

// takesBytes describes an operation whose input embeds Upload.
func takesBytes(op huma.Operation) huma.Operation {
	op.RequestBody = &huma.RequestBody{Content: binaryContent()}
	return op
}

// Upload gives a handler the request's body as a stream.
type Upload struct {
	body io.Reader
	conn *http.ResponseController
}

// Resolve implements huma.Resolver.
func (u *Upload) Resolve(ctx huma.Context) []error {
	r, w := humago.Unwrap(ctx)
	u.body, u.conn = r.Body, http.NewResponseController(w)
	return nil
}

// uploadBody is a body that may not stall, and that a goroutine which reads
// ahead cannot touch once its handler has returned.
type uploadBody struct {
	upload   *Upload
	mu       sync.Mutex
	finished bool
}

func (u *Upload) reader() *uploadBody { return &uploadBody{upload: u} }

func (u *uploadBody) Read(b []byte) (int, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.finished {
		return 0, http.ErrBodyReadAfterClose
	}
	return readMoving(u.upload.conn, u.upload.body, b)
}

// readMoving reads from a request's body, unless that stalls.
func readMoving(conn *http.ResponseController, body io.Reader, b []byte) (int, error) {
	if err := conn.SetReadDeadline(time.Now().Add(stallLimit)); err != nil {
		return 0, err
	}
	n, err := body.Read(b)
	if errors.Is(err, io.EOF) {
		_ = conn.SetReadDeadline(time.Time{}) // the work that follows may take longer
	}
	return n, err
}

func (u *uploadBody) finish() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.finished = true
}

// download is a streamed reply. Until its first byte, a failure is an ordinary
// error reply.
type download struct {
	w       http.ResponseWriter
	kind    string
	patient bool // the reader may stall for as long as it likes
	begun   bool
}

func (d *download) Write(b []byte) (int, error) {
	if !d.begun {
		d.begun = true
		d.w.Header().Set("Content-Type", d.kind)
	}
	conn := http.NewResponseController(d.w)
	if !d.patient {
		if err := conn.SetWriteDeadline(time.Now().Add(stallLimit)); err != nil {
			return 0, err
		}
	}
	n, err := d.w.Write(b)
	if err == nil {
		err = conn.Flush()
	}
	return n, err
}

// byteStream adds an operation whose reply is bytes.
func byteStream[In any](s *server, op huma.Operation, handle func(context.Context, *In, *download) error) {
	op.Responses = map[string]*huma.Response{"200": {Description: "The bytes", Content: binaryContent()}, "default": s.errorReply()}
	registerDownload(s, op, binaryType, handle)
}

// arrayStream adds an operation whose reply is a JSON array of any length. The array is closed
// only if the handler succeeds.
func arrayStream[In, Item any](s *server, op huma.Operation, handle func(context.Context, *In, func(Item) error) error) {
	array := map[string]*huma.MediaType{jsonType: {Schema: s.schema(reflect.TypeFor[[]Item]())}}
	op.Responses = map[string]*huma.Response{"200": {Description: "OK", Content: array}, "default": s.errorReply()}
	registerDownload(s, op, jsonType, func(ctx context.Context, in *In, reply *download) error {
		out, before := bufio.NewWriterSize(reply, arrayBuffer), "["
		items := json.NewEncoder(out)
		items.SetEscapeHTML(false)
		err := handle(ctx, in, func(item Item) error {
			_, _ = out.WriteString(before) // the next write repeats any error
			before = ","
			return items.Encode(item)
		})
		if err != nil {
			return err
		}
		_, _ = out.WriteString(strings.TrimSuffix(before, ",") + "]\n") // and so does Flush
		return out.Flush()
	})
}

// registerDownload adds an operation whose reply is streamed. A failure after its first byte
// breaks the connection, so that no caller takes a part for the whole.
func registerDownload[In any](s *server, op huma.Operation, kind string, handle func(context.Context, *In, *download) error) {
	register(s, op, func(ctx context.Context, in *In) (*huma.StreamResponse, error) {
		return &huma.StreamResponse{Body: func(hctx huma.Context) {
			_, w := humago.Unwrap(hctx)
			out := &download{w: w, kind: kind}
			err := s.atHolder(ctx, func() error { return handle(ctx, in, out) })
			if err != nil && !out.begun {
				s.translate(op.OperationID, err).write(w)
			} else if err != nil {
				if ctx.Err() == nil || errors.Is(err, os.ErrDeadlineExceeded) { // a caller may hang up once it has enough
					s.log.Warn("a download was cut short", "operation", op.OperationID, "error", err)
				}
				panic(http.ErrAbortHandler)
			}
		}}, nil
	})
}

// eventStream adds an operation whose reply is a job's events.
func eventStream[In any](s *server, op huma.Operation, handle func(context.Context, *In, func(model.Event) error) error) {
	lineStream(s, op, true, func(ctx context.Context, in *In, send func(client.Event) error) error {
		return handle(ctx, in, func(e model.Event) error { return send(toEvent(e)) })
	})
}

// lineStream adds an operation whose reply is events, one to a line. A failure after the first of
// them is the last, with only the member "error". patient is as for a download.
func lineStream[In, Event any](s *server, op huma.Operation, patient bool, handle func(context.Context, *In, func(Event) error) error) {
	events := map[string]*huma.MediaType{eventsType: {Schema: s.schema(reflect.TypeFor[Event]())}}
	op.Responses = map[string]*huma.Response{"200": {Description: "One event to a line", Content: events}, "default": s.errorReply()}
	register(s, op, func(ctx context.Context, in *In) (*huma.StreamResponse, error) {
		return &huma.StreamResponse{Body: func(hctx huma.Context) {
			_, w := humago.Unwrap(hctx)
			out := &download{w: w, kind: eventsType, patient: patient}
			lines := json.NewEncoder(out)
			err := s.atHolder(ctx, func() error {
				return handle(ctx, in, func(e Event) error { return lines.Encode(e) })
			})
			switch {
			case err == nil && !out.begun:
				w.Header().Set("Content-Type", eventsType)
			case err == nil || ctx.Err() != nil:
			case !out.begun:
				s.translate(op.OperationID, err).write(w)
			default:
				_ = lines.Encode(client.Event{Error: (*client.Error)(s.translate(op.OperationID, err))})
			}
		}}, nil
	})
}

func (s *server) schema(t reflect.Type) *huma.Schema {
	return s.api.OpenAPI().Components.Schemas.Schema(t, true, "")
}

func (s *server) errorReply() *huma.Response {
	content := map[string]*huma.MediaType{jsonType: {Schema: s.schema(reflect.TypeFor[problem]())}}
	return &huma.Response{Description: "Error", Content: content}
}
