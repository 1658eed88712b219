package link

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
	"unicode"

	"wsfs/internal/guest/proto"
)

// ErrClosed reports a call on a Client that was closed.
var ErrClosed = errors.New("the guest channel is closed")

// maxErrorText bounds an error message from the guest.
const maxErrorText = 1024

// Client makes calls to a VM's agent. It is safe for concurrent use. If the session breaks during a
// call, the call is repeated in the next session, until its context ends.
type Client struct {
	stop context.CancelCauseFunc
	done chan struct{}
	err  error // why done was closed

	mu      sync.Mutex    // guards the fields below
	current *callSession  // nil between sessions
	changed chan struct{} // closed and replaced when current changes
	lastID  uint32
}

type callSession struct {
	outbox  chan []byte            // frames for the writer
	ended   chan struct{}          // closed when no more replies will come
	pending map[uint32]chan []byte // guarded by Client.mu
	tag     uint64
}

// NewClient starts connecting to the control stream, which need not be up yet.
func NewClient(dial DialFunc) *Client {
	ctx, stop := context.WithCancelCause(context.Background())
	c := &Client{stop: stop, done: make(chan struct{}), changed: make(chan struct{})}
	go func() {
		c.err = keepConnected(ctx, dial, c.serve)
		close(c.done)
	}()
	return c
}

// Close disconnects. Calls in progress, and all later ones, fail with ErrClosed.
func (c *Client) Close() {
	c.stop(ErrClosed)
	<-c.done
}

func (c *Client) setSession(s *callSession) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.current = s
	close(c.changed)
	c.changed = make(chan struct{})
}

func (c *Client) serve(s *session) {
	cs := &callSession{outbox: make(chan []byte), ended: make(chan struct{}), pending: map[uint32]chan []byte{}, tag: s.tag}
	var writer sync.WaitGroup
	writer.Go(func() {
		for {
			select {
			case frame := <-cs.outbox:
				s.write(frame)
			case <-cs.ended:
				return
			}
		}
	})
	c.setSession(cs)
	for {
		frame, err := s.next()
		if err != nil {
			break
		}
		c.mu.Lock()
		reply := cs.pending[frame.ID]
		delete(cs.pending, frame.ID)
		c.mu.Unlock()
		if reply != nil {
			reply <- bytes.Clone(frame.Payload)
		}
	}
	c.setSession(nil)
	close(cs.ended)
	_ = s.conn.Close()
	writer.Wait()
}

// exchange returns the reply to one request.
func (c *Client) exchange(ctx context.Context, request []byte) ([]byte, error) {
	for {
		c.mu.Lock()
		s, changed := c.current, c.changed
		c.mu.Unlock()
		if s != nil {
			if reply, ok := c.attempt(ctx, s, request); ok {
				return reply, nil
			}
		}
		select {
		case <-changed:
		case <-c.done:
			return nil, c.err
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (c *Client) attempt(ctx context.Context, s *callSession, request []byte) ([]byte, bool) {
	reply := make(chan []byte, 1)
	c.mu.Lock()
	c.lastID++
	id := c.lastID
	s.pending[id] = reply
	c.mu.Unlock()
	defer func() {
		c.mu.Lock()
		delete(s.pending, id)
		c.mu.Unlock()
	}()
	frame := proto.AppendFrame(nil, s.tag, id, request)
	for outbox := s.outbox; ; outbox = nil {
		select {
		case outbox <- frame:
		case payload := <-reply:
			return payload, true
		case <-s.ended:
			return nil, false
		case <-ctx.Done():
			return nil, false
		}
	}
}

// call runs op, decodes the reply into result unless that is nil, and returns the reply's binary
// data. An error from the agent is a *proto.Error.
func (c *Client) call(ctx context.Context, op proto.Op, args any, data []byte, result any) ([]byte, error) {
	body, err := json.Marshal(args)
	if err != nil {
		return nil, err
	}
	request, err := proto.Message{Op: op, Body: body}.Encode(data)
	if err != nil {
		return nil, err
	}
	payload, err := c.exchange(ctx, request)
	if err != nil {
		return nil, fmt.Errorf("guest call %s: %w", op, err)
	}
	return decodeReply(payload, result)
}

func decodeReply(payload []byte, result any) ([]byte, error) {
	m, data, err := proto.DecodeMessage(payload)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errBadReply, err)
	}
	if m.Error != nil {
		return nil, &proto.Error{Code: Printable(m.Error.Code, 64), Message: Printable(m.Error.Message, maxErrorText)}
	}
	if result != nil && json.Unmarshal(m.Body, result) != nil {
		return nil, errBadReply
	}
	return data, nil
}

var errBadReply = errors.New("the sandbox's agent sent a malformed reply")

// Printable truncates text from a guest to about limit bytes, and replaces line breaks and control
// characters with spaces.
func Printable(text string, limit int) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, strings.ToValidUTF8(text[:min(len(text), limit)], ""))
}
