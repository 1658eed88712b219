package egress

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"wsfs/internal/guest/netmux"
)

// interceptor covers bound.test.
type interceptor func(guest net.Conn, dial func(context.Context) (net.Conn, error))

func (interceptor) Covers(_ context.Context, host string, _ int) (bool, error) {
	return host == "bound.test", nil
}

func (i interceptor) Serve(_ context.Context, _ string, guest, server net.Conn, dial func(context.Context) (net.Conn, error)) {
	defer guest.Close()
	defer server.Close()
	i(guest, dial)
}

// dialEcho leads every connection to a server on loopback that greets, and then sends back what it gets.
func (r *rig) dialEcho(greeting string) {
	r.proxy.dial = func(context.Context, netip.AddrPort) (netmux.Socket, error) {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		go func() {
			defer listener.Close()
			if conn, err := listener.Accept(); err == nil {
				defer conn.Close()
				fmt.Fprint(conn, greeting)
				_, _ = io.Copy(conn, conn)
			}
		}()
		return net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	}
}

func newInterceptingRig(t *testing.T, greeting string, serve interceptor) *rig {
	r := newRig(t, "private_networks: [127.0.0.1]\nhosts: {bound.test: 127.0.0.1, plain.test: 127.0.0.1}", "bound.test", "plain.test")
	r.dialEcho(greeting)
	r.proxy.Interceptor = serve
	return r
}

func (r *rig) open(t *testing.T, host string) *netmux.Conn {
	c, err := r.guest.Open(t.Context(), netmux.Request{Service: netmux.Connect, Host: host, Port: 443})
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestOnlyTLSToACoveredHostIsIntercepted(t *testing.T) {
	for _, c := range []struct{ host, greeting, sent, want string }{
		{"bound.test", "", "\x16hello", "intercepted \x16hello"},
		{"plain.test", "", "\x16hello", "\x16hello"},
		{"bound.test", "", "GET /", "GET /"},
		{"bound.test", "SSH-2.0", "\x16hello", "\x16hello"},
	} {
		conn := newInterceptingRig(t, c.greeting, func(guest net.Conn, _ func(context.Context) (net.Conn, error)) {
			sent, _ := io.ReadAll(guest)
			fmt.Fprintf(guest, "intercepted %s", sent)
		}).open(t, c.host)
		greeting := make([]byte, len(c.greeting))
		_, _ = io.ReadFull(conn, greeting)
		fmt.Fprint(conn, c.sent)
		_ = conn.CloseWrite()
		if got, err := io.ReadAll(conn); err != nil || string(got) != c.want || string(greeting) != c.greeting {
			t.Errorf("%q: got %q and %q: %v", c, greeting, got, err)
		}
	}
}

func TestAnInterceptorIsBoundByTheRules(t *testing.T) {
	var r *rig
	failures := make(chan [4]error)
	r = newInterceptingRig(t, "", func(guest net.Conn, dial func(context.Context) (net.Conn, error)) {
		var errs [4]error
		defer func() { failures <- errs }()
		_, _ = guest.Read(make([]byte, 1))
		_ = guest.SetReadDeadline(time.Now().Add(time.Millisecond))
		_, errs[0] = guest.Read(make([]byte, 1))
		_ = guest.SetReadDeadline(time.Time{})
		if second, err := dial(t.Context()); err == nil {
			r.proxy.SetRules(newRig(t, "", "plain.test").proxy.Rules())
			_, errs[1] = second.Read(make([]byte, 1))
			_, errs[2] = guest.Read(make([]byte, 1))
			_, errs[3] = dial(t.Context())
		}
	})
	fmt.Fprint(r.open(t, "bound.test"), "\x16")
	errs := <-failures
	if !errors.Is(errs[0], os.ErrDeadlineExceeded) || !errors.Is(errs[1], net.ErrClosed) || !errors.Is(errs[2], netmux.ErrReset) ||
		refusal(errs[3]) != netmux.Denied {
		t.Fatal(errs)
	}
	if err := r.proxy.connections.Acquire(t.Context(), maxConnections); err != nil { // waits until every place is free again
		t.Fatal(err)
	}
}
