package workspacefs

import (
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/fuse/ledger"
)

// The spaces of a connection's ledger. A Service may use those from OwnSpaces on.
const (
	spaceGreeting ledger.Space = 1 + iota
	spaceMarks
	OwnSpaces
)

// keptMarks is how many marks outlast their replies. A guest has 64 requests in
// flight and gets its replies in order, so it has any that is 128 behind.
const keptMarks = 256

// maxUnanswered is the most requests that a server can leave to its successor.
const maxUnanswered = maxWaitingBytes/goroutineCost + 1

// marks tells a successor which requests have taken effect, so that one which the
// kernel sends again is not run twice. In the ledger, a request's ID leads to one
// more than the number of its change.
type marks struct {
	ledger *ledger.Ledger

	mu        sync.Mutex
	inherited map[uint64]bool // marked by an earlier process, and not yet answered by this one
	answered  [keptMarks]uint64
	count     uint64 // of answered, which is a ring
}

// inherit keeps the marks of the changes up to number last, which were made.
func (m *marks) inherit(last uint64) {
	m.inherited = map[uint64]bool{}
	for _, id := range m.ledger.Keys(spaceMarks) {
		if m.ledger.Get(spaceMarks, id)-1 <= last {
			m.inherited[id] = true
		} else {
			m.ledger.Set(spaceMarks, id, 0)
		}
	}
}

// Mark says that a request is about to take effect as the change of this number.
// Changes are made one at a time and numbered upwards from 1, and a successor is
// told the last that was made. With 0 it takes that back.
func (d *Dispatcher) Mark(h *fuse.InHeader, change uint64) {
	if change != 0 {
		change++
	}
	d.marks.ledger.Set(spaceMarks, h.Unique, change)
}

// Done reports whether a request took effect in an earlier process, and so
// lacks only its reply.
func (d *Dispatcher) Done(h *fuse.InHeader) bool { return d.marks.done(h.Unique) }

func (m *marks) done(id uint64) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.inherited[id]
}

// Forgotten records that a FORGET was heard, before this Dispatcher or by it. The
// kernel may have dropped more of a node than we believe, but never less.
func (d *Dispatcher) Forgotten(id uint64) {
	d.marks.ledger.Set(spaceMarks, id, 1)
	d.retire(id)
}

// retire follows the reply to a request, and drops the oldest mark.
func (d *Dispatcher) retire(id uint64) {
	m := &d.marks
	if m.ledger.Get(spaceMarks, id) == 0 {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.inherited, id)
	oldest := &m.answered[m.count%keptMarks]
	if m.count >= keptMarks {
		m.ledger.Set(spaceMarks, *oldest, 0)
	}
	*oldest = id
	m.count++
	// What was to come again came first, so the rest were answered long ago.
	if len(m.inherited) > 0 && m.count > maxUnanswered && d.idle() {
		for id := range m.inherited {
			m.ledger.Set(spaceMarks, id, 0)
		}
		m.inherited = nil
	}
}

func (d *Dispatcher) idle() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.waiters) == 0
}
