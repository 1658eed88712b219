package control

import (
	"context"
	"errors"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/mountpoint"
	"wsfs/internal/storage/volume"
)

// Settle makes the store's copy of a workspace include every change that was
// acknowledged on this host. Call it before reading the workspace from the store.
func Settle(ctx context.Context, s *volume.Store, name string) error {
	return WhileSettled(ctx, s, name, func() error { return nil })
}

// WhileSettled settles a workspace and then runs fn, which should be brief. A guest
// that uses the workspace is frozen meanwhile, for up to freezeLimit. So fn sees one
// point in time, even of what is written through mmap.
func WhileSettled(ctx context.Context, s *volume.Store, name string, fn func() error) error {
	for retry := newRetrier(); ; {
		h, err := awaitHolderOrStore(ctx, s, name)
		var fnErr error
		switch {
		case err != nil:
			return err
		case h.server != nil:
			err = h.server.commitThen(ctx, func() { fnErr = fn() })
		case h.client != nil:
			err = h.client.commitThen(ctx, func() { fnErr = fn() })
		default:
			return fn()
		}
		if err == nil {
			return fnErr
		}
		if errcode.Of(err) != errcode.Closed {
			return err
		}
		// The holder has ended, so its successor or the store has the changes.
		if err := retry.wait(ctx, err); err != nil {
			return err
		}
	}
}

// Read opens a snapshot, or a workspace once it is settled. The caller closes the Reader.
func Read(ctx context.Context, s *volume.Store, spec volume.Spec) (r *volume.Reader, err error) {
	if spec.Snapshot != "" {
		return s.Read(ctx, spec)
	}
	err = WhileSettled(ctx, s, spec.Workspace, func() (err error) {
		r, err = s.Read(ctx, spec)
		return err
	})
	return r, err
}

// Flush has the kernel send a mount the pages that programs wrote through mmap. While
// the pages wait for room in the journal, it calls commit. It gives up when that fails,
// as it does once the store has been away for too long.
func Flush(ctx context.Context, dir string, commit func(context.Context) error) error {
	return mountpoint.Flush(ctx, dir, func(ctx context.Context) error {
		// Without the lease the pages are refused, so they do not wait.
		if err := commit(ctx); !errors.Is(err, volume.ErrLeaseLost) {
			return err
		}
		return nil
	})
}
