package sandbox

import (
	"context"
	"errors"
	"slices"

	"wsfs/client"
	"wsfs/internal/fuseconn"
	"wsfs/internal/guestlink"
	"wsfs/internal/owner"
	"wsfs/internal/vfs"
	"wsfs/internal/volume"
)

// servedWorkspace is a workspace that the host serves to the guest by FUSE.
type servedWorkspace struct {
	relayed
	conn    *fuseconn.Conn
	changed bool // since the pause
}

func (s *servedWorkspace) attach(ctx context.Context, saved *savedMount) (err error) {
	w, r := s.v.workspace, s.v.claim.record()
	guard := vfs.Guard{ReadOnly: s.v.m.readOnlyPaths(r), MountPath: s.at.path, Refused: s.refused}
	opts := fuseconn.Options{Notify: s.notify, Owner: new(s.v.user.owner()), Guard: &guard}
	if len(guard.ReadOnly) > 0 && saved == nil {
		// The guest may not be allowed to make these. It reports one that is missing.
		for _, point := range r.mountPoints(s.at.path) {
			_ = makeDirs(ctx, w.fs, point)
		}
	}
	if saved == nil {
		s.conn, err = fuseconn.New(ctx, w.fs, opts)
	} else {
		var before volume.Root
		if before, s.changed, err = w.sincePin(ctx, saved.Pin); err == nil {
			s.conn, err = fuseconn.Resume(ctx, w.fs, saved.FUSE, before, opts)
		}
	}
	if err != nil {
		return err
	}
	if len(r.mountPoints(s.at.path)) > 0 {
		err = w.fs.Watch(ctx, s, nil)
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
	s.v.audit("write", r.Path, failure(client.CodeForbidden, "%s makes %q read-only", setting, r.Rule))
}

func (m *Manager) errOverQuota() error {
	return failure(client.CodeLimit, "the workspace would hold more than a quota of %d bytes allows; "+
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
	if errors.Is(err, guestlink.ErrClosed) {
		return nil
	}
	return err
}

// aroundCommand makes what is kept one point in time, but does not have the
// jobs wait for an archive to arrive.
func (s *servedWorkspace) aroundCommand(ctx context.Context, op owner.Op, run func() error) error {
	if op != owner.OpHydrate {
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
}
