package store

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// DefaultTimeout is how long one request may go without progress.
const DefaultTimeout = 30 * time.Second

const (
	// progressStep is how many bytes count as progress. A request of n bytes
	// thus has a deadline of Timeout × (2 + n/progressStep), however it trickles.
	progressStep = 64 << 10

	connectTimeout = 10 * time.Second
	maxIdleConns   = 64
)

// transports holds an *http.Transport for each value of AWS_CA_BUNDLE. Clients
// share it, so that one which is dropped leaves no connections behind.
var transports sync.Map

// CloseIdleConnections closes those that this process keeps to any S3 server.
func CloseIdleConnections() {
	for _, t := range transports.Range {
		t.(*http.Transport).CloseIdleConnections()
	}
}

func newTransport(timeout time.Duration) (http.RoundTripper, error) {
	path := os.Getenv("AWS_CA_BUNDLE")
	if t, ok := transports.Load(path); ok {
		return &watchdog{next: t.(*http.Transport), timeout: timeout}, nil
	}
	t := &http.Transport{
		Proxy:               http.ProxyFromEnvironment,
		DialContext:         (&net.Dialer{Timeout: connectTimeout}).DialContext,
		TLSClientConfig:     &tls.Config{MinVersion: tls.VersionTLS12},
		TLSHandshakeTimeout: connectTimeout,
		MaxIdleConnsPerHost: maxIdleConns,
		IdleConnTimeout:     time.Minute,
		WriteBufferSize:     64 << 10,
		DisableCompression:  true, // an object stored with Content-Encoding must arrive as it is
	}
	if path != "" {
		pem, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("%w: AWS_CA_BUNDLE: %w", ErrConfig, err)
		}
		t.TLSClientConfig.RootCAs = x509.NewCertPool()
		if !t.TLSClientConfig.RootCAs.AppendCertsFromPEM(pem) {
			return nil, &Error{ErrConfig, path + " holds no PEM certificate", "correct AWS_CA_BUNDLE"}
		}
	}
	shared, _ := transports.LoadOrStore(path, t)
	return &watchdog{next: shared.(*http.Transport), timeout: timeout}, nil
}

type ifMatchKey struct{}

// IfMatch makes the requests of a Client under ctx conditional on an ETag. It is
// for deleting, where minio-go has no such option. Some servers ignore it.
func IfMatch(ctx context.Context, etag string) context.Context {
	return context.WithValue(ctx, ifMatchKey{}, etag)
}

// watchdog gives every request a deadline that moves as its bytes do.
type watchdog struct {
	next    http.RoundTripper
	timeout time.Duration
}

func (w *watchdog) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(req.Context())
	stall := func() { cancel(fmt.Errorf("no progress for %v", w.timeout)) }
	timer := time.AfterFunc(w.timeout, stall)
	var answered atomic.Bool

	req = req.WithContext(ctx)
	if etag, ok := ctx.Value(ifMatchKey{}).(string); ok {
		req.Header = req.Header.Clone()
		req.Header.Set("If-Match", `"`+etag+`"`)
	}
	if req.Body != nil && req.Body != http.NoBody {
		req.Body = &requestBody{ReadCloser: req.Body, progress: func() {
			if !answered.Load() {
				timer.Reset(w.timeout)
			}
		}}
	}
	resp, err := w.next.RoundTrip(req)
	answered.Store(true)
	timer.Stop()
	if err == nil && ignoredEncryption(req, resp) {
		_ = resp.Body.Close()
		err = errNotEncrypted
	}
	if err != nil {
		cancel(nil)
		return nil, err
	}

	if req.Method == http.MethodPut && resp.StatusCode == http.StatusPreconditionFailed {
		// MinIO hangs up after this reply without saying so, which would fail the
		// next request. Leaving the body unread keeps the connection from reuse.
		_ = resp.Body.Close()
		resp.Body = http.NoBody
	}

	body := &replyBody{body: resp.Body, timer: timer, cancel: cancel, timeout: w.timeout, left: w.timeout, step: progressStep}
	if req.Method == http.MethodPost {
		body.step = 1 // S3 sends single blanks for minutes while it joins an upload's parts
	}
	resp.Body = body
	return resp, nil
}

type requestBody struct {
	io.ReadCloser
	progress func()
	moved    int
}

func (b *requestBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if b.moved += n; b.moved >= progressStep {
		b.moved = 0
		b.progress()
	}
	return n, err
}

// replyBody runs the clock only inside Read, so that a slow consumer of a
// stream is not taken for a slow server.
type replyBody struct {
	body          io.ReadCloser
	timer         *time.Timer
	cancel        context.CancelCauseFunc
	timeout, left time.Duration
	step, moved   int
}

func (b *replyBody) Read(p []byte) (int, error) {
	start := time.Now()
	b.timer.Reset(b.left)
	n, err := b.body.Read(p)
	b.timer.Stop()
	b.left -= time.Since(start)
	if b.moved += n; b.moved >= b.step {
		b.moved, b.left = 0, b.timeout
	}
	return n, err
}

func (b *replyBody) Close() error {
	defer b.cancel(nil)
	return b.body.Close()
}
