package control

import (
	"bufio"
	"errors"
	"io"
	"net/http/httputil"
)

// A body travels in HTTP's chunked encoding, whose last chunk tells its end from
// that of the connection. So a caller that is interrupted, killed or let down by
// its source changes nothing, even if all of an archive has arrived.

var errCallerGone = errors.New("the caller gave up before the end of the archive")

// send ends when the body does, or at its first Read after the Client is closed.
func (c *Client) send(body io.Reader, failed chan<- error) {
	out := httputil.NewChunkedWriter(c.conn)
	for buf := make([]byte, 256<<10); ; {
		n, err := body.Read(buf)
		if _, writeErr := out.Write(buf[:n]); writeErr != nil {
			return // the reply tells why
		} else if errors.Is(err, io.EOF) {
			_ = out.Close() // as above
			return
		} else if err != nil {
			failed <- err
			c.giveUp()
			return
		}
	}
}

// receivedBody closes ended once it has no more use for the connection.
type receivedBody struct {
	chunks io.Reader
	ended  chan struct{}
	err    error
}

func receiveBody(in *bufio.Reader) *receivedBody {
	return &receivedBody{chunks: httputil.NewChunkedReader(in), ended: make(chan struct{})}
}

func (b *receivedBody) Read(p []byte) (n int, err error) {
	if b.err != nil {
		return 0, b.err
	}
	if n, b.err = b.chunks.Read(p); b.err != nil {
		if !errors.Is(b.err, io.EOF) {
			b.err = errCallerGone
		}
		close(b.ended)
	}
	return n, b.err
}
