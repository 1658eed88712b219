package btree

import (
	"context"

	"wsfs/internal/storage/pack"
)

// The leaves in memory just before a key's that make a reader count as going through the tree in
// order, and the leaves that are then fetched for it.
const (
	leavesBehind = 2
	leavesAhead  = 64
)

// ReadAhead is for a reader that lacks a leaf at key. If it has just come through the leaves before
// that, the following ones are fetched too, where many commits have scattered them. It does not wait.
func (s *Nodes) ReadAhead(root pack.Ref, key string) {
	n, err := s.Node(pack.NoWait, root)
	for err == nil && n.level > 1 {
		n, err = descend(pack.NoWait, s, n, n.route(key))
	}
	if err != nil || n.level == 0 || n.route(key) < leavesBehind {
		return
	}
	var ahead []pack.Ref
	for at, i := n.route(key), n.route(key)-leavesBehind; i < min(len(n.spans), at+leavesAhead); i++ {
		leaf, err := n.child(i)
		_, inMemory := s.cache.Get(leaf.Hash)
		if err != nil || i < at && !inMemory {
			return
		}
		if !inMemory {
			ahead = append(ahead, leaf)
		}
	}
	s.packs.Background(func(ctx context.Context) { s.packs.FetchScattered(ctx, ahead) })
}
