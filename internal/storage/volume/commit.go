package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"wsfs/internal/storage/journal"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
)

// commitLoop merges layers into the tree until the writer ends.
func (w *Writer) commitLoop() {
	ticker := time.NewTicker(w.opts.CommitInterval)
	defer ticker.Stop()
	for failures := 0; ; {
		select {
		case <-w.commitNow:
		case <-ticker.C:
			if w.opts.HoldBack {
				continue
			}
		case <-w.ctx.Done():
			return
		}
		ticker.Reset(w.opts.CommitInterval)
		err := w.withCommitSlot(w.ctx, func() error { return w.commit(w.ctx, nil) })
		if err == nil {
			failures = 0
			continue
		}
		failures++
		objstore.Report(w.events.From(w.ctx), objstore.Wasted)
		w.backOff(err, failures)
		w.commitNow.send()
	}
}

// withCommitSlot runs fn while no other commit runs.
func (w *Writer) withCommitSlot(ctx context.Context, fn func() error) error {
	select {
	case w.commitSlot <- struct{}{}:
		defer func() { <-w.commitSlot }()
		return fn()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// headEdit is a change to the head that is published together with a commit. It is given the
// merged root and the snapshot table, and may replace either.
type headEdit func(out *pack.Writer, root *Root, snapshots *pack.Ref) error

// commit merges every change so far into the tree, applies change if that is
// not nil, and wakes publishLoop. Unlike Commit, it does not wait for the PUT of the head.
// The caller holds commitSlot.
//
// From then on the writer builds on that result, whether or not the PUT succeeds. Going
// back would be unsafe, since a PUT that failed may yet have been applied.
func (w *Writer) commit(ctx context.Context, change headEdit) error {
	w.mu.RLock()
	leftOver := w.frozen != nil && w.ended == nil
	w.mu.RUnlock()
	if leftOver {
		if err := w.commitFrozen(ctx, nil); err != nil {
			return err
		}
	}
	w.mu.Lock()
	ended, dirty := w.ended, !w.active.empty()
	select {
	case <-w.commitNow: // this commit also serves a pending request
	default:
	}
	if ended == nil && dirty {
		w.frozen, w.active = w.active, newLayer(w.active.usage, w.active.last)
		w.journal.Seal()
		w.broadcast()
	}
	w.mu.Unlock()
	if ended != nil || !dirty && change == nil {
		return ended
	}
	return w.commitFrozen(ctx, change)
}

// commitFrozen merges the frozen layer, if there is one, applies change, and uploads the
// packs. It then makes the result the writer's base, and asks for the head to be
// published.
func (w *Writer) commitFrozen(ctx context.Context, change headEdit) (err error) {
	w.mu.RLock()
	root, snapshots, frozen := w.base, w.head.Snapshots, w.frozen
	w.mu.RUnlock()
	caching := pack.CacheUnlessFast
	if w.opts.CacheAll {
		caching = pack.CacheAll
	}
	out, done := w.startUpload(ctx, caching)
	defer done()
	detector := &lossDetector{w: w, missingSince: map[pack.ID]time.Time{}}
	if frozen != nil {
		if root, err = w.store.merge(w.events.From(ctx), out, root, frozen, detector, w.opts.Pageable); err != nil {
			return err
		}
		if err := w.verifyJournal(frozen); err != nil {
			return err
		}
	}
	merged := root
	if change != nil {
		if err := change(out, &root, &snapshots); err != nil {
			return err
		}
	}
	if err := out.Flush(); err != nil {
		return err
	}
	replaced := w.replacedLosses(ctx, merged, root)

	w.mu.Lock()
	defer w.mu.Unlock()
	if frozen != nil {
		w.merged, w.head.Lost = frozen.last, w.head.Lost.after(frozen, detector.lost)
	}
	w.head.Lost = w.head.Lost.without(func(key string) bool { return replaced[key] })
	if len(detector.lost) > 0 {
		w.lastFailure = lastFailure{err: w.lossError(), at: time.Now()}
	}
	if root != merged {
		w.active.usage = root.Usage // Replace has kept the layer empty
	}
	if snapshots != w.head.Snapshots {
		w.head.Snapshots, w.head.Takeovers = snapshots, nil // keepTakeovers is a writer's first edit, so these are snapshots now
	}
	w.head.Ancestors = withLogIn(*cmp.Or(w.nextAncestors, &w.head.Ancestors), merged)
	w.commits++
	w.head.admit(root.Paged || w.commits >= manyCommits || len(w.head.Ancestors) > 0)
	w.base, w.frozen = root, nil
	delete(w.uploading, out)
	w.headChanged()
	return nil
}

// verifyJournal checks that the merge of a layer has read what was written. If the disk has lost
// some of that, the writer ends, and the next one replays the records before the first lost one.
func (w *Writer) verifyJournal(merged *layer) error {
	w.mu.RLock()
	verify := w.journal.Verifier(w.merged, merged.last)
	w.mu.RUnlock()
	err := verify()
	if !errors.Is(err, journal.ErrDropped) {
		return err
	}
	err = fmt.Errorf("workspace %s: %w; the changes from there on are lost, unless they were synced, and it must be opened again", w.name, err)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ended = cmp.Or(w.ended, err)
	w.head.Session = 0 // a kernel has seen changes that no successor will have
	w.headChanged()
	w.broadcast()
	return err
}

// headChanged asks for the head to be published. The caller holds w.mu.
func (w *Writer) headChanged() {
	w.version++
	w.wanted.version = w.version
	w.publishNow.send()
}

// startUpload returns a pack writer whose packs the collector leaves alone
// until done is called. By then the head must refer to what is to be kept.
func (w *Writer) startUpload(ctx context.Context, caching pack.Caching) (out *pack.Writer, done func()) {
	epoch := uint64(w.epoch)
	ctx = w.events.From(ctx)
	out = w.store.packs.NewWriter(ctx,
		func() pack.ID { return pack.ID{Epoch: epoch, Seq: w.nextPack.Add(1) - 1} },
		func() { objstore.Report(ctx, objstore.Stored) })
	out.Caching = caching
	w.mu.Lock()
	defer w.mu.Unlock()
	w.uploading[out] = w.nextPack.Load()
	return out, func() {
		out.Close()
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.uploading, out)
	}
}

// backOff notes a failure of the background work and waits before its next try.
func (w *Writer) backOff(err error, failures int) {
	if w.ctx.Err() != nil {
		return
	}
	w.mu.Lock()
	w.lastFailure = lastFailure{err, time.Now(), true}
	w.mu.Unlock()
	if failures&(failures-1) == 0 {
		w.store.Log().Warn("cannot commit; changes are kept in the journal", "workspace", w.name, "failures", failures, "error", err)
	}
	const longestWait = 2 * time.Second
	select {
	case <-time.After(min(time.Millisecond<<min(failures, 12), longestWait)):
	case <-w.ctx.Done():
	}
}
