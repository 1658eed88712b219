package objstore

import (
	"context"
	"sync"
	"time"
)

// overdueAfter is how long an operation must go without progress for Stats to show it.
const overdueAfter = 3 * time.Second

// pending is a Store that knows which of its reads and writes are under way, retries
// included, and since when each has been waiting.
type pending struct {
	Store

	mu    sync.Mutex
	since map[*time.Time]struct{} // each is guarded by mu too
}

func (p *pending) begin(ctx context.Context) (_ context.Context, end func()) {
	since := time.Now()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.since == nil {
		p.since = map[*time.Time]struct{}{}
	}
	p.since[&since] = struct{}{}
	ctx = observe(ctx, func(e Event) {
		p.mu.Lock()
		defer p.mu.Unlock()
		if e == Moved {
			since = time.Now()
		}
	})
	return ctx, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.since, &since)
	}
}

// overdueSince returns since when the most overdue operation has waited, or zero.
func (p *pending) overdueSince() (oldest time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for since := range p.since {
		if time.Since(*since) > overdueAfter && (oldest.IsZero() || since.Before(oldest)) {
			oldest = *since
		}
	}
	return oldest
}

func (p *pending) Get(ctx context.Context, key string, r Range) ([]byte, Info, error) {
	ctx, end := p.begin(ctx)
	defer end()
	return p.Store.Get(ctx, key, r)
}

func (p *pending) Put(ctx context.Context, key string, data []byte, c Condition) (string, error) {
	ctx, end := p.begin(ctx)
	defer end()
	return p.Store.Put(ctx, key, data, c)
}
