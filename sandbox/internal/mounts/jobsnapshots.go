package mounts

import (
	"context"
	"errors"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/sandbox/internal/workspaces"
)

// Collect brings the guest's writes so far into a writable workspace, as a snapshot does. The caller
// keeps a pause or stop from beginning.
func (w *Workspace) Collect(ctx context.Context) error {
	return w.around(ctx, control.OpSnapshot, func() error { return nil })
}

// SnapshotForJob returns the name of a snapshot that has a writable workspace as it is now. That is
// last, with no request, if nothing has changed since. A new one takes the place of the sandbox's
// earlier ones that are not in use.
func (w *Workspace) SnapshotForJob(ctx context.Context, last string, inUse func(name string) bool) (string, error) {
	if last != "" {
		if known, err := w.writer().FindSnapshot(ctx, last); err == nil && w.writer().Holds(known.Root) {
			return last, nil
		} else if err != nil && !errors.Is(err, volume.ErrNotFound) {
			return "", err
		}
	}
	r := w.set.claim.Record()
	snapshot, isOurs := workspaces.NewJobSnapshot(r), workspaces.JobSnapshotsOf(r)
	err := w.writer().SnapshotInPlaceOf(ctx, snapshot, func(old volume.Snapshot) bool { return isOurs(old) && !inUse(old.Name) })
	if err != nil {
		return "", err
	}
	return snapshot.Name, nil
}
