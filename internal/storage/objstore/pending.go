package objstore

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// overdueAfter is how long an operation must go without progress to count as overdue.
const overdueAfter = 3 * time.Second

// Pending tracks the operations that are under way, retries included, so that a status
// report can show a store that hangs. The zero value is ready to use.
type Pending struct {
	lastFailure atomic.Pointer[failure] // the latest of Do that is Transient

	mu    sync.Mutex
	since map[*time.Time]struct{} // when each operation last made progress; guarded by mu too
}

// Do is b.Do for an operation that p tracks. op must send its requests under the
// context that it is given, through which p sees their progress.
func (p *Pending) Do(ctx context.Context, b Backoff, op func(context.Context) error) error {
	ctx, end := p.Begin(ctx)
	defer end()
	return b.Do(ctx, func() error {
		err := op(ctx)
		if Transient(err) {
			p.lastFailure.Store(&failure{err, time.Now()})
		}
		return err
	})
}

// Begin tracks an operation until end is called. Its requests use the returned context.
func (p *Pending) Begin(ctx context.Context) (_ context.Context, end func()) {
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

// Overdue describes the operation that has been overdue for longest, or returns "".
func (p *Pending) Overdue() string { return p.overdue(p.lastFailure.Load()) }

// overdue is Overdue with the latest transient failure, which may be nil.
func (p *Pending) overdue(last *failure) string {
	var oldest time.Time
	p.mu.Lock()
	for since := range p.since {
		if time.Since(*since) > overdueAfter && (oldest.IsZero() || since.Before(oldest)) {
			oldest = *since
		}
	}
	p.mu.Unlock()
	if oldest.IsZero() {
		return ""
	}
	text := fmt.Sprintf("the store has not answered a request for %v", time.Since(oldest).Round(time.Second))
	if last != nil && last.at.After(oldest) {
		text += ": " + last.err.Error()
	}
	return text
}

// trackedStore is a Store whose reads and writes a Pending tracks.
type trackedStore struct {
	Store
	pending *Pending
}

func (s trackedStore) Get(ctx context.Context, key string, r Range) ([]byte, Info, error) {
	ctx, end := s.pending.Begin(ctx)
	defer end()
	return s.Store.Get(ctx, key, r)
}

func (s trackedStore) Put(ctx context.Context, key string, data []byte, c Condition) (string, error) {
	ctx, end := s.pending.Begin(ctx)
	defer end()
	return s.Store.Put(ctx, key, data, c)
}
