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

// Source returns the tree that a restore brings back, with its ancestors. It is called while the
// workspace and its snapshots cannot change.
type Source func(context.Context) (volume.Root, []volume.Ancestor, error)

// OwnSnapshot returns one of the workspace's snapshots as a Source.
func (w Workspace) OwnSnapshot(name string) Source {
	return func(ctx context.Context) (volume.Root, []volume.Ancestor, error) {
		s, err := w.FS.Writer().FindSnapshot(ctx, name)
		return s.Root, s.Ancestors, err
	}
}

// Restore gives the workspace another tree, whose inode numbers must mean the same files as its own.
// It returns the name of the snapshot that keeps the tree which it replaced.
func (w Workspace) Restore(ctx context.Context, from Source) (kept string, err error) {
	undo, kept := w.undoSnapshot("restore")
	err = w.FS.Replace(ctx, undo, func(old volume.Root) (volume.Root, error) {
		root, ancestors, err := from(ctx)
		if err == nil {
			w.FS.Writer().ReplaceAncestors(ancestors)
			err = w.checkSubmounts(ctx, old, root)
		}
		return root, err
	})
	return kept, err
}
