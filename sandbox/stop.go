package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"wsfs/client"
	"wsfs/internal/guest/proto"
)

// Stop ends a sandbox's processes, or discards them if it is paused, and keeps
// its disks and workspace in the store. A guest that does not shut down is stopped
// all the same, and the error says so.
func (m *Manager) Stop(ctx context.Context, name string) (client.Sandbox, error) {
	return m.halt(ctx, name, false)
}

// Kill is Stop that waits neither for the guest nor for a change of state that
// does. It keeps all that the host has.
func (m *Manager) Kill(ctx context.Context, name string) (client.Sandbox, error) {
	if v := m.vm(name); v != nil {
		v.killOnPurpose()
	}
	return m.halt(ctx, name, true)
}

func (m *Manager) halt(ctx context.Context, name string, force bool) (client.Sandbox, error) {
	return m.transition(ctx, name, func(ctx context.Context, r record, v *vm) error {
		switch {
		case v != nil && force:
			v.killed.Store(true) // it may have come up only since
			return v.shelve(ctx, nil)
		case v != nil:
			return v.stop(ctx)
		case r.State == client.Paused:
			return m.stopPaused(ctx, r, force)
		case r.State == client.Stopped && r.Lease == nil:
			return nil
		}
		return refusal(r)
	})
}

// killOnPurpose ends the VM outside its turn. Whoever has that then stores it as stopped.
func (v *vm) killOnPurpose() {
	v.killed.Store(true)
	v.kill(refusal(record{Name: v.name, State: client.Stopped}))
}

func (m *Manager) stopPaused(ctx context.Context, before record, force bool) error {
	c, err := m.claimToEnd(ctx, before, client.Stopped, force)
	if err != nil {
		return err
	}
	if err := errors.Join(m.discardMemory(ctx, c), m.unpin(ctx, before)); err != nil {
		m.log.Warn("a stopped sandbox keeps part of its pause until it is started or removed", "sandbox", before.Name, "error", err)
	}
	return c.release(ctx, func(*record) {})
}

// claimToEnd moves a sandbox that does not run into a state without memory. With
// force, it does so even if the files that a paused one was writing cannot be
// uploaded, which are then kept on this host.
func (m *Manager) claimToEnd(ctx context.Context, before record, state client.State, force bool) (*claim, error) {
	if before.State != client.Paused || !before.writesBuckets() {
		return m.claim(ctx, before, func(r *record) { r.enter(state) })
	}
	// Nobody else may resume it meanwhile, and if this daemon dies it is paused.
	c, err := m.claim(ctx, before, func(r *record) { r.enter(client.Resuming) })
	if err != nil {
		return nil, err
	}
	if err = m.closeSavedFiles(ctx, c, force); err == nil {
		err = c.update(ctx, func(r *record) { r.enter(state) })
	}
	if err != nil {
		return nil, errors.Join(err, m.revert(ctx, c, before))
	}
	return c, nil
}

func (v *vm) stop(ctx context.Context) error {
	v.gate.Lock()
	defer v.gate.Unlock()
	return v.shelve(ctx, v.wrapUp(ctx, proto.Flush{Disk: true}))
}

// shelve ends the VM, and stores the sandbox as stopped. What went wrong before
// comes with the result.
func (v *vm) shelve(ctx context.Context, unclean error) error {
	v.kill(refusal(record{Name: v.name, State: client.Stopped}))
	diskAhead := (v.killed.Swap(false) || errors.Is(unclean, errUncollected)) && v.claim.record().ModeInUse == client.Bridge
	unclean = errors.Join(unclean, v.finishMounts(ctx))
	saved, err := v.m.storeFiles(ctx, v.claim, v.dir, savedVM{}, diskFiles)
	if err == nil {
		err = v.workspace.sync(ctx)
	}
	if err != nil {
		v.lose(ctx, "it could not be stored when it was stopped")
		return errors.Join(fmt.Errorf("sandbox %s is lost, and its disk stays on this host until it can be stored: %w", v.name, err), unclean)
	}
	if err := v.leave(ctx, client.Stopped, saved, diskAhead); err != nil || unclean == nil {
		return errors.Join(err, unclean)
	}
	return fmt.Errorf("sandbox %s is stopped, but %w", v.name, unclean)
}

// finishMounts follows the end of the VM. What cannot be stored stays on this host.
func (v *vm) finishMounts(ctx context.Context) (err error) {
	for _, mt := range slices.Backward(v.mounts) {
		if failed := mt.finish(ctx); failed != nil {
			err = errors.Join(err, fmt.Errorf("the files that were open in %s: %w", mt.site().path, failed))
			mt.close()
		}
	}
	if err != nil {
		v.m.keepUnpublished(v.claim, v.dir)
	}
	return err
}

var errUncollected = errors.New("its latest writes to the workspace are only on its disk")

// wrapUp ends the jobs, and gets all that they wrote out of the guest. If it
// cannot end them, it still saves what it can.
func (v *vm) wrapUp(ctx context.Context, f proto.Flush) error {
	v.interruptWriters()
	err := v.steps(ctx, v.guest.EndJobs)
	uncollected := v.eachMount(ctx, "collect", mount.collect)
	if uncollected != nil {
		uncollected = fmt.Errorf("%w: %w", errUncollected, v.explain(uncollected))
		f.Disk = true
	}
	if err = errors.Join(err, v.flush(ctx, f)); err != nil {
		err = fmt.Errorf("its guest did not shut down cleanly, so writes that it had not synced may be lost: %w", v.explain(err))
	}
	if err = errors.Join(uncollected, err); err != nil {
		v.log.Warn("a guest did not shut down", "error", err) // the caller may have hung up
	}
	return err
}
