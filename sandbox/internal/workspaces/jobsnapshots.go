package workspaces

import (
	"context"
	"errors"
	"fmt"

	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/record"
)

// NewJobSnapshot describes a snapshot for the start or the end of a tracked job.
func NewJobSnapshot(r record.Record) volume.Snapshot {
	return volume.Snapshot{Name: volume.GeneratedName("job"), Kind: volume.KindJob, Labels: labelsOf(r)}
}

// JobSnapshotsOf selects the snapshots of a sandbox's jobs.
func JobSnapshotsOf(r record.Record) func(volume.Snapshot) bool {
	return func(s volume.Snapshot) bool { return s.Kind == volume.KindJob && SandboxIDOf(s) == r.ID }
}

// DropJobSnapshots removes the snapshots of the jobs of a sandbox that is being removed. If someone
// else holds the workspace, it leaves them to DropOwnerlessSnapshots.
func (s *Store) DropJobSnapshots(ctx context.Context, r record.Record) error {
	if !r.TrackJobs {
		return nil
	}
	if head, err := s.Volumes.ReadHead(ctx, r.WorkspaceName()); err != nil || head.Lease != nil {
		return err // a lease that has run out may be that of a VM which waits for its daemon
	}
	err := s.DropSnapshots(ctx, r, JobSnapshotsOf(r))
	if _, busy := errors.AsType[*volume.BusyError](err); err != nil && !busy {
		return fmt.Errorf("remove the snapshots of its jobs: %w", err)
	}
	return nil
}
