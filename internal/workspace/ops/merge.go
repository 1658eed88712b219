package ops

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/merge"
	"wsfs/internal/workspace/pathfilter"
	"wsfs/internal/workspace/vfs"
)

// MergeOptions says what a merge brings into a workspace. It crosses the control socket, so its
// fields cannot be renamed.
type MergeOptions struct {
	From volume.Spec
	// Base, if set, stands in for the common ancestor.
	Base volume.Spec
	// Paths and Exclude are as for pathfilter.New.
	Paths, Exclude []string
	// Prefer is "from" or "into" to settle conflicts, or empty.
	Prefer string
	DryRun bool
}

// Check reports what is wrong with the options of a merge into a workspace.
func (o MergeOptions) Check(into string) error {
	if o.From == (volume.Spec{Workspace: into}) {
		return fmt.Errorf("%w: a workspace cannot be merged into itself", volume.ErrInvalid)
	}
	_, err := o.rules()
	return err
}

func (o MergeOptions) rules() (rules merge.Rules, err error) {
	if rules.Prefer, err = merge.ParseSide(o.Prefer); err == nil {
		rules.Filter, err = pathfilter.New(o.Paths, o.Exclude)
	}
	return rules, err
}

var errNoAncestor = fmt.Errorf("%w: no common ancestor is known, since the two are unrelated, or were forked by an earlier release or too long ago: "+
	"name a snapshot that both come from with --base", volume.ErrInvalid)

// PreviewMerge returns what Merge would do to a workspace as the store has it, and whether it would
// do anything. It takes no lease.
func PreviewMerge(ctx context.Context, s *volume.Store, workspace string, opts MergeOptions) (result merge.Result, changes bool, _ error) {
	rules, err := opts.rules()
	if err != nil {
		return result, false, err
	}
	from, err := s.Read(ctx, opts.From)
	if err != nil {
		return result, false, err
	}
	defer from.Close()
	into, err := s.Read(ctx, volume.Spec{Workspace: workspace})
	if err != nil {
		return result, false, err
	}
	defer into.Close()

	var bases []*volume.Reader
	defer func() {
		for _, base := range bases {
			base.Close()
		}
	}()
	keep := func(base *volume.Reader, failure error) {
		if err = cmp.Or(err, failure); failure == nil {
			bases = append(bases, base)
		}
	}
	common := volume.CommonAncestors(from.Point(), into.Point())
	if opts.Base != (volume.Spec{}) {
		common = nil
		keep(s.Read(ctx, opts.Base))
	} else if len(common) == 0 {
		err = errNoAncestor
	}
	for _, a := range common {
		switch {
		case slices.Contains(from.Point().Ancestors, a):
			keep(s.ReadAncestor(ctx, opts.From, a))
		case slices.Contains(into.Point().Ancestors, a):
			keep(s.ReadAncestor(ctx, volume.Spec{Workspace: workspace}, a))
		default:
			keep(s.At(from.Point()))
		}
	}
	if err != nil {
		return result, false, err
	}
	plan, err := merge.NewPlan(ctx, bases, from, into, rules)
	if err != nil {
		return result, false, err
	}
	return plan.Result(), plan.Changes(), nil
}

// Merge brings in the changes that opts.From has made since the common ancestor, and remembers that
// it has them. Programs wait meanwhile, so it merges with all that they have written. If the result
// has Conflicts, or no snapshot in Kept, nothing was changed.
func (w Workspace) Merge(ctx context.Context, opts MergeOptions) (merge.Result, error) {
	rules, err := opts.rules()
	if err != nil {
		return merge.Result{}, err
	}
	writer := w.FS.Writer()
	from, release, err := writer.BorrowPoint(ctx, opts.From)
	if err != nil {
		return merge.Result{}, err
	}
	defer release()
	var bases []volume.Root
	if opts.Base != (volume.Spec{}) {
		base, release, err := writer.BorrowPoint(ctx, opts.Base)
		if err != nil {
			return merge.Result{}, err
		}
		defer release()
		bases = append(bases, base.Root)
	}

	m := &merging{Workspace: w, ctx: ctx}
	return m.replace("merge", func(old volume.Root) (volume.Root, error) {
		into := writer.Lineage()
		if bases == nil {
			for _, a := range volume.CommonAncestors(from, into) {
				bases = append(bases, a.Root)
			}
		}
		if bases == nil {
			return old, errNoAncestor
		}
		root, err := m.merge(bases, from.Root, old, rules, &m.result)
		if err != nil {
			return old, err
		} else if rules.Filter.TakesAll() {
			writer.ReplaceAncestors(into.AfterMerge(from))
			return root, nil
		}
		// The next merge starts from the ancestor with only the changes that this one has taken.
		taken, err := m.merge(bases[:1], from.Root, bases[0], merge.Rules{Filter: rules.Filter, Prefer: merge.From}, new(merge.Result))
		if err != nil && !errors.Is(err, vfs.ErrUnchanged) {
			return old, err
		}
		writer.ReplaceAncestors(into.AfterPartialMerge(from, taken))
		return root, nil
	})
}

// RestorePaths gives some paths the files that they have in another tree, and leaves the rest. It is a
// merge from that tree whose ancestor is the workspace itself.
func (w Workspace) RestorePaths(ctx context.Context, from Source, paths []string) (merge.Result, error) {
	filter, err := pathfilter.New(paths, nil)
	if err != nil {
		return merge.Result{}, err
	}
	m := &merging{Workspace: w, ctx: ctx}
	return m.replace("restore", func(old volume.Root) (volume.Root, error) {
		root, _, err := from(ctx)
		if err != nil {
			return old, err
		}
		return m.merge([]volume.Root{old}, root, old, merge.Rules{Filter: filter, Prefer: merge.From, Restore: true}, &m.result)
	})
}

// merging is a merge that is under way.
type merging struct {
	Workspace
	ctx       context.Context
	revisions []*vfs.Revision // open until the head has their trees
	result    merge.Result
}

// replace gives the workspace the tree of build, unless that fails with vfs.ErrUnchanged.
func (m *merging) replace(operation string, build func(old volume.Root) (volume.Root, error)) (merge.Result, error) {
	defer func() {
		for _, r := range m.revisions {
			r.Close()
		}
	}()
	undo, kept := m.undoSnapshot(operation)
	err := m.FS.Replace(m.ctx, undo, func(old volume.Root) (volume.Root, error) {
		root, err := build(old)
		if err == nil {
			err = m.checkSubmounts(m.ctx, old, root)
		}
		return root, err
	})
	switch errno, _ := err.(syscall.Errno); { //nolint:errorlint // a wrapped one is not the filesystem's
	case err == nil:
		m.result.Kept = kept
		return m.result, nil
	case err == vfs.ErrUnchanged: //nolint:errorlint // one that is joined with another is a failure
		return merge.Result{Conflicts: m.result.Conflicts}, nil
	case errno == syscall.E2BIG, errno == syscall.ELOOP:
		err = errcode.New(errcode.Limit, "a file would get more extended attributes, or a directory lie deeper, than a workspace allows")
	case errno == syscall.ENOSPC:
		err = fmt.Errorf("the files do not fit the workspace's quota: mount with a larger --quota, or raise the daemon's --workspace-quota or caps.workspace: %w", err)
	}
	return merge.Result{}, err
}

// merge returns the tree into with the changes from the bases to from. It fails with vfs.ErrUnchanged if
// there are none, or if they conflict.
func (m *merging) merge(bases []volume.Root, from, into volume.Root, rules merge.Rules, result *merge.Result) (volume.Root, error) {
	s := m.FS.Store()
	var readers []*volume.Reader
	for _, base := range bases {
		readers = append(readers, s.AtRoot(base))
	}
	plan, err := merge.NewPlan(m.ctx, readers, s.AtRoot(from), s.AtRoot(into), rules)
	if err != nil {
		return into, err
	}
	if *result = plan.Result(); !plan.Changes() {
		return into, vfs.ErrUnchanged
	}
	r := m.FS.Revise(m.ctx, into)
	m.revisions = append(m.revisions, r)
	if err := plan.Apply(r); err != nil {
		return into, err
	}
	return r.Finish(nil)
}
