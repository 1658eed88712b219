package ops

import (
	"context"
	"fmt"
	"slices"

	"wsfs/internal/storage/volume"
)

// Snapshot commits, and keeps the result as a user's snapshot. With
// volume.ErrWriteLost the snapshot was made, and is returned too.
func (w Workspace) Snapshot(ctx context.Context, name string, labels map[string]string) (volume.Snapshot, error) {
	return w.FS.Writer().Snapshot(ctx, volume.Snapshot{Name: name, Labels: labels})
}

// ScheduledSnapshot takes a snapshot with a generated name, which Prune may remove.
// If nothing has changed since the last one, it returns the zero Snapshot.
func (w Workspace) ScheduledSnapshot(ctx context.Context) (volume.Snapshot, error) {
	writer := w.FS.Writer()
	if same, err := matchesLastScheduled(ctx, writer); err != nil || same {
		return volume.Snapshot{}, err
	}
	return writer.Snapshot(ctx, volume.Snapshot{Name: volume.GeneratedName("auto"), Kind: volume.KindScheduled})
}

// matchesLastScheduled commits, and reports whether the newest scheduled snapshot has
// the resulting tree.
func matchesLastScheduled(ctx context.Context, w *volume.Writer) (bool, error) {
	if err := w.Commit(ctx); err != nil {
		return false, err
	}
	root, release := w.Pin()
	release()
	all, err := w.Snapshots(ctx)
	all = slices.DeleteFunc(all, func(s volume.Snapshot) bool { return s.Kind != volume.KindScheduled })
	return len(all) > 0 && all[len(all)-1].Root == root, err
}

// RemoveSnapshot removes a snapshot, unless a paused sandbox needs it.
func (w Workspace) RemoveSnapshot(ctx context.Context, name string) error {
	writer := w.FS.Writer()
	return writer.RemoveSnapshots(ctx, func([]volume.Snapshot) ([]string, error) {
		s, err := writer.FindSnapshot(ctx, name)
		if err == nil && s.Kind == volume.KindPause {
			err = fmt.Errorf("snapshot %s is %w by a paused sandbox: resume or remove the sandbox", name, volume.ErrInUse)
		}
		return []string{name}, err
	})
}

// Restore gives the workspace the tree of one of its snapshots. It returns the name
// of the snapshot that keeps the tree which it replaced.
func (w Workspace) Restore(ctx context.Context, snapshot string) (kept string, err error) {
	undo, kept := w.undoSnapshot("restore")
	err = w.FS.Replace(ctx, undo, func(old volume.Root) (volume.Root, error) {
		s, err := w.FS.Writer().FindSnapshot(ctx, snapshot)
		if err == nil {
			w.FS.Writer().ReplaceAncestors(s.Ancestors)
			err = w.checkSubmounts(ctx, old, s.Root)
		}
		return s.Root, err
	})
	return kept, err
}
