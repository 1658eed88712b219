package sandbox

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"wsfs/client"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/netmux"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/egress"
)

// network is a VM's connections, in both directions, on its last stream.
type network struct {
	link    netmux.Link
	started atomic.Bool // the agent listens
	serving sync.Once
}

// startNetwork serves a guest that has booted, or been restored or adopted, until
// v.life ends.
func (v *vm) startNetwork(ctx context.Context, allowed []string) error {
	r := v.claim.record()
	rules, err := v.m.policy.EgressOf(allowed)
	if err != nil {
		return err
	}
	gate := egress.New(rules, func(action, target string, err error) {
		v.audit(action, link.Printable(target, 300), err)
	})
	v.network.link.Host = true
	v.network.link.Serve = func(c *netmux.Conn, r netmux.Request) { gate.Serve(v.life, c, r) }

	// A guest with no device fails its connections by itself, at no cost. One is
	// needed only to let them out, or to record that they were not.
	if rules.Empty() && v.m.opts.Audit == nil {
		if r.State != client.Starting {
			// Another daemon may have given it one, and its requests need an answer.
			v.m.watches.Go(func() { _ = v.linkUp(v.life, false) })
		}
		return nil
	}
	err = v.steps(ctx, func(ctx context.Context) error { return v.linkUp(ctx, true) }, v.network.link.Ready)
	if _, refused := errors.AsType[*proto.Error](err); refused && rules.Empty() {
		v.log.Warn("a guest has no network, and the audit log will not show its attempts", "error", err)
	} else if err != nil {
		return fmt.Errorf("connect the network: %w", v.fromGuest(err))
	}
	return nil
}

// linkUp makes the agent listen, and keeps the link connected from then on.
func (v *vm) linkUp(ctx context.Context, intercept bool) error {
	if v.network.started.Load() {
		return nil
	}
	stream := v.claim.record().Shape.Streams - 1
	if err := v.guest.StartNetwork(ctx, proto.NetStart{Stream: stream, Intercept: intercept}); err != nil {
		return err
	}
	v.network.serving.Do(func() {
		go link.ServeNetwork(v.life, dialer(v.machine, stream), &v.network.link)
	})
	v.network.started.Store(true)
	return nil
}

// dialPort connects to a port of the guest.
func (v *vm) dialPort(ctx context.Context, port int) (conn *netmux.Conn, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(v.life, cancel)()
	err = v.outlastPause(ctx, 0, func(ctx context.Context) (err error) {
		if err = v.linkUp(ctx, false); err == nil {
			conn, err = v.network.link.Open(ctx, netmux.Request{Service: netmux.Inbound, Port: uint16(port)})
		}
		return err
	})
	return conn, err
}
