package netmux

import (
	"bytes"
	"context"
	"io"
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
	news    sync.Cond
	unread  bytes.Buffer
	owed    int // read, and not yet given back as credit
	credit  int
	refusal Refusal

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
		// No sooner, or a side that never reads could have goroutines pile up here.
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
	c.news.Broadcast()
}

func (c *Conn) awaitAnswer(ctx context.Context) error {
	defer context.AfterFunc(ctx, c.wake)()
	c.s.mu.Lock()
	defer c.s.mu.Unlock()
	for ; !c.accepted; c.news.Wait() {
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

// Accept answers the side that opened the connection.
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

// Close is a reset for the other side's reader, unless CloseWrite came first.
func (c *Conn) Close() error {
	c.Refuse(Failed)
	return nil
}

// CloseWrite ends the data, and leaves the other direction open.
func (c *Conn) CloseWrite() error {
	c.send(kindEnd, nil)
	return nil
}

func (c *Conn) Read(p []byte) (int, error) {
	c.s.mu.Lock()
	for c.unread.Len() == 0 && !c.gotEnd && c.ctx.Err() == nil {
		c.news.Wait()
	}
	n, err := c.unread.Read(p)
	if err != nil && !c.gotEnd {
		err = ErrReset
	}
	credit := 0
	if c.owed += n; c.owed >= window/4 {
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
			c.news.Wait()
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

// resetGrace is how long a socket has to take the data that came before a reset.
const resetGrace = time.Second

// Splice copies both ways until both have ended, or ctx has, and closes the two.
// Data that was cut short ends in a reset, so that it never passes for whole.
func (c *Conn) Splice(ctx context.Context, socket Socket) {
	defer socket.Close()
	defer c.Close()
	defer context.AfterFunc(ctx, func() { _, _ = socket.Close(), c.Close() })()
	defer context.AfterFunc(c.ctx, func() {
		_ = socket.SetReadDeadline(time.Now()) // there is nobody to pass more to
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
		if pour(c, socket) != nil {
			_ = c.Close()
		}
	})
	// After a failure the other direction fails too, once it has passed on what
	// the socket had received.
	if pour(socket, c) == nil {
		_ = socket.SetLinger(-1)
	}
}

func pour(to interface {
	io.Writer
	CloseWrite() error
}, from io.Reader,
) error {
	// The wrappers hide ReadFrom and WriteTo, which would bring buffers of their own.
	if _, err := io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, make([]byte, maxData)); err != nil {
		return err
	}
	return to.CloseWrite()
}
