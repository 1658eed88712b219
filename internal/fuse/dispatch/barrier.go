package dispatch

import (
	"context"
	"sync"

	"wsfs/internal/storage/pack"
)

// Barrier lets any number of requests run, except while it is closed. It is like a
// sync.RWMutex whose waits a context can end. The zero value is open.
type Barrier struct {
	mu     sync.Mutex    // guards the fields below
	inside int           // calls of Enter without their Leave
	opened chan struct{} // closed by Open; nil while the Barrier is open
	empty  chan struct{} // closed when the last request leaves a closed Barrier
}

// Enter waits until the Barrier is open. Unless it fails, the caller must call Leave.
func (b *Barrier) Enter(ctx context.Context) error {
	for {
		b.mu.Lock()
		opened := b.opened
		if opened == nil {
			b.inside++
			b.mu.Unlock()
			return nil
		}
		b.mu.Unlock()
		if pack.IsNoWait(ctx) {
			return pack.ErrWouldWait
		}
		select {
		case <-opened:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Leave ends what Enter began.
func (b *Barrier) Leave() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.inside--
	if b.inside == 0 && b.empty != nil {
		close(b.empty)
		b.empty = nil
	}
}

// Close keeps new requests out, and returns once all others have left. If it fails, the
// Barrier is open again. It has one caller at a time.
func (b *Barrier) Close(ctx context.Context) error {
	empty := make(chan struct{})
	b.mu.Lock()
	b.opened, b.empty = make(chan struct{}), empty
	b.inside++ // so that Leave signals even if nobody else is inside
	b.mu.Unlock()
	b.Leave()
	select {
	case <-empty:
		return nil
	case <-ctx.Done():
		b.Open()
		return context.Cause(ctx)
	}
}

// Open lets requests in again after Close.
func (b *Barrier) Open() {
	b.mu.Lock()
	defer b.mu.Unlock()
	close(b.opened)
	b.opened, b.empty = nil, nil
}
