package compare

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/pathfilter"
	"wsfs/internal/workspace/vfs"
)

const (
	// maxSteps bounds the pairs of snapshots that are compared at a time.
	maxSteps = 8
	// smallDirectory is how many files beneath a directory are cheap enough to compare one by one.
	smallDirectory = 1024
)

var (
	errDiffers = errors.New("the trees differ")
	errTooMany = errors.New("the directory is large")
)

// Changing returns the snapshots in which something at or beneath one of the paths is not as in the
// snapshot before, times aside. The first snapshot counts if it has one of the paths. A path that is
// in no snapshot, and not in the tree now, is an error.
func Changing(ctx context.Context, now *volume.Reader, all []volume.Snapshot, paths []string) ([]volume.Snapshot, error) {
	filter, err := pathfilter.New(paths, nil)
	if err != nil {
		return nil, err
	}
	s, changed := now.Store(), make([]bool, len(all))
	steps, stepsCtx := errgroup.WithContext(ctx)
	steps.SetLimit(maxSteps)
	for i := range all {
		steps.Go(func() (err error) {
			if i == 0 {
				changed[i], err = hasAny(stepsCtx, vfs.At(s, all[i].Root), filter.Roots())
			} else if all[i-1].Root.Ref != all[i].Root.Ref {
				changed[i], err = anyChange(stepsCtx, s.AtRoot(all[i-1].Root), s.AtRoot(all[i].Root), filter)
			}
			return err
		})
	}
	if err := steps.Wait(); err != nil {
		return nil, err
	}
	var changing []volume.Snapshot
	trees := []*vfs.FS{vfs.New(now)}
	for i, snapshot := range all {
		if changed[i] {
			changing, trees = append(changing, snapshot), append(trees, vfs.At(s, snapshot.Root))
		}
	}
	return changing, filter.Check(ctx, trees...)
}

func hasAny(ctx context.Context, tree *vfs.FS, paths []string) (bool, error) {
	for _, at := range paths {
		if n, err := tree.Find(ctx, at); err != nil || n.Mode != 0 {
			return err == nil, err
		}
	}
	return false, nil
}

// anyChange goes through what is at the filter's paths, so that changes elsewhere cost nothing. If
// that turns out to be more than all the changes are likely to be, it goes through those instead.
func anyChange(ctx context.Context, before, after *volume.Reader, filter pathfilter.Filter) (_ bool, err error) {
	p := pair{ctx, vfs.New(before), vfs.New(after)}
	grown := after.Point().Root.Inodes - before.Point().Root.Inodes
	left := smallDirectory + max(grown, -grown)
	var check func(at string, deep bool) error
	check = func(at string, deep bool) error {
		d, err := p.find(at)
		if err != nil {
			return err
		}
		switch differs, err := p.differs(&d); {
		case err != nil:
			return err
		case differs || d.Before.Size != d.After.Size: // for a directory, the number of entries
			return errDiffers
		case !deep || !d.After.IsDir():
			return nil
		}
		if left -= int64(d.After.Size); left < 0 {
			return errTooMany
		}
		return eachEntry(ctx, p.after, at, d.After, func(at string, _ vfs.Listed) error { return check(at, true) })
	}
	for _, root := range filter.Roots() {
		if err = check(root, true); err != nil {
			break
		}
	}
	if errors.Is(err, errTooMany) {
		err = eachSuspect(ctx, before, after, filter, func(at string) (bool, error) { return true, check(at, false) })
	}
	if errors.Is(err, errDiffers) {
		return true, nil
	}
	return false, err
}
