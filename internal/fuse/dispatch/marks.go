package dispatch

import (
	"sync"

	"wsfs/internal/fuse/ledger"
)

// keptMarks is how many marks are kept after their requests were answered, in case a
// reply has not reached the kernel. A guest has 64 requests in flight and gets its
// replies in order, so it has certainly received a reply that is 128 behind.
const keptMarks = 256

// maxUnanswered is the most requests that a server can leave to its successor.
const maxUnanswered = maxWaitingBytes/goroutineCost + 1

// marks records which requests have taken effect. When a server dies, its successor gets
// the unanswered requests again, and must not run one of them twice.
//
// A mark is an entry in the ledger. Its key is the request's ID, and its value is one
// more than the number of the change that the request made.
type marks struct {
	ledger *ledger.Ledger
	idle   func() bool // reports whether no request is waiting

	mu        sync.Mutex        // guards the fields below
	inherited map[uint64]bool   // marked by an earlier process, and not yet answered by this one
	recent    [keptMarks]uint64 // a ring of the marked requests that were answered last
	count     uint64            // how many requests have been put in recent
}

// Mark records that a request is about to take effect as the change with this number.
// Changes are made one at a time and numbered upwards from 1. A successor learns from
// Service.LastChange which of them were really made. The number 0 removes the mark.
func (d *Dispatcher) Mark(request, change uint64) {
	if change != 0 {
		change++
	}
	d.marks.ledger.Set(spaceMarks, request, change)
}

// Done reports whether a request took effect in an earlier process, and so lacks only
// its reply.
func (d *Dispatcher) Done(request uint64) bool { return d.marks.done(request) }

// Forgotten marks a FORGET as done, so that a successor ignores it if it comes again.
// Handle does that before it runs one. If the process dies in between, a node is kept for
// too long, which is harmless. Running a FORGET twice could drop a node that is in use.
func (d *Dispatcher) Forgotten(request uint64) {
	d.marks.ledger.Set(spaceMarks, request, 1)
	d.marks.answered(request)
}

// inherit keeps the marks of the changes up to number last, and removes the others.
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

func (m *marks) done(id uint64) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.inherited[id]
}

// answered is called after the reply to a request. If the request has a mark, that takes
// the place of the oldest one that is kept.
func (m *marks) answered(id uint64) {
	if m.ledger.Get(spaceMarks, id) == 0 {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.inherited, id)
	oldest := &m.recent[m.count%keptMarks]
	if m.count >= keptMarks {
		m.ledger.Set(spaceMarks, *oldest, 0)
	}
	*oldest = id
	m.count++
	// Pending requests are sent again before new ones. By this point, any inherited mark
	// that is left belongs to a request that the earlier process had answered.
	if len(m.inherited) > 0 && m.count > maxUnanswered && m.idle() {
		for id := range m.inherited {
			m.ledger.Set(spaceMarks, id, 0)
		}
		m.inherited = nil
	}
}
