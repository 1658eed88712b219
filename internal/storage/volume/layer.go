package volume

import (
	"io"
	"slices"
	"sort"

	ordered "github.com/tidwall/btree"
)

// Estimates of memory, for a layer's weight.
const (
	cellWeight  = 120
	patchWeight = 48
)

type cellKind uint8

const (
	cellInherit cellKind = iota // the value below, if any, with patches
	cellValue
	cellDeleted
)

// cell is what a layer says about one key.
type cell struct {
	kind    cellKind
	value   string
	patches []patch // in order, none overlapping
}

// patch replaces part of a chunk. Its bytes stay in the journal, not in memory.
type patch struct {
	start, end int32
	src        io.ReaderAt // nil for zeros
	pos        int64
}

// clip returns the part of p within [start, end), which must overlap it.
func (p patch) clip(start, end int32) patch {
	if start > p.start {
		p.pos += int64(start - p.start)
		p.start = start
	}
	p.end = min(p.end, end)
	return p
}

// overlapping returns the index range of the patches that touch [start, end).
func overlapping(patches []patch, start, end int32) (from, to int) {
	from = sort.Search(len(patches), func(i int) bool { return patches[i].end > start })
	to = sort.Search(len(patches), func(i int) bool { return patches[i].start >= end })
	return from, to
}

// overwrite lays p over patches, in place.
func overwrite(patches []patch, p patch) []patch {
	from, to := overlapping(patches, p.start, p.end)
	parts := make([]patch, 0, 3)
	if from < to && patches[from].start < p.start {
		parts = append(parts, patches[from].clip(0, p.start))
	}
	parts = append(parts, p)
	if from < to && patches[to-1].end > p.end {
		parts = append(parts, patches[to-1].clip(p.end, ChunkSize))
	}
	return slices.Replace(patches, from, to, parts...)
}

// layer contains consecutive records that the tree does not have yet. Once frozen, only its
// log changes, and the rest may be read without a lock.
type layer struct {
	cells  ordered.Map[string, *cell]
	usage  Usage  // after the last record
	last   uint64 // number of the last record
	weight int64  // memory, roughly
	bytes  int64  // size of the records
	paged  bool   // a record has put a paged chunk
	log    layerLog
}

// newLayer returns an empty layer that follows record number after.
func newLayer(usage Usage, after uint64) *layer {
	return &layer{usage: usage, last: after, log: layerLog{last: after, keptLast: after}}
}

func (l *layer) empty() bool { return l.bytes == 0 }

func (l *layer) set(key string, c cell) {
	if _, replaced := l.cells.Set(key, &c); !replaced {
		l.weight += cellWeight
	}
}

func (l *layer) patch(key string, p patch) {
	c, ok := l.cells.Get(key)
	if !ok {
		c = &cell{}
		l.cells.Set(key, c)
		l.weight += cellWeight
	} else if c.kind == cellDeleted {
		c.kind = cellValue
	}
	c.patches = overwrite(c.patches, p)
	l.weight += patchWeight
}
