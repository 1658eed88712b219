package sandbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/joblist"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/model"
)

// Stop ends a sandbox's processes, or discards them if it is paused. Its disks and workspace
// stay in the store. A guest that does not shut down is stopped all the same, and the error
// says so.
func (m *Manager) Stop(ctx context.Context, name string) (model.Sandbox, error) {
	return m.lifecycle.transition(ctx, name, func(ctx context.Context, r record.Record, v *vm) error {
		if v == nil {
			return m.lifecycle.stopStored(ctx, r, false)
		}
		return v.stop(ctx)
	})
}

func (v *vm) stop(ctx context.Context) error {
	defer v.guest.NewCalls.Block()()
	return v.storeStopped(ctx, v.shutDown(ctx, proto.Flush{Disk: true}))
}

// Kill is Stop that does not wait for the guest, nor for a change of state that is waiting
// for the guest. It keeps all that the host has.
func (m *Manager) Kill(ctx context.Context, name string) (model.Sandbox, error) {
	if v := m.registry.vm(name); v != nil {
		v.kill()
	}
	return m.lifecycle.transition(ctx, name, func(ctx context.Context, r record.Record, v *vm) error {
		if v == nil {
			return m.lifecycle.stopStored(ctx, r, true)
		}
		v.kill() // it may have come up since the first look
		return v.storeStopped(ctx, nil)
	})
}

// kill ends the VM on purpose. It does not need the sandbox's lock.
func (v *vm) kill() {
	v.activity.enter(killed)
	v.guest.Kill(v.stateError(model.Stopped))
}

// stopStored stops a sandbox that has no VM.
func (l *lifecycle) stopStored(ctx context.Context, r record.Record, force bool) error {
	if r.State == model.Stopped && r.Lease == nil {
		return nil
	} else if r.State != model.Paused {
		return l.records.Refuse(r)
	}
	c, err := l.claimWithoutMemory(ctx, r, model.Stopped, force)
	if err != nil {
		return err
	}
	jobs, cut := l.giveUpPause(ctx, r)
	if err = l.saved.DiscardMemoryButJobs(ctx, c, jobs); err == nil {
		l.events.jobEnded(r, cut...) // or else the next start finds them
	}
	if err = errors.Join(err, l.workspaces.DropPauseSnapshots(ctx, r)); err != nil {
		l.log.Warn("a stopped sandbox keeps part of its pause until it is started or removed", "sandbox", r.Name, "error", err)
	}
	return c.Release(ctx, nil)
}

// giveUpPause is for a paused sandbox whose memory is to go. It audits the pause, and returns the jobs
// that end with that memory, and the list that says so. That is nil if it stays the same, or cannot be read.
func (l *lifecycle) giveUpPause(ctx context.Context, r record.Record) (list []byte, cut []joblist.Entry) {
	l.events.auditPause(r, func() ([]volume.Snapshot, error) { return l.workspaces.Snapshots(ctx, r.WorkspaceName()) })
	jobs, _, err := l.readJobs(ctx, r)
	hadPrints := len(jobs.Prints) > 0
	if cut = jobs.CutAll(); err != nil || len(cut) == 0 && !hadPrints {
		return nil, nil
	}
	return jobs.Encode(), cut
}

// claimWithoutMemory moves a sandbox that has no VM into a state without saved memory. It
// first uploads the files that a paused guest had half written. If that fails, it goes on
// only with force, and then keeps those files on this host.
func (l *lifecycle) claimWithoutMemory(ctx context.Context, before record.Record, state model.State, force bool) (*record.Claim, error) {
	if before.State != model.Paused || !before.WritesBuckets() {
		return l.claim(ctx, before, enter(state))
	}
	// In the state "resuming" nobody else can resume it, and it is paused again if this daemon dies.
	c, err := l.claim(ctx, before, enter(model.Resuming))
	if err != nil {
		return nil, err
	}
	if err = l.mountProvider.RescuePausedFiles(ctx, c, force); err == nil {
		err = c.Update(ctx, enter(state))
	}
	if err != nil {
		return nil, errors.Join(err, l.revert(ctx, c, before))
	}
	return c, nil
}

var errOnlyOnDisk = errors.New("its latest writes to the workspace are only on its disk")

// shutDown ends the jobs, and gets all that they wrote out of the guest. If it cannot end
// them, it still saves what it can.
func (v *vm) shutDown(ctx context.Context, flush proto.Flush) error {
	v.mounts.InterruptWriters()
	err := v.guest.Call(ctx, v.guest.Agent.EndJobs)
	collectErr := v.mounts.Collect(ctx)
	if collectErr != nil {
		collectErr = fmt.Errorf("%w: %w", errOnlyOnDisk, v.guest.Explain(collectErr))
		flush.Disk = true
	}
	if err = errors.Join(err, v.guest.Flush(ctx, flush)); err != nil {
		err = fmt.Errorf("its guest did not shut down cleanly, so writes that it had not synced may be lost: %w", v.guest.Explain(err))
	} else if collectErr == nil {
		if err := v.jobs.catchUp(ctx, false); err != nil {
			v.log.Warn("cannot learn how a sandbox's jobs have ended", "error", err)
		}
	}
	if err = errors.Join(collectErr, err); err != nil {
		v.log.Warn("a guest did not shut down", "error", err) // the caller may have hung up
	}
	return err
}

// storeStopped ends the VM, and stores the sandbox as stopped. unclean is what went wrong
// in its shutdown, and becomes part of the result.
func (v *vm) storeStopped(ctx context.Context, unclean error) error {
	rights := v.claim.Record().Rights
	if unclean == nil && v.guest.Alive() {
		rights = v.askRights(ctx)
	}
	v.guest.Kill(v.stateError(model.Stopped))
	notCollected := v.activity.current() == killed || errors.Is(unclean, errOnlyOnDisk)
	unclean = errors.Join(unclean, v.mounts.Finish(ctx))
	v.jobs.cutAll(ctx, !notCollected || v.claim.Record().ModeInUse != model.Bridge)
	v.recovery.forgetKeptRuns(ctx, v.claim)
	var manifestID string
	err := v.files.Capture(ctx, false)
	if err == nil {
		manifestID, _, err = v.files.Store(ctx, saved.Manifest{Jobs: v.jobs.save(ctx, false)}, true)
	}
	if err == nil {
		err = v.mounts.Workspace.Sync(ctx)
	}
	if r := v.claim.Record(); err == nil && r.StopsForPause() {
		err = v.records.RemindOfExpiry(ctx, r, time.Now())
	}
	if err != nil {
		v.markLost(ctx, "it could not be stored when it was stopped")
		return errors.Join(fmt.Errorf("sandbox %s is lost, and its disk stays on this host until it can be stored: %w", v.name, err), unclean)
	}
	err = v.releaseAndEnd(ctx, model.Stopped, func(r *record.Record) {
		r.SetStored(manifestID)
		r.DiskAhead, r.Rights = notCollected && r.ModeInUse == model.Bridge, rights
	})
	if err != nil || unclean == nil {
		return errors.Join(err, unclean)
	}
	return fmt.Errorf("sandbox %s is stopped, but %w", v.name, unclean)
}
