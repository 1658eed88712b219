package btree

import (
	"cmp"
	"context"

	"wsfs/internal/storage/pack"
)

// Difference is a key that two trees disagree on.
type Difference struct {
	Key          string
	Old, New     string
	InOld, InNew bool
}

// Diff calls fn, in key order, for every key that differs between two trees.
// It passes over the subtrees that they share without loading them.
func Diff(ctx context.Context, src Source, oldRoot, newRoot pack.Ref, fn func(Difference) error) error {
	if oldRoot == newRoot {
		return nil
	}
	a, b := atTop(ctx, src, oldRoot), atTop(ctx, src, newRoot)
	skip := func(c *Cursor) {
		c.top().i++
		c.climb()
	}
	for a.err == nil && b.err == nil && (a.Valid() || b.Valid()) {
		// The side with the smaller key goes first; on a tie, the higher one.
		var order int
		switch {
		case !a.Valid():
			order = 1
		case !b.Valid():
			order = -1
		default:
			order = cmp.Or(cmp.Compare(a.Key(), b.Key()), b.top().node.level-a.top().node.level)
		}
		var d Difference
		switch {
		case order == 0 && a.Value() == b.Value():
			skip(a)
			skip(b)
			continue
		case order <= 0 && a.top().node.level > 0:
			a.enter()
			continue
		case order > 0 && b.top().node.level > 0:
			b.enter()
			continue
		}
		if order <= 0 {
			d.Key, d.Old, d.InOld = a.Key(), a.Value(), true
			skip(a)
		}
		if order >= 0 {
			d.Key, d.New, d.InNew = b.Key(), b.Value(), true
			skip(b)
		}
		if err := fn(d); err != nil {
			return err
		}
	}
	return cmp.Or(a.err, b.err)
}

// atTop returns a cursor at the first entry of the top node, whatever its level.
func atTop(ctx context.Context, src Source, root pack.Ref) *Cursor {
	c := &Cursor{ctx: ctx, src: src, to: End}
	if !root.IsZero() {
		var n *Node
		n, c.err = src.Node(ctx, root)
		if c.err == nil {
			c.stack = []frame{{node: n}}
		}
	}
	return c
}

// Walk visits a tree from the top down. It calls enter for each node and goes
// into it only if that returns true; it calls leaf for each entry it reaches.
func Walk(ctx context.Context, src Source, root pack.Ref, enter func(pack.Ref) bool, leaf func(key, value string) error) error {
	if root.IsZero() || !enter(root) {
		return nil
	}
	n, err := src.Node(ctx, root)
	for i := 0; err == nil && i < len(n.spans); i++ {
		if n.level == 0 {
			err = leaf(n.key(i), n.value(i))
			continue
		}
		var child pack.Ref
		child, err = n.child(i)
		if err == nil {
			err = Walk(ctx, src, child, enter, leaf)
		}
	}
	return err
}
