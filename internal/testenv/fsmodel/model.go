// Package fsmodel makes the same random system calls in several directories, and compares what
// they return. The first directory is the reference. It runs on hosts and in guests.
package fsmodel

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"wsfs/internal/testenv/trees"
)

// shownCalls is how many calls an error lists.
const shownCalls = 30

// Model is a run of calls. The calls depend only on the seed and on the first directory's tree, so
// two runs on equal trees leave equal trees.
type Model struct {
	// Rand is the source of the calls. A test may draw from it too.
	Rand *rand.Rand
	// Steps counts the calls so far.
	Steps int
	// LinkOnlyFiles makes no hard link to a symlink or a FIFO, of which an archive has a copy.
	LinkOnlyFiles bool

	sides  []*side
	recent []string
}

// New returns a Model of one or more directories that have equal trees.
func New(seed uint64, dirs ...string) *Model {
	m := &Model{Rand: rand.New(rand.NewPCG(seed, 0))}
	for _, dir := range dirs {
		m.sides = append(m.sides, &side{root: dir})
	}
	return m
}

// Step makes one call in each directory, and fails if their answers differ.
func (m *Model) Step() error {
	call := m.randomCall()
	want := call.run(m.sides[0])
	m.recent = append(m.recent[max(0, len(m.recent)-shownCalls):], fmt.Sprintf("%d: %s = %s", m.Steps, call.text, want))
	m.Steps++
	for _, s := range m.sides[1:] {
		if got := call.run(s); got != want {
			return fmt.Errorf("%s answered the last call with %s:\n%s", s.root, got, strings.Join(m.recent, "\n"))
		}
	}
	return nil
}

// CloseAll closes the files that the calls have opened.
func (m *Model) CloseAll() {
	for _, s := range m.sides {
		s.closeAll()
	}
}

// settled hides the times that came from a clock, and keeps those that a call set.
func settled(when time.Time) time.Time {
	if when.Unix() > latestSetTime {
		return time.Time{}
	}
	return when.UTC()
}

// Scan reads a tree without the times that came from a clock.
func Scan(dir string) (trees.Tree, error) {
	tree, err := trees.Read(dir)
	for path, node := range tree {
		node.ModTime = settled(node.ModTime)
		tree[path] = node
	}
	return tree, err
}
