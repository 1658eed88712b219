package volume

import (
	"errors"
	"time"
)

// trouble is the latest failure of the background work.
type trouble struct {
	err     error
	at      time.Time
	current bool // no head has been published since
}

// Status is what a Writer knows of its workspace.
type Status struct {
	ID                 Token
	Holder             Holder
	LeaseExpires       time.Time
	Usage              Usage
	UncommittedChanges uint64
	UncommittedBytes   int64
	LastCommit         time.Time
	LastError          error
	LastErrorAt        time.Time
	Lost               bool // another writer has taken over
}

// Status never waits for the store.
func (w *Writer) Status() Status {
	w.mu.RLock()
	defer w.mu.RUnlock()
	st := Status{
		ID: w.head.ID, Holder: w.holder, Usage: w.active.usage, LastCommit: w.head.Committed,
		LastError: w.trouble.err, LastErrorAt: w.trouble.at, Lost: w.lostErr() != nil,
	}
	// A request that hangs has no error yet.
	if overdue := w.store.Requests().Overdue; overdue != "" && !st.Lost {
		st.LastError, st.LastErrorAt = errors.New(overdue), time.Now()
	}
	if w.head.Lease != nil {
		st.LeaseExpires = w.head.Lease.Expires
	}
	st.UncommittedChanges, st.UncommittedBytes = w.uncommitted()
	return st
}

// uncommitted returns how much only this host has. The caller holds w.mu.
func (w *Writer) uncommitted() (changes uint64, bytes int64) {
	changes = w.active.last - w.published.applied
	if changes > 0 {
		bytes = w.journal.Size()
	}
	return changes, bytes
}

// backlog returns the bytes that only this host has, and for how long the store
// has been behind without catching up any.
func (w *Writer) backlog() (bytes int64, age time.Duration) {
	w.mu.RLock()
	defer w.mu.RUnlock()
	changes, bytes := w.uncommitted()
	if changes > 0 && !w.behind.IsZero() {
		age = time.Since(w.behind)
	}
	return bytes, age
}
