package api

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"
	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
)

// A terminal's peer is pinged every pingEvery, and dropped when it has not
// answered that, or taken a message, within peerPatience.
const pingEvery, peerPatience = 20 * time.Second, time.Minute

type terminalInput struct {
	NamedJob
	Offset int64 `query:"offset" minimum:"0" maximum:"9007199254740991" doc:"Where in its output to begin"`
}

func (s *server) terminalRoutes() {
	const job = "/sandboxes/{name}/jobs/{job}"
	type resizeInput struct {
		NamedJob
		Rows int `query:"rows" required:"true"`
		Cols int `query:"cols" required:"true"`
	}
	action(s, operation("resize-job", http.MethodPost, job+"/resize", "Change the size of a job's terminal"),
		func(ctx context.Context, in *resizeInput) error {
			return s.Manager.Jobs(in.Name).Resize(ctx, in.Job, model.TerminalSize{Rows: in.Rows, Cols: in.Cols})
		})

	op := operation("attach-terminal", http.MethodGet, job+"/terminal", "Use a job's terminal over a WebSocket")
	op.Description = `Binary messages are keys and output. The caller's text messages are {"resize": {"rows": R, "cols": C}} and {"signal": N}; ` +
		"any other ends the socket with an error. A daemon without keys refuses a handshake that has an Origin, unless it has a ticket."
	op.DefaultStatus = http.StatusSwitchingProtocols
	op.Responses = map[string]*huma.Response{"101": {Description: "The WebSocket"}, "default": s.errorReply()}
	register(s, op, func(ctx context.Context, in *terminalInput) (*huma.StreamResponse, error) {
		return &huma.StreamResponse{Body: func(hctx huma.Context) {
			r, w := humago.Unwrap(hctx)
			if !strings.EqualFold(r.Header.Get("Upgrade"), "websocket") {
				refuse(w, client.CodeInvalid, "this route is a WebSocket; over plain HTTP, use the job's read, stdin and resize")
				return
			}
			(&terminal{s: s, terminalInput: *in}).serve(ctx, w, r)
		}}, nil
	})
}

// terminal joins one WebSocket to a job.
type terminal struct {
	terminalInput
	s      *server
	conn   *websocket.Conn // nil until the job is found
	typing atomic.Bool     // input waits for the job, so no pong is being read
}

func (t *terminal) jobs() sandbox.Jobs { return t.s.Manager.Jobs(t.Name) }

var errNoUpgrade = errors.New("the WebSocket's handshake failed")

func (t *terminal) serve(ctx context.Context, w http.ResponseWriter, r *http.Request) {
	// The socket outlives the job's stream, to say how that ended.
	socket, hangUp := context.WithCancel(context.WithoutCancel(ctx))
	ctx, end := context.WithCancelCause(ctx)
	var helpers sync.WaitGroup
	defer helpers.Wait()
	defer hangUp()
	defer end(nil)

	emit := func(e model.Event) (err error) {
		if t.conn == nil {
			if t.conn, err = websocket.Accept(w, r, nil); err != nil {
				return errNoUpgrade
			}
			t.conn.SetReadLimit(client.MaxTerminalMessage)
			helpers.Go(func() { end(t.receive(ctx, socket)) })
			helpers.Go(func() { end(t.keepAlive(socket)) })
		}
		if err := t.send(socket, toEvent(e)); err != nil {
			end(errPeerGone)
		}
		return context.Cause(ctx)
	}
	err := t.s.atHolder(ctx, func() error { return t.jobs().AttachTerminal(ctx, t.Job, t.Offset, emit) })
	if t.conn == nil {
		if !errors.Is(err, errNoUpgrade) && ctx.Err() == nil { // Accept has replied
			t.s.translate("attach-terminal", err).write(w)
		}
		return
	}
	if errors.Is(err, errPeerGone) || errors.Is(err, context.Canceled) {
		_ = t.conn.CloseNow()
		return
	}
	if err != nil {
		_ = t.send(socket, client.Event{Error: (*client.Error)(t.s.translate("attach-terminal", err))})
	}
	end(nil)
	_ = t.conn.Close(websocket.StatusNormalClosure, "")
}

var errPeerGone = errors.New("the terminal's peer has gone")

// send writes output as a binary message, and all else as an event in a text one.
func (t *terminal) send(ctx context.Context, e client.Event) error {
	ctx, cancel := context.WithTimeout(ctx, peerPatience)
	defer cancel()
	if len(e.Data) == 0 {
		return wsjson.Write(ctx, t.conn, e)
	}
	if e.Offset != t.Offset {
		if err := wsjson.Write(ctx, t.conn, client.Event{Stream: e.Stream, Offset: e.Offset}); err != nil {
			return err
		}
	}
	t.Offset = e.Offset + int64(len(e.Data))
	return t.conn.Write(ctx, websocket.MessageBinary, e.Data)
}

// receive acts on the peer's messages, in order.
func (t *terminal) receive(ctx, socket context.Context) error {
	for {
		kind, data, err := t.conn.Read(socket)
		if err != nil {
			return errPeerGone
		}
		t.typing.Store(true)
		if kind == websocket.MessageBinary {
			err = t.jobs().WriteStdin(ctx, t.Job, bytes.NewReader(data), false)
		} else {
			err = t.control(ctx, data)
		}
		t.typing.Store(false)
		// If the job has ended, its output stream will say so.
		if err != nil && errcode.Of(err) != errcode.StdinClosed {
			return errcode.Opaque(err) // if the sandbox has moved, an open socket cannot be forwarded
		}
	}
}

func (t *terminal) control(ctx context.Context, message []byte) error {
	var c client.TerminalControl
	switch err := json.Unmarshal(message, &c); {
	case err == nil && c.Resize != nil && c.Signal == 0:
		return t.jobs().Resize(ctx, t.Job, model.TerminalSize(*c.Resize))
	case err == nil && c.Resize == nil && c.Signal >= 1 && c.Signal <= 64:
		return t.jobs().Signal(ctx, t.Job, c.Signal)
	}
	return newProblem(client.CodeInvalid, `a text message is {"resize": {"rows": R, "cols": C}} or {"signal": N}; send keys as binary messages`)
}

func (t *terminal) keepAlive(socket context.Context) error {
	for ticks := time.Tick(pingEvery); ; {
		select {
		case <-socket.Done():
			return errPeerGone
		case <-ticks:
		}
		ctx, cancel := context.WithTimeout(socket, peerPatience)
		err := t.conn.Ping(ctx)
		cancel()
		if err != nil && (!t.typing.Load() || !errors.Is(err, context.DeadlineExceeded)) {
			return errPeerGone
		}
	}
}
