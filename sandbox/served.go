package sandbox

import (
	"context"
	"errors"

	"wsfs/internal/fuseconn"
	"wsfs/internal/guestlink"
	"wsfs/internal/owner"
	"wsfs/internal/volume"
)

// servedWorkspace is a workspace that the host serves to the guest by FUSE.
type servedWorkspace struct {
	relayed
	conn    *fuseconn.Conn
	changed bool // since the pause
}

func (s *servedWorkspace) attach(ctx context.Context, saved *savedMount) (err error) {
	w, opts := s.v.workspace, fuseconn.Options{Notify: s.notify}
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
	if r := s.v.claim.record(); len(r.mountPoints(s.at.path)) > 0 {
		err = w.fs.Watch(ctx, s, nil)
	}
	return errors.Join(err, s.serve(ctx, s.conn, saved))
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
