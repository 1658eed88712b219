// Package tunnel carries a stream of bytes over a WebSocket, with the endings that TCP has.
//
// Binary messages are the data, and may be empty. The text message "end" ends the sender's data, and
// leaves the other direction open. A socket that closes before that was reset.
package tunnel

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"
)

const (
	endMessage = "end"

	// pieceSize bounds a message that is sent, and is the buffer of each direction.
	pieceSize = 64 << 10

	// closeLimit is how long Close waits to send the end of the data.
	closeLimit = 5 * time.Second
)

// ErrReset reports that a stream broke off before its end.
var ErrReset = errors.New("the connection was reset")

// Conn is one end of a tunnel. A write that passes its deadline breaks it.
type Conn struct {
	net.Conn // for writing
	socket   *websocket.Conn

	received net.Conn // a pipe, which gives reads their deadlines
	gotEnd   atomic.Bool

	writing sync.Mutex // orders messages, and guards sentEnd
	sentEnd bool

	life    context.Context
	end     context.CancelFunc
	helpers sync.WaitGroup
}

// New takes over a WebSocket.
func New(socket *websocket.Conn) *Conn {
	c := &Conn{socket: socket, Conn: websocket.NetConn(context.Background(), socket, websocket.MessageBinary)}
	c.life, c.end = context.WithCancel(context.Background())
	var sink net.Conn
	c.received, sink = net.Pipe()
	c.helpers.Go(func() {
		defer sink.Close()
		defer c.end()
		for buf := make([]byte, pieceSize); c.receive(sink, buf) == nil; {
		}
	})
	return c
}

// receive passes one message on to sink.
func (c *Conn) receive(sink net.Conn, buf []byte) error {
	kind, message, err := c.socket.Reader(context.Background())
	if err != nil {
		return err
	} else if kind == websocket.MessageBinary {
		_, err = io.CopyBuffer(sink, message, buf)
		return err
	}
	if text, err := io.ReadAll(io.LimitReader(message, int64(len(endMessage))+1)); err != nil || string(text) != endMessage {
		return ErrReset
	}
	c.gotEnd.Store(true)
	return sink.Close()
}

// KeepAlive sends an empty message at each interval, until the end of the data. That keeps proxies
// from closing a quiet tunnel. Unlike a ping, it does not need a peer that is reading.
func (c *Conn) KeepAlive(interval time.Duration) {
	c.helpers.Go(func() {
		for ticks := time.Tick(interval); ; {
			select {
			case <-c.life.Done():
				return
			case <-ticks:
			}
			if err := c.send(nil); errors.Is(err, errEnded) {
				return
			} else if err != nil {
				c.end()
			}
		}
	})
}

// Context ends once the socket is closed or broken. There may still be data to read.
func (c *Conn) Context() context.Context { return c.life }

func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.received.Read(p)
	if errors.Is(err, io.EOF) && !c.gotEnd.Load() {
		err = ErrReset
	}
	return n, err
}

func (c *Conn) Write(p []byte) (n int, err error) {
	for n < len(p) {
		piece := p[n:min(len(p), n+pieceSize)]
		if err := c.send(piece); err != nil {
			return n, err
		}
		n += len(piece)
	}
	return n, nil
}

var errEnded = errors.New("the connection is closed for writing")

func (c *Conn) send(data []byte) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	if c.sentEnd {
		return errEnded
	}
	_, err := c.Conn.Write(data)
	return err
}

// CloseWrite ends the data, and leaves the other direction open.
func (c *Conn) CloseWrite() error {
	c.writing.Lock()
	defer c.writing.Unlock()
	if c.sentEnd {
		return nil
	}
	c.sentEnd = true
	return c.socket.Write(context.Background(), websocket.MessageText, []byte(endMessage))
}

// Close ends the data, and closes the socket. If the peer has stopped reading, it may get a reset.
func (c *Conn) Close() error {
	limit := time.AfterFunc(closeLimit, c.Reset)
	_ = c.CloseWrite() // this and the next fail if the peer has closed first
	limit.Stop()
	_, _ = c.received.Close(), c.Conn.Close()
	c.Reset()
	return nil
}

// Reset closes the socket at once. The peer's reader gets ErrReset, unless CloseWrite came first.
func (c *Conn) Reset() {
	c.end()
	_, _ = c.received.Close(), c.socket.CloseNow()
	c.helpers.Wait()
}

// SetReadDeadline bounds reads, which can go on under a later deadline.
func (c *Conn) SetReadDeadline(t time.Time) error {
	_ = c.received.SetReadDeadline(t) // fails after the end, when no read waits
	return nil
}

// SetDeadline sets both deadlines.
func (c *Conn) SetDeadline(t time.Time) error {
	return errors.Join(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}
