package sandbox

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"wsfs/internal/base/errcode"
	"wsfs/internal/fuse/ledger"
	"wsfs/internal/fuse/workspacefs"
	"wsfs/internal/guest/link"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/vfs"
)

// ledgerFile, in a VM's directory, has the state of the workspace's FUSE connection.
const ledgerFile = "ledger"

// servedWorkspace is a workspace that the host serves to the guest by FUSE.
type servedWorkspace struct {
	relayed
	conn    *workspacefs.Conn
	changed bool // since the pause

	ledger *ledger.Ledger
	file   *os.File // of the ledger
}

func (s *servedWorkspace) attach(ctx context.Context, saved *savedMount) (err error) {
	if s.file, err = os.OpenFile(filepath.Join(s.v.dir, ledgerFile), os.O_RDWR|os.O_CREATE, 0o600); err != nil {
		return err
	}
	s.ledger = ledger.Create(s.file)
	w, opts := s.v.workspace, s.options()
	if saved != nil {
		return s.resume(ctx, saved)
	} else if r := s.v.claim.record(); len(opts.Guard.ReadOnly) > 0 {
		// The guest may not be allowed to make these. It reports one that is missing.
		for _, point := range r.mountPoints(s.at.path) {
			_ = makeDirs(ctx, w.fs, point)
		}
	}
	if s.conn, err = workspacefs.New(ctx, w.fs, opts); err != nil {
		return err
	}
	return s.watchAndServe(ctx, nil)
}

func (s *servedWorkspace) resume(ctx context.Context, saved *savedMount) (err error) {
	var before volume.Root
	if before, s.changed, err = s.v.workspace.sincePin(ctx, saved.Pin); err != nil {
		return err
	} else if s.conn, err = workspacefs.Resume(ctx, s.v.workspace.fs, saved.FUSE, before, s.options()); err != nil {
		return err
	}
	for _, answer := range saved.Answers {
		// Should this daemon die before the guest hears that these arrived.
		if len(answer.Reply) == 0 {
			s.conn.Forgotten(answer.Unique)
		}
	}
	return s.watchAndServe(ctx, saved)
}

func (s *servedWorkspace) adopt(ctx context.Context) (err error) {
	if s.file, err = os.OpenFile(filepath.Join(s.v.dir, ledgerFile), os.O_RDWR, 0); err != nil {
		return err
	} else if s.ledger, err = ledger.Open(s.file); err != nil {
		return err
	} else if s.conn, err = workspacefs.Adopt(ctx, s.v.workspace.fs, s.options()); err != nil {
		return err
	}
	return s.watchAndServe(ctx, &savedMount{})
}

func (s *servedWorkspace) options() workspacefs.Options {
	guard := vfs.Guard{ReadOnly: s.v.m.readOnlyPaths(s.v.claim.record()), MountPath: s.at.path, Refused: s.refused}
	return workspacefs.Options{Notify: s.notify, Owner: new(s.v.user.owner()), Guard: &guard, Ledger: s.ledger}
}

func (s *servedWorkspace) watchAndServe(ctx context.Context, saved *savedMount) (err error) {
	if r := s.v.claim.record(); len(r.mountPoints(s.at.path)) > 0 {
		err = s.v.workspace.fs.Watch(ctx, s, nil)
	}
	return errors.Join(err, s.serve(ctx, s.conn, saved))
}

// refused puts a change that the guest was denied into the audit log.
func (s *servedWorkspace) refused(r vfs.Refusal) {
	if r.Rule == "" {
		s.v.audit("write", r.Path, s.v.m.errOverQuota())
		return
	}
	setting := "--read-only-path"
	if slices.Contains(s.v.m.policy.ReadOnlyPaths, r.Rule) {
		setting = "namespaces." + s.v.m.policy.Name() + ".read_only_paths"
	}
	s.v.audit("write", r.Path, errcode.Errorf(errcode.Forbidden, "%s makes %q read-only", setting, r.Rule))
}

func (m *Manager) errOverQuota() error {
	return errcode.Errorf(errcode.Limit, "the workspace would hold more than a quota of %d bytes allows; "+
		"remove files, or raise the daemon's --workspace-quota or caps.workspace", m.opts.WorkspaceQuota)
}

func (s *servedWorkspace) catchUp(ctx context.Context) error {
	if !s.changed {
		return s.conn.Invalidate(ctx)
	}
	return s.v.withoutNested(ctx, s.at.path, func() error { return s.conn.Invalidate(ctx) })
}

// Suspend implements vfs.Watcher for a workspace with mounts beneath it. The
// kernel would drop one whose directory is replaced, and what jobs write to its
// path would then land in the workspace.
func (s *servedWorkspace) Suspend(ctx context.Context) (func(context.Context, volume.Root, volume.Root) error, error) {
	unpark := func() error { return nil }
	thaw, err := s.v.freeze(ctx)
	if err == nil {
		unpark, err = s.v.park(ctx, s.at.path)
	}
	goOn := func() error { return unlessEnded(errors.Join(unpark(), thaw())) }
	var resume func(context.Context, volume.Root, volume.Root) error
	if err = unlessEnded(err); err == nil {
		resume, err = s.conn.Suspend(ctx)
	}
	if err != nil {
		return nil, errors.Join(goOn(), err)
	}
	return func(ctx context.Context, before, after volume.Root) error {
		err := resume(ctx, before, after)
		return errors.Join(goOn(), err)
	}, nil
}

// unlessEnded drops the error of a call that a guest no longer needs.
func unlessEnded(err error) error {
	if errors.Is(err, link.ErrClosed) {
		return nil
	}
	return err
}

// aroundCommand makes what is kept one point in time, but does not have the
// jobs wait for an archive to arrive.
func (s *servedWorkspace) aroundCommand(ctx context.Context, op control.Op, run func() error) error {
	if op != control.OpHydrate {
		return s.v.whileFlushed(ctx, run)
	}
	if err := s.v.whileFlushed(ctx, func() error { return nil }); err != nil {
		return err
	}
	return run()
}

func (s *servedWorkspace) detach(ctx context.Context) (*savedMount, error) {
	saved, err := s.drain(ctx)
	if err != nil {
		return nil, err
	}
	saved.FUSE = s.conn.Save()
	saved.Pin, err = s.v.workspace.pin(ctx)
	return saved, err
}

// finish has nothing to do: the workspace's journal has all that the host has.
func (s *servedWorkspace) finish(context.Context) error { return nil }

func (s *servedWorkspace) close() {
	s.relayed.close()
	s.v.workspace.fs.Unwatch(s)
	if s.ledger != nil {
		s.ledger.Close()
	}
	_ = s.file.Close() // it may be nil, and is of no further use
}
