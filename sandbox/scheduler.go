package sandbox

import (
	"context"
	"time"

	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/ops"
	"wsfs/sandbox/model"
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

func (s *scheduler) takeSnapshots(ctx context.Context) {
	rule := ops.Retention{Last: s.opts.SnapshotKeep, Within: s.opts.SnapshotKeepFor}
	for _, v := range s.registry.all() {
		r := v.claim.Record()
		if !r.HasWorkspace() || r.ReadOnly {
			continue
		}
		// Without the sandbox's lock, this could take the lease that a pause has just released.
		err := s.registry.withLock(ctx, r.Name, func(context.Context) error {
			if !s.registry.has(v) {
				return nil
			}
			taken, err := control.ScheduledSnapshot(ctx, s.store, r.WorkspaceName())
			if taken.Name != "" {
				s.events.changed(r, model.EventSnapshot, taken.Name, err)
			}
			if err == nil && (taken.Name != "" || rule.Within > 0) {
				_, err = control.Prune(ctx, s.store, r.WorkspaceName(), rule)
			}
			return err
		})
		if err != nil && ctx.Err() == nil {
			v.log.Warn("a scheduled snapshot failed", "error", err)
		}
	}
}
