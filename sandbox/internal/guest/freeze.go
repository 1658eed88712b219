package guest

import (
	"context"
	"errors"
	"fmt"

	"wsfs/internal/guest/proto"
)

// Freeze stops the jobs until thaw is called, which must be done after an error too. The
// jobs run again when no caller wants them frozen.
func (g *Guest) Freeze(ctx context.Context) (thaw func() error, err error) {
	g.lockFreezes()
	g.freezes++
	g.freezing.Release(1)
	return g.thaw, g.Call(ctx, g.Agent.Freeze)
}

func (g *Guest) thaw() error {
	g.lockFreezes()
	defer g.freezing.Release(1)
	g.freezes--
	if g.freezes > 0 {
		return nil
	}
	how := proto.Thaw{Release: g.inherited}
	g.inherited = false
	return g.CallAcrossSaves(g.Daemon, 0, func(ctx context.Context) error { return g.Agent.Thaw(ctx, how) })
}

func (g *Guest) lockFreezes() { _ = g.freezing.Acquire(context.Background(), 1) } // fails only by its context

// Frozen reports whether the jobs are frozen or being thawed. It does not wait.
func (g *Guest) Frozen() bool {
	if !g.freezing.TryAcquire(1) {
		return true
	}
	defer g.freezing.Release(1)
	return g.freezes > 0
}

// InheritFreeze takes over the freeze that a resumed guest has, and an adopted one may have.
// No other caller's thaw lets the jobs run before ThawInherited.
func (g *Guest) InheritFreeze() {
	g.lockFreezes()
	defer g.freezing.Release(1)
	g.freezes++
	g.inherited = true
}

// ThawInherited is the thaw for InheritFreeze. Nobody who was reading a job's output is left,
// so the jobs go on without them.
func (g *Guest) ThawInherited() error { return g.thaw() }

// Flush has the guest write its dirty pages. The jobs should be frozen.
func (g *Guest) Flush(ctx context.Context, f proto.Flush) error {
	err := g.BulkCall(ctx, func(ctx context.Context) error { return g.Agent.Flush(ctx, f) })
	// The guest reports lost pages only once, and perhaps to an idle pause, which no user sees.
	if lost, ok := errors.AsType[*proto.Error](err); ok && lost.Code == proto.CodePagesLost {
		g.Notify("%s", lost.Message)
	}
	return err
}

// WhileFlushed runs do while the jobs are frozen, and the host has all that they have
// written to FUSE mounts. It runs do for a guest that has ended too.
func (g *Guest) WhileFlushed(ctx context.Context, do func() error) error {
	thaw, err := g.Freeze(ctx)
	if err == nil {
		err = g.Flush(ctx, proto.Flush{})
	}
	if err = UnlessEnded(err); err != nil {
		return fmt.Errorf("flush sandbox %s: %w", g.Sandbox, errors.Join(err, thaw()))
	}
	err = do()
	if thawErr := UnlessEnded(thaw()); thawErr != nil {
		return errors.Join(err, fmt.Errorf("thaw sandbox %s: %w", g.Sandbox, thawErr))
	}
	return err
}
