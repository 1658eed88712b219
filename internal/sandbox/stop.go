package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"wsfs/client"
	"wsfs/internal/guestproto"
	"wsfs/internal/store"
	"wsfs/internal/volume"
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
		case r.State == client.Stopped:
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
	if err = m.closeSavedFiles(ctx, before, force); err != nil && force {
		m.log.Warn("a sandbox's half-written files are not uploaded", "sandbox", before.Name, "error", errors.Unwrap(err))
		err = nil
	}
	if err == nil {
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
	return v.shelve(ctx, v.wrapUp(ctx, guestproto.Flush{Disk: true}))
}

// shelve ends the VM, and stores the sandbox as stopped. What went wrong before
// comes with the result.
func (v *vm) shelve(ctx context.Context, unclean error) error {
	v.kill(refusal(record{Name: v.name, State: client.Stopped}))
	diskAhead := (v.killed.Swap(false) || errors.Is(unclean, errUncollected)) && v.claim.record().ModeInUse == client.Bridge
	unclean = errors.Join(unclean, v.finishMounts(ctx))
	saved, err := v.m.storeFiles(ctx, v.claim, savedVM{}, diskFiles)
	if err == nil {
		err = v.workspace.sync(ctx)
	}
	if err != nil {
		v.lose(ctx, "it could not be stored when it was stopped")
		return errors.Join(fmt.Errorf("sandbox %s is lost, and a start on this host finds its disk: %w", v.name, err), unclean)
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
	if err == nil {
		return nil
	}
	return errors.Join(err, v.m.keepUnpublished(v.claim.record()))
}

var errUncollected = errors.New("its latest writes to the workspace are only on its disk")

// wrapUp ends the jobs, and gets all that they wrote out of the guest. If it
// cannot end them, it still saves what it can.
func (v *vm) wrapUp(ctx context.Context, f guestproto.Flush) error {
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

// Remove deletes a sandbox, and its workspace if that is private. A guest that
// does not flush its mounts is removed all the same, and the error says so; one
// whose disk has writes that a named workspace lacks is only stopped. With
// force, writes that cannot be stored are given up.
func (m *Manager) Remove(ctx context.Context, name string, force bool) error {
	err := m.remove(ctx, name, force)
	if errors.Is(err, store.ErrNoBucket) || errors.Is(err, volume.ErrNotFound) {
		// Callers take "not found" to mean that the sandbox was gone already.
		return failure(client.CodeFailed, "%v", err)
	}
	return err
}

func (m *Manager) remove(ctx context.Context, name string, force bool) error {
	return m.change(ctx, name, func(ctx context.Context) error {
		r, v, err := m.standing(ctx, name)
		switch {
		case err != nil:
			return err
		case v != nil:
			return v.remove(ctx, force)
		case r.Lease != nil:
			return refusal(r)
		case !force && r.named() && r.ModeInUse == client.Bridge && (r.DiskAhead || r.State == client.Lost):
			return failure(client.CodeWrongState, "the disk of sandbox %s may have writes that its workspace lacks; "+
				"`snapd start %[1]s` persists them, and `snapd rm --force %[1]s` gives them up", name)
		}
		return m.removeStored(ctx, r, force)
	})
}

func (m *Manager) removeStored(ctx context.Context, r record, force bool) error {
	if r.named() {
		if err := m.canUnpin(ctx, r); err != nil {
			return fmt.Errorf("sandbox %s is not removed, since the snapshot of its pause must go with it: %w", r.Name, err)
		}
	}
	c, err := m.claimToEnd(ctx, r, client.Removing, force)
	if err != nil {
		return err
	}
	return m.erase(ctx, c)
}

// remove records "removing" only once nothing is left to save, since the next
// daemon keeps no files of a sandbox in that state.
func (v *vm) remove(ctx context.Context, force bool) error {
	v.gate.Lock()
	defer v.gate.Unlock()
	// No job is ended unless the store is there, and the sandbox still ours.
	if err := v.claim.update(ctx, func(*record) {}); err != nil {
		return err
	}
	r, fate := v.claim.record(), failure(client.CodeNotFound, "sandbox %s was removed", v.name)
	var unclean error
	if r.named() || r.writesBuckets() {
		if unclean = v.wrapUp(ctx, guestproto.Flush{}); !force && r.named() && errors.Is(unclean, errUncollected) {
			return v.shelve(ctx, unclean)
		}
		v.kill(fate)
		unclean = errors.Join(unclean, v.finishMounts(ctx))
	}
	if err := v.claim.update(ctx, func(r *record) { r.enter(client.Removing) }); err != nil {
		v.lose(ctx, "its removal could not be recorded")
		return errors.Join(err, unclean)
	}
	err := v.end(ctx, fate)
	if err = errors.Join(err, v.m.erase(ctx, v.claim)); err != nil || unclean == nil {
		return errors.Join(err, unclean)
	}
	return fmt.Errorf("sandbox %s is removed, but %w", v.name, unclean)
}

// erase deletes all that a claimed sandbox has, and ends the claim. After a
// failure the sandbox stays in the state "removing".
func (m *Manager) erase(ctx context.Context, c *claim) error {
	r := c.record()
	m.dropFiles(r.ID)
	m.dropPorts(r)
	err := m.deleteWorkspace(ctx, r.vmWorkspace())
	if r.private() {
		err = errors.Join(err, m.deletePrivate(ctx, r))
	} else if !r.fresh() {
		err = errors.Join(err, m.unpin(ctx, r))
	}
	if err != nil {
		err = fmt.Errorf("sandbox %s is only partly removed; run `snapd rm %[1]s` again: %w", r.Name, err)
		return errors.Join(err, c.release(ctx, func(r *record) { r.enter(client.Removing) }))
	}
	return c.release(ctx, func(r *record) {
		*r = record{Name: r.Name}
		r.enter(removed)
	})
}

// deleteWorkspace deletes an internal workspace that nobody needs.
func (m *Manager) deleteWorkspace(ctx context.Context, name string) error {
	w, err := m.store.Open(ctx, name, volume.Options{TakeOver: true, Purpose: "snapd rm"})
	if errors.Is(err, volume.ErrNotFound) {
		return nil
	} else if err != nil {
		return err
	}
	if err = removeSnapshots(ctx, w, func(s volume.Snapshot) bool { return s.Kind == volume.KindPause }); err == nil {
		err = w.Delete(ctx)
	}
	if err != nil {
		w.Abandon()
	}
	return err
}
