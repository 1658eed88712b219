package workspaces

import (
	"cmp"
	"context"
	"errors"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/record"
)

// Source is the workspace of a sandbox or checkpoint at one instant.
type Source struct {
	Tree volume.Spec // zero if a bucket stands in for it
	// Seen is the pause snapshot, in the same workspace, of the tree that the saved memory has
	// seen. It is empty if that memory is not wanted, or the workspace is read-only.
	Seen string
}

// CopyOptions says where a copy's workspace comes from.
type CopyOptions struct {
	Snapshot volume.Spec // replaces the source's tree, if it is set
	MayExist bool        // a workspace that exists is used as it is
	Boots    bool        // the copy boots at once, which keeps its initial tree at less cost
}

// Copy makes the workspace of the sandbox or checkpoint r a fork of from, and gives it the pause
// snapshot of from. It returns what r.Initial is to be.
func (s *Store) Copy(ctx context.Context, from Source, r record.Record, opts CopyOptions) (initial record.Initial, err error) {
	if initial = r.Initial; !r.HasWorkspace() {
		return initial, nil
	}
	if tree := cmp.Or(opts.Snapshot, from.Tree); tree != (volume.Spec{}) {
		if err := s.Volumes.Fork(ctx, tree, r.WorkspaceName()); err != nil && (!opts.MayExist || !errors.Is(err, volume.ErrExists)) {
			return initial, err
		}
		// A writer is needed for snapshots, to make an empty workspace, or to merge the log that a
		// fork may have, so that a rollback can borrow the tree.
		if from.Seen == "" && r.Checkpoint.Kind == "" && (opts.Boots || r.ReadOnly) {
			return initial, nil
		}
	}
	w, err := s.Volumes.Open(ctx, r.WorkspaceName(), volume.Options{Create: true, KeepsTree: true, Purpose: Purpose(r.Name), Lease: s.Lease})
	if err != nil {
		return initial, unlessBusy(err)
	}
	err = s.withPauseSnapshot(ctx, w, from, r, func(pause ...volume.Snapshot) (err error) {
		if r.Checkpoint.Kind != "" {
			return w.KeepTree(ctx, pause...)
		}
		initial, err = KeepInitial(ctx, w, r, pause...)
		return err
	})
	return initial, errors.Join(err, w.Close(ctx))
}

func unlessBusy(err error) error {
	if busy, ok := errors.AsType[*volume.BusyError](err); ok {
		return Busy(busy.Holder, busy.Until)
	}
	return err
}

// withPauseSnapshot calls keep with r's copy of the pause snapshot of from, if there is one. w may
// refer to its tree meanwhile.
func (s *Store) withPauseSnapshot(ctx context.Context, w *volume.Writer, from Source, r record.Record, keep func(...volume.Snapshot) error) error {
	if from.Seen == "" {
		return keep()
	}
	source := volume.Spec{Workspace: from.Tree.Workspace, Snapshot: from.Seen}
	seen, err := s.Volumes.Resolve(ctx, source)
	if err != nil {
		return err
	}
	own, release := w.Pin()
	defer release()
	if own != seen.Root {
		if _, release, err = w.Borrow(ctx, source); err != nil {
			return err
		}
		defer release()
	}
	snapshot := NewPauseSnapshot(r)
	snapshot.Name, snapshot.Root = from.Seen, seen.Root
	return keep(snapshot)
}

// OpenForRollback takes the lease of a sandbox's workspace, and commits what earlier writers left.
func (s *Store) OpenForRollback(ctx context.Context, r record.Record) (*vfs.FS, error) {
	files, err := s.OpenWritable(ctx, r.WorkspaceName(), volume.Options{Purpose: Purpose(r.Name), Lease: s.Lease})
	if err != nil {
		return nil, unlessBusy(err)
	}
	if err := files.Writer().Commit(ctx); err != nil {
		return nil, errors.Join(err, files.Close(ctx))
	}
	return files, nil
}

// RollBack gives a sandbox's workspace the tree and the pause snapshot of from. A named workspace
// keeps what that replaces in its history. confirm is asked once the tree is borrowed.
func (s *Store) RollBack(ctx context.Context, files *vfs.FS, from Source, r record.Record, confirm func() error) error {
	point, release, err := files.Writer().BorrowPoint(ctx, from.Tree)
	if err != nil {
		return err
	}
	defer release()
	if err := confirm(); err != nil {
		return err
	}
	var undo *volume.Snapshot
	if r.HasNamedWorkspace() {
		undo = &volume.Snapshot{Name: volume.GeneratedName("before-rollback"), Kind: volume.KindReplaced}
	}
	err = files.Replace(ctx, undo, func(volume.Root) (volume.Root, error) {
		files.Writer().ReplaceAncestors(point.Ancestors)
		return point.Root, nil
	})
	if err != nil {
		return err
	}
	return s.withPauseSnapshot(ctx, files.Writer(), from, r, func(pause ...volume.Snapshot) error { return files.Writer().KeepTree(ctx, pause...) })
}

// StoreOwners gives the files in the workspace of a new copy the owners that an account sees.
func (s *Store) StoreOwners(ctx context.Context, r record.Record, seenBy record.Account) error {
	fs, err := s.OpenWritable(ctx, r.WorkspaceName(), volume.Options{Purpose: Purpose(r.Name)})
	if err != nil {
		return err
	}
	owners, err := fs.MapOwner(ctx, vfs.Owner(seenBy))
	if err == nil {
		err = fs.StoreOwners(ctx, owners)
	}
	return errors.Join(err, fs.Close(context.WithoutCancel(ctx)))
}
