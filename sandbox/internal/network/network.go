// Package network carries a VM's connections, in both directions, on its last stream. A
// guest has no network device that leads anywhere: the host makes each connection for it.
package network

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"

	"wsfs/internal/guest/link"
	"wsfs/internal/guest/netmux"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/egress"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/policy"
)

// Config says what a guest may reach.
type Config struct {
	Stream int
	Egress policy.Egress
	Log    *slog.Logger

	// Interceptor takes over the TLS connections to the hosts that it covers.
	Interceptor egress.Interceptor

	// Audit is told of each attempt to reach a host.
	Audit func(action, target string, err error)

	// Inherited is set for a guest that was not booted, but comes from a template, a pause or another
	// daemon. It intercepts its connections already, unless the last release ran it without egress.
	Inherited bool
}

// Network is the connections of one VM.
type Network struct {
	guest    *guest.Guest
	stream   int
	link     netmux.Link
	outbound *egress.Proxy
	serving  sync.Once

	started      atomic.Bool // the agent listens on the stream
	intercepting atomic.Bool // and sends the guest's connections there
}

// Intercept makes a guest hold up its connections until the host serves them. A guest that starts from
// its memory need not do that again. If the guest cannot, Start says so.
func Intercept(ctx context.Context, g *guest.Guest, stream int) error {
	err := g.Call(ctx, func(ctx context.Context) error {
		return g.Agent.StartNetwork(ctx, proto.NetStart{Stream: stream, Intercept: true, Lazy: true})
	})
	if proto.IsRefusal(err) {
		return nil
	}
	return g.CallError(err)
}

// Start serves a guest's connections until the guest ends.
func Start(ctx context.Context, g *guest.Guest, cfg Config) (*Network, error) {
	outbound := egress.New(cfg.Egress, func(action, target string, err error) {
		cfg.Audit(action, link.Printable(target, 300), err)
	})
	outbound.Interceptor = cfg.Interceptor
	n := &Network{guest: g, stream: cfg.Stream, outbound: outbound}
	n.link.Host = true
	n.link.Serve = func(c *netmux.Conn, r netmux.Request) { outbound.Serve(g.Context(), c, r) }

	if !cfg.Egress.Empty() {
		if err := n.Prepare(ctx, cfg.Egress); err != nil {
			return nil, err
		}
		return n, nil
	}
	if !cfg.Inherited {
		if err := Intercept(ctx, g, cfg.Stream); err != nil {
			return nil, fmt.Errorf("connect the network: %w", err)
		}
	}
	g.Go(func() { n.connectWhenNeeded(cfg.Log) })
	return n, nil
}

// connectWhenNeeded is for a guest that may reach nothing, whose requests are only refused and
// reported. Connecting at once would slow its start. Apart from a refusal, a call fails only when the
// guest has ended.
func (n *Network) connectWhenNeeded(log *slog.Logger) {
	life := n.guest.Context()
	_ = n.guest.Agent.AwaitNetwork(life) // the released agent lacks this call, and is connected at once
	if err := n.connect(life, true); proto.IsRefusal(err) {
		log.Warn("a guest has no network, so no event or audit entry will show its attempts", "error", err)
		_ = n.connect(life, false) // or the agent would keep looking for the host
	}
}

func (n *Network) intercept(ctx context.Context) error {
	return n.guest.Call(ctx, func(ctx context.Context) error { return n.connect(ctx, true) }, n.link.Ready)
}

// Prepare does all that may fail before SetEgress with these rules. It lets nothing more out.
func (n *Network) Prepare(ctx context.Context, rules policy.Egress) error {
	if rules.Empty() || n.intercepting.Load() {
		return nil
	}
	if err := n.intercept(ctx); err != nil {
		return fmt.Errorf("connect the network: %w", n.guest.CallError(err))
	}
	return nil
}

// Egress returns what the guest may reach now.
func (n *Network) Egress() policy.Egress { return n.outbound.Rules() }

// SetEgress changes what the guest may reach, and resets its connections to all else.
func (n *Network) SetEgress(rules policy.Egress) { n.outbound.SetRules(rules) }

// connect makes the agent listen, and keeps the link connected from then on.
func (n *Network) connect(ctx context.Context, intercept bool) error {
	if n.intercepting.Load() || n.started.Load() && !intercept {
		return nil
	}
	if err := n.guest.Agent.StartNetwork(ctx, proto.NetStart{Stream: n.stream, Intercept: intercept}); err != nil {
		return err
	}
	n.serving.Do(func() {
		go link.ServeNetwork(n.guest.Context(), guest.Dialer(n.guest.Machine, n.stream), &n.link)
	})
	n.started.Store(true)
	n.intercepting.CompareAndSwap(false, intercept)
	return nil
}

// Dial connects to a port of the guest.
func (n *Network) Dial(ctx context.Context, port int) (conn *netmux.Conn, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(n.guest.Context(), cancel)()
	err = n.guest.CallAcrossSaves(ctx, 0, func(ctx context.Context) (err error) {
		if err = n.connect(ctx, false); err == nil {
			conn, err = n.link.Open(ctx, netmux.Request{Service: netmux.Inbound, Port: uint16(port)})
		}
		return err
	})
	return conn, err
}
