package tarutil

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"sync"
)

// An input decompresses at most aheadBuffers buffers ahead of its consumer.
const (
	aheadBuffers    = 8
	aheadBufferSize = 256 << 10
)

// errEndOfInput is the clean end of the decompressed stream. It is not io.EOF,
// so that it can never be passed on as the end of a valid archive.
var errEndOfInput = errors.New("end of input")

// source hashes the archive as it is read, and remembers a read error, because decompressors do not
// reliably pass errors on.
type source struct {
	ctx context.Context
	r   io.Reader

	mu     sync.Mutex // guards the fields below, since a decompressor may read from its own goroutine
	digest hash.Hash
	size   int64
	err    error
}

func (s *source) Read(p []byte) (n int, err error) {
	if err = s.ctx.Err(); err == nil {
		n, err = s.r.Read(p)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.digest.Write(p[:n])
	s.size += int64(n)
	if err != nil && err != io.EOF && s.err == nil { //nolint:errorlint // a wrapped io.EOF is a dropped connection
		s.err = err
	}
	return n, err
}

func (s *source) failure() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// input is the decompressed stream, produced by a goroutine that lives until
// the stream ends or ctx is cancelled.
type input struct {
	ctx           context.Context
	full, free    chan []byte
	current, rest []byte // the buffer being consumed, and what is left of it

	// Only the goroutine may use these, until it closes full.
	src         *source
	compression Compression
	err         error
}

func newInput(ctx context.Context, r io.Reader) *input {
	in := &input{
		ctx:  ctx,
		full: make(chan []byte, aheadBuffers),
		free: make(chan []byte, aheadBuffers),
		src:  &source{ctx: ctx, r: r, digest: sha256.New()},
	}
	for range aheadBuffers {
		in.free <- nil // allocated on first use
	}
	go func() {
		defer close(in.full)
		in.err = in.explain(in.produce())
	}()
	return in
}

func (in *input) produce() error {
	raw := bufio.NewReaderSize(in.src, 64<<10)
	head, err := raw.Peek(blockSize)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	in.compression = detect(head)
	plain, release, err := decompress(in.compression, raw)
	if err != nil {
		return err
	}
	defer release()
	for err == nil {
		var buf []byte
		select {
		case buf = <-in.free:
		case <-in.ctx.Done():
			return in.ctx.Err()
		}
		if buf == nil {
			buf = make([]byte, aheadBufferSize)
		}
		buf = buf[:cap(buf)]
		// If the consumer is waiting, hand over a partly filled buffer, so that a slow source does
		// not delay finding an invalid member.
		filled := 0
		for err == nil && filled < len(buf) && (filled == 0 || len(in.full) > 0) {
			var n int
			n, err = plain.Read(buf[filled:])
			filled += n
		}
		in.full <- buf[:filled]
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// explain turns an error into either a failure of the source or a fault of the archive.
func (in *input) explain(err error) error {
	switch failure := in.src.failure(); {
	case in.ctx.Err() != nil:
		return in.cancelled()
	case failure != nil:
		return readError(failure)
	case err == nil:
		return errEndOfInput
	case errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, io.EOF):
		return refuse("", "the %s stream is truncated; copy or make the archive again", in.compression)
	case needsLargeWindow(err):
		return refuse("", "the %s stream needs a window of more than %d MiB; decompress it first", in.compression, maxWindow>>20)
	case needsUnknownFilter(err):
		return refuse("", "the %s stream uses a filter or an option that is not supported; decompress it first", in.compression)
	}
	return refuse("", "the %s stream is damaged (%v); copy or make the archive again", in.compression, err)
}

// readError wraps a failure of the source. The result never matches io.EOF, which the error of a
// dropped connection can, so it cannot be mistaken for the end of the archive.
func readError(err error) error {
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("read archive: %s: %w", err.Error(), io.ErrUnexpectedEOF)
	}
	return fmt.Errorf("read archive: %w", err)
}

func (in *input) cancelled() error { return readError(context.Cause(in.ctx)) }

// take returns between 1 and limit bytes, which are valid until the next call.
func (in *input) take(limit int64) ([]byte, error) {
	for len(in.rest) == 0 {
		if in.current != nil {
			in.free <- in.current
			in.current = nil
		}
		select {
		case buf, ok := <-in.full:
			if !ok {
				return nil, in.err
			}
			in.current, in.rest = buf, buf
		case <-in.ctx.Done():
			return nil, in.cancelled()
		}
	}
	p := in.rest[:min(limit, int64(len(in.rest)))]
	in.rest = in.rest[len(p):]
	return p, nil
}

func (in *input) readFull(dst []byte) (n int, err error) {
	for n < len(dst) {
		p, err := in.take(int64(len(dst) - n))
		if err != nil {
			return n, err
		}
		n += copy(dst[n:], p)
	}
	return n, nil
}

func (in *input) skip(n int64) error {
	for n > 0 {
		p, err := in.take(n)
		if err != nil {
			return err
		}
		n -= int64(len(p))
	}
	return nil
}
