package sandbox

import (
	"context"
	"errors"
	"fmt"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
)

// Delete removes a sandbox, and its workspace if that is private. A guest that
// does not flush its mounts is removed all the same, and the error says so; one
// whose disk has writes that a named workspace lacks is only stopped.
func (m *Manager) Delete(ctx context.Context, name string, opts client.DeleteOptions) (client.Removal, error) {
	result := client.Removal{Removed: name}
	err := m.change(ctx, name, func(ctx context.Context) error {
		r, v, err := m.standing(ctx, name)
		if err != nil {
			return err
		} else if opts.ID != "" && opts.ID != r.ID {
			return errcode.Errorf(errcode.NotFound, "the sandbox that is now called %s has another ID", name)
		}
		err = m.remove(ctx, r, v, removal{force: opts.Force})
		if result.Notices = m.unreportedAfter(ctx, r); err != nil {
			return withNotices(err, result.Notices)
		}
		return nil
	})
	if errors.Is(err, objstore.ErrNoBucket) || errors.Is(err, volume.ErrNotFound) {
		// Callers take "not found" to mean that the sandbox was gone already.
		err = errcode.Errorf(errcode.Failed, "%v", err)
	}
	return result, err
}

// removal says how and why a sandbox is removed.
type removal struct {
	force  bool   // give up writes that cannot be stored
	reason string // why the daemon does it by itself; empty if a user asked
}

func (m *Manager) remove(ctx context.Context, r record, v *vm, how removal) error {
	switch {
	case v != nil:
		return v.remove(ctx, how)
	case r.Lease != nil:
		return refusal(r)
	case !how.force && r.named() && r.ModeInUse == client.Bridge && (r.DiskAhead || r.State == client.Lost):
		return errcode.Errorf(errcode.WrongState, "the disk of sandbox %s may have writes that its workspace lacks; "+
			"`snapd start %[1]s` persists them, and `snapd rm --force %[1]s` gives them up", r.Name)
	}
	return m.removeStored(ctx, r, how)
}

func (m *Manager) removeStored(ctx context.Context, r record, how removal) error {
	if r.named() {
		if err := m.canUnpin(ctx, r); err != nil {
			return fmt.Errorf("sandbox %s is not removed, since the snapshot of its pause must go with it: %w", r.Name, err)
		}
	}
	c, err := m.claimToEnd(ctx, r, client.Removing, how.force)
	if err != nil {
		return err
	}
	return m.erase(ctx, c, how.reason)
}

// remove records "removing" only once nothing is left to save, since the next
// daemon keeps no files of a sandbox in that state.
func (v *vm) remove(ctx context.Context, how removal) error {
	v.gate.Lock()
	defer v.gate.Unlock()
	// No job is ended unless the store is there, and the sandbox still ours.
	if err := v.claim.update(ctx, func(*record) {}); err != nil {
		return err
	}
	r, fate := v.claim.record(), errcode.Errorf(errcode.NotFound, "sandbox %s was removed", v.name)
	if how.reason != "" {
		// The jobs are about to be ended, which their readers must not take for a result.
		fate = errcode.Errorf(errcode.NotFound, "sandbox %s was removed, because %s", v.name, how.reason)
		v.endedBy.Store(&fate)
	}
	var unclean error
	if r.named() || r.writesBuckets() {
		if unclean = v.wrapUp(ctx, proto.Flush{}); !how.force && r.named() && errors.Is(unclean, errUncollected) {
			return v.shelve(ctx, unclean)
		}
		v.kill(fate)
		if unclean = errors.Join(unclean, v.finishMounts(ctx)); unclean != nil {
			v.claim.notify("%v", unclean)
		}
	}
	if err := v.claim.update(ctx, func(r *record) { r.enter(client.Removing) }); err != nil {
		v.lose(ctx, "its removal could not be recorded")
		return errors.Join(err, unclean)
	}
	err := v.end(ctx, fate)
	unclean = errors.Join(unclean, v.workspace.takeLoss())
	if err = errors.Join(err, v.m.erase(ctx, v.claim, how.reason)); err != nil || unclean == nil {
		return errors.Join(err, unclean)
	}
	return fmt.Errorf("sandbox %s is removed, but %w", v.name, unclean)
}

// erase deletes all that a claimed sandbox has, and ends the claim. After a
// failure the sandbox stays in the state "removing".
func (m *Manager) erase(ctx context.Context, c *claim, reason string) error {
	r := c.record()
	m.noteDisksGivenUp(ctx, c)
	m.rescueSpools(ctx, c, m.local.vmDir(r.ID))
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
		*r = record{Name: r.Name, Notices: r.Notices}
		r.enter(removed)
		r.Reason = reason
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
