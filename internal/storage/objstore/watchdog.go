package objstore

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// DefaultTimeout is how long one request may go without moving a byte.
const DefaultTimeout = 30 * time.Second

const (
	// pollInterval is how often a request's progress is measured and reported.
	pollInterval = 100 * time.Millisecond

	// An upload below smallUpload fits in a few packets, and has no progress to report.
	smallUpload = 16 << 10

	// A proxy may accept an upload at once and pass it on slowly, which looks like
	// a server that hangs. Each time that an upload of largeUpload or more gets no
	// reply, the wait for such replies doubles, up to maxDoublings times.
	largeUpload  = 1 << 20
	maxDoublings = 4
)

// stallError reports a request that the watchdog ended.
type stallError struct {
	after     time.Duration
	delivered bool // it was a large upload, and the other end had taken all of it
}

func (e stallError) Error() string { return fmt.Sprintf("no progress for %v", e.after) }

// Timeout is false for a delivered upload, which may only have been slow.
func (e stallError) Timeout() bool { return !e.delivered }

// watchdog ends the requests that stop moving, and reports on those that move.
type watchdog struct {
	next      http.RoundTripper
	timeout   time.Duration
	doublings atomic.Int32
}

func (w *watchdog) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(req.Context())
	up := &upload{size: req.ContentLength}
	req = req.WithContext(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: up.gotConn}))
	if req.Body != nil && req.Body != http.NoBody {
		up.ReadCloser, req.Body = req.Body, up
	}
	answered, watched := make(chan struct{}), make(chan bool)
	go func() { watched <- w.watch(ctx, cancel, up, answered) }()
	resp, err := w.next.RoundTrip(req)
	close(answered)
	if moved := <-watched; moved && (err != nil || resp.StatusCode >= http.StatusBadRequest) {
		Report(ctx, Wasted)
	}
	if err != nil {
		cancel(nil)
		return nil, err
	}
	body := &replyBody{ReadCloser: resp.Body, ctx: ctx, cancel: cancel, timeout: w.timeout}
	body.wanted = req.Method == http.MethodGet && resp.StatusCode < http.StatusMultipleChoices
	resp.Body = body
	return resp, nil
}

// watch follows a request until it is answered or has stalled, and returns
// whether it reported Moved.
func (w *watchdog) watch(ctx context.Context, cancel context.CancelCauseFunc, up *upload, answered <-chan struct{}) (moved bool) {
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	doublings := w.doublings.Load()
	position, movedAt := uint64(0), time.Now()
	for first := true; ; first = false {
		select {
		case <-answered:
			if up.size >= largeUpload && time.Since(movedAt) < w.timeout {
				w.doublings.CompareAndSwap(doublings, max(doublings-1, 0))
			}
			return moved
		case <-ticker.C:
		}
		now, delivered := up.progress()
		if now != position {
			// Buffers take the first bytes even if nobody reads them.
			if !first && up.size >= smallUpload {
				moved = true
				Report(ctx, Moved)
			}
			position, movedAt = now, time.Now()
		}
		stall := stallError{after: w.timeout, delivered: delivered && up.size >= largeUpload}
		if stall.delivered {
			stall.after <<= doublings
		}
		if time.Since(movedAt) >= stall.after {
			if stall.delivered {
				w.doublings.Store(min(doublings+1, maxDoublings))
			}
			cancel(stall)
			return moved
		}
	}
}

// upload measures how far a request has got. Counting reads of the body is not
// enough, because the socket's buffer takes megabytes long before they are sent.
type upload struct {
	io.ReadCloser // the request's body, if it has one
	size          int64
	read          atomic.Int64
	conn          atomic.Pointer[net.TCPConn]
}

func (u *upload) Read(p []byte) (int, error) {
	n, err := u.ReadCloser.Read(p)
	u.read.Add(int64(n))
	return n, err
}

func (u *upload) gotConn(info httptrace.GotConnInfo) {
	conn := info.Conn
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	tcp, _ := conn.(*net.TCPConn)
	u.conn.Store(tcp)
}

// progress returns a number that changes whenever bytes move, and whether the
// other end has acknowledged the whole request.
func (u *upload) progress() (position uint64, delivered bool) {
	read := u.read.Load()
	position = uint64(read)
	conn := u.conn.Load()
	if conn == nil {
		return position, false
	}
	// These calls fail only on a closed connection, whose request is about to end.
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
				position += info.Bytes_acked
				delivered = read == u.size && info.Notsent_bytes == 0 && info.Unacked == 0
			}
		})
	}
	return position, delivered
}

// replyBody runs the clock only inside Read, so that a slow consumer of a
// stream is not taken for a slow server.
type replyBody struct {
	io.ReadCloser
	ctx      context.Context
	cancel   context.CancelCauseFunc
	timeout  time.Duration
	wanted   bool      // it is data that was asked for, not the text of a refusal
	reported time.Time // when it last reported Moved
}

func (b *replyBody) Read(p []byte) (int, error) {
	timer := time.AfterFunc(b.timeout, func() { b.cancel(stallError{after: b.timeout}) })
	n, err := b.ReadCloser.Read(p)
	timer.Stop()
	switch {
	case !b.wanted:
	case err != nil && err != io.EOF:
		Report(b.ctx, Wasted)
	case n > 0 && time.Since(b.reported) >= pollInterval:
		b.reported = time.Now()
		Report(b.ctx, Moved)
	}
	return n, err
}

func (b *replyBody) Close() error {
	defer b.cancel(nil)
	return b.ReadCloser.Close()
}
