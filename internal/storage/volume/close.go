package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
)

// Close commits everything and releases the lease. If that fails, the journal
// stays for the next command on the workspace to replay. Either way the Writer
// is of no further use.
//
// If a write was lost, Close closes all the same, returns ErrWriteLost, and clears
// the head's report of the loss. So the caller must pass that error on to a user.
func (w *Writer) Close(ctx context.Context) error {
	return w.closeReporting(ctx, true)
}

// CloseUnattended is Close for when no user waits for the result. The report of a
// lost write stays in the head, for the next command on the workspace to return.
func (w *Writer) CloseUnattended(ctx context.Context) error {
	return w.closeReporting(ctx, false)
}

func (w *Writer) closeReporting(ctx context.Context, clearReport bool) error {
	var loss error
	err := w.closeAs(ctx, func() {
		if w.head.Lost == nil || w.opts.KeepsTree {
			return
		}
		loss = w.lossError()
		if clearReport {
			w.head.Lost = nil
		}
	})
	if err != nil && loss != nil {
		return fmt.Errorf("%w; also, %s", err, loss.Error()) // ErrWriteLost would say that it had closed
	}
	return cmp.Or(err, loss)
}

// closeAs is Close with a last change to the head, made under w.mu.
func (w *Writer) closeAs(ctx context.Context, change func()) error {
	w.mu.Lock()
	w.closing = true
	w.mu.Unlock()
	err := w.Commit(ctx)
	if err == nil {
		// Release the lease only now that the journal is empty. A released lease tells
		// others that no host has further changes.
		w.mu.Lock()
		w.releasing = true
		if !w.opts.KeepsTree {
			w.head.Session = 0
		}
		change()
		w.headChanged()
		w.mu.Unlock()
		err = w.awaitStore(ctx, func() bool {
			// If another writer has taken over by now, it already has all our changes.
			return w.published.version >= w.version || w.lostErr() != nil
		})
	}
	if errors.Is(err, ErrLeaseLost) {
		select {
		case <-w.recoveryTried:
			err = w.Status().LastError
		case <-ctx.Done():
		}
	}
	w.stop(err == nil)
	return err
}

// Abandon ends the Writer as the death of its process would: the lease stays
// until it expires, and the journal until it is replayed.
func (w *Writer) Abandon() { w.stop(false) }

// Discard is Abandon that also drops the changes that the store lacks. It is for a workspace that is
// about to be deleted.
func (w *Writer) Discard() { w.stop(true) }

func (w *Writer) stop(removeJournal bool) {
	w.stopped.Do(func() {
		w.cancel()
		w.running.Wait()
		if w.unmeter != nil {
			w.unmeter()
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		w.ended, w.closed = cmp.Or(w.ended, ErrClosed), true
		w.broadcast()
		if w.journal != nil {
			_ = w.journal.Close() // each write has returned its own error
		}
		if removeJournal {
			_ = os.RemoveAll(w.local.dir) // an empty journal that stays does no harm
		}
		w.local.unlock()
		w.store.removeEmptyDir(w.name)
	})
}

// Delete replaces the workspace by a tombstone and closes the Writer. It fails
// with ErrInUse, and stays open, while a paused sandbox needs the workspace.
func (w *Writer) Delete(ctx context.Context) error {
	if err := w.checkNotPaused(ctx); err != nil {
		return err
	}
	id := w.Status().ID
	err := w.closeAs(ctx, func() {
		w.head.bury()
		w.base = Root{}
	})
	if err != nil || !w.Status().Lost {
		return err
	}
	if h, err := w.store.ReadHead(ctx, w.name); err != nil || h.State != Live || h.ID != id {
		return err
	}
	return w.Status().LastError
}

func (w *Writer) checkNotPaused(ctx context.Context) error {
	snapshots, err := w.Snapshots(ctx)
	for _, snapshot := range snapshots {
		if snapshot.Kind == KindPause {
			return fmt.Errorf("workspace %s is %w by a paused sandbox (snapshot %s): resume or remove the sandbox first", w.name, ErrInUse, snapshot.Name)
		}
	}
	return err
}

// Remove deletes a workspace that no writer holds and no paused sandbox needs, even a damaged one.
func (s *Store) Remove(ctx context.Context, name string) error {
	opts := Options{Purpose: "rm", Lease: DefaultLease}
	w, err := s.Open(ctx, name, opts)
	if err == nil {
		if err = w.Delete(ctx); err != nil && !w.Closed() {
			err = errors.Join(err, w.Close(context.WithoutCancel(ctx)))
		}
	}
	if !errors.Is(err, pack.ErrDamaged) {
		return err
	}
	// Take only the lease, which needs neither the log nor the tree.
	if w, err = s.acquire(ctx, name, opts); err != nil {
		return err
	}
	if err = w.checkNotPaused(ctx); err == nil || errors.Is(err, pack.ErrDamaged) {
		w.head.bury()
		_, err = s.putHead(ctx, &w.head)
	}
	w.stop(err == nil)
	return err
}

// Drop deletes a workspace that has no users' files, whoever holds it. It reads none of its data,
// which may be damaged, and gives up all that any journal has. It may be repeated.
func (s *Store) Drop(ctx context.Context, name string) error {
	for {
		h, err := s.ReadHead(ctx, name)
		if err == nil && h.State != Deleted {
			_, err = s.putHead(ctx, h.successor(Deleted))
		}
		if err == nil {
			return s.Replay(ctx, name) // which now only removes its journals here
		} else if !errors.Is(err, objstore.ErrConflict) {
			return err
		}
	}
}

// Closed reports whether Close or Abandon has closed the journal.
func (w *Writer) Closed() bool {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return w.closed
}
