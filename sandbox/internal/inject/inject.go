// Package inject lets a guest use a secret without having it. Jobs get a placeholder. For the hosts
// that the secret is bound to, a Proxy ends the guest's TLS under the sandbox's Authority, puts the
// value into the headers of requests, and puts the placeholder back into replies. It does
// the same for the hosts of a sandbox's header rules, whose headers it sets.
//
// Each connection of the guest is for the one host and port that it asked the daemon for. Nothing that
// it sends afterwards chooses where a request goes, and the proxy follows no redirect.
package inject

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"wsfs/sandbox/internal/secrets"
)

const (
	// maxRequests bounds what one guest has under way, on all its connections.
	maxRequests = 256

	// readLimit bounds the wait for the store. After shortReadLimit, a new connection goes by what
	// the secrets were last bound to, so that an outage does not cut the guest off from other hosts.
	readLimit, shortReadLimit = 30 * time.Second, time.Second

	placeholderPrefix = "snapd_placeholder_"
)

// Placeholder returns what jobs get instead of a secret's value. It depends only on the name, so
// it holds in every copy of a sandbox and after every rotation. It need not be hard to guess,
// since it has no meaning outside a sandbox that was given the secret.
func Placeholder(name string) string {
	sum := sha256.Sum256([]byte(name))
	return placeholderPrefix + hex.EncodeToString(sum[:15])
}

// Config ties a Proxy to its sandbox.
type Config struct {
	// Secrets returns the sandbox's secrets as they are now. It is called for each connection and request.
	Secrets func(context.Context) ([]secrets.Secret, error)
	// HasHeaders reports whether a rule sets headers in the requests to a port of a host, and Headers returns
	// them. Both may be nil.
	HasHeaders func(host string, port int) bool
	Headers    func(ctx context.Context, host string, port int) (secrets.Headers, error)
	// Authority returns the one that the guest trusts.
	Authority func() (*Authority, error)
	// Audit is told of each use of a secret, and of each refusal and failure. It never gets a value.
	Audit func(target string, err error)

	roots *x509.CertPool // for servers; nil for the system's
}

// Proxy serves one guest.
type Proxy struct {
	cfg      Config
	requests *semaphore.Weighted
	echoes   echoes

	mu   sync.Mutex       // guards last
	last []secrets.Secret // nil until they have been read
}

// New returns a proxy. It has no goroutines between calls of Serve.
func New(cfg Config) *Proxy { return &Proxy{cfg: cfg, requests: semaphore.NewWeighted(maxRequests)} }

// Covers reports whether one of the sandbox's secrets is bound to a port of a host, or a rule sets headers for that.
func (p *Proxy) Covers(ctx context.Context, host string, port int) (bool, error) {
	if p.cfg.HasHeaders != nil && p.cfg.HasHeaders(host, port) {
		return true, nil
	}
	p.mu.Lock()
	last, limit := p.last, readLimit
	p.mu.Unlock()
	if last != nil {
		limit = shortReadLimit
	}
	all, err := p.read(ctx, limit)
	if err != nil && last != nil {
		all, err = last, nil
	}
	return slices.ContainsFunc(all, func(s secrets.Secret) bool { return s.Hosts.Cover(host, port) }), err
}

// read returns the present secrets. Their values are scrubbed from replies before it returns.
func (p *Proxy) read(ctx context.Context, limit time.Duration) ([]secrets.Secret, error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	all, err := p.cfg.Secrets(ctx)
	if err != nil {
		return nil, err
	}
	p.Remember(all)
	return all, nil
}

// Remember takes note of secrets that have just been read, which include all that have hosts.
func (p *Proxy) Remember(all []secrets.Secret) {
	p.echoes.addValues(all)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.last = append([]secrets.Secret{}, all...)
}
