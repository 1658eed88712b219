package sandbox

import (
	"context"
	"fmt"

	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
)

// When a VM dies, its root disk is newer than the stored one: by seconds if it was served, and
// otherwise by its whole run. Its host uploads the rest, so that any other host can start on it.
//
// Until the upload is through, the daemon keeps its claim on the lost sandbox, so other
// daemons pass a start on to it. On this host the claim does not count: a change of state
// interrupts the upload, and finds the disk where it is.

// upload is one that is under way.
type upload struct {
	sandboxID string
	cancel    context.CancelFunc
	ended     chan struct{} // closed once its claim has ended
}

// storeLost takes over the claim of a sandbox that is recorded as lost, and whose newest disks
// are here. It rescues the half-written files, and begins the upload. It needs the sandbox's lock.
func (rc *recovery) storeLost(ctx context.Context, c *record.Claim) error {
	r := c.Record()
	rc.keepOnlyDisks(ctx, c)
	if err := c.Update(ctx, nil); err != nil { // which stores the notices
		c.End()
		return err
	}
	ctx, cancel := context.WithCancel(rc.tasks.ctx)
	ended := make(chan struct{})
	rc.uploads.Store(r.Name, upload{r.ID, cancel, ended})
	rc.tasks.others.Go(func() {
		defer cancel()
		err := rc.uploadDisks(ctx, c)
		// After a failure the lease is not released: it lasts until the next try renews it.
		c.End()
		rc.uploads.Delete(r.Name)
		close(ended)
		if err == nil {
			return
		}
		if ctx.Err() == nil {
			rc.log.Warn("the root disk of a lost sandbox is still only on this host", "sandbox", r.Name, "error", err)
		}
		rc.recoverDirLater(r.ID)
	})
	return nil
}

// interruptUpload returns once no upload has a claim on the sandbox. It needs the sandbox's
// lock, which keeps a new upload from beginning.
func (rc *recovery) interruptUpload(name string) {
	if u, ok := rc.uploads.Load(name); ok {
		u.(upload).cancel()
		<-u.(upload).ended
	}
}

func (rc *recovery) isUploading(name, id string) bool {
	u, ok := rc.uploads.Load(name)
	return ok && u.(upload).sandboxID == id
}

func (rc *recovery) uploadDisks(ctx context.Context, c *record.Claim) error {
	// Once the lease is released, another host may start it on the workspace's last commit.
	if err := rc.replayJournal(ctx, c.Record()); err != nil {
		return fmt.Errorf("store its last writes: %w", err)
	}
	if err := rc.uploadSlots.Acquire(ctx, 1); err != nil {
		return err
	}
	defer rc.uploadSlots.Release(1)
	id := c.Record().ID
	manifestID, err := rc.saved.Save(ctx, c, rc.dir.VM(id), saved.Manifest{})
	if err == nil {
		err = c.Release(ctx, func(r *record.Record) { r.SetStored(manifestID) })
	}
	if err != nil {
		return fmt.Errorf("store its disks: %w", err)
	}
	rc.dir.Remove(id)
	return nil
}

// endRun makes the store's disks of a claimed, lost sandbox the ones that count. If its last run was
// on this host, it stores what that has written. Otherwise it leaves the run behind.
func (rc *recovery) endRun(ctx context.Context, c *record.Claim) error {
	r := c.Record()
	if !rc.dir.HasNewestDisks(r) {
		return rc.leaveRunBehind(ctx, c)
	}
	rc.keepOnlyDisks(ctx, c)
	manifestID, err := rc.saved.Save(ctx, c, rc.dir.VM(r.ID), saved.Manifest{})
	if err == nil {
		err = c.Update(ctx, func(r *record.Record) { r.SetStored(manifestID) })
	}
	if err != nil {
		return fmt.Errorf("store its disks: %w", err)
	}
	rc.dir.Remove(r.ID)
	return nil
}
