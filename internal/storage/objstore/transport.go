package objstore

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"net/http"
	"os"
	"sync"
	"time"
)

const (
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
		return s3Transport{&watchdog{next: t.(*http.Transport), timeout: timeout}}, nil
	}
	t := &http.Transport{
		Proxy:               http.ProxyFromEnvironment,
		DialContext:         (&net.Dialer{Timeout: connectTimeout}).DialContext,
		TLSClientConfig:     &tls.Config{MinVersion: tls.VersionTLS12},
		TLSHandshakeTimeout: DefaultTimeout,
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
	return s3Transport{&watchdog{next: shared.(*http.Transport), timeout: timeout}}, nil
}

type ifMatchKey struct{}

// IfMatch makes the requests of a Client under ctx conditional on an ETag. It is
// for deleting, where minio-go has no such option. Some servers ignore it.
func IfMatch(ctx context.Context, etag string) context.Context {
	return context.WithValue(ctx, ifMatchKey{}, etag)
}

// s3Transport does what minio-go has no option for.
type s3Transport struct{ next http.RoundTripper }

func (t s3Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	if etag, ok := req.Context().Value(ifMatchKey{}).(string); ok {
		req = req.Clone(req.Context())
		req.Header.Set("If-Match", `"`+etag+`"`)
	}
	resp, err := t.next.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	if ignoredEncryption(req, resp) {
		_ = resp.Body.Close()
		return nil, errNotEncrypted
	}
	if req.Method == http.MethodPut && resp.StatusCode == http.StatusPreconditionFailed {
		// MinIO hangs up after this reply without saying so, which would fail the
		// next request. Leaving the body unread keeps the connection from reuse.
		_ = resp.Body.Close()
		resp.Body = http.NoBody
	}
	return resp, nil
}
