package snapshot

import (
	"context"
	"errors"
	"slices"

	"golang.org/x/sync/errgroup"

	"wsfs/fs"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// A workspace is checked whole, and each of its snapshots only where it differs from the next newer
// tree. Those steps do not depend on each other, so they run side by side. They pin nothing, and so
// report nothing: whatever they cannot vouch for is checked again under a pin.

// maxCheckSteps bounds the snapshots that are compared at a time.
const maxCheckSteps = 48

// checkStep is the way from one tree to the next older one.
type checkStep struct {
	from volume.Root
	to   volume.Snapshot
	// change is how to's verdict differs from that of from, if that is consistent.
	change verdict
}

// workspace checks a workspace, and then its snapshots from the newest back.
func (c *checker) workspace(spec volume.Spec) error {
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	var steps []checkStep
	var history errgroup.Group
	history.Go(func() (err error) {
		steps, err = c.takeSteps(ctx, spec.Workspace)
		return err
	})
	root, v, err := c.pinned(spec, volume.Root{}, verdict{})
	if err != nil {
		cancel()
	}
	if historyErr := history.Wait(); err != nil {
		return err
	} else if historyErr != nil {
		return c.reportDamage(spec, "its list of snapshots", historyErr)
	}
	for _, step := range steps {
		if root != step.from {
			v = verdict{} // the workspace has changed during the check
		}
		root, v, err = c.snapshot(volume.Spec{Workspace: spec.Workspace, Snapshot: step.to.Name}, step, v)
		if err != nil && !errors.Is(err, fs.ErrNotFound) {
			return err
		}
	}
	return nil
}

// snapshot concludes a step, given the verdict on the tree that it starts from.
func (c *checker) snapshot(spec volume.Spec, step checkStep, from verdict) (volume.Root, verdict, error) {
	root := step.to.Root
	if v, ok := c.sound[root]; ok {
		c.result.Trees++
		return root, v, c.ancestors(spec, root, step.to.Ancestors)
	}
	v := verdict{
		consistent: from.consistent && step.change.consistent,
		blobs:      from.blobs + step.change.blobs,
		lacking:    slices.Compact(slices.Sorted(slices.Values(slices.Concat(from.lacking, step.change.lacking)))),
	}
	if !v.consistent || len(v.lacking) > 0 {
		return c.pinned(spec, root, v)
	}
	c.count(root, root.Usage, v)
	return root, v, c.ancestors(spec, root, step.to.Ancestors)
}

func (c *checker) takeSteps(ctx context.Context, workspace string) ([]checkStep, error) {
	h, err := c.store.LiveHead(ctx, workspace)
	if err != nil {
		return nil, err
	}
	all, err := c.store.Snapshots(ctx, h.Snapshots)
	if err != nil {
		return nil, err
	}
	slices.Reverse(all)
	steps, from := make([]checkStep, len(all)), h.Root
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxCheckSteps)
	for i, s := range all {
		steps[i], from = checkStep{from: from, to: s}, s.Root
		group.Go(func() error { return c.take(ctx, &steps[i]) })
	}
	return steps, group.Wait()
}

func (c *checker) take(ctx context.Context, step *checkStep) (err error) {
	v := &step.change
	v.consistent, v.blobs, err = vfs.CheckChanges(ctx, c.store, step.from, step.to.Root, func(ino uint64, ref pack.Ref) error {
		intact, err := c.blobs.intact(ctx, ref)
		if !intact && (len(v.lacking) == 0 || v.lacking[len(v.lacking)-1] != ino) {
			v.lacking = append(v.lacking, ino)
		}
		return err
	})
	return err
}
