package volume

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"sort"

	ordered "github.com/tidwall/btree"

	"wsfs/internal/storage/wire"
)

// maxLog bounds the records of one layer that a head carries inline.
const maxLog = 512 << 10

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

// layer contains consecutive records that the tree does not have yet. Once frozen, it is
// never changed and may be read without a lock.
type layer struct {
	cells  ordered.Map[string, *cell]
	usage  Usage  // after the last record
	last   uint64 // number of the last record
	weight int64  // memory, roughly
	bytes  int64  // size of the records
	paged  bool   // a record has put a paged chunk

	// log is what a head can carry of this layer: the first records, each after its length,
	// up to number logged.
	log    []byte
	logged uint64
	// keptBytes and keptLast are len(log) and logged at the last keepLog.
	keptBytes int
	keptLast  uint64
}

// newLayer returns an empty layer that follows record number after.
func newLayer(usage Usage, after uint64) *layer {
	return &layer{usage: usage, last: after, logged: after, keptLast: after}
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

// logRecord gives the record just applied its number, and copies it to the log while that
// has room.
func (l *layer) logRecord(header, data []byte) {
	if size := len(header) + len(data); l.logged == l.last && len(l.log)+size <= maxLog {
		l.log = append(append(binary.AppendUvarint(l.log, uint64(size)), header...), data...)
		l.logged++
	} else {
		// The layer needs a commit now. Until that ends, each renewal of the lease
		// repeats the log and competes with the upload, so keep it short.
		l.log, l.logged = l.log[:l.keptBytes], l.keptLast
	}
	l.last++
}

// keepLog marks the log so far as needed by a head or by a caller of AwaitStored.
func (l *layer) keepLog() { l.keptBytes, l.keptLast = len(l.log), l.logged }

// layerOfLog applies a head's log, whose last record has number applied.
func layerOfLog(log []byte, usage Usage, applied uint64) (*layer, error) {
	l := newLayer(usage, applied)
	l.log = slices.Clip(log)
	l.keepLog()
	src := bytes.NewReader(log)
	for in := wire.NewReader(log); in.Len() > 0; {
		payload := in.Bytes()
		if _, err := l.applyRecord(payload, len(payload), src, int64(len(log)-in.Len()-len(payload))); err != nil {
			return nil, fmt.Errorf("the head's log: %w", err)
		}
	}
	return l, nil
}
