package objstore

import (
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

// newTransport trusts only the authorities in the file at path, unless that is empty.
func newTransport(path string, timeout time.Duration) (http.RoundTripper, error) {
	if t, ok := transports.Load(path); ok {
		return &watchdog{next: t.(*http.Transport), timeout: timeout}, nil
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
	return &watchdog{next: shared.(*http.Transport), timeout: timeout}, nil
}
