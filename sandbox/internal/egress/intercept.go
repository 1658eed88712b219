package egress

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"wsfs/internal/guest/netmux"
)

// Interceptor takes the TLS connections to some hosts over. It sees only those that the rules allow.
type Interceptor interface {
	// Covers reports whether it wants those to a port of a host.
	Covers(ctx context.Context, host string, port int) (bool, error)
	// Serve carries one until it or ctx ends. It closes guest, server, and those that dial makes to the same target.
	Serve(ctx context.Context, target string, guest, server net.Conn, dial func(context.Context) (net.Conn, error))
}

// tlsHandshake is the first byte that a TLS client sends.
const tlsHandshake = 0x16

// carry passes the data of a connection that has been accepted, until that or allowed ends.
func (p *Proxy) carry(life, allowed context.Context, c *netmux.Conn, r netmux.Request, socket netmux.Socket, covered bool) {
	if !covered || !beginsTLS(allowed, c, socket) {
		c.Splice(allowed, socket)
		return
	}
	defer context.AfterFunc(allowed, func() { _ = c.Close() })()
	guest := &netConn{c, func() error {
		if allowed.Err() == nil {
			_ = c.CloseWrite() // or the guest would see a reset
		}
		return c.Close()
	}}
	p.Interceptor.Serve(allowed, target(r), guest, &netConn{socket, socket.Close}, func(ctx context.Context) (net.Conn, error) {
		again, socket, done, err := p.establish(life, ctx, r)
		if p.audit("connect", target(r), err); err != nil {
			return nil, err
		}
		closeAll := sync.OnceValue(func() error {
			defer done()
			return socket.Close()
		})
		context.AfterFunc(again, func() { _ = closeAll() })
		return &netConn{socket, closeAll}, nil
	})
}

// beginsTLS waits until either side has spoken, and reports whether the guest has begun a TLS
// handshake. In some other protocols the server speaks first.
func beginsTLS(ctx context.Context, c *netmux.Conn, socket netmux.Socket) bool {
	ctx, serverSpoke := context.WithCancel(ctx)
	var listening sync.WaitGroup
	listening.Go(func() {
		var first [1]byte
		n, err := socket.Read(first[:])
		serverSpoke()
		_, _ = c.Write(first[:n]) // a failure shows again at the next write
		if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, os.ErrDeadlineExceeded) {
			_ = c.Close() // a socket reports a reset only once
		}
	})
	first, spoke := c.Peek(ctx)
	_ = socket.SetReadDeadline(time.Now())
	listening.Wait()
	_ = socket.SetReadDeadline(time.Time{})
	return spoke && first == tlsHandshake
}

// netConn is either end of a connection as a net.Conn. Writes have no deadline: they end with the connection.
type netConn struct {
	stream
	close func() error
}

type stream interface {
	io.ReadWriter
	SetReadDeadline(time.Time) error
}

func (c netConn) Close() error                   { return c.close() }
func (c netConn) SetDeadline(t time.Time) error  { return c.SetReadDeadline(t) }
func (netConn) SetWriteDeadline(time.Time) error { return nil }
func (netConn) LocalAddr() net.Addr              { return &net.TCPAddr{} }
func (netConn) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
