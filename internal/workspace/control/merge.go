package control

import (
	"bytes"
	"context"
	"encoding/gob"
	"fmt"
	"strings"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/merge"
	"wsfs/internal/workspace/ops"
)

// Merge brings the changes of opts.From into a workspace, with all that this host has acknowledged
// on either side. A dry run needs no lease. Conflicts that opts does not settle make it fail with
// merge.ErrConflict, and the result then has them.
func Merge(ctx context.Context, s *volume.Store, workspace string, opts ops.MergeOptions) (result merge.Result, err error) {
	if err := opts.Check(workspace); err != nil {
		return result, err
	}
	for _, spec := range []volume.Spec{opts.From, opts.Base} {
		if spec.Workspace != "" && spec.Snapshot == "" {
			if err := Settle(ctx, s, spec.Workspace); err != nil {
				return result, err
			}
		}
	}
	if opts.DryRun {
		result, _, err = preview(ctx, s, workspace, opts)
		result.DryRun = err == nil
	} else {
		result, err = mergeIfItChanges(ctx, s, workspace, opts)
	}
	if err == nil && result.Conflicts.Count > 0 {
		err = fmt.Errorf("%w (%d)", merge.ErrConflict, result.Conflicts.Count)
	}
	return result, err
}

func preview(ctx context.Context, s *volume.Store, workspace string, opts ops.MergeOptions) (_ merge.Result, changes bool, _ error) {
	if err := Settle(ctx, s, workspace); err != nil {
		return merge.Result{}, false, err
	}
	return ops.PreviewMerge(ctx, s, workspace, opts)
}

// mergeIfItChanges looks first if the workspace has format 1, which even an attempt would end.
func mergeIfItChanges(ctx context.Context, s *volume.Store, workspace string, opts ops.MergeOptions) (merge.Result, error) {
	head, err := s.LiveHead(ctx, workspace)
	if err != nil {
		return merge.Result{}, err
	}
	if head.OpenToFormat1() {
		if planned, changes, err := preview(ctx, s, workspace, opts); !changes {
			return merge.Result{Conflicts: planned.Conflicts}, err
		}
	}
	return routeMerge(ctx, s, workspace, OpMerge, opts)
}

// ForgetAncestors drops the ancestors of a workspace and of its snapshots.
func ForgetAncestors(ctx context.Context, s *volume.Store, workspace string) error {
	_, err := route(ctx, s, workspace, call[reply]{
		op:     OpForgetAncestors,
		direct: func(ctx context.Context, w ops.Workspace) (reply, error) { return reply{}, w.FS.ForgetAncestors(ctx) },
		remote: func(c *Client) (reply, error) { return c.do(ctx, request{Op: OpForgetAncestors}, nil) },
	})
	return err
}

// RestorePaths puts some paths of a workspace back to what they were in one of its snapshots.
func RestorePaths(ctx context.Context, s *volume.Store, workspace, snapshot string, paths []string) (merge.Result, error) {
	if len(paths) == 0 {
		return merge.Result{}, fmt.Errorf("%w: name the paths to restore", volume.ErrInvalid)
	}
	return routeMerge(ctx, s, workspace, OpRestorePaths, ops.MergeOptions{From: volume.Spec{Snapshot: snapshot}, Paths: paths})
}

// RestoreBorrowed is RestorePaths, or without paths Restore, from a tree of another workspace. It asks
// confirm once that tree is safe from removal. It fails if another process holds the workspace.
func RestoreBorrowed(ctx context.Context, s *volume.Store, workspace string, from volume.Spec, paths []string, confirm func() error) (merge.Result, error) {
	op := OpRestore
	if len(paths) > 0 {
		op = OpRestorePaths
	}
	return route(ctx, s, workspace, call[merge.Result]{
		op: op,
		direct: func(ctx context.Context, w ops.Workspace) (merge.Result, error) {
			point, release, err := w.FS.Writer().BorrowPoint(ctx, from)
			if err != nil {
				return merge.Result{}, err
			}
			defer release()
			if err := confirm(); err != nil {
				return merge.Result{}, err
			}
			borrowed := func(context.Context) (volume.Root, []volume.Ancestor, error) { return point.Root, point.Ancestors, nil }
			if op == OpRestorePaths {
				return w.RestorePaths(ctx, borrowed, paths)
			}
			kept, err := w.Restore(ctx, borrowed)
			return merge.Result{Kept: kept}, err
		},
		remote: func(*Client) (merge.Result, error) {
			return merge.Result{}, errcode.Errorf(errcode.Busy, "another process on this host holds workspace %s; release it there", workspace)
		},
	})
}

func routeMerge(ctx context.Context, s *volume.Store, workspace string, op Op, opts ops.MergeOptions) (merge.Result, error) {
	return route(ctx, s, workspace, call[merge.Result]{
		op:     op,
		direct: func(ctx context.Context, w ops.Workspace) (merge.Result, error) { return runMerge(ctx, w, op, opts) },
		remote: func(c *Client) (merge.Result, error) {
			var encoded bytes.Buffer
			_ = gob.NewEncoder(&encoded).Encode(opts)             // a plain struct always encodes
			source := strings.TrimPrefix(opts.From.String(), "@") // only for Hooks.Changed
			r, err := c.do(ctx, request{Op: op, Snapshot: source, Merge: encoded.Bytes()}, nil)
			return r.Merged, err
		},
	})
}

func runMerge(ctx context.Context, w ops.Workspace, op Op, opts ops.MergeOptions) (merge.Result, error) {
	if op == OpRestorePaths {
		return w.RestorePaths(ctx, w.OwnSnapshot(opts.From.Snapshot), opts.Paths)
	}
	return w.Merge(ctx, opts)
}

func serveMerge(ctx context.Context, w ops.Workspace, req request) (reply, error) {
	var opts ops.MergeOptions
	if err := gob.NewDecoder(bytes.NewReader(req.Merge)).Decode(&opts); err != nil {
		return reply{}, err
	}
	result, err := runMerge(ctx, w, req.Op, opts)
	return reply{Snapshot: result.Kept, Merged: result}, err
}
