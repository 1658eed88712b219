package sandbox

import (
	"context"
	"errors"
	"fmt"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// ErrRemoved is in the error of a call that the removal of its sandbox has cut short.
var ErrRemoved = errcode.New(errcode.NotFound, "was removed")

// Delete removes a sandbox, and its workspace if that is private. A guest that does not
// flush its mounts is removed all the same, and the error says so. A sandbox whose disk has
// writes that its named workspace lacks is only stopped.
func (m *Manager) Delete(ctx context.Context, name string, opts model.DeleteOptions) (result model.Removal, err error) {
	err = m.lifecycle.change(ctx, name, func(ctx context.Context, r record.Record, v *vm) (err error) {
		if opts.ID != "" && opts.ID != r.ID {
			return errcode.Errorf(errcode.NotFound, "the sandbox that is now called %s has another ID", name)
		}
		if how := (removal{force: opts.Force}); v != nil {
			err = v.remove(ctx, how)
		} else {
			err = m.lifecycle.removeIfSafe(ctx, r, how)
		}
		result = model.Removal{Labels: r.Labels, Notices: m.lifecycle.lastNotices(ctx, name)}
		if err != nil {
			return record.WithNotices(err, result.Notices)
		}
		return nil
	})
	if errors.Is(err, objstore.ErrNoBucket) || errors.Is(err, volume.ErrNotFound) {
		// Callers take "not found" to mean that the sandbox was gone already.
		err = errcode.Errorf(errcode.Failed, "%v", err)
	}
	return result, err
}

// lastNotices is unreportedNotices for the result of a removal. A tombstone need not keep them after that.
func (l *lifecycle) lastNotices(ctx context.Context, name string) []string {
	ctx, cancel := context.WithTimeout(ctx, l.opts.Lease/4)
	defer cancel()
	r, _ := l.records.Read(ctx, name)
	_ = l.records.DropNotices(ctx, r) // or else the cleaner will
	return r.Unreported()
}

// removal says how and why a sandbox is removed.
type removal struct {
	force  bool   // give up writes that cannot be stored
	reason string // why the daemon does it by itself; empty if a user asked
}

// removeIfSafe is removeStored, unless that would lose writes to a named workspace.
func (l *lifecycle) removeIfSafe(ctx context.Context, r record.Record, how removal) error {
	if r.Lease != nil {
		return l.records.Refuse(r)
	}
	if !how.force && r.HasNamedWorkspace() && r.ModeInUse == model.Bridge && (r.DiskAhead || r.State == model.Lost) {
		return errcode.Errorf(errcode.WrongState, "the disk of sandbox %s may have writes that its workspace lacks; "+
			"`snapd start %[1]s` persists them, and `snapd rm --force %[1]s` gives them up", r.Name)
	}
	return l.removeStored(ctx, r, how)
}

// removeStored removes a sandbox that has no VM.
func (l *lifecycle) removeStored(ctx context.Context, r record.Record, how removal) error {
	if r.HasNamedWorkspace() {
		if err := l.workspaces.CanDropPauseSnapshots(ctx, r); err != nil {
			return fmt.Errorf("sandbox %s is not removed, since the snapshot of its pause must go with it: %w", r.Name, err)
		}
	}
	c, err := l.claimWithoutMemory(ctx, r, model.Removing, how.force)
	if err != nil {
		return err
	}
	if r.State == model.Paused {
		_, cut := l.giveUpPause(ctx, r)
		l.events.jobEnded(r, cut...)
	}
	return l.erase(ctx, c, how.reason)
}

// remove removes a running sandbox. It records "removing" only once nothing is left to
// save, since the next daemon keeps no files of a sandbox in that state.
func (v *vm) remove(ctx context.Context, how removal) error {
	defer v.guest.NewCalls.Block()()
	// End no job unless the store answers, and the sandbox is still ours.
	if err := v.claim.Update(ctx, nil); err != nil {
		return err
	}
	r, removed := v.claim.Record(), fmt.Errorf("sandbox %s %w", v.name, ErrRemoved)
	if how.reason != "" {
		removed = fmt.Errorf("%w, because %s", removed, how.reason)
		v.guest.AnnounceEnd(removed)
	}
	var unclean error
	if r.HasNamedWorkspace() || r.WritesBuckets() {
		unclean = v.shutDown(ctx, proto.Flush{})
		if !how.force && r.HasNamedWorkspace() && errors.Is(unclean, errOnlyOnDisk) {
			return v.storeStopped(ctx, unclean)
		}
		v.guest.Kill(removed)
		if unclean = errors.Join(unclean, v.mounts.Finish(ctx)); unclean != nil {
			v.claim.Notify("%v", unclean)
		}
	}
	if err := v.claim.Update(ctx, enter(model.Removing)); err != nil {
		v.cannotRunOn(ctx, "its removal could not be recorded")
		return errors.Join(err, unclean)
	}
	err := v.end(ctx, removed)
	unclean = errors.Join(unclean, v.mounts.Workspace.TakeLoss())
	if err = errors.Join(err, v.lifecycle.erase(ctx, v.claim, how.reason)); err != nil || unclean == nil {
		return errors.Join(err, unclean)
	}
	return fmt.Errorf("sandbox %s is removed, but %w", v.name, unclean)
}

// erase deletes all that a claimed sandbox has, and ends the claim. After a failure the
// sandbox is in the state "removing".
func (l *lifecycle) erase(ctx context.Context, c *record.Claim, reason string) error {
	r := c.Record()
	l.recovery.notifyOfDisksGivenUp(ctx, c)
	l.mountProvider.RescueSpools(ctx, c, l.dir.VM(r.ID))
	l.dir.Remove(r.ID)
	l.ports.Drop(r.Name)
	if r.Indexed && r.State == model.Removing {
		_ = l.records.DropFromIndex(ctx, r.ID, r.Name) // or else the cleaner will
	}
	err := l.deleteWorkspaces(ctx, c)
	if errors.Is(err, record.ErrTakenOver) {
		c.End()
		return err
	} else if err != nil {
		err = fmt.Errorf("sandbox %s is only partly removed; run `snapd rm %[1]s` again: %w", r.Name, err)
		return errors.Join(err, c.Release(ctx, enter(model.Removing)))
	}
	return c.Release(ctx, func(r *record.Record) { r.Bury(reason) })
}

// deleteWorkspaces deletes the own workspaces of a sandbox or checkpoint, whoever holds them, and
// a sandbox's periodic checkpoints. It first records
// the state "removing". Otherwise the lease might have lapsed, and another daemon might have
// started the sandbox on them.
func (l *lifecycle) deleteWorkspaces(ctx context.Context, c *record.Claim) error {
	r := c.Record()
	if r.State != model.Removing {
		if err := c.Update(ctx, enter(model.Removing)); err != nil {
			// This daemon may have stalled, and have made them only after another had removed the record.
			if r.State == model.Starting && !r.Recovering && errors.Is(err, record.ErrTakenOver) && c.IsGone(ctx) {
				return errors.Join(err, l.saved.Delete(ctx, r), l.workspaces.Delete(ctx, volume.InternalName(volume.PrivatePurpose, r.ID)))
			}
			return err
		}
	}
	_, err := l.checkpoints.removePeriodic(ctx, r, r.Periodic)
	err = errors.Join(err, l.saved.Delete(ctx, r))
	if r.HasPrivateWorkspace() {
		return errors.Join(err, l.workspaces.DeletePrivate(ctx, r))
	} else if !r.NeverRan() || r.Copying {
		err = errors.Join(err, l.workspaces.DropPauseSnapshots(ctx, r), l.workspaces.DropJobSnapshots(ctx, r))
	}
	if r.HasNamedWorkspace() {
		if err := l.workspaces.DropInitial(ctx, r); err != nil {
			l.log.Info("the snapshot of the files that a sandbox began with stays until a later collection", "sandbox", r.Name, "reason", err)
		}
	}
	return err
}
