package snapshot

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// sharing finds out which of many trees, its members, need each blob. It reads each node once, however
// many trees have it, and notes for each blob the nodes that refer to it. A blob's members then follow
// from those of these parents. Neighbouring snapshots and forks have neighbouring numbers, so a set of
// members is usually a few spans.
type sharing struct {
	store      *volume.Store
	forwarding *pack.Forwarding

	mu      sync.Mutex // guards all below while walk runs
	blobs   map[blobKey]sharedBlob
	lists   []parentList // the first is the empty list
	parents []parent
	unread  []int32 // among the parents
	damaged bool    // a node could not be read
}

type blobKey struct {
	pack pack.ID
	hash uint64
}

type sharedBlob struct {
	parents int32 // among the lists
	bytes   int32
	isNode  bool
}

// parentList is one parent, and the list of the others. Blobs with the same parents share a list.
type parentList struct{ first, rest int32 }

// parent is a node, or a member itself if it has no ref.
type parent struct {
	ref     pack.Ref
	member  int32
	isTable bool // it is a node of a snapshot table, whose entries name no blobs
}

// span is the members from first up to last.
type span struct{ first, last int32 }

// maxSharingReads bounds the nodes that are read at a time.
const maxSharingReads = 32

func newSharing(s *volume.Store, forwarding *pack.Forwarding) *sharing {
	return &sharing{store: s, forwarding: forwarding, blobs: map[blobKey]sharedBlob{}, lists: make([]parentList, 1)}
}

// add gives a member some trees, and some blobs that refer to nothing.
func (s *sharing) add(member int, trees, blobs []pack.Ref) {
	s.parents = append(s.parents, parent{member: int32(member)})
	s.link(int32(len(s.parents)-1), trees, blobs)
}

// addTable gives a member the nodes of a snapshot table.
func (s *sharing) addTable(member int, table pack.Ref) {
	s.parents = append(s.parents, parent{member: int32(member), isTable: true})
	s.link(int32(len(s.parents)-1), []pack.Ref{table}, nil)
}

// keyOf names the copy of a blob that will stay. One in a pack that has been gathered is garbage.
func (s *sharing) keyOf(ref pack.Ref) blobKey {
	to, _ := s.forwarding.Target(ref.Pack)
	return blobKey{cmp.Or(to, ref.Pack), shortHash(ref.Hash)}
}

// link notes what a parent refers to.
func (s *sharing) link(from int32, nodes, blobs []pack.Ref) {
	extended := map[int32]int32{}
	for i, ref := range slices.Concat(nodes, blobs) {
		if ref.IsZero() {
			continue
		}
		b := s.blobs[s.keyOf(ref)]
		if b.parents == 0 || s.lists[b.parents].first != from {
			if extended[b.parents] == 0 {
				extended[b.parents] = int32(len(s.lists))
				s.lists = append(s.lists, parentList{from, b.parents})
			}
			b.parents = extended[b.parents]
		}
		if i < len(nodes) && !b.isNode {
			b.isNode, s.unread = true, append(s.unread, int32(len(s.parents)))
			s.parents = append(s.parents, parent{ref: ref, isTable: s.parents[from].isTable})
		}
		b.bytes = int32(ref.Footprint())
		s.blobs[s.keyOf(ref)] = b
	}
}

// walk reads all the nodes that have been added, and those beneath them, a level at a time.
func (s *sharing) walk(ctx context.Context) error {
	for len(s.unread) > 0 {
		level, parents := s.unread, s.parents
		s.unread = nil
		group, ctx := errgroup.WithContext(ctx)
		group.SetLimit(maxSharingReads)
		for _, at := range level {
			group.Go(func() error { return s.read(ctx, at, parents[at]) })
		}
		if err := group.Wait(); err != nil {
			return err
		}
	}
	return nil
}

func (s *sharing) read(ctx context.Context, at int32, node parent) error {
	var nodes, blobs []pack.Ref
	enter := func(ref pack.Ref) bool {
		if ref != node.ref {
			nodes = append(nodes, ref)
		}
		return ref == node.ref
	}
	err := btree.Walk(ctx, s.store.Nodes(), node.ref, enter, func(key, value string) error {
		if node.isTable {
			return nil
		}
		_, chunk, err := vfs.ChunkOf(key, value)
		blobs = slices.AppendSeq(blobs, chunk.Blobs)
		return err
	})
	s.mu.Lock()
	defer s.mu.Unlock()
	s.link(at, nodes, blobs)
	if errors.Is(err, pack.ErrDamaged) {
		s.damaged, err = true, nil
	}
	return err
}

// each calls fn for groups of blobs that the same members need. It follows walk.
func (s *sharing) each(fn func(members []span, bytes int64)) {
	bytes, known := map[int32]int64{}, map[int32][]span{}
	for _, b := range s.blobs {
		bytes[b.parents] += int64(b.bytes)
	}
	for list, n := range bytes {
		fn(s.membersOf(list, known), n)
	}
}

func (s *sharing) membersOf(list int32, known map[int32][]span) []span {
	if members, ok := known[list]; ok {
		return members
	}
	known[list] = nil // hashes rule out a cycle, but only the start of each is compared here
	var all, joined []span
	for at := list; at != 0; at = s.lists[at].rest {
		if p := s.parents[s.lists[at].first]; p.ref.IsZero() {
			all = append(all, span{p.member, p.member})
		} else {
			all = append(all, s.membersOf(s.blobs[s.keyOf(p.ref)].parents, known)...)
		}
	}
	slices.SortFunc(all, func(a, b span) int { return cmp.Compare(a.first, b.first) })
	for _, next := range all {
		if n := len(joined); n > 0 && next.first <= joined[n-1].last+1 {
			joined[n-1].last = max(joined[n-1].last, next.last)
		} else {
			joined = append(joined, next)
		}
	}
	known[list] = joined
	return joined
}

// spanSums adds amounts to spans of numbers, at a cost that does not depend on their length.
type spanSums []int64

func newSpanSums(count int) spanSums { return make(spanSums, count+1) }

func (s spanSums) add(first, last int32, amount int64) {
	if first <= last {
		s[first] += amount
		s[last+1] -= amount
	}
}

// totals returns the sum for each number, and uses s up.
func (s spanSums) totals() []int64 {
	for i := 1; i < len(s); i++ {
		s[i] += s[i-1]
	}
	return s
}
