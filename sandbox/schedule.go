package sandbox

import (
	"context"
	"errors"
	"time"

	"wsfs/fs"
	"wsfs/snapshot"
)

// every runs chore at an interval, unless that is zero, until ctx ends.
func (m *Manager) every(ctx context.Context, interval time.Duration, chore func(context.Context)) {
	if interval <= 0 {
		return
	}
	m.chores.Go(func() {
		for ticks := time.Tick(interval); ; {
			select {
			case <-ctx.Done():
				return
			case <-ticks:
				chore(ctx)
			}
		}
	})
}

// takeSnapshots leaves private workspaces out: nobody could name their snapshots.
func (m *Manager) takeSnapshots(ctx context.Context) {
	store := (*fs.Store)(m.store)
	rule := snapshot.Retention{Last: m.opts.SnapshotKeep, Within: m.opts.SnapshotKeepFor}
	for _, v := range m.running() {
		r := v.claim.record()
		if !r.named() {
			continue
		}
		// In the sandbox's turn, or it could take the lease that a pause has released.
		err := m.change(ctx, r.Name, func(context.Context) error {
			if m.vm(r.Name) != v {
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

func (m *Manager) collectGarbage(ctx context.Context) {
	if err := m.dropOldTemplates(ctx); err != nil && ctx.Err() == nil {
		m.log.Warn("cannot remove old templates", "error", err)
	}
	result, err := snapshot.GC(ctx, (*fs.Store)(m.store), snapshot.GCOptions{Grace: m.opts.GCGrace})
	switch {
	case err == nil && result.FreedBytes > 0:
		m.log.Info("collected garbage", "freed_bytes", result.FreedBytes, "waiting_bytes", result.WaitingBytes)
	case err != nil && ctx.Err() == nil && !errors.Is(err, fs.ErrInUse): // another host is at it
		m.log.Warn("a scheduled collection failed", "error", err)
	}
}
