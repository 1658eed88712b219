package fileworker

import (
	"bufio"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

// The agent and a worker exchange frames: a length of four bytes, and that many bytes. A frame has
// a value in JSON, or part of a stream. An empty frame ends a stream.
const (
	lengthSize = 4
	maxFrame   = proto.MaxPayload / 2

	// smallBuffer has room for all that most calls send.
	smallBuffer = 16 << 10
)

var errAborted = errors.New("the call was aborted")

func writeFrame(dst io.Writer, data []byte) error {
	length := binary.NativeEndian.AppendUint32(nil, uint32(len(data)))
	if len(data) <= smallBuffer {
		data = append(length, data...) // one write wakes the reader once
	} else if _, err := dst.Write(length); err != nil {
		return err
	}
	_, err := dst.Write(data)
	return err
}

func readLength(src io.Reader) (int, error) {
	var length [lengthSize]byte
	if _, err := io.ReadFull(src, length[:]); err != nil {
		return 0, err
	}
	n := binary.NativeEndian.Uint32(length[:])
	if n > maxFrame {
		return 0, fmt.Errorf("a frame has %d bytes, and the limit is %d", n, maxFrame)
	}
	return int(n), nil
}

// ReadFrame returns the bytes of the next frame.
func ReadFrame(src io.Reader) ([]byte, error) {
	n, err := readLength(src)
	if err != nil {
		return nil, err
	}
	data := make([]byte, n)
	_, err = io.ReadFull(src, data)
	return data, err
}

// WriteValue writes a Request or an Outcome.
func WriteValue(dst io.Writer, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return writeFrame(dst, data)
}

// ReadValue is the reverse of WriteValue.
func ReadValue(src io.Reader, into any) error {
	data, err := ReadFrame(src)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, into)
}

// StreamWriter writes a stream as frames.
type StreamWriter struct{ Writer io.Writer }

func (s StreamWriter) Write(data []byte) (n int, err error) {
	for part := range slices.Chunk(data, proto.PipeChunk) {
		if err := writeFrame(s.Writer, part); err != nil {
			return n, err
		}
		n += len(part)
	}
	return n, nil
}

// End ends the stream.
func (s StreamWriter) End() error { return writeFrame(s.Writer, nil) }

// inbox is the pipe from the agent, which closes it to abort a call.
type inbox struct {
	fd     int32
	frames *bufio.Reader
	// untilAborted returns a context that ends when the pipe is closed.
	untilAborted func() context.Context
}

func newInbox(pipe *os.File) *inbox {
	in := &inbox{fd: int32(pipe.Fd()), frames: bufio.NewReaderSize(pipe, smallBuffer)}
	in.untilAborted = sync.OnceValue(func() context.Context {
		ctx, cancel := context.WithCancelCause(context.Background())
		go func() {
			const forever = -1
			in.isClosed(forever)
			cancel(errAborted)
		}()
		return ctx
	})
	return in
}

// isClosed reports whether the agent has closed the pipe, even if some of its bytes are unread.
func (in *inbox) isClosed(waitMillis int) bool {
	for {
		if n, err := unix.Poll([]unix.PollFd{{Fd: in.fd}}, waitMillis); !errors.Is(err, unix.EINTR) {
			return n != 0
		}
	}
}

// input is the stream that a call reads. It gives io.EOF only if all of it has come, and the call is
// still wanted.
type input struct {
	*inbox
	left  int // of the current frame
	ended atomic.Bool
}

func (in *input) Read(p []byte) (n int, err error) {
	if in.ended.Load() {
		return 0, io.EOF
	}
	if in.left == 0 {
		if in.left, err = readLength(in.frames); err != nil || in.left == 0 && in.isClosed(0) {
			return 0, errAborted
		} else if in.left == 0 {
			in.ended.Store(true)
			return 0, io.EOF
		}
	}
	if n, err = in.frames.Read(p[:min(len(p), in.left)]); err != nil {
		return 0, errAborted
	}
	in.left -= n
	return n, nil
}
