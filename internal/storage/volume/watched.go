package volume

import (
	"context"
	"time"
)

const (
	// While somebody waits for a new tree, it is checked every watchedTick whether there is
	// something to commit. Such commits start at least watchedGap apart.
	watchedTick = 100 * time.Millisecond
	watchedGap  = 500 * time.Millisecond
)

// AwaitNewTree returns the tree that the store has, once that is another than seen, or after limit.
// Meanwhile changes are committed sooner than usual. Updates do no work for it.
func (w *Writer) AwaitNewTree(ctx context.Context, seen Root, limit time.Duration) (Root, error) {
	ticks, deadline := time.Tick(watchedTick), time.Now().Add(limit)
	for {
		w.mu.RLock()
		stored, ended, changed := w.head.Root, w.ended, w.changed
		w.mu.RUnlock()
		if ended != nil || stored.Ref != seen.Ref || !time.Now().Before(deadline) {
			return stored, ended
		}
		select {
		case <-changed:
		case <-ticks:
			w.commitSoon()
		case <-ctx.Done():
			return stored, context.Cause(ctx)
		}
	}
}

func (w *Writer) commitSoon() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.active.empty() && w.frozen == nil && time.Since(w.hurried) >= watchedGap {
		w.hurried = time.Now()
		w.commitNow.send()
	}
}
