package btree

import (
	"context"
	"sort"

	"wsfs/internal/storage/pack"
)

// A node is cut off at targetNode bytes once one and a half times that has gathered, so
// that the rest makes a reasonable node too. A node below minNode is merged with its
// right neighbour.
const (
	targetNode = 16 << 10
	minNode    = targetNode / 4
)

// Change sets or deletes one key.
type Change struct {
	Key, Value string
	Delete     bool
}

// Apply returns the tree that results from root and changes, which are sorted
// by key with no key twice. New nodes go to w, and the result may be used once
// w is flushed.
func (s *Nodes) Apply(ctx context.Context, w *pack.Writer, root pack.Ref, changes []Change) (pack.Ref, error) {
	if len(changes) == 0 {
		return root, nil
	}
	b := &builder{ctx: ctx, nodes: s, out: w, opened: map[pack.Hash]pack.Ref{}}
	if root.IsZero() {
		b.mergeLeaf(&Node{}, changes)
	} else {
		b.rewrite(root, changes)
	}
	return b.finish(), b.err
}

// builder writes a tree from left to right, keeping the unfinished node of each level.
// After a failure it does nothing more.
type builder struct {
	ctx    context.Context
	nodes  *Nodes
	out    *pack.Writer
	levels [maxLevel + 2]run
	opened map[pack.Hash]pack.Ref // old nodes, in case one comes out unchanged
	buf    []byte
	err    error
}

// run is the unfinished node of one level.
type run struct {
	entries []entry
	size    int
}

func (e entry) size() int { return len(e.key) + len(e.value) + 2 }

// rewrite adds the subtree at ref with changes applied. It reuses untouched children.
func (b *builder) rewrite(ref pack.Ref, changes []Change) {
	var n *Node
	if n, b.err = b.nodes.Node(b.ctx, ref); b.err != nil {
		return
	}
	b.opened[ref.Hash] = ref
	if n.level == 0 {
		b.mergeLeaf(n, changes)
		return
	}
	for i := 0; i < len(n.spans) && b.err == nil; i++ {
		mine := len(changes)
		if i+1 < len(n.spans) {
			mine = sort.Search(mine, func(j int) bool { return changes[j].Key >= n.key(i+1) })
		}
		if mine == 0 && b.closeBelow(n.level) {
			b.add(n.level, entry{n.key(i), n.value(i)})
			continue
		}
		child, err := n.child(i)
		if err != nil {
			b.err = err
		} else if b.err == nil {
			b.rewrite(child, changes[:mine])
		}
		changes = changes[mine:]
	}
}

func (b *builder) mergeLeaf(n *Node, changes []Change) {
	i := 0
	for _, c := range changes {
		for ; i < len(n.spans) && n.key(i) <= c.Key; i++ {
			if n.key(i) < c.Key {
				b.add(0, entry{n.key(i), n.value(i)})
			}
		}
		if !c.Delete {
			b.add(0, entry{c.Key, c.Value})
		}
	}
	for ; i < len(n.spans); i++ {
		b.add(0, entry{n.key(i), n.value(i)})
	}
}

// closeBelow finishes the nodes under level, so that an old subtree can follow
// them. It reports false if one of them is too small to stand alone.
func (b *builder) closeBelow(level int) bool {
	for l := range level {
		if r := &b.levels[l]; r.size >= minNode {
			b.emit(l, len(r.entries))
		} else if r.size > 0 {
			return false
		}
	}
	return true
}

func (b *builder) add(level int, e entry) {
	r := &b.levels[level]
	r.entries, r.size = append(r.entries, e), r.size+e.size()
	if r.size < targetNode+targetNode/2 {
		return
	}
	count := 0
	for size := 0; size < targetNode; count++ {
		size += r.entries[count].size()
	}
	b.emit(level, count)
}

// emit makes a node of the first count entries of a level.
func (b *builder) emit(level, count int) {
	r := &b.levels[level]
	first := r.entries[0].key
	b.buf = encodeNode(b.buf[:0], level, r.entries[:count])
	for _, e := range r.entries[:count] {
		r.size -= e.size()
	}
	r.entries = append(r.entries[:0], r.entries[count:]...)
	if b.err != nil {
		return
	}
	hash := pack.Sum(b.buf)
	ref, ok := b.opened[hash]
	if !ok {
		ref, b.err = b.out.Add(hash, b.buf)
		if b.err == nil {
			_, b.err = b.nodes.admit(hash, b.buf)
		}
	}
	b.add(level+1, entry{first, ref.Encode()})
}

func (b *builder) finish() (root pack.Ref) {
	for level := 0; b.err == nil; level++ {
		top := len(b.levels) - 1
		for top >= 0 && len(b.levels[top].entries) == 0 {
			top--
		}
		entries := b.levels[level].entries
		switch {
		case top < 0:
			return root
		case level == top && level > 0 && len(entries) == 1:
			root, b.err = pack.DecodeRef(entries[0].value)
			return root
		case len(entries) > 0:
			b.emit(level, len(entries))
		}
	}
	return root
}
