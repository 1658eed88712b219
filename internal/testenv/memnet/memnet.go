// Package memnet has connections in memory, for tests inside a testing/synctest bubble.
// Unlike net.Pipe, a write never waits for the reader, so it may be made under a mutex.
package memnet

import (
	"bytes"
	"io"
	"net"
	"os"
	"sync"
	"time"
)

// queue is one direction of a connection.
type queue struct {
	mu       sync.Mutex // guards the fields below
	changed  sync.Cond
	data     bytes.Buffer
	ended    bool // the writer has closed
	dropped  bool // the reader has closed
	deadline time.Time
}

func newQueue() *queue {
	q := &queue{}
	q.changed.L = &q.mu
	return q
}

// update changes the queue, and wakes its reader.
func (q *queue) update(change func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	change()
	q.changed.Broadcast()
}

type conn struct{ in, out *queue }

// Pipe returns the two ends of a connection.
func Pipe() (net.Conn, net.Conn) {
	a, b := newQueue(), newQueue()
	return conn{in: a, out: b}, conn{in: b, out: a}
}

func (c conn) Read(b []byte) (int, error) {
	q := c.in
	q.mu.Lock()
	defer q.mu.Unlock()
	for {
		switch {
		case q.dropped:
			return 0, net.ErrClosed
		case !q.deadline.IsZero() && !time.Now().Before(q.deadline):
			return 0, os.ErrDeadlineExceeded
		case q.data.Len() > 0:
			return q.data.Read(b)
		case q.ended:
			return 0, io.EOF
		case q.deadline.IsZero():
			q.changed.Wait()
		default:
			timer := time.AfterFunc(time.Until(q.deadline), func() { q.update(func() {}) })
			q.changed.Wait()
			timer.Stop()
		}
	}
}

func (c conn) Write(b []byte) (n int, err error) {
	c.out.update(func() {
		if c.out.ended || c.out.dropped {
			err = io.ErrClosedPipe
			return
		}
		n, err = c.out.data.Write(b)
	})
	return n, err
}

// CloseWrite lets the other end read io.EOF, after what was written.
func (c conn) CloseWrite() error {
	c.out.update(func() { c.out.ended = true })
	return nil
}

func (c conn) Close() error {
	c.in.update(func() { c.in.dropped = true })
	return c.CloseWrite()
}

func (c conn) SetReadDeadline(t time.Time) error {
	c.in.update(func() { c.in.deadline = t })
	return nil
}

func (c conn) SetDeadline(t time.Time) error  { return c.SetReadDeadline(t) }
func (conn) SetWriteDeadline(time.Time) error { return nil }
func (conn) LocalAddr() net.Addr              { return loopback }
func (conn) RemoteAddr() net.Addr             { return loopback }

var loopback = &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}
