package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
)

// ErrWriteLost reports a write to part of a chunk whose other bytes cannot be
// read. It matches pack.ErrDamaged. The call that returns it has done its own
// work in full.
var ErrWriteLost = fmt.Errorf("a write is lost, because it went to part of a chunk whose %w; "+
	"`wsfs fsck` names the file, which must be written again or removed", pack.ErrDamaged)

const (
	// damagedTries is how often a chunk with wrong bytes is read before a write to
	// it is given up.
	damagedTries = 3
	// missingTimeout is how long a pack must stay missing to count as gone. The store
	// must serve the workspace's head all that time.
	missingTimeout = 30 * time.Second
	// maxLostChunks bounds LostWrites.Chunks.
	maxLostChunks = 100
)

// LostWrites is the head's record of the writes that commits had to give up. It is stored
// so that no crash, replay or scheduled snapshot can hide them. A value is copied and
// never changed in place, since a head that is being published may share it.
type LostWrites struct {
	// Chunks are the keys that have not been written again or removed since.
	Chunks [][]byte `json:"chunks,omitempty"`
	// More is set if there were too many to list.
	More bool `json:"more,omitempty"`
	// Reported lists the kinds of call that have reported the latest loss.
	Reported []reporter `json:"told,omitempty"`
}

// reporter is a kind of call that reports a lost write once.
type reporter string

const (
	byFsync    reporter = "fsync"
	bySync     reporter = "sync" // also a pause, which syncs and then takes a snapshot
	bySnapshot reporter = "snapshot"
)

// after returns the record as it stands after a commit. The commit merged a layer, and
// gave up the writes to the keys in lost. Both l and the result are nil if there is
// nothing to report.
func (l *LostWrites) after(merged *layer, lost []string) *LostWrites {
	l = l.without(func(key string) bool {
		_, changed := merged.cells.Get(key)
		return changed
	})
	if len(lost) == 0 {
		return l
	}
	next := cmp.Or(l, &LostWrites{}) // without has made a copy
	for _, key := range lost {
		next.Reported = nil
		if len(next.Chunks) == maxLostChunks {
			next.More = true
			break
		}
		next.Chunks = append(next.Chunks, []byte(key))
	}
	return next
}

// without returns a copy that lacks the chunks for which repaired returns true.
// Both l and the result are nil if there is nothing to report.
func (l *LostWrites) without(repaired func(key string) bool) *LostWrites {
	if l == nil {
		return nil
	}
	next := *l
	next.Chunks = slices.DeleteFunc(slices.Clone(next.Chunks), func(key []byte) bool { return repaired(string(key)) })
	if len(next.Chunks) == 0 && !next.More {
		return nil
	}
	return &next
}

// replacedLosses returns the lost chunks that differ between two trees, as they do
// when a restore or hydrate has replaced or removed their file. A chunk that cannot
// be compared is left out, so its loss is still reported.
func (w *Writer) replacedLosses(ctx context.Context, before, after Root) map[string]bool {
	w.mu.RLock()
	lost := w.head.Lost
	w.mu.RUnlock()
	if lost == nil || before == after {
		return nil
	}
	replaced := map[string]bool{}
	for _, key := range lost.Chunks {
		old, _, oldErr := btree.Get(ctx, w.store.nodes, before.Ref, string(key))
		now, _, nowErr := btree.Get(ctx, w.store.nodes, after.Ref, string(key))
		replaced[string(key)] = oldErr == nil && nowErr == nil && !sameBlob(old, now)
	}
	return replaced
}

// sameBlob reports whether a chunk's value still needs the blob that a lost write has left in
// another. It goes by the blob's place, since the loss spoils the hash on purpose. So a restore
// of the damaged chunk itself does not count as a repair.
func sameBlob(lost, value string) bool {
	a, errA := DecodeStored(lost)
	b, errB := DecodeStored(value)
	for ref := range b.Blobs {
		if ref.Pack == a.base.Pack && ref.Offset == a.base.Offset {
			return true
		}
	}
	return errA != nil || errB != nil || a == b
}

// reportLoss returns ErrWriteLost if there is a loss that no call of this kind
// has reported yet.
func (w *Writer) reportLoss(by reporter) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.head.Lost == nil || slices.Contains(w.head.Lost.Reported, by) {
		return nil
	}
	next := *w.head.Lost
	next.Reported = append(slices.Clone(next.Reported), by)
	w.head.Lost = &next
	return w.lossError()
}

func (w *Writer) lossError() error { return fmt.Errorf("workspace %s: %w", w.name, ErrWriteLost) }

// reportLossInSnapshot returns ErrWriteLost if a snapshot that was just taken is the
// first of a user or a pause to lack a write.
func (w *Writer) reportLossInSnapshot(s Snapshot) error {
	switch s.Kind {
	case KindUser:
		if err := w.reportLoss(bySnapshot); err != nil {
			return fmt.Errorf("snapshot %s was made, but it lacks a change: %w", s.Name, err)
		}
	case KindPause:
		if err := w.reportLoss(bySync); err != nil {
			return err
		}
		// Any loss has been reported by now. Clear it, so that the Close that ends this
		// pause does not fail for it again.
		w.mu.Lock()
		defer w.mu.Unlock()
		w.head.Lost = nil
	}
	return nil
}

// lossDetector decides, during one commit, whether a chunk that cannot be read is
// damaged for good. It is safe for concurrent use.
type lossDetector struct {
	w *Writer

	mu           sync.Mutex
	missingSince map[pack.ID]time.Time
	lost         []string // the keys whose writes were given up
}

// read is chunk.Read that fails with pack.ErrDamaged only if trying again is of no use.
func (d *lossDetector) read(ctx context.Context, from blobReader, chunk Chunk, dst []byte) error {
	for wrong := 0; ; {
		err := chunk.read(ctx, from, dst)
		pause := 20 * time.Millisecond
		failed, _ := errors.AsType[damagedBlob](err)
		switch {
		case errors.Is(err, pack.ErrMissing):
			// If the head is missing too, the store is out of order. That is no loss,
			// however long it lasts.
			if _, err := d.w.store.readStoredHead(ctx, d.w.name); err != nil {
				return fmt.Errorf("%w: pack %s is missing, and the head cannot be read either", objstore.ErrUnavailable, failed.ref.Pack)
			}
			missing := d.missingFor(failed.ref.Pack)
			if _, gone := d.w.gonePacks.Load(failed.ref.Pack); gone || missing >= missingTimeout {
				d.w.gonePacks.Store(failed.ref.Pack, nil)
				return err
			}
			objstore.Report(ctx, objstore.Moved) // no sync should time out: the store answers, and this wait is bounded
			pause = min(pause+missing/4, time.Second, d.w.opts.SyncTimeout/2)
		case errors.Is(err, pack.ErrDamaged):
			wrong++
			if wrong == damagedTries {
				return err
			}
		default:
			return err
		}
		if err := sleep(ctx, pause); err != nil {
			return err
		}
	}
}

func (d *lossDetector) missingFor(id pack.ID) time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	if _, known := d.missingSince[id]; !known {
		d.missingSince[id] = time.Now()
	}
	return time.Since(d.missingSince[id])
}

// giveUp records that the writes to a chunk cannot be stored.
func (d *lossDetector) giveUp(key string, cause error) {
	d.w.store.Log().Error("a write is lost", "workspace", d.w.name, "error", cause)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lost = append(d.lost, key)
}
