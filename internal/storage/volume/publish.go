package volume

import (
	"errors"
	"fmt"
	"time"

	"wsfs/internal/storage/objstore"
)

// publishLoop is the only writer of the head while the lease is held. It
// publishes when asked to, and often enough to keep the lease.
func (w *Writer) publishLoop() {
	renew := time.NewTimer(w.opts.Lease / 3)
	defer renew.Stop()
	var last round
	for failures := 0; ; {
		select {
		case <-w.publishNow:
			if failures == 0 && !w.worthPublishing() {
				continue
			}
		case <-renew.C:
		case <-w.ctx.Done():
			return
		}
		w.gather(last)
		renew.Reset(w.opts.Lease / 3)
		switch err := w.publish(&last); {
		case errors.Is(err, ErrLeaseLost):
			w.lose(err)
			return
		case err != nil:
			failures++
			w.backOff(err, failures)
			w.publishNow.send()
		default:
			failures = 0
		}
	}
}

// round describes the last PUT of the head, for gather.
type round struct {
	syncers int       // callers of AwaitStored that it served or kept waiting
	until   time.Time // until when it pays to wait for their next calls
}

// gather delays the next PUT a little, until the callers that synced in the last round
// have called again, as they are likely to. Otherwise the first of them would get a PUT
// to itself, and the rest would wait for two PUTs.
func (w *Writer) gather(last round) {
	for {
		w.mu.RLock()
		missing := last.syncers - w.waiting
		w.mu.RUnlock()
		wait := time.Until(last.until)
		if missing <= 0 || wait <= 0 {
			return
		}
		select {
		case <-w.publishNow:
		case <-time.After(wait):
		}
	}
}

// worthPublishing reports whether a new head would contain anything that a caller is
// waiting for.
func (w *Writer) worthPublishing() bool {
	w.mu.RLock()
	defer w.mu.RUnlock()
	_, applied := w.logs()
	return w.wanted.version > w.published.version || min(w.wanted.applied, applied) > w.published.applied
}

// nextHead returns the head that describes the writer now. The caller holds w.mu.
func (w *Writer) nextHead() *Head {
	w.head.Seq++
	h := w.head
	w.active.log.keep()
	logs, applied := w.logs()
	if h.Root != w.base || h.Applied != applied {
		h.Committed = time.Now().UTC()
	}
	h.Root, h.LogBlobs, h.Log, h.Applied, h.NextIno = w.base, nil, nil, applied, w.nextIno.Load()
	for _, l := range logs {
		h.LogBlobs, h.Log = append(h.LogBlobs, l.blobs...), append(h.Log, l.inline()...)
	}
	h.FormatForLog = h.Format == FormatVersion && len(h.LogBlobs) > 0
	h.admit(h.FormatForLog) // only this head needs the format, so w.head keeps its own
	if w.releasing {
		h.Lease = nil
		return &h
	}
	h.Lease = &Lease{Holder: w.holder, Expires: time.Now().Add(w.opts.Lease).UTC(), Packs: w.nextPack.Load()}
	for _, first := range w.uploading {
		h.Lease.Packs = min(h.Lease.Packs, first)
	}
	for ref := range w.pinned {
		h.Lease.Pinned = append(h.Lease.Pinned, *ref)
	}
	return &h
}

// publish PUTs the next head, and wakes the callers that were waiting for it.
func (w *Writer) publish(last *round) error {
	start := time.Now()
	w.mu.Lock()
	h, version, merged, served := w.nextHead(), w.version, w.merged, w.waiting
	w.waiting = 0
	inSeries := served > 0 && w.published.applied > merged // the last head had some of this log too
	ctx := w.ctx
	if !w.published.reaches(progress{h.Applied, version}) {
		ctx = w.events.From(ctx) // a mere renewal does not count as progress
	}
	w.mu.Unlock()

	data, err := h.encode()
	if err != nil {
		return err
	}
	if inSeries && h.hasLongLog(len(data), served) {
		w.moveLogNow.send()
	}
	found, err := w.store.putEncodedHead(ctx, h, data)
	if errors.Is(err, objstore.ErrConflict) {
		if found.Epoch != w.epoch {
			return w.replacedBy(found)
		}
		// An earlier PUT of ours had been applied after all.
		w.mu.Lock()
		w.head.ETag = found.ETag
		w.mu.Unlock()
	}
	if err != nil {
		return err
	}

	w.mu.Lock()
	w.head.ETag, w.head.Root, w.head.Applied, w.head.Committed, w.head.Lease = h.ETag, h.Root, h.Applied, h.Committed, h.Lease
	if h.Applied == w.active.last {
		w.behind = time.Time{}
	} else if h.Applied > w.published.applied {
		w.behind = start
	}
	w.published = progress{h.Applied, version}
	if h.Lease != nil {
		w.unpublished.Seq = h.Lease.Packs
	}
	w.lastFailure.current = false
	const longestGather = 10 * time.Millisecond
	*last = round{served + w.waiting, time.Now().Add(min(time.Since(start), longestGather))}
	removeFiles, trims := w.journal.Trim(merged), merged > w.trimmed
	w.broadcast()
	w.mu.Unlock()
	if trims {
		w.running.Go(func() { w.finishTrim(merged, removeFiles) })
	}
	return nil
}

// finishTrim removes journal files, in the background, since that is too slow for an
// fsync to wait for.
func (w *Writer) finishTrim(through uint64, removeFiles func() error) {
	if err := removeFiles(); err != nil {
		w.store.Log().Warn("cannot remove a committed journal file", "workspace", w.name, "error", err)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if through > w.trimmed {
		w.trimmed = through
		w.broadcast()
	}
}

func (w *Writer) replacedBy(h *Head) error {
	if h.Lease != nil {
		return fmt.Errorf("workspace %s: %w (now held by %s)", w.name, ErrLeaseLost, h.Lease.Holder)
	}
	return fmt.Errorf("workspace %s: %w", w.name, ErrLeaseLost)
}

// lose ends a writer that another has replaced. It at once moves the uncommitted changes
// to a recovery workspace, in case this host is about to be thrown away.
func (w *Writer) lose(err error) {
	w.mu.Lock()
	releasing := w.releasing
	w.ended, w.lastFailure = err, lastFailure{err, time.Now(), true}
	w.broadcast()
	w.mu.Unlock()
	defer close(w.recoveryTried)
	if releasing {
		return
	}
	w.store.Log().Error("the lease is lost; the workspace is read-only here from now on", "workspace", w.name, "error", err)
	recovered, recoverErr := w.store.recoverJournal(w.ctx, w.name, w.local, w.opts)
	if recoverErr != nil {
		err = fmt.Errorf("%w; what was not committed is kept in %s, and the next command on the workspace tries again to store it: %w", err, w.local.dir, recoverErr)
	} else if recovered != "" {
		err = fmt.Errorf("%w; what was not committed is in workspace %s", err, recovered)
	}
	w.mu.Lock()
	w.ended, w.lastFailure.err = err, err
	w.mu.Unlock()
}
