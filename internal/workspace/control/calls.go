package control

import (
	"context"
	"io"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
)

// Each function here has the contract of the method of ops.Workspace that it calls.
// All take internal workspaces too. If another host holds the workspace, they fail
// with a *volume.BusyError.

// Snapshot takes a user's snapshot. Its name must not be empty.
func Snapshot(ctx context.Context, s *volume.Store, workspace, name string, labels map[string]string) (volume.Snapshot, error) {
	return route(ctx, s, workspace, call[volume.Snapshot]{
		op: OpSnapshot,
		direct: func(ctx context.Context, w ops.Workspace) (volume.Snapshot, error) {
			return w.Snapshot(ctx, name, labels)
		},
		remote: func(c *Client) (volume.Snapshot, error) { return c.snapshot(ctx, name, labels) },
	})
}

// ScheduledSnapshot takes a snapshot with a generated name, if anything has changed.
func ScheduledSnapshot(ctx context.Context, s *volume.Store, workspace string) (volume.Snapshot, error) {
	return route(ctx, s, workspace, call[volume.Snapshot]{
		op:     OpSnapshot,
		direct: func(ctx context.Context, w ops.Workspace) (volume.Snapshot, error) { return w.ScheduledSnapshot(ctx) },
		remote: func(c *Client) (volume.Snapshot, error) { return c.snapshot(ctx, "", nil) },
	})
}

// RemoveSnapshot removes one snapshot.
func RemoveSnapshot(ctx context.Context, s *volume.Store, workspace, name string) error {
	_, err := route(ctx, s, workspace, call[any]{
		op:     OpRemoveSnapshot,
		direct: func(ctx context.Context, w ops.Workspace) (any, error) { return nil, w.RemoveSnapshot(ctx, name) },
		remote: func(c *Client) (any, error) { return nil, c.removeSnapshot(ctx, name) },
	})
	return err
}

// Prune removes the automatic snapshots that a rule does not keep.
func Prune(ctx context.Context, s *volume.Store, workspace string, rule ops.Retention) (removed []string, err error) {
	return route(ctx, s, workspace, call[[]string]{
		op:     OpPrune,
		direct: func(ctx context.Context, w ops.Workspace) ([]string, error) { return w.Prune(ctx, rule) },
		remote: func(c *Client) ([]string, error) { return c.prune(ctx, rule) },
	})
}

// Restore puts a workspace back to one of its snapshots.
func Restore(ctx context.Context, s *volume.Store, workspace, snapshot string) (kept string, err error) {
	return route(ctx, s, workspace, call[string]{
		op: OpRestore,
		direct: func(ctx context.Context, w ops.Workspace) (string, error) {
			return w.Restore(ctx, w.OwnSnapshot(snapshot))
		},
		remote: func(c *Client) (string, error) { return c.restore(ctx, snapshot) },
	})
}

// Hydrate fills a workspace from an archive, and makes the workspace if there is none.
func Hydrate(ctx context.Context, s *volume.Store, workspace string, src io.Reader, opts ops.HydrateOptions) (ops.Hydrated, error) {
	return route(ctx, s, workspace, call[ops.Hydrated]{
		op: OpHydrate, creates: true,
		direct: func(ctx context.Context, w ops.Workspace) (ops.Hydrated, error) { return w.Hydrate(ctx, src, opts) },
		remote: func(c *Client) (ops.Hydrated, error) { return c.hydrate(ctx, src, opts) },
	})
}

// Import makes the edits of a source, and makes the workspace if there is none.
func Import(ctx context.Context, s *volume.Store, workspace string, src ops.ImportSource) (ops.Imported, error) {
	return route(ctx, s, workspace, call[ops.Imported]{
		op: OpImport, creates: true,
		direct: func(ctx context.Context, w ops.Workspace) (ops.Imported, error) { return w.Import(ctx, src) },
		remote: func(c *Client) (ops.Imported, error) { return c.importFrom(ctx, src) },
	})
}

// ChangePath changes one path of a workspace.
func ChangePath(ctx context.Context, s *volume.Store, workspace string, change vfs.PathChange, content io.Reader) (vfs.Inode, error) {
	return route(ctx, s, workspace, call[vfs.Inode]{
		op: OpChangePath,
		direct: func(ctx context.Context, w ops.Workspace) (vfs.Inode, error) {
			return w.ChangePath(ctx, change, content)
		},
		remote: func(c *Client) (vfs.Inode, error) {
			r, err := c.do(ctx, request{Op: OpChangePath, Change: change}, copyArchive(content))
			return r.Inode, err
		},
	})
}
