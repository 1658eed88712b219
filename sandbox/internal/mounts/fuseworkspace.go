package mounts

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"wsfs/internal/base/errcode"
	"wsfs/internal/fuse/ledger"
	"wsfs/internal/fuse/workspacefs"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/internal/saved"
)

// ledgerFile, in a VM's directory, has the state of the workspace's FUSE connection.
const ledgerFile = "ledger"

// fuseWorkspace is a workspace that the host serves to the guest by FUSE.
type fuseWorkspace struct {
	relayed
	conn    *workspacefs.Conn
	changed bool // since the pause
	copies  treeCopies

	ledger *ledger.Ledger
	file   *os.File // of the ledger
}

func (s *fuseWorkspace) attach(ctx context.Context, state *saved.Mount) (err error) {
	if s.file, err = os.OpenFile(filepath.Join(s.set.dir, ledgerFile), os.O_RDWR|os.O_CREATE, 0o600); err != nil {
		return err
	}
	s.ledger = ledger.Create(s.file)
	w, opts := s.set.Workspace, s.options()
	if state != nil {
		return s.resume(ctx, state)
	}
	if r := s.set.claim.Record(); len(opts.Rules.ReadOnly) > 0 {
		// The guest may not be allowed to make these. It reports one that is missing.
		for _, point := range r.MountPointsBeneath(s.at.path) {
			_ = makeDirs(ctx, w.fs, point)
		}
	}
	if s.conn, err = workspacefs.New(ctx, w.fs, opts); err != nil {
		return err
	}
	return s.watchAndServe(ctx, nil)
}

func (s *fuseWorkspace) resume(ctx context.Context, state *saved.Mount) (err error) {
	var before volume.Root
	if before, s.changed, err = s.set.Workspace.sincePause(ctx, state.Snapshot); err != nil {
		return err
	}
	if s.conn, err = workspacefs.Resume(ctx, s.set.Workspace.fs, state.FUSE, before, s.options()); err != nil {
		return err
	}
	for _, answer := range state.Answers {
		// This daemon may die before the guest has heard that these requests arrived.
		if len(answer.Reply) == 0 {
			s.conn.Forgotten(answer.Unique)
		}
	}
	return s.watchAndServe(ctx, state)
}

func (s *fuseWorkspace) adopt(ctx context.Context) (err error) {
	if s.file, err = os.OpenFile(filepath.Join(s.set.dir, ledgerFile), os.O_RDWR, 0); err != nil {
		return err
	}
	if s.ledger, err = ledger.Open(s.file); err != nil {
		return err
	}
	if s.conn, err = workspacefs.Adopt(ctx, s.set.Workspace.fs, s.options()); err != nil {
		return err
	}
	return s.watchAndServe(ctx, &saved.Mount{})
}

func (s *fuseWorkspace) options() workspacefs.Options {
	rules := vfs.Rules{ReadOnly: s.set.provider.ReadOnlyPaths(s.set.claim.Record()), MountPath: s.at.path, Refused: s.refused}
	return workspacefs.Options{Notify: s.notifyKernel, Helper: agentHelper{&s.relayed}, Owner: new(vfs.Owner(s.set.user)), Rules: &rules, Ledger: s.ledger}
}

func (s *fuseWorkspace) watchAndServe(ctx context.Context, state *saved.Mount) (err error) {
	if r := s.set.claim.Record(); len(r.MountPointsBeneath(s.at.path)) > 0 {
		err = s.set.Workspace.fs.Watch(ctx, s, nil)
	}
	return errors.Join(err, s.serve(ctx, s.conn, state))
}

// refused puts a change that the guest was denied into the audit log.
func (s *fuseWorkspace) refused(r vfs.Refusal) {
	if r.Rule == "" {
		s.set.audit("write", r.Path, s.set.provider.workspaces.ErrOverQuota())
		return
	}
	setting := "--read-only-path"
	if slices.Contains(s.set.provider.policy.Now().ReadOnlyPaths, r.Rule) {
		setting = "namespaces." + s.set.provider.policy.Name() + ".read_only_paths"
	}
	s.set.audit("write", r.Path, errcode.Errorf(errcode.Forbidden, "%s makes %q read-only", setting, r.Rule))
}

func (s *fuseWorkspace) catchUp(ctx context.Context) error {
	if !s.changed {
		return s.conn.Invalidate(ctx)
	}
	return s.set.withoutNested(ctx, s.at.path, func() error { return s.conn.Invalidate(ctx) })
}

// Suspend implements vfs.Watcher for a workspace with mounts beneath it. The
// kernel would drop one whose directory is replaced, and what jobs write to its
// path would then land in the workspace.
func (s *fuseWorkspace) Suspend(ctx context.Context) (func(context.Context, volume.Root, volume.Root) error, error) {
	putBack := func() error { return nil }
	thaw, err := s.set.guest.Freeze(ctx)
	if err == nil {
		putBack, err = s.set.park(ctx, s.at.path)
	}
	letRun := func() error { return guest.UnlessEnded(errors.Join(putBack(), thaw())) }
	var resume func(context.Context, volume.Root, volume.Root) error
	if err = guest.UnlessEnded(err); err == nil {
		resume, err = s.conn.Suspend(ctx)
	}
	if err != nil {
		return nil, errors.Join(letRun(), err)
	}
	return func(ctx context.Context, before, after volume.Root) error {
		err := resume(ctx, before, after)
		return errors.Join(letRun(), err)
	}, nil
}

// aroundCommand freezes the jobs during a command, so that it sees one point in time. For a
// hydrate or import it only flushes, or the jobs would wait for all the data to arrive.
func (s *fuseWorkspace) aroundCommand(ctx context.Context, op control.Op, run func() error) error {
	if !op.Streams() {
		return s.set.guest.WhileFlushed(ctx, run)
	}
	if err := s.set.guest.WhileFlushed(ctx, func() error { return nil }); err != nil {
		return err
	}
	return run()
}

func (s *fuseWorkspace) detach(ctx context.Context) (*saved.Mount, error) {
	state, err := s.drain(ctx)
	if err != nil {
		return nil, err
	}
	state.FUSE = s.conn.Save()
	state.Snapshot, err = s.set.Workspace.snapshotForPause(ctx)
	return state, err
}

// finish has nothing to do: the workspace's journal has all that the host has.
func (s *fuseWorkspace) finish(context.Context) error { return nil }

func (s *fuseWorkspace) close() {
	s.relayed.close()
	s.set.Workspace.fs.Unwatch(s)
	if s.ledger != nil {
		s.ledger.Close()
	}
	_ = s.file.Close() // it may be nil, and is of no further use
}
