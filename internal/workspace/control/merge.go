package control

import (
	"bytes"
	"context"
	"encoding/gob"
	"fmt"
	"strings"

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
	if !opts.DryRun {
		result, err = routeMerge(ctx, s, workspace, OpMerge, opts)
	} else if err = Settle(ctx, s, workspace); err == nil {
		result, err = ops.PreviewMerge(ctx, s, workspace, opts)
	}
	if err == nil && result.Conflicts.Count > 0 {
		err = fmt.Errorf("%w (%d)", merge.ErrConflict, result.Conflicts.Count)
	}
	return result, err
}

// RestorePaths puts some paths of a workspace back to what they were in one of its snapshots.
func RestorePaths(ctx context.Context, s *volume.Store, workspace, snapshot string, paths []string) (merge.Result, error) {
	if len(paths) == 0 {
		return merge.Result{}, fmt.Errorf("%w: name the paths to restore", volume.ErrInvalid)
	}
	return routeMerge(ctx, s, workspace, OpRestorePaths, ops.MergeOptions{From: volume.Spec{Snapshot: snapshot}, Paths: paths})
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
		return w.RestorePaths(ctx, opts.From.Snapshot, opts.Paths)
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
