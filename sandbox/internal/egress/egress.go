// Package egress makes a guest's connections for it, as far as the policy allows.
// It trusts nothing that the guest says, and keeps nothing from one request to
// the next: each connection is checked by name, resolved here, and made to an
// address that was checked.
package egress

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/netmux"
	"wsfs/sandbox/policy"
)

const (
	// maxConnections and maxLookups bound what one guest has under way.
	maxConnections = 256
	maxLookups     = 16

	lookupLimit = 10 * time.Second
	dialLimit   = 30 * time.Second

	// attemptLimit is the wait for one address while there are others to try.
	attemptLimit = 3 * time.Second
	maxAttempts  = 8
)

// Proxy serves one guest.
type Proxy struct {
	// Interceptor may be set before the first Serve.
	Interceptor Interceptor

	audit func(action, target string, err error)

	resolve func(ctx context.Context, network, name string) ([]netip.Addr, error)
	dial    func(ctx context.Context, to netip.AddrPort) (netmux.Socket, error)

	connections, lookups *semaphore.Weighted

	mu    sync.Mutex // guards the fields below
	rules policy.Egress
	open  map[*connection]struct{}
}

// New returns a proxy that tells audit of each connection and each failed look-up.
func New(rules policy.Egress, audit func(action, target string, err error)) *Proxy {
	return &Proxy{
		rules: rules, open: map[*connection]struct{}{}, audit: audit, resolve: net.DefaultResolver.LookupNetIP,
		dial: func(ctx context.Context, to netip.AddrPort) (netmux.Socket, error) {
			return new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPort{}, to)
		},
		connections: semaphore.NewWeighted(maxConnections), lookups: semaphore.NewWeighted(maxLookups),
	}
}

// Serve answers one request, and carries its connection until that or life ends, or the rules
// no longer allow it.
func (p *Proxy) Serve(life context.Context, c *netmux.Conn, r netmux.Request) {
	switch r.Service {
	case netmux.Lookup:
		rules := p.Rules()
		err := rules.ExplainLookup(rules.Name(r.Host), r.Host)
		if err == nil {
			_, err = p.locate(life, c.Context(), r.Host)
		}
		if err != nil {
			p.audit("lookup", r.Host, err)
			c.Refuse(refusal(err))
			return
		}
		c.Accept()
	case netmux.Connect:
		var covered bool
		allowed, socket, done, err := p.establish(life, c.Context(), r)
		if err == nil {
			defer done()
		}
		if err == nil && p.Interceptor != nil {
			if covered, err = p.Interceptor.Covers(allowed, r.Host, int(r.Port)); err != nil {
				_ = socket.Close()
			}
		}
		if p.audit("connect", target(r), err); err != nil {
			c.Refuse(refusal(err))
			return
		}
		c.Accept()
		p.carry(life, allowed, c, r, socket, covered)
	}
}

// establish makes a connection, which counts as open until done is called. allowed ends then, or
// with life, or when the rules no longer allow the connection.
func (p *Proxy) establish(life, request context.Context, r netmux.Request) (allowed context.Context, socket netmux.Socket, done func(), err error) {
	allowed, end := context.WithCancelCause(life)
	conn := &connection{Request: r, end: end}
	if err = p.admit(conn, nil); err == nil && !p.connections.TryAcquire(1) {
		err = errcode.Errorf(errcode.Limit, "the sandbox has %d connections open", maxConnections)
	}
	if err != nil {
		p.forget(conn)
		return nil, nil, nil, err
	}
	done = func() {
		p.connections.Release(1)
		p.forget(conn)
	}
	if socket, err = p.connect(life, request, conn); err == nil && allowed.Err() != nil {
		_, err = socket.Close(), context.Cause(allowed)
	}
	if err != nil {
		done()
		return nil, nil, nil, err
	}
	return allowed, socket, done, nil
}

func refusal(err error) netmux.Refusal {
	switch dns, _ := errors.AsType[*net.DNSError](err); {
	case errcode.Of(err) == errcode.Forbidden:
		return netmux.Denied
	case errcode.Of(err) == errcode.Limit:
		return netmux.Busy
	case dns != nil && dns.IsNotFound:
		return netmux.NoHost
	}
	return netmux.Failed
}

// locate returns the addresses of a host that the rules allow by name.
func (p *Proxy) locate(life, request context.Context, host string) ([]netip.Addr, error) {
	addr, name := p.Rules().Locate(host)
	if addr.IsValid() {
		return []netip.Addr{addr}, nil
	}
	waiting, cancel := context.WithTimeout(request, lookupLimit)
	defer cancel()
	if p.lookups.Acquire(waiting, 1) != nil {
		return nil, cmp.Or[error](request.Err(),
			errcode.Errorf(errcode.Limit, "the sandbox has %d look-ups under way", maxLookups))
	}
	defer p.lookups.Release(1)
	// Not the request's context: a guest that hangs up must not get its place back
	// while the query is still out.
	ctx, cancel := context.WithTimeout(life, lookupLimit)
	defer cancel()
	addrs, err := p.resolve(ctx, "ip", name)
	if err == nil && len(addrs) == 0 {
		err = &net.DNSError{Err: "no address", Name: name, IsNotFound: true}
	}
	return addrs, err
}

func (p *Proxy) connect(life, request context.Context, r *connection) (socket netmux.Socket, err error) {
	addrs, err := p.locate(life, request, r.Host)
	if err != nil {
		return nil, err
	}
	if err := p.admit(r, addrs); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(request, dialLimit)
	defer cancel()
	addrs = alternate(addrs)
	addrs = addrs[:min(len(addrs), maxAttempts)]
	for i, addr := range addrs {
		limit := attemptLimit
		if i == len(addrs)-1 {
			limit = dialLimit
		}
		attempt, cancel := context.WithTimeout(ctx, limit)
		socket, err = p.dial(attempt, netip.AddrPortFrom(addr, r.Port))
		if cancel(); err == nil {
			break
		}
	}
	return socket, err
}

// alternate takes the families in turn, so that a broken one costs one attempt.
// The addresses come back in the form in which the policy judged them.
func alternate(addrs []netip.Addr) (mixed []netip.Addr) {
	var first, second []netip.Addr
	for _, addr := range addrs {
		if addr = addr.Unmap().WithZone(""); addr.Is4() == addrs[0].Unmap().Is4() {
			first = append(first, addr)
		} else {
			second = append(second, addr)
		}
	}
	for i := range addrs {
		for _, family := range [][]netip.Addr{first, second} {
			if i < len(family) {
				mixed = append(mixed, family[i])
			}
		}
	}
	return mixed
}
