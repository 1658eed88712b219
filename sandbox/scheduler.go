package sandbox

import (
	"context"
	"time"

	"wsfs/fs"
	"wsfs/snapshot"
)

// scheduler does the work that no caller asks for.
type scheduler struct {
	*parts
	lookNow     chan struct{} // asks for a look at the reminders
	diskWasFull bool          // belongs to watchDisk
}

// StartScheduler begins the work that a daemon does for the whole namespace and host. It
// removes paused sandboxes that have expired, resumes those that another host has drained,
// recovers those whose host has died, frees the caches when the disk fills up, and takes snapshots and collects garbage as
// Options says. Call it at most once, and before Close or Leave.
func (m *Manager) StartScheduler() {
	s := m.scheduler
	s.tasks.every(time.Second, s.watchDisk)
	s.tasks.every(s.opts.SnapshotEvery, s.takeSnapshots)
	s.tasks.every(s.gc.lookEvery(), s.collectGarbage)
	s.tasks.every(s.opts.Lease/2, s.recovery.retryJournals)
	s.tasks.periodic.Go(func() { s.followReminders(s.tasks.untilStop) })
}

// watchDisk frees the caches in time, and tells users of a full disk where that can cost a
// guest its writes.
func (s *scheduler) watchDisk(context.Context) {
	running := s.registry.all()
	if len(running) > 0 {
		s.dir.MakeRoom(0)
	}
	full := s.dir.Problem()
	if full != "" && !s.diskWasFull && !s.host.Traits().WaitsForSpace {
		for _, v := range running {
			v.claim.Notify("%s, so writes to its root disk may have failed", full)
		}
	}
	s.diskWasFull = full != ""
}

// takeSnapshots leaves private workspaces out, since nobody could name their snapshots.
func (s *scheduler) takeSnapshots(ctx context.Context) {
	store := (*fs.Store)(s.store)
	rule := snapshot.Retention{Last: s.opts.SnapshotKeep, Within: s.opts.SnapshotKeepFor}
	for _, v := range s.registry.all() {
		r := v.claim.Record()
		if !r.HasNamedWorkspace() {
			continue
		}
		// Without the sandbox's lock, this could take the lease that a pause has just released.
		err := s.registry.withLock(ctx, r.Name, func(context.Context) error {
			if !s.registry.has(v) {
				return nil
			}
			taken, err := snapshot.CreateScheduled(ctx, store, r.Workspace)
			if err == nil && (taken != nil || rule.Within > 0) {
				_, err = snapshot.Prune(ctx, store, r.Workspace, rule)
			}
			return err
		})
		if err != nil && ctx.Err() == nil {
			v.log.Warn("a scheduled snapshot failed", "workspace", r.Workspace, "error", err)
		}
	}
}
