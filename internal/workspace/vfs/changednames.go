package vfs

import (
	"cmp"
	"context"
	"slices"

	"wsfs/internal/storage/volume"
)

// ChangedNames calls fn for each name, in either tree, at or beneath which the two may differ. So
// where a directory has one number in both, its other names need no comparing. fn may get a name
// more than once. The cost follows the differences.
func ChangedNames(ctx context.Context, before, after *volume.Reader, fn func(Link) error) error {
	trees, climbed := [...]*FS{New(before), New(after)}, map[uint64]bool{}
	return eachChangedInode(ctx, before, after, func(ino, _ uint64) error {
		for todo := []uint64{ino}; len(todo) > 0; todo = todo[1:] {
			was, errWas := trees[0].Links(ctx, todo[0])
			is, errIs := trees[1].Links(ctx, todo[0])
			if err := cmp.Or(errWas, errIs, ctx.Err()); err != nil {
				return err
			}
			if !slices.Equal(was, is) {
				was = append(was, is...)
			}
			for _, link := range was {
				if err := fn(link); err != nil {
					return err
				}
				if !climbed[link.Dir] {
					climbed[link.Dir], todo = true, append(todo, link.Dir)
				}
			}
		}
		return nil
	})
}
