package sandbox

import (
	"context"
	"errors"
	"fmt"

	"wsfs/client"
	"wsfs/internal/guestproto"
	"wsfs/internal/volume"
)

// Stop ends a sandbox's processes, or discards them if it is paused, and keeps
// its disks and workspace in the store. A guest that does not shut down is stopped
// all the same, and the error says so.
func (m *Manager) Stop(ctx context.Context, name string) (client.Sandbox, error) {
	return m.transition(ctx, name, func(ctx context.Context, r record, v *vm) error {
		switch {
		case v != nil:
			return v.stop(ctx)
		case r.State == client.Stopped:
			return nil
		case r.State != client.Paused:
			return refusal(r)
		}
		c, err := m.claim(ctx, r, func(r *record) { r.enter(client.Stopped) })
		if err != nil {
			return err
		}
		if err := errors.Join(m.discardMemory(ctx, c), m.unpin(ctx, r)); err != nil {
			m.log.Warn("a stopped sandbox keeps part of its pause until it is started or removed", "sandbox", name, "error", err)
		}
		return c.release(ctx, func(*record) {})
	})
}

func (v *vm) stop(ctx context.Context) error {
	v.gate.Lock()
	defer v.gate.Unlock()
	unclean := v.wrapUp(ctx, guestproto.Flush{Disk: true})
	v.kill(refusal(record{Name: v.name, State: client.Stopped}))
	saved, err := v.storeFiles(ctx, savedVM{}, diskFiles)
	for _, mt := range v.mounts {
		if err == nil {
			err = mt.fs.Sync(ctx)
		}
	}
	if err != nil {
		v.lose(ctx, "it could not be stored when it was stopped")
		return errors.Join(fmt.Errorf("sandbox %s is lost, and a start on this host finds its disk: %w", v.name, err), unclean)
	}
	if err := v.leave(ctx, client.Stopped, saved); err != nil || unclean == nil {
		return errors.Join(err, unclean)
	}
	return fmt.Errorf("sandbox %s is stopped, but %w", v.name, unclean)
}

// wrapUp ends the jobs, and gets all that they wrote out of the guest. If it
// cannot end them, it still saves what it can.
func (v *vm) wrapUp(ctx context.Context, f guestproto.Flush) error {
	err := v.steps(ctx, v.guest.EndJobs)
	if err = errors.Join(err, v.flush(ctx, f)); err == nil {
		return nil
	}
	err = v.explain(err)
	v.log.Warn("a guest did not shut down", "error", err) // the caller may have hung up
	return fmt.Errorf("its guest did not shut down cleanly, so writes that it had not synced may be lost: %w", err)
}

// Remove deletes a sandbox, and its workspace if that is private. A guest that
// does not flush a named workspace is removed all the same, and the error says so.
func (m *Manager) Remove(ctx context.Context, name string) error {
	return m.change(ctx, name, func(ctx context.Context) error {
		if v := m.vm(name); v != nil {
			return v.remove(ctx)
		}
		r, err := m.existing(ctx, name)
		if err != nil {
			return err
		} else if r.Lease != nil {
			return refusal(r)
		}
		c, err := m.claim(ctx, r, func(r *record) { r.enter(client.Removing) })
		if err != nil {
			return err
		}
		return m.erase(ctx, c)
	})
}

func (v *vm) remove(ctx context.Context) error {
	v.gate.Lock()
	defer v.gate.Unlock()
	if err := v.claim.update(ctx, func(r *record) { r.enter(client.Removing) }); err != nil {
		return err
	}
	var unclean error
	if r := v.claim.record(); !r.private() {
		unclean = v.wrapUp(ctx, guestproto.Flush{})
	}
	err := v.end(ctx, failure(client.CodeNotFound, "sandbox %s was removed", v.name))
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

// deleteWorkspace deletes an internal workspace of a claimed sandbox.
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
