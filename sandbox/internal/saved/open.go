package saved

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/internal/workspaces"
)

// Which tree of a VM workspace counts follows from the record. During a served run, it is the
// current tree, to which the guest writes. Otherwise it is the snapshot named by the record's
// Saved, and the current tree only if there is no such snapshot. So a start or resume may let a
// guest write before it is recorded, and still leave the sandbox as it was if it fails.

const (
	// The claim on the record decides who may write, and a later claim outranks an earlier one at
	// once. So this lease can be long, and an idle VM need not renew it often.
	leaseTime = time.Hour

	// commitEvery, with the time that a guest keeps writes to itself, is how far the store's copy
	// of a served root disk can be behind.
	commitEvery = 5 * time.Second
)

// Locate returns the tree that has the stored VM of a sandbox or checkpoint.
func (s *Store) Locate(ctx context.Context, r record.Record) (volume.Spec, error) {
	current, snapshot := volume.Spec{Workspace: r.VMWorkspace()}, volume.Spec{Workspace: r.VMWorkspace(), Snapshot: r.Saved}
	if r.Served || r.Saved == "" {
		return current, nil
	}
	_, err := s.Workspaces.Volumes.Resolve(ctx, snapshot)
	if errors.Is(err, volume.ErrNotFound) {
		return current, nil
	}
	return snapshot, err
}

// Open opens the VM workspace of a claimed sandbox, with the tree that counts as its current one.
// session is for a VM that is to run on it, and may be zero.
func (s *Store) Open(ctx context.Context, c *record.Claim, session volume.Token) (*vfs.FS, error) {
	files, err := s.open(ctx, c, volume.Options{Create: true, Session: session})
	if err != nil {
		return nil, err
	}
	// Check that the claim still holds. If it does, no later daemon has stored anything
	// yet, and such a daemon would fence this writer out before it did.
	err = c.Update(ctx, nil)
	if r := c.Record(); err == nil && r.Served {
		err = s.takeBackWrites(ctx, files, r)
	} else if err == nil && r.Saved != "" {
		err = rewind(ctx, files, r.Saved, session != 0 || r.HasLeftBehind(r.Saved))
	}
	if err != nil {
		return nil, errors.Join(err, Close(ctx, c, files))
	}
	return files, nil
}

// Reopen is Open for a VM that has outlived its daemon. It fails with volume.ErrSessionEnded
// unless the workspace has all that the guest has written, and nothing else. After any other
// error it may be repeated.
func (s *Store) Reopen(ctx context.Context, c *record.Claim, session volume.Token) (*vfs.FS, error) {
	return s.open(ctx, c, volume.Options{Rejoin: true, Session: session})
}

func (s *Store) open(ctx context.Context, c *record.Claim, opts volume.Options) (*vfs.FS, error) {
	r := c.Record()
	opts.Rank, opts.Wait = r.Seq, s.Workspaces.Lease // a command on this host may be replaying its journal
	opts.Purpose, opts.Lease, opts.CommitInterval = workspaces.Purpose(r.Name), leaseTime, commitEvery
	opts.HoldBack = r.LocalDisk
	opts.CacheAll = true // so that the guest can read its disk while the store is away
	return vfs.Open(ctx, s.Workspaces.Volumes, r.VMWorkspace(), vfs.Options{Options: opts})
}

// Close commits and releases a VM workspace.
func Close(ctx context.Context, c *record.Claim, files *vfs.FS) error {
	return notifyOfLoss(c, files.Close(ctx))
}

// notifyOfLoss turns the report of a lost write into a notice. The call that returned it has done
// its own work in full.
func notifyOfLoss(c *record.Claim, err error) error {
	if !errors.Is(err, volume.ErrWriteLost) {
		return err
	}
	c.Notify("a part of its root disk cannot be read any more: %v", err)
	return nil
}

// rewind makes a snapshot's tree the current one. If there is no such snapshot and keep is set,
// it takes that of the current tree.
func rewind(ctx context.Context, files *vfs.FS, name string, keep bool) error {
	now, release, err := Committed(ctx, files)
	if err != nil {
		return err
	}
	defer release()
	snapshot, err := files.Writer().FindSnapshot(ctx, name)
	switch {
	case errors.Is(err, volume.ErrNotFound) && keep:
		return files.Writer().KeepTree(ctx, volume.Snapshot{Name: name, Root: now})
	case errors.Is(err, volume.ErrNotFound):
		return nil
	case err != nil || snapshot.Root == now:
		return err
	}
	return files.Replace(ctx, nil, func(volume.Root) (volume.Root, error) { return snapshot.Root, nil })
}

// Committed commits a workspace, and pins its tree until release is called.
func Committed(ctx context.Context, files *vfs.FS) (root volume.Root, release func(), err error) {
	if err := files.Writer().Commit(ctx); err != nil {
		return root, nil, err
	}
	root, release = files.Writer().Pin()
	return root, release, nil
}

// takeBackWrites completes the disk of a served run that ended on this host. If the collector has
// replaced the run's writer meanwhile, its last writes have gone to a recovery workspace.
func (s *Store) takeBackWrites(ctx context.Context, files *vfs.FS, r record.Record) error {
	if !s.Dir.HasNewestDisks(r) {
		return nil
	}
	served, err := statedir.ReadServed(s.Dir.VM(r.ID))
	if err != nil || served.Journal == files.Writer().Journal() {
		return err
	}
	recovery, err := s.recoverJournal(ctx, r, served.Journal)
	if err != nil {
		return err
	}
	root, release, err := files.Writer().Borrow(ctx, volume.Spec{Workspace: recovery})
	if errors.Is(err, volume.ErrNotFound) {
		return nil
	} else if err != nil {
		return err
	}
	defer release()
	if err := files.Replace(ctx, nil, func(volume.Root) (volume.Root, error) { return root, nil }); err != nil {
		return err
	}
	return s.Workspaces.Delete(ctx, recovery)
}

// recoverJournal stores what this host has in the journal of a writer that was replaced. It returns
// the name of the recovery workspace, which exists unless the store had everything.
func (s *Store) recoverJournal(ctx context.Context, r record.Record, journal volume.Token) (recovery string, _ error) {
	recovery = volume.RecoveryName(r.VMWorkspace(), journal)
	for _, name := range []string{r.VMWorkspace(), recovery} { // the journal moves from the first to the second
		if err := s.Workspaces.Volumes.Replay(ctx, name); err != nil {
			return "", err
		} else if s.Workspaces.Volumes.HasJournal(name, journal) {
			return "", errors.New("the last writes to its root disk are still on their way to the store")
		}
	}
	return recovery, nil
}

// isTakeoverAt reports whether s is where the journal of a replaced writer goes on from a tree.
func isTakeoverAt(s volume.Snapshot, tree volume.Root) bool {
	return s.Takeover != nil && s.Root == tree
}

// Prune removes the snapshots of a VM workspace, each of which keeps a whole VM from the
// collector. It spares those that are named, and those on which the host of a run that was left
// behind may yet replay its journal. What other replaced writers have recovered goes too: that is
// only what a guest wrote before it was recorded as running.
func (s *Store) Prune(ctx context.Context, files *vfs.FS, r record.Record, spare ...string) error {
	all, err := files.Writer().Snapshots(ctx)
	if err != nil {
		return err
	}
	unwanted := func(old volume.Snapshot) bool {
		awaitsJournal := slices.ContainsFunc(all, func(left volume.Snapshot) bool {
			return r.HasLeftBehind(left.Name) && (left.Name == old.Name || isTakeoverAt(old, left.Root))
		})
		return !awaitsJournal && !slices.Contains(spare, old.Name)
	}
	// The snapshots go first, since that fails for a writer that has been replaced itself.
	if err := workspaces.RemoveSnapshots(ctx, files.Writer(), unwanted); err != nil {
		return err
	}
	for _, old := range all {
		if old.Takeover != nil && unwanted(old) {
			err = errors.Join(err, s.Workspaces.Delete(ctx, volume.RecoveryName(r.VMWorkspace(), old.Takeover.Journal)))
		}
	}
	return err
}

// PruneStored is Prune for a claimed sandbox that is paused or stopped.
func (s *Store) PruneStored(ctx context.Context, c *record.Claim) error {
	return s.edit(ctx, c, c.Record().Saved, func(*vfs.FS, volume.Root) error { return nil })
}

// FenceOut replaces the writer of a served run that the record has just left behind, and keeps
// the tree that its host's journal goes on from. It may be repeated.
func (s *Store) FenceOut(ctx context.Context, c *record.Claim) error {
	if r := c.Record(); !r.HasLeftBehind(r.Saved) {
		return nil
	}
	files, err := s.Open(ctx, c, 0)
	if err != nil {
		return err
	}
	return Close(ctx, c, files)
}

// ForkLeftDisk makes the VM workspace of the sandbox to, which is to keep the disk that a run of
// the sandbox from has left behind in dir. The ID of to is that of the run. It may be repeated.
func (s *Store) ForkLeftDisk(ctx context.Context, from, to record.Record, dir string) error {
	volumes := s.Workspaces.Volumes
	if !statedir.IsServed(dir) {
		// The directory has the whole disk. If this fork fails, there is only more to upload.
		_ = volumes.Fork(ctx, volume.Spec{Workspace: from.VMWorkspace()}, to.VMWorkspace())
		return nil
	}
	served, err := statedir.ReadServed(dir)
	if err != nil {
		return err
	}
	all, err := s.Workspaces.Snapshots(ctx, from.VMWorkspace())
	if err != nil {
		return err
	}
	i := slices.IndexFunc(all, func(left volume.Snapshot) bool { return left.Name == to.ID })
	if i < 0 {
		return fmt.Errorf("the start that left the disk behind was cut short; `snapd start %s` completes that", from.Name)
	}
	sources := []volume.Spec{{Workspace: from.VMWorkspace(), Snapshot: to.ID}}
	// Unless its writer was replaced, that snapshot has all that the journal had.
	if slices.ContainsFunc(all, func(t volume.Snapshot) bool {
		return isTakeoverAt(t, all[i].Root) && t.Takeover.Journal == served.Journal
	}) {
		recovery, err := s.recoverJournal(ctx, from, served.Journal)
		if err != nil {
			return err
		}
		sources = slices.Insert(sources, 0, volume.Spec{Workspace: recovery})
	}
	for _, source := range sources {
		if err = volumes.Fork(ctx, source, to.VMWorkspace()); !errors.Is(err, volume.ErrNotFound) {
			break
		}
	}
	if errors.Is(err, volume.ErrExists) {
		return nil
	}
	return err
}

// Stage puts another VM's tree into the VM workspace of a claimed sandbox, as the snapshot name.
// It has no effect until the record's Saved is that name. confirm is asked once the tree is borrowed.
func (s *Store) Stage(ctx context.Context, c *record.Claim, from volume.Spec, name string, confirm func() error) error {
	files, err := s.Open(ctx, c, 0)
	if err != nil {
		return err
	}
	root, release, err := files.Writer().Borrow(ctx, from)
	if err == nil {
		if err = confirm(); err == nil {
			err = files.Writer().KeepTree(ctx, volume.Snapshot{Name: name, Root: root})
		}
		release()
	}
	return errors.Join(err, Close(ctx, c, files))
}

// Delete deletes a sandbox's VM workspace, with what replaced writers have recovered of it.
func (s *Store) Delete(ctx context.Context, r record.Record) error {
	if err := s.Workspaces.Delete(ctx, r.VMWorkspace()); err != nil {
		return err
	}
	recovered, err := s.Workspaces.Volumes.RecoveryNames(ctx, r.VMWorkspace())
	for _, name := range recovered {
		err = errors.Join(err, s.Workspaces.Delete(ctx, name))
	}
	return err
}
