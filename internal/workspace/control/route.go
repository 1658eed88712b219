package control

import (
	"context"
	"errors"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
)

// call is one operation with its arguments. Exactly one of its functions runs.
type call[Result any] struct {
	op      Op
	creates bool // it makes the workspace if there is none
	// direct runs the operation in this process.
	direct func(context.Context, ops.Workspace) (Result, error)
	// remote asks another process to run it. There it arrives in Server.dispatch.
	remote func(*Client) (Result, error)
}

// route runs a call in the workspace's holder on this host. If there is none, this
// process holds the workspace for as long as the call takes.
func route[Result any](ctx context.Context, s *volume.Store, name string, c call[Result]) (result Result, err error) {
	for retry := newRetrier(); ; {
		h, err := awaitHolder(ctx, s, name)
		switch {
		case err != nil:
			return result, err
		case h.server != nil:
			err = h.server.runLocal(ctx, c.op, func(ctx context.Context) (err error) {
				result, err = c.direct(ctx, h.server.workspace)
				return err
			})
			return result, err
		case h.client != nil:
			return c.remote(h.client)
		}

		fs, err := vfs.Open(ctx, s, name, vfs.Options{
			Options: volume.Options{Create: c.creates, KeepsTree: !c.op.ReplacesTree(), Purpose: string(c.op)},
			Quota:   s.Config().Quota,
		})
		if err == nil {
			return c.runAndClose(ctx, fs)
		}
		if !volume.BusyLocally(err) {
			return result, err
		}
		// Another command has the lease for a moment, or a holder is starting.
		if err := retry.wait(ctx, err); err != nil {
			return result, err
		}
	}
}

// runAndClose runs the call on a workspace that was opened for it. If the call fails,
// a workspace that was made for it is deleted.
func (c call[Result]) runAndClose(ctx context.Context, fs *vfs.FS) (Result, error) {
	w := ops.Workspace{FS: fs, Created: fs.Writer().Created()}
	result, err := c.direct(ctx, w)
	// An interrupted command still gives the lease back.
	ctx = context.WithoutCancel(ctx)
	if err != nil && w.Created {
		var none Result
		return none, errors.Join(err, fs.Writer().Delete(ctx))
	}
	return result, errors.Join(err, fs.Close(ctx))
}
