package snapshot

import (
	"context"

	"wsfs/fs"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/merge"
	"wsfs/internal/workspace/ops"
	"wsfs/tarutil"
)

// MergeOptions configures Merge. The zero value is ready to use.
type MergeOptions struct {
	// Prefer is "from" or "into" to let that side win each conflict.
	Prefer string
	// Paths, if there are any, leaves only what is at or beneath them. Exclude leaves out what its
	// gitignore patterns match. What they leave out is still there for a later merge.
	Paths, Exclude []string
	// Base is a spec that stands in for the common ancestor.
	Base string
	// DryRun changes nothing, and reports what would be done.
	DryRun bool
}

// Merged is the result of Merge and RestorePaths. Each Report counts all its paths. It lists up to
// 1,000 of them, or 10,000 conflicts.
type Merged struct {
	Added    tarutil.Report `json:"added"`
	Modified tarutil.Report `json:"modified"`
	Renamed  tarutil.Report `json:"renamed"`
	Removed  tarutil.Report `json:"removed"`
	// Conflicts make the error ErrMergeConflict. Settled has those that Prefer has decided.
	Conflicts tarutil.Report `json:"conflicts"`
	Settled   tarutil.Report `json:"settled"`

	DryRun bool `json:"dry_run"`
	// Kept names the snapshot that undoes the merge. It is empty if there was nothing to do.
	Kept string `json:"kept,omitempty"`
}

// ErrMergeConflict reports that a merge has changed nothing. It comes with a Merged that has the Conflicts.
var ErrMergeConflict = merge.ErrConflict

// Merge brings into a workspace the changes that the spec from has made since their common ancestor,
// which is where one was forked or last merged. It makes them all at once, and returns when the store
// has them. It copies no data, so from may be removed afterwards.
func Merge(ctx context.Context, s *fs.Store, from, into string, opts MergeOptions) (_ Merged, err error) {
	how := ops.MergeOptions{Prefer: opts.Prefer, Paths: opts.Paths, Exclude: opts.Exclude, DryRun: opts.DryRun}
	if how.From, err = volume.ParseSpec(from); err == nil && opts.Base != "" {
		how.Base, err = volume.ParseSpec(opts.Base)
	}
	if err == nil {
		err = volume.CheckName("workspace", into)
	}
	if err != nil {
		return Merged{}, err
	}
	result, err := control.Merge(ctx, inner(s), into, how)
	return Merged(result), err
}

// RestorePaths is Restore for some paths and all beneath them. What the snapshot lacks there is
// removed. The files that it brings back get new times, so that make notices them.
func RestorePaths(ctx context.Context, s *fs.Store, spec string, paths []string) (Merged, error) {
	from, err := parseRestored(spec)
	if err != nil {
		return Merged{}, err
	}
	result, err := control.RestorePaths(ctx, inner(s), from.Workspace, from.Snapshot, paths)
	return Merged(result), err
}

// RemoveAncestors makes a workspace and its snapshots forget the trees that they were forked from or
// have merged, so that GC can free what only those have. A merge may then need MergeOptions.Base.
func RemoveAncestors(ctx context.Context, s *fs.Store, workspace string) error {
	if err := volume.CheckName("workspace", workspace); err != nil {
		return err
	}
	return control.ForgetAncestors(ctx, inner(s), workspace)
}
