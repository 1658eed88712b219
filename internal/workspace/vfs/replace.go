package vfs

import (
	"cmp"
	"context"
	"errors"

	"wsfs/internal/storage/volume"
)

// Watcher caches the tree, as a kernel does, and must be told when the tree is replaced.
type Watcher interface {
	// Suspend returns once the Watcher has no call under way. The Watcher then makes no
	// new one until resume is called. resume is given the trees before and after, which
	// are the same if nothing changed. It returns when the caches are up to date.
	Suspend(ctx context.Context) (resume func(ctx context.Context, before, after volume.Root) error, err error)
}

// Watch sets the one Watcher. If catchUp is not nil, it is first called with the
// tree as it is now, which no Replace can change meanwhile.
func (f *FS) Watch(ctx context.Context, w Watcher, catchUp func(now volume.Root) error) error {
	f.replacing.Lock()
	defer f.replacing.Unlock()
	if catchUp != nil && f.writer != nil {
		if err := f.writer.Commit(ctx); err != nil {
			return err
		}
		now, release := f.writer.Pin()
		defer release()
		if err := catchUp(now); err != nil {
			return err
		}
	}
	f.watcher = w
	return nil
}

// Unwatch removes w if it is the Watcher. It waits for a Replace under way.
func (f *FS) Unwatch(w Watcher) {
	f.replacing.Lock()
	defer f.replacing.Unlock()
	if f.watcher == w {
		f.watcher = nil
	}
}

// Replace is volume.Writer.Replace for a tree that may be mounted. It returns
// once the store has the new tree and programs on the mount see it.
func (f *FS) Replace(ctx context.Context, keep *volume.Snapshot, build func(old volume.Root) (volume.Root, error)) error {
	if f.writer == nil {
		return volume.ErrReadOnly
	}
	if err := f.replacing.LockContext(ctx); err != nil {
		return err
	}
	defer f.replacing.Unlock()
	resume := func(context.Context, volume.Root, volume.Root) error { return nil }
	if f.watcher != nil {
		// Most of the upload can be done while programs still run.
		err := f.writer.Commit(ctx)
		if err == nil {
			resume, err = f.watcher.Suspend(ctx)
		}
		if err != nil {
			return err
		}
	}

	var before, after volume.Root
	var undo []func()
	defer func() {
		for _, fn := range undo {
			fn()
		}
	}()
	pin := func() volume.Root {
		root, release := f.writer.Pin()
		undo = append(undo, release)
		return root
	}
	err := f.writer.Replace(ctx, keep, func(old volume.Root) (root volume.Root, err error) {
		before = pin()
		if root, err = build(old); err != nil || root.Inodes > 0 && root.Unlinked == 0 {
			return root, err
		}
		draft := f.writer.NewDraft(ctx, root)
		undo = append(undo, draft.Close)
		tree := New(draft)
		if err := cmp.Or(tree.ensureRoot(ctx), tree.Sweep(ctx)); err != nil {
			return root, err
		}
		return draft.Root()
	})
	f.replaced.Add(1)
	// From here on there is no way back, so the caller cannot keep a watcher from catching up.
	if f.watcher != nil {
		ctx = context.WithoutCancel(ctx)
	}
	if err != nil {
		if resumeErr := resume(ctx, before, before); resumeErr != nil {
			return errors.Join(err, resumeErr)
		}
		return err // as it is, since a bare errno is the filesystem's own refusal
	}
	after = pin()
	resumeErr := resume(ctx, before, after)
	if f.watcher != nil && before != after {
		// What the watcher has revived must be in the tree while the old one is still pinned,
		// since the collector does not read the log.
		err = f.writer.Commit(ctx)
	}
	if err == nil {
		err = f.writer.Sync(ctx)
	}
	return errors.Join(resumeErr, err)
}

// ForgetAncestors is volume.Writer.ForgetAncestors. It waits for a Replace under way, whose Watcher
// may yet put the earlier ancestors back.
func (f *FS) ForgetAncestors(ctx context.Context) error {
	if err := f.replacing.LockContext(ctx); err != nil {
		return err
	}
	defer f.replacing.Unlock()
	return f.writer.ForgetAncestors(ctx)
}

// Revive copies an inode out of an earlier tree of the workspace, as an unlinked file
// with a new number, for a program that still has it open. Programs are blocked
// meanwhile, so it waits no longer for the store than Sync would.
func (f *FS) Revive(ctx context.Context, earlier *FS, ino uint64) (revived uint64, err error) {
	if v, ok := f.vol.(*following); ok {
		return v.revive(ino), nil
	}
	ctx, cancel := f.writer.WithSyncTimeout(ctx)
	defer cancel()
	n, err := earlier.Stat(ctx, ino)
	if err == nil {
		err = f.view(ctx, func(t *txn) error {
			revived = t.NewIno()
			return nil
		})
	}
	if err != nil {
		return 0, err
	}
	return revived, f.copyInode(ctx, earlier, n, revived)
}
