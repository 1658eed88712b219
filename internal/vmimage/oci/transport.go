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

// checkedTransport restricts where a pull may connect. The registry itself may have a private
// address, because the caller named it and the policy allowed it. Any other server that it refers
// to, by a redirect or as its token server, must pass the check. Addresses are checked as they are
// dialled, so no DNS answer can bypass this.
type checkedTransport struct {
	registry string
	check    AddressCheck
	base     *http.Transport
}

// allowKey is the context key for the function that checks a dial's address.
type allowKey struct{}

func newCheckedTransport(registry string, check AddressCheck) *checkedTransport {
	t := &checkedTransport{registry: registry, check: check}
	t.base = &http.Transport{
		Proxy: http.ProxyFromEnvironment, DialContext: dial, ForceAttemptHTTP2: true,
		TLSHandshakeTimeout: dialLimit, MaxResponseHeaderBytes: 1 << 20, IdleConnTimeout: dialLimit,
	}
	return t
}

func (t *checkedTransport) close() { t.base.CloseIdleConnections() }

func isLoopback(hostPort string) bool {
	host := (&url.URL{Host: hostPort}).Hostname()
	addr, err := netip.ParseAddr(host)
	return host == "localhost" || strings.HasSuffix(host, ".localhost") || err == nil && addr.IsLoopback()
}

func (t *checkedTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.URL.Scheme != "https" && !isLoopback(r.URL.Host) {
		return nil, errPlainHTTP(r.URL)
	}
	proxy, _ := t.base.Proxy(r) // the transport reports any error itself
	allow := func(addr netip.Addr) error {
		if proxy != nil {
			return nil // the operator chose the proxy, and it resolves names itself
		}
		return t.allow(r.URL, addr)
	}
	return t.base.RoundTrip(r.WithContext(context.WithValue(r.Context(), allowKey{}, allow)))
}

func (t *checkedTransport) allow(to *url.URL, addr netip.Addr) error {
	named := strings.TrimSuffix(to.Host, ":443") == strings.TrimSuffix(t.registry, ":443")
	addr = addr.Unmap()
	if to.Scheme != "https" && !addr.IsLoopback() {
		return errPlainHTTP(to)
	} else if named && (addr.IsLoopback() || addr.IsGlobalUnicast()) {
		return nil
	}
	return t.check(to.Host, addr)
}

func errPlainHTTP(to *url.URL) error {
	return errcode.Errorf(errcode.Forbidden, "%.200q was not reached by HTTPS, and plain HTTP is only for loopback; "+
		"check its address and its certificate", to.Host)
}

func dial(ctx context.Context, network, address string) (net.Conn, error) {
	allow := ctx.Value(allowKey{}).(func(netip.Addr) error)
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
	return idleTimeoutConn{conn}, nil
}

// idleTimeoutConn fails a read that gets no data for stallLimit.
type idleTimeoutConn struct{ net.Conn }

func (c idleTimeoutConn) Read(p []byte) (int, error) {
	if err := c.SetReadDeadline(time.Now().Add(stallLimit)); err != nil {
		return 0, err
	}
	return c.Conn.Read(p)
}
