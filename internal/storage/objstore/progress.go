package objstore

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"
)

// Event reports on a request, so that a caller can tell a slow store from one that does
// nothing. Observers travel in the request's context, as those of net/http/httptrace do,
// and never change what the request does.
type Event int

const (
	// Moved means that bytes were sent or received.
	Moved Event = iota
	// Wasted means that work which had reported Moved has failed.
	Wasted
	// Stored means that the store has accepted something for good.
	Stored
)

type observerKey struct{}

// Report tells the observers in ctx of an event.
func Report(ctx context.Context, e Event) {
	if notify, ok := ctx.Value(observerKey{}).(func(Event)); ok {
		notify(e)
	}
}

// observe adds an observer to those in ctx. It may be called from any goroutine.
func observe(ctx context.Context, notify func(Event)) context.Context {
	return context.WithValue(ctx, observerKey{}, func(e Event) {
		notify(e)
		Report(ctx, e)
	})
}

// Relay passes the events of background work on to the callers who wait for
// that work. The zero value is ready to use.
type Relay struct {
	mu      sync.Mutex
	waiters map[*context.Context]struct{}
}

// From returns a context for the background work.
func (r *Relay) From(ctx context.Context) context.Context {
	return observe(ctx, func(e Event) {
		r.mu.Lock()
		waiters := slices.Collect(maps.Keys(r.waiters))
		r.mu.Unlock()
		for _, waiter := range waiters {
			Report(*waiter, e)
		}
	})
}

// To reports the work's events to the observers in ctx, until stop is called.
// ctx must not derive from r.From.
func (r *Relay) To(ctx context.Context) (stop func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.waiters == nil {
		r.waiters = map[*context.Context]struct{}{}
	}
	r.waiters[&ctx] = struct{}{}
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.waiters, &ctx)
	}
}

// maxFailedTransfers is how often a transfer may fail after it has moved bytes, before
// moving them again no longer counts as progress. Without a bound, a server that
// reads each upload and then refuses it would keep a caller waiting for ever.
const maxFailedTransfers = 3

// WithIdleTimeout is context.WithTimeoutCause for work on a store: the time
// starts again whenever a request under the returned context makes progress.
func WithIdleTimeout(ctx context.Context, timeout time.Duration, cause error) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	timer := time.AfterFunc(timeout, func() { cancel(cause) })
	var (
		mu              sync.Mutex // guards the two below
		moved           bool       // since the last failure, so that uploads which fail together count once
		failedTransfers int
	)
	ctx = observe(ctx, func(e Event) {
		mu.Lock()
		defer mu.Unlock()
		switch {
		case e == Stored:
			moved, failedTransfers = false, 0
			timer.Reset(timeout)
		case e == Moved && failedTransfers < maxFailedTransfers:
			moved = true
			timer.Reset(timeout)
		case e == Wasted && moved:
			moved = false
			failedTransfers++
		}
	})
	return ctx, func() {
		cancel(nil)
		timer.Stop()
	}
}
