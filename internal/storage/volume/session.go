package volume

import "errors"

// A session is a series of writers that serve the same kernel, each taking over from one
// that died. The head names the session as long as no other writer has changed the
// workspace and none of the session's changes was lost. Only then are the kernel's caches
// still valid, and the journal's record numbers still the ones that the session knows.

// ErrSessionEnded reports that Options.Rejoin came too late.
var ErrSessionEnded = errors.New("another writer has had the workspace meanwhile")

// passSession sets the session in a head whose lease is being taken. It reports whether
// the head's earlier session continues.
func (h *Head) passSession(opts Options, journalLost bool) (goesOn bool) {
	goesOn = h.Session != 0 && !journalLost && (opts.Rejoin || opts.KeepsTree)
	if !goesOn {
		h.Session = opts.Session
	}
	return goesOn
}

// SessionGoesOn reports whether a kernel that an earlier writer served may still
// have files open.
func (w *Writer) SessionGoesOn() bool { return w.sessionGoesOn }

// LastRecord returns the number of the newest change.
func (w *Writer) LastRecord() uint64 {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return w.journal.Last()
}
