package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/metrics"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// Rollback puts a sandbox back to one of its checkpoints, or to the one that it was created from.
// It keeps its name, ports and settings, and its workspace keeps its name and history. It has the
// checkpoint's hardware until it next boots. What the rollback replaces becomes a checkpoint, which a
// notice names.
//
// A sandbox that was running runs afterwards. Any other is paused, or stopped if there is no memory.
func (m *Manager) Rollback(ctx context.Context, name, checkpoint string, opts model.RollbackOptions) (model.Sandbox, error) {
	l, wasRunning := m.lifecycle, false
	return l.transition(ctx, name, func(ctx context.Context, r record.Record, v *vm) error {
		if v == nil && (r.Lease != nil || r.State == model.Removing) {
			return m.records.Refuse(r)
		} else if err := checkComplete(r); err != nil {
			return err
		}
		target, err := m.checkpoints.whole(ctx, checkpoint)
		if err != nil {
			return err
		}
		how := rollback{target: target, warm: target.HasMemory() && !opts.Cold}
		wasRunning = wasRunning || r.Moving // a drain has only paused it on its way
		if err := l.checkRollback(r, how, v != nil || r.Moving); err != nil {
			return err
		}
		if v != nil {
			if err := v.pause(ctx); err != nil {
				return err
			}
			wasRunning, r = true, v.claim.Record()
		}
		err = l.rollBack(ctx, r, how)
		if !wasRunning || errors.Is(err, record.ErrStale) {
			return err
		}
		upErr := l.bringUp(ctx, name)
		if err == nil && upErr != nil {
			// The call has had an effect, so its error must not look like one that allows a repeat.
			return fmt.Errorf("sandbox %s is rolled back, but: %w", name, errcode.Opaque(upErr))
		}
		return errors.Join(err, errcode.Opaque(upErr))
	})
}

// rollback says where a sandbox is to go back to.
type rollback struct {
	target   record.Record
	warm     bool
	recovery bool // its host has died, and any daemon is to resume it afterwards
}

func (l *lifecycle) checkRollback(r record.Record, how rollback, isToRun bool) error {
	if how.target.Checkpoint.SandboxID != r.ID && how.target.Ref() != r.From {
		return errcode.Errorf(errcode.Invalid, "checkpoint %s was taken of another sandbox; `snapd create --from %[1]s` starts a new one from it", how.target.Name)
	}
	if r.HasWorkspace() != how.target.HasWorkspace() {
		return errcode.Errorf(errcode.Invalid, "of sandbox %s and checkpoint %s, only one has a bucket as its workspace", r.Name, how.target.Name)
	}
	// The memory of its own checkpoint holds only what the sandbox itself was given.
	if r.TakeHardware(how.target, how.warm); !how.warm {
		r = r.AtBoot()
	} else if how.target.Checkpoint.SandboxID != r.ID && how.target.CheckWarm(r) != nil {
		return errcode.Errorf(errcode.Invalid, "the memory of checkpoint %s needs other settings than sandbox %s has; "+
			"--cold leaves the memory out, and boots on the disk", how.target.Name, r.Name)
	}
	if !isToRun {
		return nil
	} else if err := l.admit(r); err != nil || !how.warm {
		return err
	}
	return l.checkpoints.checkWarm(how.target)
}

// bringUp resumes or starts a sandbox that has no VM.
func (l *lifecycle) bringUp(ctx context.Context, name string) error {
	r, err := l.records.Existing(ctx, name)
	if err != nil {
		return err
	} else if r.State == model.Stopped {
		return l.start(ctx, r, model.Starting)
	}
	return l.resume(ctx, r, nil)
}

// rollBack rolls back a sandbox that has no VM, and leaves it paused or stopped.
//
// The last write of the record is what switches its VM. The workspace is switched just before. If
// the rollback is cut short between the two, the sandbox is as after a restore of its workspace,
// and it already has the notice that names the checkpoint of what was replaced.
func (l *lifecycle) rollBack(ctx context.Context, before record.Record, how rollback) (err error) {
	c, err := l.claim(ctx, before, nil)
	if err != nil {
		return err
	}
	began := time.Now()
	defer func() { metrics.Transition("rollback", time.Since(began), err) }()
	state, err := l.storedInstant(ctx, how.target, how.warm)
	if err == nil && before.Run != "" {
		err = l.recovery.endRun(ctx, c)
	}
	if err == nil {
		err = l.saved.Stage(ctx, c, state.vm, state.savedID, state.confirm)
	}
	if err == nil {
		err = l.switchWorkspace(ctx, c, state, how)
	}
	if err == nil && (how.warm || before.StopsForPause()) {
		err = l.records.RemindOfExpiry(ctx, c.Record(), time.Now())
	}
	if err != nil {
		return errors.Join(fmt.Errorf("roll sandbox %s back: %w", before.Name, err), l.revert(ctx, c, before))
	}
	err = c.Release(ctx, func(r *record.Record) {
		r.Enter(storedState(how.warm))
		r.SetStored(state.savedID)
		r.TakeRunState(how.target)
		r.TakeHardware(how.target, how.warm)
		r.Moving, r.CheckpointedAt = how.recovery && how.warm, r.Ran
		// Only the checkpoints up to the target are in the past of its memory.
		r.RecoverFrom = r.RecoverFrom[:max(0, slices.Index(r.RecoverFrom, how.target.Ref()))]
		if how.warm {
			r.NoteCheckpoint(how.target.Ref())
			r.JobsFrom, r.Authority = how.target.JobsOrigin(), state.authority
		} else {
			r.JobsFrom = record.NewID() // the jobs go with the memory
		}
	})
	if err == nil {
		l.events.report(before, model.SandboxEvent{Type: model.EventRollback, Target: how.target.Name})
		l.events.Hurry()
	}
	return err
}

// switchWorkspace keeps the sandbox's state as a checkpoint, and then gives its workspace the
// tree of the target. It holds the workspace's lease throughout, so no write comes between.
func (l *lifecycle) switchWorkspace(ctx context.Context, c *record.Claim, target instant, how rollback) (err error) {
	r := c.Record()
	var files *vfs.FS
	if r.HasWorkspace() && !r.ReadOnly {
		if files, err = l.workspaces.OpenForRollback(ctx, r); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, files.Close(ctx)) }()
	}
	if r.State == model.Lost {
		if err := l.notifyOfRecoveryWorkspaces(ctx, c); err != nil {
			return err
		}
	}
	if err := l.keepReplaced(ctx, c, how); err != nil || files == nil {
		return err
	}
	return l.workspaces.RollBack(ctx, files, target.workspace, r, target.confirm)
}

// keepReplaced makes the checkpoint of what a rollback replaces, and stores the notice that names it.
func (l *lifecycle) keepReplaced(ctx context.Context, c *record.Claim, how rollback) error {
	r := c.Record()
	if r.NeverRan() {
		return nil
	}
	purpose, cause := "before-rollback", "it was told to go back to checkpoint "+how.target.Name
	if how.recovery {
		purpose, cause = "before-recovery", fmt.Sprintf("its host was lost, so it goes on from checkpoint %s of %s",
			how.target.Name, how.target.Created.Format(time.RFC3339))
	}
	spec := model.CheckpointSpec{Name: record.GeneratedName(r.Name, purpose), Kind: model.KindReplaced, Cold: !r.HasMemory(), Labels: r.Labels}
	_, err := l.checkpoints.make(ctx, r, spec, func(use func(instant) error) error {
		state, err := l.storedInstant(ctx, r, !spec.Cold)
		if err != nil {
			return err
		}
		return use(state)
	})
	if err != nil {
		return fmt.Errorf("keep what it has now: %w", err)
	}
	c.Notify("%s; what it had until then is the checkpoint %s", cause, spec.Name)
	return c.Update(ctx, nil)
}

// recoverOrphan lets a sandbox whose host has died go on here, from the newest checkpoint of its
// memory. If it has none, it boots on its newest disks.
func (l *lifecycle) recoverOrphan(ctx context.Context, r record.Record) error {
	if err := l.admit(r); err != nil {
		return err
	}
	l.recovery.interruptUpload(r.Name)
	for _, ref := range slices.Backward(r.RecoverFrom) {
		target, err := l.checkpoints.stored.Current(ctx, ref.Name)
		if err != nil {
			return err
		} else if target.Ref() != ref || !target.HasMemory() {
			continue
		}
		if err := l.checkpoints.checkWarm(target); err != nil {
			return err // another daemon may be able to
		}
		if err := l.rollBack(ctx, r, rollback{target: target, warm: true, recovery: true}); err != nil {
			return err
		}
		return l.bringUp(ctx, r.Name)
	}
	if err := l.start(ctx, r, model.Starting); err != nil {
		return err
	}
	c := l.registry.vm(r.Name).claim
	c.Notify("its host was lost while it had no checkpoint of its memory, so it has booted again, without its processes")
	return c.Update(ctx, nil)
}
