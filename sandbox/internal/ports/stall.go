package ports

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"time"
)

// stallLimit is for one read of a body, one write, or the next request.
const stallLimit = time.Minute

// cutIfStalled returns a reply and a request that give up on a client which stops reading or
// sending. The handler must call done at its end.
func cutIfStalled(w http.ResponseWriter, r *http.Request, stall time.Duration) (_ http.ResponseWriter, _ *http.Request, done func()) {
	reply := &impatientReply{ResponseWriter: w, control: http.NewResponseController(w), stall: stall}
	if r.ContentLength != 0 {
		body := &impatientBody{ReadCloser: r.Body, control: reply.control, stall: stall}
		body.renew() // the server reads what nobody else does
		r = r.WithContext(r.Context())
		r.Body = body
	}
	return reply, r, reply.renew // the server writes the end of the reply
}

type impatientReply struct {
	http.ResponseWriter
	control *http.ResponseController
	stall   time.Duration
}

func (w *impatientReply) renew() { _ = w.control.SetWriteDeadline(time.Now().Add(w.stall)) }

func (w *impatientReply) WriteHeader(status int) {
	w.renew()
	w.ResponseWriter.WriteHeader(status)
}

func (w *impatientReply) Write(p []byte) (int, error) {
	w.renew()
	return w.ResponseWriter.Write(p)
}

func (w *impatientReply) FlushError() error {
	w.renew()
	return w.control.Flush()
}

func (w *impatientReply) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := w.control.Hijack()
	return impatientConn{conn, w.stall}, buffered, err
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
