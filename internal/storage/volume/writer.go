package volume

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"wsfs/internal/storage/journal"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
)

const (
	// Past these, a commit starts without waiting for its interval.
	commitBytes  = 32 << 20
	commitWeight = 12 << 20

	// maxWeight bounds the memory of the active layer, and so of the frozen one.
	maxWeight = 24 << 20
)

// Writer is a workspace that is open for writing, under its lease. It is safe
// for concurrent use.
type Writer struct {
	overlay
	name      string
	opts      Options
	holder    Holder
	epoch     Token
	local     *localJournal
	created   bool
	recovered []string

	sessionGoesOn bool

	ctx           context.Context // ends the background goroutines
	cancel        context.CancelFunc
	running       sync.WaitGroup
	commitNow     signal        // wakes commitLoop
	publishNow    signal        // wakes publishLoop
	moveLogNow    signal        // wakes logLoop
	written       signal        // wakes quietLoop; sent for each change
	commitSlot    chan struct{} // held through a commit; taken before mu
	nextPack      atomic.Uint32
	recoveryTried chan struct{} // closed once a lost lease has been dealt with
	stopped       sync.Once
	unmeter       func()         // removes the writer from the metrics; nil until start
	events        objstore.Relay // progress of the uploads, for the callers who wait
	// gonePacks has the pack.ID of each pack that stayed missing for missingTimeout.
	// A later commit still tries to read such a pack, but does not wait for it.
	gonePacks sync.Map
	// nextAncestors is what the Replace under way will give the head, if not nil. commitSlot guards it.
	nextAncestors *[]Ancestor

	// All below is guarded by overlay.mu.
	journal     *journal.Journal
	head        Head                    // what to publish, apart from the fields that nextHead fills in
	merged      uint64                  // number of the last record in base
	trimmed     uint64                  // number of the last record that is in the published tree and out of the journal
	version     uint64                  // counts changes to head and base
	commits     int                     // counts this writer's commits
	published   progress                // what the store's head has
	wanted      progress                // what callers are waiting to see published
	waiting     int                     // callers of AwaitStored that the next head would satisfy
	uploading   map[*pack.Writer]uint32 // the first pack number that each may have used
	pinned      map[*pack.Ref]struct{}
	barrier     uint64 // updates wait until this version is published
	closing     bool   // no more updates
	releasing   bool   // the next head has no lease
	closed      bool
	ended       error // why the writer has stopped, or nil
	lastFailure lastFailure
	behind      time.Time // since when the store has lacked a change; zero if it has all
	lastWrite   time.Time
	hurried     time.Time     // when AwaitNewTree last asked for a commit
	changed     chan struct{} // closed and replaced whenever a waiter should look again
}

// progress says what a head contains: the records up to applied, and the changes to the
// head up to version.
type progress struct{ applied, version uint64 }

func (p progress) reaches(q progress) bool { return p.applied >= q.applied && p.version >= q.version }

// signal wakes a goroutine. Several sends before it wakes count as one.
type signal chan struct{}

func (s signal) send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Name returns the name of the workspace.
func (w *Writer) Name() string { return w.name }

// broadcast wakes all waiters. The caller holds w.mu.
func (w *Writer) broadcast() {
	close(w.changed)
	w.changed = make(chan struct{})
}

// await returns once done reports true. It calls done under w.mu, at first and after each
// broadcast.
func (w *Writer) await(ctx context.Context, done func() bool) error {
	for {
		w.mu.RLock()
		ok, ended, changed := done(), w.ended, w.changed
		w.mu.RUnlock()
		switch {
		case ok:
			return nil
		case ended != nil:
			return ended
		case pack.IsNoWait(ctx):
			return pack.ErrWouldWait
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

var errNoRoom = errors.New("the local budget is used up")

// Update implements Volume. When it returns nil the change is in the journal.
// While the journal or the memory for changes is full, it waits for a commit.
func (w *Writer) Update(ctx context.Context, fn func(*Tx) error) error {
	for freedDisk := false; ; {
		size := 0
		err := w.transact(ctx, &w.mu, fn, func(tx *Tx) error {
			size = len(tx.data)
			return w.record(tx)
		})
		switch {
		case err == nil:
			return nil
		case errors.Is(err, errNoRoom):
			err = w.await(ctx, func() bool { return w.hasRoom(size) })
		case !freedDisk && errors.Is(err, journal.ErrDiskFull):
			freedDisk, err = true, w.freeDisk(ctx)
		}
		if err != nil {
			return err
		}
	}
}

// hasRoom reports whether a record with this much data may be added now. The
// last part of the journal is kept for changes without data, so that they do
// not queue behind writes.
func (w *Writer) hasRoom(data int) bool {
	if w.published.version < w.barrier {
		return false
	}
	budget := w.store.journalBudget()
	if data > 0 {
		budget -= budget/16 + int64(data)
	}
	// Stopping at half lets the next layer fill while this one is uploaded.
	if w.journal.Size() < budget && w.active.bytes < budget/2 && w.active.weight < maxWeight {
		return true
	}
	w.commitNow.send()
	return false
}

// record journals and applies a transaction. The caller holds w.mu.
func (w *Writer) record(tx *Tx) error {
	switch {
	case w.ended != nil:
		return w.ended
	case w.closing:
		return ErrClosed
	case !w.hasRoom(len(tx.data)):
		return errNoRoom
	}
	if tx.Announce != nil {
		tx.Announce(w.journal.Last() + 1)
	}
	at, err := w.journal.Append(tx.header, tx.data)
	if err != nil {
		if tx.Announce != nil {
			tx.Announce(0)
		}
		return err
	}
	return w.apply(tx.header, tx.data, at)
}

// apply adds a journaled record to the active layer. In a replay, header is the whole record.
func (w *Writer) apply(header, data []byte, at journal.Position) error {
	nextIno, err := w.active.applyRecord(header, len(header)+len(data), at.File, at.Offset)
	if err != nil {
		return err
	}
	if nextIno > w.nextIno.Load() { // only in a replay
		w.nextIno.Store(nextIno)
	}
	w.head.admit(w.active.paged)
	w.active.last++
	w.active.log.add(w.active.last, header, data)
	w.lastWrite = time.Now()
	w.written.send()
	if w.behind.IsZero() {
		w.behind = w.lastWrite
	}
	if !w.opts.HoldBack && (w.active.bytes >= commitBytes || w.active.weight >= commitWeight) {
		w.commitNow.send()
	}
	return nil
}

// freeDisk frees all the local space that it can without loss: the journal and the cache.
func (w *Writer) freeDisk(ctx context.Context) error {
	if pack.IsNoWait(ctx) {
		return pack.ErrWouldWait
	}
	if err := w.Commit(ctx); err != nil {
		w.store.Log().Warn("the local disk is full and the journal cannot be emptied", "workspace", w.name, "error", err)
	}
	w.store.packs.ShedCache()
	return nil
}
