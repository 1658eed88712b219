package ports

import (
	"errors"
	"io"
	"net"
	"net/http"
	"time"
)

// impatientListener gives up on clients that stop reading, also after an upgrade.
type impatientListener struct {
	net.Listener
	stall time.Duration
}

func (l impatientListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return impatientConn{conn, l.stall}, nil
}

type impatientConn struct {
	net.Conn
	stall time.Duration
}

func (c impatientConn) Write(p []byte) (int, error) {
	if err := c.SetWriteDeadline(time.Now().Add(c.stall)); err != nil {
		return 0, err
	}
	return c.Conn.Write(p)
}

// impatientBody gives up on a client that stops sending.
type impatientBody struct {
	io.ReadCloser
	control *http.ResponseController
	stall   time.Duration
	ended   bool // the server has lifted the deadline, for the reply's sake
}

func (b *impatientBody) renew() { _ = b.control.SetReadDeadline(time.Now().Add(b.stall)) }

func (b *impatientBody) Read(p []byte) (int, error) {
	if !b.ended {
		b.renew()
	}
	n, err := b.ReadCloser.Read(p)
	b.ended = b.ended || err != nil
	return n, err
}

// guestConn is as much of a net.Conn as http.Transport uses.
type guestConn struct{ io.ReadWriteCloser }

func (guestConn) LocalAddr() net.Addr              { return &net.TCPAddr{} }
func (guestConn) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
func (guestConn) SetDeadline(time.Time) error      { return errors.ErrUnsupported }
func (guestConn) SetReadDeadline(time.Time) error  { return errors.ErrUnsupported }
func (guestConn) SetWriteDeadline(time.Time) error { return errors.ErrUnsupported }
