package volume

import (
	"errors"
	"time"
)

// lastFailure is the latest failure of the background work.
type lastFailure struct {
	err     error
	at      time.Time
	current bool // no head has been published since
}

// Status describes a Writer's workspace.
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

// Status describes the workspace. It never waits for the store.
func (w *Writer) Status() Status {
	w.mu.RLock()
	defer w.mu.RUnlock()
	st := Status{
		ID: w.head.ID, Holder: w.holder, Usage: w.active.usage, LastCommit: w.head.Committed,
		LastError: w.lastFailure.err, LastErrorAt: w.lastFailure.at, Lost: w.lostErr() != nil,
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

// uncommitted counts the changes that are not in the store yet. The caller holds w.mu.
func (w *Writer) uncommitted() (changes uint64, bytes int64) {
	changes = w.active.last - w.published.applied
	if changes > 0 {
		bytes = w.journal.Size()
	}
	return changes, bytes
}

// backlog returns the bytes that are not in the store yet, and how long ago the store
// last caught up with any.
func (w *Writer) backlog() (bytes int64, age time.Duration) {
	w.mu.RLock()
	defer w.mu.RUnlock()
	changes, bytes := w.uncommitted()
	if changes > 0 && !w.behind.IsZero() && !w.opts.HoldBack {
		age = time.Since(w.behind)
	}
	return bytes, age
}
