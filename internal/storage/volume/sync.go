package volume

import (
	"context"
	"errors"
	"fmt"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
)

// Sync is AwaitStored for a command, such as `wsfs sync`. If a commit has lost a write, the
// next Sync returns ErrWriteLost.
func (w *Writer) Sync(ctx context.Context) error {
	if err := w.AwaitStored(ctx); err != nil {
		return err
	}
	return w.reportLoss(bySync)
}

// Fsync serves a program's fsync(2) with AwaitStored, or with SyncLocal if local is set. If
// a commit has lost a write, the next Fsync returns ErrWriteLost.
func (w *Writer) Fsync(ctx context.Context, local bool) error {
	wait := w.AwaitStored
	if local {
		wait = w.SyncLocal
	}
	if err := wait(ctx); err != nil {
		return err
	}
	return w.reportLoss(byFsync)
}

// SyncTimeout returns Options.SyncTimeout.
func (w *Writer) SyncTimeout() time.Duration { return w.opts.SyncTimeout }

// AwaitStored returns once the store has every change made before the call.
// Callers at the same time share one PUT. Once no bytes have moved for
// Options.SyncTimeout, it fails with a *NotDurableError.
func (w *Writer) AwaitStored(ctx context.Context) error {
	w.mu.Lock()
	goal := progress{w.active.last, w.version}
	if w.published.reaches(goal) {
		defer w.mu.Unlock()
		return w.lostErr()
	}
	if pack.IsNoWait(ctx) {
		w.mu.Unlock()
		return pack.ErrWouldWait
	}
	w.waiting++
	w.requestPublish()
	w.mu.Unlock()
	return w.awaitStore(ctx, func() bool { return w.published.reaches(goal) })
}

// requestPublish has publishLoop store every change so far, in the head's log. If they do
// not fit, or the log is long, it wakes commitLoop too. The caller holds w.mu.
func (w *Writer) requestPublish() {
	w.wanted = progress{w.active.last, w.version}
	w.active.log.keep()
	if _, applied := w.logs(); applied < w.active.last || w.active.log.halfFull() {
		w.commitNow.send()
	}
	w.publishNow.send()
}

// lostErr returns the error of a lost lease, or nil. A writer that was replaced must not
// claim that the store has its changes.
func (w *Writer) lostErr() error {
	if errors.Is(w.ended, ErrLeaseLost) {
		return w.ended
	}
	return nil
}

// Commit is AwaitStored that also merges the changes into the tree and empties the
// journal of them.
func (w *Writer) Commit(ctx context.Context) error {
	w.mu.RLock()
	goal, version, lost := w.active.last, w.version, w.lostErr()
	w.mu.RUnlock()
	if lost != nil {
		return lost
	}
	w.commitNow.send()
	return w.awaitStore(ctx, func() bool { return w.trimmed >= goal && w.published.version >= version })
}

// WithSyncTimeout returns a context that ends once neither the Writer's requests
// nor those under the context have made progress for Options.SyncTimeout.
func (w *Writer) WithSyncTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := objstore.WithIdleTimeout(ctx, w.opts.SyncTimeout, errStalled)
	stop := w.events.To(ctx)
	return ctx, func() {
		stop()
		cancel()
	}
}

// awaitStore is await with the deadline and the error of AwaitStored.
func (w *Writer) awaitStore(ctx context.Context, done func() bool) error {
	ctx, cancel := w.WithSyncTimeout(ctx)
	defer cancel()
	err := w.await(ctx, done)
	if err == nil {
		return nil
	}
	w.mu.RLock()
	defer w.mu.RUnlock()
	if errors.Is(err, ErrLeaseLost) {
		return err
	}
	if errors.Is(err, errStalled) {
		err = fmt.Errorf("%w for %s", err, w.opts.SyncTimeout)
	}
	if w.lastFailure.current {
		err = fmt.Errorf("%w; last error: %w", err, w.lastFailure.err)
	}
	changes, size := w.uncommitted()
	return &NotDurableError{Workspace: w.name, Changes: changes, Bytes: size, Journal: w.local.dir, Cause: err}
}

var errStalled = errors.New("the store has accepted nothing")

// SyncLocal returns once every change made before the call survives a loss of power: it is on the
// local disk or, if that fails, in the store.
func (w *Writer) SyncLocal(ctx context.Context) error {
	if pack.IsNoWait(ctx) {
		return pack.ErrWouldWait
	}
	w.mu.Lock()
	flush, ended := w.journal.Syncer(), w.ended
	w.mu.Unlock()
	if ended != nil {
		return ended
	}
	err := flush()
	if err != nil {
		w.store.Log().Warn("cannot sync the journal, so this sync waits for the store", "workspace", w.name, "error", err)
		w.commitNow.send() // which frees the journal of the file at fault
	}
	if err != nil || w.Closed() { // a closed journal syncs nothing
		return w.AwaitStored(ctx)
	}
	return nil
}
