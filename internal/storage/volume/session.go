package volume

import "errors"

// A session is a run of writers that serve one kernel, each the successor of one
// that died. The head names it for as long as the workspace has had no other
// change, and has lost none of the session's. Only then do the kernel's caches
// still hold, and the numbers of the journal's records mean what they meant.

// ErrSessionEnded reports that Options.Rejoin came too late.
var ErrSessionEnded = errors.New("another writer has had the workspace meanwhile")

// passSession sets the session of a head whose lease is being taken, and reports
// whether that is the one it had.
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
