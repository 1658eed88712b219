package egress

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"wsfs/internal/guest/netmux"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/policy"
)

// rig is a proxy whose resolver and dialer only take notes. Nothing in this file
// opens a socket, and every dial fails.
type rig struct {
	proxy *Proxy
	guest netmux.Link

	mu                       sync.Mutex
	answers                  []string // for one look-up after another; the last is repeated
	resolved, dialed, audits []string
}

func newRig(t *testing.T, settings string, list ...string) *rig {
	path := filepath.Join(t.TempDir(), "config.yaml")
	if err := os.WriteFile(path, []byte("version: 1\n"+settings), 0o600); err != nil {
		t.Fatal(err)
	}
	config, err := policy.Load(path)
	if err != nil {
		t.Fatal(err)
	}
	rules, err := config.Namespace("default").EgressOf(list)
	if err != nil {
		t.Fatal(err)
	}
	r := &rig{answers: []string{""}}
	note := func(list *[]string, what ...any) {
		r.mu.Lock()
		defer r.mu.Unlock()
		*list = append(*list, strings.TrimSpace(fmt.Sprintln(what...)))
	}
	r.proxy = New(rules, func(action, target string, err error) { note(&r.audits, action, target, err) })
	r.proxy.resolve = func(_ context.Context, _, name string) (addrs []netip.Addr, _ error) {
		for text := range strings.FieldsSeq(r.answers[min(len(r.resolved), len(r.answers)-1)]) {
			addrs = append(addrs, netip.MustParseAddr(text))
		}
		note(&r.resolved, name)
		return addrs, nil
	}
	r.proxy.dial = func(_ context.Context, to netip.AddrPort) (netmux.Socket, error) {
		note(&r.dialed, to)
		return nil, errors.New("not dialed")
	}
	host := &netmux.Link{Host: true, Serve: func(c *netmux.Conn, q netmux.Request) { r.proxy.Serve(t.Context(), c, q) }}
	var sessions [2]*netmux.Session
	for i, l := range []*netmux.Link{host, &r.guest} {
		sessions[i] = l.Begin(1, func(frame []byte) {
			var dec proto.Decoder
			dec.Filled(copy(dec.Space(), append(proto.Hello{Tag: 1}.Append(nil), frame...)))
			_, _, _ = dec.Next()
			f, _, _ := dec.Next()
			_ = sessions[1-i].Receive(f.ID, f.Payload)
		})
		t.Cleanup(sessions[i].End)
	}
	return r
}

func (r *rig) ask(t *testing.T, service netmux.Service, host string, want error) {
	t.Helper()
	if _, err := r.guest.Open(t.Context(), netmux.Request{Service: service, Host: host, Port: 443}); !errors.Is(err, want) {
		t.Errorf("request %d for %q: got %v, want %v", service, host, err, want)
	}
}

func same(t *testing.T, what string, got []string, want string) {
	t.Helper()
	if strings.Join(got, " ") != want {
		t.Errorf("%s: got %q, want %q", what, got, want)
	}
}

func TestEveryAddressIsChecked(t *testing.T) {
	for _, answer := range []string{
		"127.0.0.1", "::1", "0.0.0.0", "::", "10.0.0.1", "172.16.0.1", "192.168.0.1", "fd00::1", "100.64.0.1", "169.254.1.1", "fe80::1%eth0",
		"::ffff:127.0.0.1", "::ffff:169.254.1.1", "64:ff9b::a00:1", "2002:a00:1::", "224.0.0.1", "255.255.255.255", "198.18.0.1",
		"192.0.2.1 10.0.0.1", "10.0.0.1 192.0.2.1", strings.Repeat("192.0.2.1 ", 2*maxAttempts) + "::1",
	} {
		r := newRig(t, "private_networks: [10.9.0.0/16]", "*")
		r.answers = []string{answer}
		r.ask(t, netmux.Connect, "api.test", netmux.Denied)
		if !strings.Contains(answer, " ") {
			r.ask(t, netmux.Connect, answer, netmux.Denied)
		}
		same(t, answer+" led to dials", r.dialed, "")
		if !strings.Contains(r.audits[0], "api.test:443") || !strings.Contains(r.audits[0], "private_networks") {
			t.Errorf("%s was audited as %q", answer, r.audits[0])
		}
	}
}

func TestOnlyWhatWasCheckedIsDialed(t *testing.T) {
	r := newRig(t, "private_networks: [10.9.0.0/16]\nhosts: {Pinned.Test.: 10.9.0.2, inner.test: 10.0.0.1}", "*.test", "192.0.2.9", "2001:db8::9")
	r.answers = []string{"192.0.2.1", "2001:db8::1 2001:db8::2 ::ffff:10.9.0.1", "127.0.0.1"}
	r.ask(t, netmux.Lookup, "API.test", nil)
	r.ask(t, netmux.Connect, "api.test.", netmux.Failed)
	r.ask(t, netmux.Connect, "api.test", netmux.Denied) // it has been rebound
	for _, host := range []string{"pinned.test", "::ffff:192.0.2.9", "2001:db8::9"} {
		r.ask(t, netmux.Connect, host, netmux.Failed)
	}
	r.ask(t, netmux.Connect, "inner.test", netmux.Denied)
	same(t, "look-ups", r.resolved, "api.test. api.test. api.test.")
	same(t, "dials", r.dialed, "[2001:db8::1]:443 10.9.0.1:443 [2001:db8::2]:443 10.9.0.2:443 192.0.2.9:443 [2001:db8::9]:443")
}

func TestUnlistedNamesNeverReachTheResolver(t *testing.T) {
	for _, list := range [][]string{nil, {"api.test", "*.wild.test"}} {
		r := newRig(t, "", list...)
		hosts := []string{"", ".", "*", "other.test", "x.api.test", "wild.test", "notwild.test", "*.wild.test", "a b.wild.test", "x.test\x00.wild.test", "192.0.2.1"}
		for _, host := range hosts {
			r.ask(t, netmux.Lookup, host, netmux.Denied)
			r.ask(t, netmux.Connect, host, netmux.Denied)
		}
		r.ask(t, netmux.Inbound, "api.test", netmux.Failed)
		same(t, "look-ups and dials", append(r.resolved, r.dialed...), "")
		if n := strings.Count(strings.Join(r.audits, "\n"), "defaults.egress"); n != 2*len(hosts) {
			t.Errorf("%d denials name the setting: %q", n, r.audits)
		}
	}
	r := newRig(t, "", "port.test:22")
	r.ask(t, netmux.Connect, "port.test", netmux.Denied)
	same(t, "look-ups for another port", r.resolved, "")
	r.ask(t, netmux.Lookup, "port.test", netmux.NoHost)
}

func TestHangingUpFreesNoLookup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, "", "*.test")
		out := make(chan struct{}, 10*maxLookups)
		r.proxy.resolve = func(ctx context.Context, _, name string) ([]netip.Addr, error) {
			out <- struct{}{}
			<-ctx.Done()
			return nil, &net.DNSError{Name: name, IsTimeout: true}
		}
		for range cap(out) {
			ctx, hangUp := context.WithCancel(t.Context())
			go func() { _, _ = r.guest.Open(ctx, netmux.Request{Service: netmux.Lookup, Host: "slow.test"}) }()
			synctest.Wait()
			hangUp()
		}
		if synctest.Wait(); len(out) != maxLookups {
			t.Errorf("%d queries are out", len(out))
		}
	})
}
