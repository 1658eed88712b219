// Package disksort sorts more records than fit in memory. What does not fit goes to a file
// without a name, so nothing is left behind if the process dies.
package disksort

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"sort"
)

const (
	// maxRuns bounds the runs that are merged at once, each of which needs a buffer.
	maxRuns = 128
	// spanSize is what a record takes in memory, besides its bytes.
	spanSize = 24
)

// Sorter takes records in any order, and then returns them in the order of their keys. Records
// with equal keys come in any order. After an error, it can only be closed.
type Sorter struct {
	dir    string
	memory int

	data  []byte // the records that are in no run
	spans []span
	file  *runFile // nil while all records fit in memory

	sorted source // set by the first Next
}

// span locates a record in Sorter.data.
type span struct{ key, value, end int }

// A source returns records in order, and then io.EOF. Their bytes are valid until the next call.
type source func() (key, value []byte, err error)

// New returns a Sorter that keeps up to about memory bytes of records, and the rest in dir. The
// caller must Close it.
func New(dir string, memory int) *Sorter { return &Sorter{dir: dir, memory: memory} }

// Add copies a record. It must not be called after Next.
func (s *Sorter) Add(key string, value []byte) error {
	start := len(s.data)
	s.data = append(append(s.data, key...), value...)
	s.spans = append(s.spans, span{start, start + len(key), len(s.data)})
	if len(s.data)+len(s.spans)*spanSize < s.memory {
		return nil
	}
	return s.explain(s.spill())
}

// Next returns the next record, or io.EOF after the last.
func (s *Sorter) Next() (key, value string, err error) {
	if s.sorted == nil {
		s.sorted = merge(append(s.file.sources(), s.inMemory()))
	}
	k, v, err := s.sorted()
	return string(k), string(v), s.explain(err)
}

// Close frees the disk space.
func (s *Sorter) Close() { s.file.close() }

func (s *Sorter) explain(err error) error {
	if err == nil || errors.Is(err, io.EOF) {
		return err
	}
	return fmt.Errorf("sort in a temporary file in %s: %w", s.dir, err)
}

// inMemory sorts the records that are in no run.
func (s *Sorter) inMemory() source {
	data, spans := s.data, s.spans
	slices.SortFunc(spans, func(a, b span) int { return bytes.Compare(data[a.key:a.value], data[b.key:b.value]) })
	return func() (key, value []byte, err error) {
		if len(spans) == 0 {
			return nil, nil, io.EOF
		}
		at := spans[0]
		spans = spans[1:]
		return data[at.key:at.value], data[at.value:at.end], nil
	}
}

// spill makes a run of the records in memory. If there are too many runs, one run in a new file
// replaces them all.
func (s *Sorter) spill() (err error) {
	records := s.inMemory()
	if old := s.file; old == nil || len(old.ends) == maxRuns {
		defer old.close()
		records = merge(append(old.sources(), records))
		if s.file, err = newRunFile(s.dir); err != nil {
			return err
		}
	}
	err = s.file.add(records)
	s.data, s.spans = s.data[:0], s.spans[:0]
	return err
}

// merge returns the records of several sources as one.
func merge(sources []source) source {
	type head struct {
		key, value []byte
		next       source
	}
	var heads []*head // in falling order of their keys
	var used []*head  // those whose next record is yet to be read
	for _, next := range sources {
		used = append(used, &head{next: next})
	}
	return func() (key, value []byte, err error) {
		for _, h := range used {
			if h.key, h.value, err = h.next(); errors.Is(err, io.EOF) {
				continue
			} else if err != nil {
				return nil, nil, err
			}
			at := sort.Search(len(heads), func(i int) bool { return bytes.Compare(heads[i].key, h.key) < 0 })
			heads = slices.Insert(heads, at, h)
		}
		if used = used[:0]; len(heads) == 0 {
			return nil, nil, io.EOF
		}
		least := heads[len(heads)-1]
		heads, used = heads[:len(heads)-1], append(used, least)
		return least.key, least.value, nil
	}
}
