package guest

import (
	"context"
	"math"

	"golang.org/x/sync/semaphore"
)

// Barrier keeps calls from beginning while a VM is being paused or stopped. A job whose
// start was under way at a pause would start after the resume, although its caller was
// told that it had failed.
//
// It is a readers-writer lock. Unlike a wait for a sync.RWMutex, a wait for it lets the
// clock of testing/synctest advance, which the simulation needs.
type Barrier struct{ places *semaphore.Weighted }

const allPlaces = math.MaxInt32

func newBarrier() *Barrier { return &Barrier{semaphore.NewWeighted(allPlaces)} }

// Block waits for the calls that are beginning, and keeps new ones out until unblock.
func (b *Barrier) Block() (unblock func()) {
	b.take(allPlaces)
	return func() { b.places.Release(allPlaces) }
}

// Lock is held, by any number of callers, while each begins a call.
func (b *Barrier) Lock() { b.take(1) }

// TryLock is Lock that reports false instead of waiting.
func (b *Barrier) TryLock() bool { return b.places.TryAcquire(1) }

// Unlock undoes Lock.
func (b *Barrier) Unlock() { b.places.Release(1) }

func (b *Barrier) take(places int64) { _ = b.places.Acquire(context.Background(), places) } // fails only by its context
