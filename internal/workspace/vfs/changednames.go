package vfs

import (
	"cmp"
	"context"
	"slices"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/volume"
)

// maxClimbing bounds the inodes whose names are looked up side by side.
const maxClimbing = 16

// ChangedNames calls fn for each name, in either tree, at or beneath which the two may differ. So
// where a directory has one number in both, its other names need no comparing. fn may get a name
// more than once. The cost follows the differences.
func ChangedNames(ctx context.Context, before, after *volume.Reader, fn func(Link) error) error {
	btree.FetchDiff(ctx, before.Store().Nodes(), before.Point().Root.Ref, after.Point().Root.Ref)
	oldTree, newTree, climbed := New(before), New(after), map[uint64]bool{}
	var todo []uint64
	climbUntil := func(left int) error {
		for len(todo) > left {
			batch := todo[:min(len(todo), maxClimbing)]
			links, err := linksInEither(ctx, oldTree, newTree, batch)
			if todo = todo[len(batch):]; err != nil {
				return err
			}
			for _, link := range links {
				if err := fn(link); err != nil {
					return err
				}
				if !climbed[link.Dir] {
					climbed[link.Dir], todo = true, append(todo, link.Dir)
				}
			}
		}
		return nil
	}
	err := eachChangedInode(ctx, before, after, func(ino, _ uint64) error {
		todo = append(todo, ino)
		return climbUntil(maxClimbing - 1)
	})
	if err != nil {
		return err
	}
	return climbUntil(0)
}

func linksInEither(ctx context.Context, before, after *FS, inodes []uint64) ([]Link, error) {
	links := make([][]Link, len(inodes))
	var group errgroup.Group
	for i, ino := range inodes {
		group.Go(func() error {
			was, errWas := before.Links(ctx, ino)
			is, errIs := after.Links(ctx, ino)
			if links[i] = was; !slices.Equal(was, is) {
				links[i] = append(links[i], is...)
			}
			return cmp.Or(errWas, errIs, ctx.Err())
		})
	}
	err := group.Wait()
	return slices.Concat(links...), err
}
