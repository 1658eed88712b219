package btree

import (
	"context"

	"wsfs/internal/storage/pack"
)

// Get returns the value of key in the tree at root.
func Get(ctx context.Context, src Source, root pack.Ref, key string) (value string, ok bool, err error) {
	if root.IsZero() {
		return "", false, nil
	}
	n, err := src.Node(ctx, root)
	for err == nil && n.level > 0 {
		n, err = descend(ctx, src, n, n.route(key))
	}
	if err != nil {
		return "", false, err
	}
	if i := n.search(key); i < len(n.spans) && n.key(i) == key {
		return n.value(i), true, nil
	}
	return "", false, nil
}

// End is greater than every key in use, for a range with no upper bound.
const End = "\xff\xff\xff\xff\xff\xff\xff\xff\xff"

type frame struct {
	node *Node
	i    int
}

// Cursor walks a range of keys in order. It loads no node that lies wholly
// after the range.
type Cursor struct {
	ctx   context.Context
	src   Source
	to    string
	stack []frame // from the top node down; empty at the end
	err   error
}

// Seek returns a Cursor at the first key in [from, to).
func Seek(ctx context.Context, src Source, root pack.Ref, from, to string) *Cursor {
	c := &Cursor{ctx: ctx, src: src, to: to}
	if root.IsZero() {
		return c
	}
	c.stack = make([]frame, 0, 4)
	n, err := src.Node(ctx, root)
	for err == nil && n.level > 0 {
		i := n.route(from)
		c.stack = append(c.stack, frame{n, i})
		n, err = descend(ctx, src, n, i)
	}
	if err != nil {
		c.stack, c.err = nil, err
		return c
	}
	c.stack = append(c.stack, frame{n, n.search(from)})
	c.settle()
	return c
}

// Valid reports whether the cursor is at an entry. If not, check Err.
func (c *Cursor) Valid() bool { return len(c.stack) > 0 }

// Err returns the failure that ended the walk early, if any.
func (c *Cursor) Err() error { return c.err }

// Key returns the current key.
func (c *Cursor) Key() string { return c.top().node.key(c.top().i) }

// Value returns the current value.
func (c *Cursor) Value() string { return c.top().node.value(c.top().i) }

// Next moves to the following entry.
func (c *Cursor) Next() {
	c.top().i++
	c.settle()
}

func (c *Cursor) top() *frame { return &c.stack[len(c.stack)-1] }

// settle moves from any position to the next entry of a leaf.
func (c *Cursor) settle() {
	for c.climb(); c.Valid() && c.top().node.level > 0; c.climb() {
		c.enter()
	}
}

// climb leaves exhausted nodes, and ends the walk at the end of the range.
func (c *Cursor) climb() {
	for c.Valid() && c.top().i == len(c.top().node.spans) {
		c.stack = c.stack[:len(c.stack)-1]
		if c.Valid() {
			c.top().i++
		}
	}
	if c.Valid() && c.Key() >= c.to {
		c.stack = nil
	}
}

// enter goes down to the first entry of the current child.
func (c *Cursor) enter() {
	child, err := descend(c.ctx, c.src, c.top().node, c.top().i)
	if err != nil {
		c.stack, c.err = nil, err
		return
	}
	c.stack = append(c.stack, frame{node: child})
}
