package merge

import (
	"bytes"
	"cmp"
	"hash/maphash"
	"slices"

	"wsfs/internal/workspace/vfs"
)

// Bounds on the search for files that were both renamed and changed. Past them, such a file counts as
// removed and added, which at worst is a conflict.
const (
	maxComparedBytes = 64 << 20
	maxComparedSpans = 1 << 27
	maxPairs         = 1 << 20

	// minLikeness is the share of the larger file, in percent, that a renamed one must have kept.
	minLikeness = 50
	// maxSpan is the length at which a line is cut for comparing.
	maxSpan = 64
)

// renamer pairs the files that a side has lost with those that it has gained.
type renamer struct {
	*Plan
	side         Side
	lost, gained []*node
	spans        map[*file][]span
	bytesLeft    int64
}

func (p *Plan) findRenames() {
	for _, side := range changingSides {
		r := &renamer{Plan: p, side: side, spans: map[*file][]span{}, bytesLeft: maxComparedBytes}
		for _, n := range p.nodes {
			switch {
			case n.isDir:
			case n.lost[side]:
				r.lost = append(r.lost, n)
			case n.in[Base].file == nil && n.scanned[side] && !p.sameFile(n.in[From].file, n.in[Into].file):
				r.gained = append(r.gained, n)
			}
		}
		r.pairInodes(func(old *node, now *file) bool {
			return !r.matters(old) || r.likeness(old.in[Base].file, now) >= minLikeness
		})
		r.pairEqual()
		r.pairAlike()
		// A file that was renamed and then rewritten is a new one if the other side has dropped it too.
		r.pairInodes(func(old *node, _ *file) bool { return !old.lost[side.other()] })
	}
}

// matters reports whether the other side has changed a node. If not, a rename has the same result as
// a removal and an addition.
func (r *renamer) matters(old *node) bool {
	return old.lost[r.side.other()] || !r.sameVersion(old.in[Base], old.in[r.side.other()])
}

// pair makes one node of two, unless either has been paired already.
func (r *renamer) pair(old, now *node) {
	if old.in[r.side].file == nil && now.in[r.side].file != nil {
		old.in[r.side], now.in[r.side] = now.in[r.side], version{}
	}
}

// remains drops the nodes that have been paired, and reports whether there can be more pairs.
func (r *renamer) remains() bool {
	r.lost = slices.DeleteFunc(r.lost, func(n *node) bool { return n.in[r.side].file != nil })
	r.gained = slices.DeleteFunc(r.gained, func(n *node) bool { return n.in[r.side].file == nil })
	return len(r.lost) > 0 && len(r.gained) > 0
}

// pairBy pairs the nodes whose versions have the same key, if accept agrees. A key that is zero has no pair.
func pairBy[Key comparable](r *renamer, keyOf func(version) Key, accept func(old *node, now *file) bool) {
	if !r.remains() {
		return
	}
	var none Key
	byKey := map[Key][]*node{}
	for _, old := range r.lost {
		if key := keyOf(old.in[Base]); key != none {
			byKey[key] = append(byKey[key], old)
		}
	}
	for _, now := range r.gained {
		key := keyOf(now.in[r.side])
		if olds := byKey[key]; len(olds) > 0 && accept(olds[0], now.in[r.side].file) {
			r.pair(olds[0], now)
			byKey[key] = olds[1:]
		}
	}
}

func (r *renamer) pairInodes(accept func(old *node, now *file) bool) {
	pairBy(r, func(v version) uint64 { return v.Ino }, func(old *node, now *file) bool {
		return old.in[Base].Is(&now.Inode) && accept(old, now)
	})
}

// pairEqual pairs files with the same content, first those that have kept their names. Empty files
// are too much alike to tell.
func (r *renamer) pairEqual() {
	type content struct {
		digest       vfs.Digest
		target, name string
	}
	for _, byName := range [...]bool{true, false} {
		pairBy(r, func(v version) (c content) {
			if v.Size == 0 {
				return c
			}
			if c.digest, c.target = r.digest(v.file), v.Target; byName {
				c.name = v.name
			}
			return c
		}, func(*node, *file) bool { return true })
	}
}

// pairAlike pairs the files that are most alike.
func (r *renamer) pairAlike() {
	if !r.remains() {
		return
	}
	type candidate struct {
		old, now *node
		score    int
	}
	var found []candidate
	pairsLeft, spansLeft := maxPairs, maxComparedSpans
	for _, old := range r.lost {
		if !r.matters(old) {
			continue
		}
		for i := 0; i < len(r.gained) && pairsLeft > 0 && spansLeft > 0 && r.ok(nil); i++ {
			was, is := old.in[Base], r.gained[i].in[r.side]
			if score := r.likeness(was.file, is.file); score >= minLikeness {
				if score *= 2; was.name == is.name {
					score++
				}
				found = append(found, candidate{old, r.gained[i], score})
			}
			pairsLeft, spansLeft = pairsLeft-1, spansLeft-len(r.spans[was.file])-len(r.spans[is.file])
		}
	}
	slices.SortStableFunc(found, func(a, b candidate) int { return cmp.Compare(b.score, a.score) })
	for _, c := range found {
		r.pair(c.old, c.now)
	}
}

// span is a line, or a part of a long one.
type span struct{ hash, length uint32 }

// likeness returns the share of the larger file, in percent, that the two have in common.
func (r *renamer) likeness(a, b *file) int {
	larger := max(a.Size, b.Size)
	switch {
	case larger == 0 || min(a.Size, b.Size)*100/larger < minLikeness:
		return 0
	case r.sameContent(a, b):
		return 100
	case !a.IsRegular() || !b.IsRegular():
		return 0
	}
	var common uint64
	for x, y := r.spansOf(a), r.spansOf(b); len(x) > 0 && len(y) > 0; {
		switch order := cmp.Compare(x[0].hash, y[0].hash); {
		case order < 0:
			x = x[1:]
		case order > 0:
			y = y[1:]
		default:
			common, x, y = common+uint64(min(x[0].length, y[0].length)), x[1:], y[1:]
		}
	}
	return int(common * 100 / larger)
}

var spanSeed = maphash.MakeSeed()

// spansOf returns the spans of a file in the order of their hashes, or none past the bounds.
func (r *renamer) spansOf(f *file) []span {
	spans, known := r.spans[f]
	if known || f.Size > maxText || r.bytesLeft < 0 {
		return spans
	}
	for line := range bytes.Lines(r.read(f, maxText)) {
		for part := range slices.Chunk(line, maxSpan) {
			spans = append(spans, span{uint32(maphash.Bytes(spanSeed, part)), uint32(len(part))})
		}
	}
	slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.hash, b.hash) })
	const spanBytes = 8
	r.spans[f], r.bytesLeft = spans, r.bytesLeft-max(int64(f.Size), int64(len(spans)*spanBytes))
	return spans
}
