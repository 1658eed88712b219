package volume

import "time"

// quietLoop sends changes to the store once they stop coming, without waiting
// for the next commit. It does what Sync does, so a few small changes cost one
// PUT of the head. By default it waits for half a second of quiet, and acts at
// most once a second.
func (w *Writer) quietLoop() {
	quiet, gap := w.opts.CommitInterval/6, w.opts.CommitInterval/3
	var acted time.Time
	for {
		select {
		case <-w.written:
		case <-w.ctx.Done():
			return
		}
		for {
			w.mu.RLock()
			wait := max(quiet-time.Since(w.lastWrite), gap-time.Since(acted))
			w.mu.RUnlock()
			if wait <= 0 {
				break
			}
			if sleep(w.ctx, wait) != nil {
				return
			}
		}
		w.mu.Lock()
		// If the layer is empty, a commit has taken the changes already.
		if !w.active.empty() && w.active.last > max(w.published.applied, w.wanted.applied) {
			acted = time.Now()
			w.requestPublish()
		}
		w.mu.Unlock()
	}
}
