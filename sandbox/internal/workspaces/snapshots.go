package workspaces

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/record"
)

// A pause takes a snapshot of the workspace. Others may change the workspace while the
// sandbox is paused, and a resume compares the two to tell the guest's kernel what its
// caches must forget. The snapshot is removed once the sandbox runs or stops.

// These labels mark a snapshot that belongs to a sandbox with that one's name and ID.
const sandboxLabel, sandboxIDLabel = "sandbox", "sandbox-id"

func labelsOf(r record.Record) map[string]string {
	return map[string]string{sandboxLabel: r.Name, sandboxIDLabel: r.ID}
}

// NewPauseSnapshot describes the snapshot for a sandbox's pause.
func NewPauseSnapshot(r record.Record) volume.Snapshot {
	return volume.Snapshot{Name: volume.GeneratedName("pause"), Kind: volume.KindPause, Labels: labelsOf(r)}
}

// SandboxIDOf returns the ID of the sandbox that a snapshot belongs to.
func SandboxIDOf(s volume.Snapshot) string { return s.Labels[sandboxIDLabel] }

// PauseSnapshotsOf selects the pause snapshots of a sandbox, and the one that it
// inherited if it is a fork.
func PauseSnapshotsOf(r record.Record) func(volume.Snapshot) bool {
	return func(s volume.Snapshot) bool {
		id := SandboxIDOf(s)
		return s.Kind == volume.KindPause && (id == r.ID || id != "" && id == r.PinnedBy)
	}
}

// Snapshots returns nothing for a workspace that does not exist.
func (s *Store) Snapshots(ctx context.Context, name string) ([]volume.Snapshot, error) {
	head, err := s.Volumes.ReadHead(ctx, name)
	if err != nil || head.State != volume.Live {
		return nil, err
	}
	return s.Volumes.Snapshots(ctx, head.Snapshots)
}

// RemoveSnapshots removes the selected snapshots of a workspace that this daemon holds.
func RemoveSnapshots(ctx context.Context, w *volume.Writer, selected func(volume.Snapshot) bool) error {
	if all, err := w.Snapshots(ctx); err != nil || !slices.ContainsFunc(all, selected) {
		return err
	}
	return w.RemoveSnapshots(ctx, func(all []volume.Snapshot) (names []string, _ error) {
		for _, s := range all {
			if selected(s) {
				names = append(names, s.Name)
			}
		}
		return names, nil
	})
}

// DropSnapshots is RemoveSnapshots for a sandbox that does not run. It needs the
// workspace's lease only if there is a snapshot to remove.
func (s *Store) DropSnapshots(ctx context.Context, r record.Record, selected func(volume.Snapshot) bool) error {
	if all, err := s.Snapshots(ctx, r.WorkspaceName()); err != nil || !slices.ContainsFunc(all, selected) {
		return err
	}
	w, err := s.Volumes.Open(ctx, r.WorkspaceName(), volume.Options{Purpose: Purpose(r.Name)})
	if err != nil {
		return err
	}
	return errors.Join(RemoveSnapshots(ctx, w, selected), w.Close(ctx))
}

// ReplacedSincePause picks from a workspace's snapshots those that keep what a command replaced during a
// sandbox's last pause. A rollback and a bridge are the daemon's own work.
func ReplacedSincePause(r record.Record, all []volume.Snapshot) (kept []volume.Snapshot) {
	isPause, paused, since := PauseSnapshotsOf(r), false, uint64(0)
	for _, s := range all {
		if isPause(s) {
			paused, since = true, max(since, s.Seq)
		}
	}
	for _, s := range all {
		isOwn := strings.HasPrefix(s.Name, "before-rollback-") || strings.HasPrefix(s.Name, "before-bridge-")
		if paused && s.Kind == volume.KindReplaced && s.Seq > since && !isOwn {
			kept = append(kept, s)
		}
	}
	return kept
}

// DropPauseSnapshots removes the pause snapshots of a sandbox that does not run.
func (s *Store) DropPauseSnapshots(ctx context.Context, r record.Record) error {
	if !r.HasWorkspace() {
		return nil
	}
	if err := s.DropSnapshots(ctx, r, PauseSnapshotsOf(r)); err != nil {
		return fmt.Errorf("remove the snapshot of its pause: %w", err)
	}
	return nil
}

// CanDropPauseSnapshots fails if someone else has the lease that DropPauseSnapshots needs.
func (s *Store) CanDropPauseSnapshots(ctx context.Context, r record.Record) error {
	return s.canDropPauseSnapshots(ctx, r, (*volume.Lease).Standing)
}

// CanDropPauseSnapshotsUnattended also fails if someone else's lease has expired, since that may be
// a VM that waits for its daemon.
func (s *Store) CanDropPauseSnapshotsUnattended(ctx context.Context, r record.Record) error {
	return s.canDropPauseSnapshots(ctx, r, func(l *volume.Lease) bool { return l.Standing() || l.Holder.Purpose != Purpose(r.Name) })
}

func (s *Store) canDropPauseSnapshots(ctx context.Context, r record.Record, inTheWay func(*volume.Lease) bool) error {
	head, err := s.Volumes.ReadHead(ctx, r.WorkspaceName())
	if err != nil || head.State != volume.Live || head.Lease == nil || !inTheWay(head.Lease) {
		return err
	}
	all, err := s.Volumes.Snapshots(ctx, head.Snapshots)
	if err == nil && slices.ContainsFunc(all, PauseSnapshotsOf(r)) {
		return Busy(head.Lease.Holder, head.Lease.Expires)
	}
	return err
}

// RecoveryWorkspaces names the workspaces with the last changes of writers that were replaced
// in a sandbox's workspace during its life.
func (s *Store) RecoveryWorkspaces(ctx context.Context, r record.Record) (names []string, _ error) {
	if !r.HasWorkspace() {
		return nil, nil
	}
	all, err := s.Snapshots(ctx, r.WorkspaceName())
	if err != nil {
		return nil, err
	}
	for _, snapshot := range all {
		if snapshot.Takeover == nil || snapshot.Created.Before(r.Created) {
			continue
		}
		head, err := s.Volumes.ReadHead(ctx, volume.RecoveryName(r.WorkspaceName(), snapshot.Takeover.Journal))
		if err != nil {
			return nil, err
		}
		if head.State == volume.Live {
			names = append(names, head.Name)
		}
	}
	return names, nil
}
