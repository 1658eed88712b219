package inject

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"errors"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"wsfs/internal/base/errcode"
)

const (
	// maxWhole bounds a body that is read whole, so that its new length can be sent ahead of it.
	maxWhole = 64 << 10

	pieceSize = 32 << 10

	// holdLimit is how long the last word of a stream waits for more. It is longer than a network's usual gaps.
	holdLimit = 500 * time.Millisecond
)

// replyWriter scrubs every header that is sent, including those of 1xx replies.
type replyWriter struct {
	http.ResponseWriter
	session *session
}

func (w replyWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w replyWriter) scrubHeader() { w.session.currentScrubber().scrubHeader(w.Header()) }

func (w replyWriter) WriteHeader(status int) {
	w.scrubHeader()
	if _, has := w.Header()["Content-Type"]; !has {
		w.Header()["Content-Type"] = nil // or net/http would guess one
	}
	w.ResponseWriter.WriteHeader(status)
}

// currentScrubber knows all values that may have been sent to the session's host by now.
func (s *session) currentScrubber() *scrubber {
	current := s.echoes.scrubberFor(s.to, s.scrubber.Load())
	s.scrubber.Store(current)
	return current
}

// scrubReply replaces the body of a reply by one without echoes, or refuses the reply.
func (s *session) scrubReply(res *http.Response) error {
	if slices.ContainsFunc(res.Header["Accept-Ranges"], mentionsBytes) {
		res.Header.Del("Accept-Ranges")
	}
	switch status := res.StatusCode; {
	case status == http.StatusSwitchingProtocols:
		return s.scrubUpgrade(res)
	case status == http.StatusPartialContent && mentionsBytes(res.Header.Get("Content-Range")+res.Header.Get("Content-Type")):
		return refuse(http.StatusBadGateway, errcode.Forbidden, "%s sent a range of bytes, which cannot be checked for secrets", s.to)
	case res.Request.Method == http.MethodHead || status == http.StatusNoContent || status == http.StatusNotModified:
		_ = res.Body.Close()
		res.Body = http.NoBody
		return nil
	}
	plain, err := s.decode(res)
	if err != nil {
		return err
	}
	length := res.ContentLength
	body := &scrubbedBody{from: plain, Closer: res.Body, stream: stream{scrubber: s.currentScrubber}, live: length < 0}
	res.Body, res.ContentLength = body, -1
	res.Header.Del("Content-Length")
	if length < 0 || length > maxWhole || len(res.Trailer) > 0 {
		return nil
	}
	if body.fill(2 * maxWhole); errors.Is(body.err, io.EOF) {
		res.ContentLength = int64(body.ready.Len())
		res.Header.Set("Content-Length", strconv.Itoa(body.ready.Len()))
	}
	return nil
}

// decode undoes the compression of a server that has ignored Accept-Encoding.
func (s *session) decode(res *http.Response) (plain io.Reader, err error) {
	switch strings.ToLower(strings.Join(res.Header["Content-Encoding"], ",")) {
	case "", "identity", "none", "utf-8": // some servers send the last two for no encoding
		return res.Body, nil
	case "gzip", "x-gzip":
		plain, err = gzip.NewReader(res.Body)
	case "deflate":
		plain, err = zlib.NewReader(res.Body)
	default:
		return nil, refuse(http.StatusBadGateway, errcode.Forbidden, "%s sent a Content-Encoding that cannot be checked for secrets", s.to)
	}
	res.Header.Del("Content-Encoding")
	if errors.Is(err, io.EOF) || res.ContentLength == 0 {
		return http.NoBody, nil
	}
	return plain, err
}

// scrubbedBody is a body without echoes. Close ends a read of from that is under way.
type scrubbedBody struct {
	io.Closer
	from   io.Reader
	stream stream
	// live is for a body without a length, whose server may wait for an answer to what it has sent.
	live bool

	piece   []byte
	reading chan readResult // of a read into piece, if one is under way
	ready   bytes.Buffer
	err     error // what follows ready
}

type readResult struct {
	n   int
	err error
}

// fill reads until size bytes are ready, or the body has ended.
func (b *scrubbedBody) fill(size int) {
	if b.piece == nil {
		b.piece = make([]byte, pieceSize)
	}
	for b.ready.Len() < size && b.err == nil {
		result, silent := b.readPiece()
		if silent {
			b.ready.Write(b.stream.flush())
			continue
		}
		// After a failure, the part that is held back is dropped: it may be most of a secret.
		b.err = result.err
		b.ready.Write(b.stream.next(b.piece[:result.n], errors.Is(b.err, io.EOF)))
	}
}

// readPiece gives up after holdLimit if a live body has something to flush. The next call goes on
// with the same read.
func (b *scrubbedBody) readPiece() (result readResult, silent bool) {
	if b.reading != nil {
		result, b.reading = <-b.reading, nil
		return result, false
	}
	if !b.live || len(b.stream.waiting) == 0 {
		result.n, result.err = b.from.Read(b.piece)
		return result, false
	}
	reading := make(chan readResult, 1)
	go func() {
		n, err := b.from.Read(b.piece)
		reading <- readResult{n, err}
	}()
	select {
	case result = <-reading:
		return result, false
	case <-time.After(holdLimit):
		b.reading = reading
		return result, true
	}
}

func (b *scrubbedBody) Read(p []byte) (int, error) {
	if b.fill(1); b.ready.Len() == 0 {
		return 0, b.err
	}
	return b.ready.Read(p)
}
