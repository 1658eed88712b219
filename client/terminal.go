package client

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"
)

// MaxTerminalMessage bounds a message on a terminal's WebSocket, either way.
const MaxTerminalMessage = 128 << 10

// TerminalSize is a terminal's size in characters.
type TerminalSize struct {
	Rows int `json:"rows,omitempty" doc:"24 by default"`
	Cols int `json:"cols,omitempty" doc:"80 by default"`
}

// TerminalControl is a text message to a terminal's WebSocket.
type TerminalControl struct {
	Resize *TerminalSize `json:"resize,omitempty"`
	Signal int           `json:"signal,omitempty"`
}

// Resize changes the size of a job's terminal.
func (c *Client) Resize(ctx context.Context, sandbox, job string, size TerminalSize) error {
	query := fmt.Sprintf("?rows=%d&cols=%d", size.Rows, size.Cols)
	return c.do(ctx, http.MethodPost, route("sandboxes", sandbox, "jobs", job, "resize")+query, nil)
}

// AttachTerminal is Attach for a job with a terminal, over one WebSocket. It resizes the terminal
// to each size received from sizes. If reading Stdin fails, it returns that error and leaves the
// job running. The end of Stdin has no effect.
func (c *Client) AttachTerminal(ctx context.Context, sandbox, id string, s Streams, sizes <-chan TerminalSize) (job Job, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	conn, err := c.dialSocket(ctx, route("sandboxes", sandbox, "jobs", id, "terminal"))
	if err != nil {
		return job, disconnected(ctx, err)
	}
	defer func() { _ = conn.CloseNow() }()
	conn.SetReadLimit(MaxTerminalMessage)
	// Write errors are ignored, because the read below fails too.
	go func() {
		for {
			select {
			case size := <-sizes:
				_ = wsjson.Write(ctx, conn, TerminalControl{Resize: &size})
			case <-ctx.Done():
				return
			}
		}
	}()
	for offsets := map[string]int64{}; ; {
		kind, data, err := conn.Read(ctx)
		e := Event{Stream: "stdout", Offset: offsets["stdout"], Data: data}
		if err == nil && kind == websocket.MessageText {
			e = Event{}
			err = json.Unmarshal(data, &e)
		}
		if err != nil {
			return job, disconnected(ctx, err)
		}
		done, err := s.handle(e, &job, offsets, func(string) { cancel(sendKeys(ctx, conn, s.Stdin)) })
		if done {
			return job, err
		}
	}
}

// sendKeys returns when reading keys fails, or ctx ends.
func sendKeys(ctx context.Context, conn *websocket.Conn, keys io.Reader) error {
	for buf := make([]byte, 32<<10); ; {
		n, err := keys.Read(buf)
		if n > 0 && conn.Write(ctx, websocket.MessageBinary, buf[:n]) != nil || errors.Is(err, io.EOF) {
			<-ctx.Done()
			return nil
		} else if err != nil {
			return err
		}
	}
}

func (c *Client) dialSocket(ctx context.Context, path string) (*websocket.Conn, error) {
	header := http.Header{}
	if c.key != "" {
		header.Set("Authorization", "Bearer "+c.key)
	}
	conn, reply, err := websocket.Dial(ctx, c.base+path, &websocket.DialOptions{HTTPClient: c.http, HTTPHeader: header})
	if err != nil && reply != nil && reply.Body != nil {
		defer reply.Body.Close()
		if refusal := new(Error); json.NewDecoder(reply.Body).Decode(refusal) == nil && refusal.Code != "" {
			return nil, refusal
		}
	}
	return conn, err
}
