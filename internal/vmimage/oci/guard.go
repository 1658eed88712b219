package oci

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"syscall"
	"time"

	"wsfs/internal/base/errcode"
)

const (
	dialLimit  = 30 * time.Second
	stallLimit = 2 * time.Minute
)

// guard decides where a pull may connect. The registry was named by the caller
// and allowed by the policy, so it may be private; whatever it then refers to,
// by a redirect or as its token server, must pass the check. Addresses are
// judged as they are dialled, so no answer of DNS gets round that.
type guard struct {
	registry string
	check    AddressCheck
	base     *http.Transport
}

// route is the key of a dial's AddressCheck in its context.
type route struct{}

func newGuard(registry string, check AddressCheck) *guard {
	g := &guard{registry: registry, check: check}
	g.base = &http.Transport{
		Proxy: http.ProxyFromEnvironment, DialContext: dial, ForceAttemptHTTP2: true,
		TLSHandshakeTimeout: dialLimit, MaxResponseHeaderBytes: 1 << 20, IdleConnTimeout: dialLimit,
	}
	return g
}

func (g *guard) close() { g.base.CloseIdleConnections() }

func isLoopback(hostPort string) bool {
	host := (&url.URL{Host: hostPort}).Hostname()
	addr, err := netip.ParseAddr(host)
	return host == "localhost" || strings.HasSuffix(host, ".localhost") || err == nil && addr.IsLoopback()
}

func (g *guard) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.URL.Scheme != "https" && !isLoopback(r.URL.Host) {
		return nil, errPlainHTTP(r.URL)
	}
	proxy, _ := g.base.Proxy(r) // the transport meets any error again
	allow := func(addr netip.Addr) error {
		if proxy != nil {
			return nil // it is the operator's, and resolves names itself
		}
		return g.allow(r.URL, addr)
	}
	return g.base.RoundTrip(r.WithContext(context.WithValue(r.Context(), route{}, allow)))
}

func (g *guard) allow(to *url.URL, addr netip.Addr) error {
	named := strings.TrimSuffix(to.Host, ":443") == strings.TrimSuffix(g.registry, ":443")
	if addr = addr.Unmap(); to.Scheme != "https" && !addr.IsLoopback() {
		return errPlainHTTP(to)
	} else if named && (addr.IsLoopback() || addr.IsGlobalUnicast()) {
		return nil
	}
	return g.check(to.Host, addr)
}

func errPlainHTTP(to *url.URL) error {
	return errcode.Errorf(errcode.Forbidden, "%.200q was not reached by HTTPS, and plain HTTP is only for loopback; "+
		"check its address and its certificate", to.Host)
}

func dial(ctx context.Context, network, address string) (net.Conn, error) {
	allow := ctx.Value(route{}).(func(netip.Addr) error)
	dialer := net.Dialer{Timeout: dialLimit, Control: func(_, address string, _ syscall.RawConn) error {
		to, err := netip.ParseAddrPort(address)
		if err != nil {
			return err
		}
		return allow(to.Addr())
	}}
	conn, err := dialer.DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return impatient{conn}, nil
}

// impatient is a connection that may not stall.
type impatient struct{ net.Conn }

func (c impatient) Read(p []byte) (int, error) {
	if err := c.SetReadDeadline(time.Now().Add(stallLimit)); err != nil {
		return 0, err
	}
	return c.Conn.Read(p)
}
