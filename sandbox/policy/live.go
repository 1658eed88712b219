package policy

import (
	"crypto/tls"
	"fmt"
	"sync/atomic"
)

// Live is the rules of a namespace in a daemon that may read its config file again. It is safe for
// concurrent use.
type Live struct{ now atomic.Pointer[Namespace] }

// NewLive returns rules that start as n.
func NewLive(n *Namespace) *Live {
	l := new(Live)
	l.Set(n)
	return l
}

// Now returns the rules that are in force. Keep them for one decision, and no longer.
func (l *Live) Now() *Namespace { return l.now.Load() }

// Set puts other rules for the same namespace in force.
func (l *Live) Set(n *Namespace) { l.now.Store(n) }

// Name returns the namespace's name.
func (l *Live) Name() string { return l.Now().name }

// ServerTLS returns the settings for a listener, or nil if the config file has no tls. Each
// handshake gets the certificate that is then in force.
func (l *Live) ServerTLS() (*tls.Config, error) {
	return ServerTLS(func() *Config { return l.Now().config })
}

// ServerTLS is Live.ServerTLS for whichever config now returns.
func ServerTLS(now func() *Config) (*tls.Config, error) {
	if cert, err := now().Certificate(); cert == nil {
		return nil, err
	}
	return &tls.Config{
		MinVersion:     tls.VersionTLS12,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return now().Certificate() },
	}, nil
}

// Certificate returns what the files under tls had when they were first read, or nil if there are none.
func (c *Config) Certificate() (*tls.Certificate, error) {
	if cert := c.certificate.Load(); cert != nil || c.TLS.Cert == "" {
		return cert, nil
	}
	cert, err := tls.LoadX509KeyPair(c.TLS.Cert, c.TLS.Key)
	if err != nil {
		return nil, fmt.Errorf("the config file's tls: %w", err)
	}
	c.certificate.Store(&cert)
	return &cert, nil
}
