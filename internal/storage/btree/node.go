// Package btree is an immutable ordered map from strings to strings: a B+tree
// whose nodes are blobs. A tree is named by the Ref of its top node, and the
// zero Ref is the empty tree. Changing one yields another that shares every
// untouched node.
package btree

import (
	"context"
	"encoding/binary"
	"fmt"
	"sort"

	"wsfs/internal/base/lru"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/wire"
)

const (
	nodeVersion = 1
	maxLevel    = 32
)

// Node is a run of entries in key order. At level 0 they are the map's own.
// Above, each is the first key and the Ref of a node one level down.
type Node struct {
	level int
	data  string
	spans []span
}

// span locates an entry in Node.data, so that a cached node holds no pointers.
type span struct{ key, keyEnd, value, valueEnd uint32 }

func (n *Node) key(i int) string   { return n.data[n.spans[i].key:n.spans[i].keyEnd] }
func (n *Node) value(i int) string { return n.data[n.spans[i].value:n.spans[i].valueEnd] }

func (n *Node) child(i int) (pack.Ref, error) { return pack.DecodeRef(n.value(i)) }

// search returns the first entry at or after key.
func (n *Node) search(key string) int {
	return sort.Search(len(n.spans), func(i int) bool { return n.key(i) >= key })
}

// route returns the entry of an inner node under which key belongs.
func (n *Node) route(key string) int {
	return max(0, sort.Search(len(n.spans), func(i int) bool { return n.key(i) > key })-1)
}

type entry struct{ key, value string }

func encodeNode(buf []byte, level int, entries []entry) []byte {
	buf = binary.AppendUvarint(append(buf, nodeVersion, byte(level)), uint64(len(entries)))
	for _, e := range entries {
		buf = wire.AppendBytes(wire.AppendBytes(buf, e.key), e.value)
	}
	return buf
}

var errBadNode = fmt.Errorf("malformed tree node: %w", pack.ErrDamaged)

func decodeNode(data string) (*Node, error) {
	in := wire.NewReader(data)
	if v := in.Fixed(1); v > nodeVersion {
		return nil, fmt.Errorf("a tree node has format version %d: %w: upgrade this one", v, wire.ErrVersion)
	}
	level, count := in.Fixed(1), in.Uint()
	if level > maxLevel || count == 0 || count > uint64(len(data)/2) {
		return nil, errBadNode
	}
	n := &Node{level: int(level), data: data, spans: make([]span, count)}
	field := func() (start, end uint32) {
		length := len(in.Bytes())
		return uint32(len(data) - in.Len() - length), uint32(len(data) - in.Len())
	}
	for i := range n.spans {
		s := &n.spans[i]
		s.key, s.keyEnd = field()
		s.value, s.valueEnd = field()
		if i > 0 && n.key(i-1) >= n.key(i) || level > 0 && n.value(i) == "" {
			return nil, errBadNode
		}
	}
	if in.Err() != nil || in.Len() > 0 {
		return nil, errBadNode
	}
	return n, nil
}

// Source loads nodes.
type Source interface {
	Node(ctx context.Context, ref pack.Ref) (*Node, error)
}

// Nodes is a Source that loads nodes from packs on demand, and keeps the
// recently used ones within a memory budget. It is safe for concurrent use.
type Nodes struct {
	packs *pack.Packs
	cache *lru.Cache[pack.Hash, *Node]
}

// NewNodes returns a Nodes that keeps about budget bytes.
func NewNodes(packs *pack.Packs, budget int64) *Nodes {
	return &Nodes{packs, lru.New[pack.Hash, *Node](budget, nil)}
}

// Node returns the node at ref. It honours pack.NoWait.
func (s *Nodes) Node(ctx context.Context, ref pack.Ref) (*Node, error) {
	if n, ok := s.cache.Get(ref.Hash); ok {
		return n, nil
	}
	plain := make([]byte, ref.Size)
	if err := s.packs.Read(ctx, ref, plain); err != nil {
		return nil, err
	}
	return s.admit(ref.Hash, plain)
}

// admit decodes a node and caches it.
func (s *Nodes) admit(hash pack.Hash, plain []byte) (*Node, error) {
	n, err := decodeNode(string(plain))
	if err != nil {
		return nil, err
	}
	const spanSize, overhead = 16, 200
	s.cache.Add(hash, n, int64(len(plain)+len(n.spans)*spanSize+overhead))
	return n, nil
}

// descend loads the child of entry i.
func descend(ctx context.Context, src Source, n *Node, i int) (*Node, error) {
	ref, err := n.child(i)
	if err != nil {
		return nil, err
	}
	child, err := src.Node(ctx, ref)
	if err == nil && child.level != n.level-1 {
		return nil, errBadNode
	}
	return child, err
}
