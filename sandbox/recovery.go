package sandbox

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/model"
)

// firstRetry is the wait before work on a VM's directory is tried again. Later waits double,
// up to a quarter of a lease.
const firstRetry = 500 * time.Millisecond

// recovery sees to it that nothing is thrown away that a dead daemon or VM has left on this
// host. A VM that still runs is adopted (sweep.go, adopt.go). The disks of one that has ended
// are uploaded (lostdisks.go), or kept as a new sandbox if theirs has gone on without them
// (leftdisks.go).
type recovery struct {
	*parts

	monitors sync.Map // by sandbox ID, the vmm.Monitor that a dead daemon left, until it is adopted or killed
	unswept  sync.Map // by sandbox ID, the error that has kept the sweep from judging a directory

	journalsLeft atomic.Bool // a journal may have writes that the store lacks; see retryJournals

	uploads     sync.Map // by sandbox name, the upload of its disks
	uploadSlots *semaphore.Weighted
}

// retry repeats work on a VM's directory in the background, until it succeeds or the daemon
// stops. The next daemon's sweep finds what is left.
func (rc *recovery) retry(id string, work func(context.Context) error) {
	rc.tasks.others.Go(func() {
		logged := ""
		for wait := firstRetry; rc.tasks.sleep(wait); wait = min(2*wait, rc.opts.Lease/4) {
			err := work(rc.tasks.untilStop)
			if err == nil || rc.tasks.untilStop.Err() != nil {
				return
			}
			if err.Error() != logged {
				logged = err.Error()
				rc.log.Warn("cannot recover what a VM left; trying again", "directory", rc.dir.VM(id), "error", err)
			}
		}
	})
}

func (rc *recovery) recoverDirLater(id string) {
	rc.retry(id, func(ctx context.Context) error { return rc.recoverDir(ctx, id) })
}

// recoverDir keeps whatever the directory of an ended VM holds that the store lacks, and
// removes the rest. It may be repeated, and leaves a directory alone that is in use again.
func (rc *recovery) recoverDir(ctx context.Context, id string) error {
	mark, err := rc.markOf(ctx, id)
	if err != nil || mark.Sandbox == "" {
		return err // with no mark, the directory is gone, or a sandbox is coming up in it
	}
	return rc.registry.withLock(ctx, mark.Sandbox, func(context.Context) error {
		// The name may be a newer sandbox's by now, whose VM or upload has another directory.
		if v := rc.registry.vm(mark.Sandbox); rc.isUploading(mark.Sandbox, id) || v != nil && v.sandboxID == id {
			return nil
		}
		if now, _ := rc.dir.ReadMark(id); now != mark {
			return nil // whoever had the lock before has dealt with it
		}
		r, err := rc.records.Current(ctx, mark.Sandbox)
		if err != nil {
			return err
		}
		return rc.recoverRun(ctx, r, id, mark)
	})
}

// recoverRun decides what becomes of the disks in a directory. It needs the sandbox's lock.
func (rc *recovery) recoverRun(ctx context.Context, r record.Record, id string, mark statedir.Mark) error {
	if r.ID != id {
		rc.removeOrphan(ctx, id, mark.Sandbox)
		return nil
	}
	// If the sandbox has run elsewhere meanwhile, the journal becomes a recovery workspace.
	rc.storeJournal(ctx, r)
	switch {
	case rc.isAdoptable(r, id):
		// The lease looks like another daemon's only because the dead one had another name for this host.
		r.Lapse()
		return rc.salvage(ctx, r, mark)
	case r.Run == mark.Run && r.Lease != nil:
		return rc.records.Refuse(r) // whether these disks are still needed shows once that lease has ended
	case r.Run == mark.Run && r.State == model.Lost:
		return rc.salvage(ctx, r, mark)
	case rc.isLeftBehind(r, mark):
		return rc.setAside(r, mark)
	case statedir.IsServed(rc.dir.VM(id)) && !rc.isStored(r):
		rc.removeOrphan(ctx, id, mark.Sandbox) // the record no longer waits for this run
		return nil
	}
	rc.dir.Remove(id) // it was stored or is being removed, and only the clean-up was cut short
	return nil
}

// removeOrphan clears a directory that belongs to no sandbox.
func (rc *recovery) removeOrphan(ctx context.Context, id, name string) {
	for _, text := range rc.mountProvider.KeepSpools(name, rc.dir.VM(id)) {
		rc.log.Warn(text, "sandbox", name) // the result of its removal has said where such files go
	}
	rc.dir.Remove(id)
	// Its workspace may have outlived it, but no record says which one that is.
	if err := rc.replayJournals(ctx); err != nil {
		rc.log.Warn("some writes are still only in a journal", "error", err)
		rc.journalsLeft.Store(true)
	}
}

// salvage keeps what it can of a lost sandbox whose newest disks are on this host.
func (rc *recovery) salvage(ctx context.Context, r record.Record, mark statedir.Mark) error {
	// A manifest of this run shows that the VM was saved for a pause, and has not run since.
	// Memory is never synced, so that pause can be finished only within the same boot.
	if manifest, err := saved.ReadLocalManifest(rc.dir.VM(r.ID)); err == nil && manifest.Run == r.Run && mark.Boot == rc.dir.Boot {
		if err := rc.finishPause(ctx, r, manifest); err != nil {
			return fmt.Errorf("finish the pause of sandbox %s: %w", r.Name, err)
		}
		rc.log.Info("finished a pause that was cut short", "sandbox", r.Name)
		return nil
	}
	c, err := rc.lifecycle.claim(ctx, r, nil)
	if err != nil {
		return err
	}
	rc.log.Warn("a sandbox is lost; `snapd start` boots it again", "sandbox", r.Name, "reason", r.Reason)
	return rc.storeLost(ctx, c)
}

// finishPause completes the pause of a daemon that died, with its monitor, after the save.
func (rc *recovery) finishPause(ctx context.Context, r record.Record, manifest saved.Manifest) error {
	c, err := rc.lifecycle.claim(ctx, r, nil)
	if err != nil {
		return err
	}
	manifestID, err := rc.saved.Save(ctx, c, rc.dir.VM(r.ID), manifest)
	if err == nil {
		err = rc.records.RemindOfExpiry(ctx, r, time.Now())
	}
	if err != nil {
		return errors.Join(err, c.Release(ctx, nil))
	}
	err = c.Release(ctx, func(r *record.Record) {
		r.Enter(model.Paused)
		r.SetStored(manifestID)
	})
	if err == nil {
		rc.dir.Remove(r.ID)
	}
	return err
}

// keepOnlyDisks clears the directory of a VM that has ended, apart from the disks. It first
// rescues the half-written files of its bucket mounts.
func (rc *recovery) keepOnlyDisks(ctx context.Context, c *record.Claim) {
	id := c.Record().ID
	rc.mountProvider.RescueSpools(ctx, c, rc.dir.VM(id))
	rc.dir.RemoveAllButDisks(id)
}

// replayJournal stores the writes to a sandbox's workspace that only this host has.
func (rc *recovery) replayJournal(ctx context.Context, r record.Record) error {
	if !r.HasWorkspace() {
		return nil
	}
	err := rc.workspaces.ReplayJournal(ctx, r.WorkspaceName())
	if err != nil {
		rc.journalsLeft.Store(true)
	}
	return err
}

// storeJournal is replayJournal that leaves a failure to retryJournals.
func (rc *recovery) storeJournal(ctx context.Context, r record.Record) {
	if err := rc.replayJournal(ctx, r); err != nil {
		rc.log.Warn("a sandbox's last writes are still only in its journal, which will be tried again", "sandbox", r.Name, "error", err)
	}
}

// replayJournals stores what dead writers have left on this host. It leaves out the VM workspaces
// of the directories here: those are replayed under their sandbox's claim, and the VM may still run.
func (rc *recovery) replayJournals(ctx context.Context) (err error) {
	for _, name := range rc.store.LocalNames() {
		if id, isVM := record.IDOfVMWorkspace(name); !isVM || !rc.dir.Has(id) {
			err = errors.Join(err, rc.workspaces.ReplayJournal(ctx, name))
		} else if rc.store.HasDeadJournal(ctx, name) {
			rc.journalsLeft.Store(true) // it may outlast the directory
		}
	}
	return err
}

// retryJournals goes on where a replay met a crash, an outage, or the lease of a dead daemon
// that had another name for this host, as each Kubernetes pod does. It looks at all workspaces,
// since the sandbox may be gone, or its journal may have moved to a recovery workspace.
func (rc *recovery) retryJournals(ctx context.Context) {
	if rc.journalsLeft.Swap(false) && rc.replayJournals(ctx) != nil {
		rc.journalsLeft.Store(true)
	}
}
