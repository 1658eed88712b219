package btree

import (
	"context"
	"slices"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/pack"
)

// Bounds of FetchDiff: the nodes of one tree and level, and those that it loads at a time.
const (
	maxFetchedNodes = 128
	maxFetching     = 32
)

// FetchDiff loads the nodes that Diff will need, a level at a time, so that a few scattered changes
// take one round trip for each level. It is a hint, and gives up if there are many.
func FetchDiff(ctx context.Context, src Source, oldRoot, newRoot pack.Ref) {
	if oldRoot.IsZero() || newRoot.IsZero() {
		return
	}
	for old, now := []pack.Ref{oldRoot}, []pack.Ref{newRoot}; ; {
		old, now = without(old, now), without(now, old)
		if len(old) > maxFetchedNodes || len(now) > maxFetchedNodes {
			return
		}
		nodes, top := loadAll(ctx, src, slices.Concat(old, now))
		if top == 0 {
			return
		}
		old, now = below(old, nodes[:len(old)], top), below(now, nodes[len(old):], top)
	}
}

func without(refs, others []pack.Ref) []pack.Ref {
	shared := map[pack.Ref]bool{}
	for _, ref := range others {
		shared[ref] = true
	}
	return slices.DeleteFunc(slices.Clone(refs), func(ref pack.Ref) bool { return shared[ref] })
}

// loadAll returns nodes with the highest of their levels, which is zero after a failure.
func loadAll(ctx context.Context, src Source, refs []pack.Ref) (nodes []*Node, top int) {
	nodes = make([]*Node, len(refs))
	var group errgroup.Group
	group.SetLimit(maxFetching)
	for i, ref := range refs {
		group.Go(func() (err error) {
			nodes[i], err = src.Node(ctx, ref)
			return err
		})
	}
	if group.Wait() != nil {
		return nil, 0
	}
	for _, n := range nodes {
		top = max(top, n.level)
	}
	return nodes, top
}

// below replaces the nodes of a level by their children.
func below(refs []pack.Ref, nodes []*Node, level int) (next []pack.Ref) {
	for i, n := range nodes {
		if n.level < level {
			next = append(next, refs[i])
			continue
		}
		for j := range n.spans {
			if child, err := n.child(j); err == nil {
				next = append(next, child)
			}
		}
	}
	return next
}
