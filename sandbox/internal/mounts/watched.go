package mounts

import (
	"context"
	"time"

	"wsfs/internal/storage/volume"
)

// CommittedTree commits a writable workspace, and returns the tree that the store then has.
func (w *Workspace) CommittedTree(ctx context.Context) (volume.Root, error) {
	if err := w.writer().Commit(ctx); err != nil {
		return volume.Root{}, err
	}
	return w.AwaitNewTree(ctx, volume.Root{}, 0)
}

// AwaitNewTree is volume.Writer.AwaitNewTree, for a writable workspace.
func (w *Workspace) AwaitNewTree(ctx context.Context, seen volume.Root, limit time.Duration) (volume.Root, error) {
	return w.writer().AwaitNewTree(ctx, seen, limit)
}
