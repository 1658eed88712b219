package netmux

import (
	"bytes"
	"context"
	"io"
	"os"
	"sync"
	"time"

	"wsfs/internal/guest/proto"
)

// Conn is one connection. One goroutine may read while another writes, and any
// may close it.
type Conn struct {
	s      *Session
	id     uint32
	ctx    context.Context
	cancel context.CancelFunc

	// The rest is guarded by the session's mu.
	changed sync.Cond
	unread  bytes.Buffer
	owed    int // bytes read but not yet returned to the sender as credit
	credit  int
	refusal Refusal

	readDeadline time.Time

	accepted, gotEnd, gotClose, closeSent bool
}

// Context ends when either side has closed the connection, or its session has
// ended. There may still be data to read.
func (c *Conn) Context() context.Context { return c.ctx }

func (c *Conn) send(kind byte, body []byte) {
	s := c.s
	s.writing.Lock()
	defer s.writing.Unlock()
	s.mu.Lock()
	over := c.closeSent || s.ended
	if !over && kind == kindClose {
		// Free the connection only now. Otherwise a peer that never reads could keep opening
		// connections, and goroutines would pile up here.
		c.closeSent = true
		s.drop(c)
	}
	s.mu.Unlock()
	if !over {
		s.out = append(append(proto.AppendHeader(s.out[:0], c.id, 1+len(body)), kind), body...)
		s.out = proto.AppendTrailer(s.out, s.tag)
		s.write(s.out)
	}
}

func (c *Conn) wake() {
	c.s.mu.Lock()
	defer c.s.mu.Unlock()
	c.changed.Broadcast()
}

func (c *Conn) awaitAnswer(ctx context.Context) error {
	defer context.AfterFunc(ctx, c.wake)()
	c.s.mu.Lock()
	defer c.s.mu.Unlock()
	for ; !c.accepted; c.changed.Wait() {
		switch {
		case c.gotClose:
			return c.refusal
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case c.s.ended:
			return errBroken
		}
	}
	return nil
}

// Accept tells the side that opened the connection that it is accepted.
func (c *Conn) Accept() {
	c.s.mu.Lock()
	c.accepted = true
	c.s.mu.Unlock()
	c.send(kindAccept, nil)
}

// Refuse closes a connection that has not been accepted.
func (c *Conn) Refuse(why Refusal) {
	c.cancel()
	c.wake()
	c.send(kindClose, []byte{byte(why)})
}

// Close closes the connection. The peer's reader sees a reset, unless CloseWrite came first.
func (c *Conn) Close() error {
	c.Refuse(Failed)
	return nil
}

// CloseWrite ends the data, and leaves the other direction open.
func (c *Conn) CloseWrite() error {
	c.send(kindEnd, nil)
	return nil
}

// mustWait reports whether there is nothing to read yet. The caller holds the session's mu.
func (c *Conn) mustWait() bool { return c.unread.Len() == 0 && !c.gotEnd && c.ctx.Err() == nil }

// waitUntil waits for a change, unless a deadline other than zero has passed. The caller holds the session's mu.
func (c *Conn) waitUntil(deadline time.Time) (waited bool) {
	if !deadline.IsZero() {
		left := time.Until(deadline)
		if left <= 0 {
			return false
		}
		defer time.AfterFunc(left, c.wake).Stop()
	}
	c.changed.Wait()
	return true
}

// SetReadDeadline bounds the wait of a Read, also of one that is under way. Zero means no bound.
func (c *Conn) SetReadDeadline(deadline time.Time) error {
	c.s.mu.Lock()
	defer c.s.mu.Unlock()
	c.readDeadline = deadline
	c.changed.Broadcast()
	return nil
}

// Peek waits for the next byte, and leaves it to be read. It reports false if the data or ctx ends first.
func (c *Conn) Peek(ctx context.Context) (next byte, ok bool) {
	defer context.AfterFunc(ctx, c.wake)()
	c.s.mu.Lock()
	defer c.s.mu.Unlock()
	for c.mustWait() && ctx.Err() == nil {
		c.changed.Wait()
	}
	if c.unread.Len() == 0 {
		return 0, false
	}
	return c.unread.Bytes()[0], true
}

func (c *Conn) Read(p []byte) (int, error) {
	c.s.mu.Lock()
	for c.mustWait() {
		if !c.waitUntil(c.readDeadline) {
			c.s.mu.Unlock()
			return 0, os.ErrDeadlineExceeded
		}
	}
	n, err := c.unread.Read(p)
	if err != nil && !c.gotEnd {
		err = ErrReset
	}
	credit := 0
	c.owed += n
	if c.owed >= window/4 {
		credit, c.owed = c.owed, 0
	}
	c.s.mu.Unlock()
	if credit > 0 {
		c.send(kindCredit, le.AppendUint32(nil, uint32(credit)))
	}
	return n, err
}

func (c *Conn) Write(p []byte) (n int, err error) {
	for n < len(p) {
		c.s.mu.Lock()
		for c.credit == 0 && c.ctx.Err() == nil {
			c.changed.Wait()
		}
		size := min(len(p)-n, c.credit, maxData)
		c.credit -= size
		c.s.mu.Unlock()
		if c.ctx.Err() != nil {
			return n, ErrReset
		}
		c.send(kindData, p[n:n+size])
		n += size
	}
	return n, nil
}

// Socket is a TCP connection, as *net.TCPConn is.
type Socket interface {
	io.ReadWriteCloser
	CloseWrite() error
	SetLinger(seconds int) error
	SetReadDeadline(time.Time) error
	SetWriteDeadline(time.Time) error
}

// resetGrace is how long a socket has to accept the data that arrived before a reset.
const resetGrace = time.Second

// Splice copies data in both directions until both have ended or ctx ends, and then closes c and
// socket. A stream that was cut short ends in a reset, so that it cannot be mistaken for a complete
// one.
func (c *Conn) Splice(ctx context.Context, socket Socket) {
	defer socket.Close()
	defer c.Close()
	defer context.AfterFunc(ctx, func() { _, _ = socket.Close(), c.Close() })()
	defer context.AfterFunc(c.ctx, func() {
		_ = socket.SetReadDeadline(time.Now()) // nobody is left to receive more data
		c.s.mu.Lock()
		defer c.s.mu.Unlock()
		if !c.gotEnd {
			_ = socket.SetWriteDeadline(time.Now().Add(resetGrace))
		}
	})()
	_ = socket.SetLinger(0)

	var sending sync.WaitGroup
	defer sending.Wait()
	sending.Go(func() {
		if copyAndCloseWrite(c, socket) != nil {
			_ = c.Close()
		}
	})
	// If this fails, the other direction fails too, after passing on what the socket had already
	// received.
	if copyAndCloseWrite(socket, c) == nil {
		_ = socket.SetLinger(-1)
	}
}

func copyAndCloseWrite(to interface {
	io.Writer
	CloseWrite() error
}, from io.Reader,
) error {
	// The wrappers hide ReadFrom and WriteTo, which would allocate their own buffers.
	if _, err := io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, make([]byte, maxData)); err != nil {
		return err
	}
	return to.CloseWrite()
}
