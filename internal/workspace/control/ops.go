package control

import (
	"context"
	"fmt"
	"io"
	"slices"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

func run(ctx context.Context, fs *vfs.FS, req Request, body io.Reader) (Reply, error) {
	w := fs.Writer()
	switch {
	case req.Op == OpSync:
		return Reply{}, fs.Sync(ctx)
	case w == nil:
		return Reply{}, volume.ErrReadOnly
	case req.Op == OpCommit:
		return Reply{}, w.Commit(ctx)
	case req.Op == OpSnapshot:
		return takeSnapshot(ctx, w, req)
	case req.Op == OpRemoveSnapshot:
		return Reply{}, removeSnapshot(ctx, w, req.Snapshot)
	case req.Op == OpPrune:
		return prune(ctx, w, req.Retention)
	case req.Op == OpRestore:
		return restore(ctx, fs, req)
	case req.Op == OpHydrate && req.Labels[importLabel] != "":
		return runImport(ctx, fs, req, body)
	case req.Op == OpHydrate:
		return hydrate(ctx, fs, req, body)
	}
	return Reply{}, fmt.Errorf("%w: the process that holds the workspace cannot do %q; if it is older, restart it", volume.ErrInvalid, req.Op)
}

func takeSnapshot(ctx context.Context, w *volume.Writer, req Request) (Reply, error) {
	entry := volume.Snapshot{Name: req.Snapshot, Labels: req.Labels}
	if entry.Name == "" {
		entry.Name, entry.Kind = volume.GeneratedName("auto"), volume.KindScheduled
		if same, err := unchanged(ctx, w); err != nil || same {
			return Reply{}, err
		}
	}
	entry, err := w.Snapshot(ctx, entry)
	return Reply{Snapshot: entry.Name, Entry: entry}, err
}

// unchanged reports whether the last scheduled snapshot is the workspace as it is.
func unchanged(ctx context.Context, w *volume.Writer) (bool, error) {
	if err := w.Commit(ctx); err != nil {
		return false, err
	}
	root, release := w.Hold()
	release()
	all, err := w.Snapshots(ctx)
	all = slices.DeleteFunc(all, func(s volume.Snapshot) bool { return s.Kind != volume.KindScheduled })
	return len(all) > 0 && all[len(all)-1].Root == root, err
}

func removeSnapshot(ctx context.Context, w *volume.Writer, name string) error {
	return w.RemoveSnapshots(ctx, func([]volume.Snapshot) ([]string, error) {
		s, err := w.FindSnapshot(ctx, name)
		if err == nil && s.Kind == volume.KindPause {
			err = fmt.Errorf("snapshot %s is %w by a paused sandbox: resume or remove the sandbox", name, volume.ErrInUse)
		}
		return []string{name}, err
	})
}

// keeping returns the snapshot that keeps what an operation replaces.
func keeping(op Op) *volume.Snapshot {
	return &volume.Snapshot{Name: volume.GeneratedName("before-" + string(op)), Kind: volume.KindReplaced}
}

func restore(ctx context.Context, fs *vfs.FS, req Request) (Reply, error) {
	keep := keeping(OpRestore)
	err := fs.Replace(ctx, keep, func(old volume.Root) (volume.Root, error) {
		s, err := fs.Writer().FindSnapshot(ctx, req.Snapshot)
		if err == nil {
			err = keepSubmounts(ctx, fs.Store(), req.mountpoint, old, s.Root)
		}
		return s.Root, err
	})
	return Reply{Snapshot: keep.Name}, err
}
