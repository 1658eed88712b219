package control

import (
	"bufio"
	"context"
	"encoding/gob"
	"errors"
	"io"
	"net/http/httputil"

	"wsfs/internal/workspace/ops"
)

// A body travels in HTTP's chunked encoding. Only the last chunk marks it complete; the
// end of the connection does not. So a caller changes nothing if it is interrupted or
// killed, or if its source fails, even when all of an archive has arrived.

var errCallerGone = errors.New("the caller gave up before the end of the archive")

// bodyBuffer is the usual size of a chunk.
const bodyBuffer = 256 << 10

// bodyWriter writes a whole body to dst.
type bodyWriter func(dst io.Writer) error

func copyArchive(src io.Reader) bodyWriter {
	return func(dst io.Writer) error {
		for buf := make([]byte, bodyBuffer); ; {
			n, readErr := src.Read(buf)
			if _, err := dst.Write(buf[:n]); err != nil {
				return err
			}
			if errors.Is(readErr, io.EOF) {
				return nil
			} else if readErr != nil {
				return readErr
			}
		}
	}
}

func encodeImport(ctx context.Context, next ops.ImportSource) bodyWriter {
	return func(dst io.Writer) error {
		out := bufio.NewWriterSize(dst, bodyBuffer)
		steps := gob.NewEncoder(out)
		for {
			step, err := next(ctx)
			if errors.Is(err, io.EOF) {
				return out.Flush()
			} else if err != nil {
				return err
			}
			if err := steps.Encode(step); err != nil {
				return err
			}
		}
	}
}

// decodeImport reads what encodeImport wrote. It needs no context, since a read of the
// body fails when the caller gives up or the Server stops.
func decodeImport(body io.Reader) ops.ImportSource {
	steps := gob.NewDecoder(body)
	return func(context.Context) (step ops.ImportStep, err error) {
		err = steps.Decode(&step)
		return step, err
	}
}

// sendBody reports a failure of the body's source on sourceFailed, and then cancels the
// request. It returns when the body ends, or at the first write after the Client is closed.
func (c *Client) sendBody(write bodyWriter, sourceFailed chan<- error) {
	out := &sentBody{chunks: httputil.NewChunkedWriter(c.conn)}
	err := write(out)
	switch {
	case out.err != nil:
		// The holder has hung up, and its reply says why.
	case err != nil:
		sourceFailed <- err
		c.giveUp()
	default:
		_ = out.chunks.Close() // if this fails, the reply says why
	}
}

// sentBody remembers a failure of the connection, to tell it from one of the source.
type sentBody struct {
	chunks io.WriteCloser
	err    error
}

func (b *sentBody) Write(p []byte) (n int, err error) {
	n, b.err = b.chunks.Write(p)
	return n, b.err
}

// receivedBody reads a body. It closes ended after its last read of the connection.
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
	n, b.err = b.chunks.Read(p)
	if b.err != nil {
		if !errors.Is(b.err, io.EOF) {
			b.err = errCallerGone
		}
		close(b.ended)
	}
	return n, b.err
}
