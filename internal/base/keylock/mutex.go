package keylock

import (
	"context"
	"sync"
)

// Mutex is a sync.Mutex for a lock that is held across calls to the store. A wait for it
// lets the fake clock of testing/synctest advance, which a wait for a sync.Mutex does not.
// The zero value is unlocked.
type Mutex struct {
	once sync.Once
	slot chan struct{} // full while it is locked
}

// Lock waits until the Mutex is free, and takes it.
func (m *Mutex) Lock() { _ = m.LockContext(context.Background()) } // fails only by its context

// Unlock frees a Mutex that is locked.
func (m *Mutex) Unlock() { <-m.slot }

// LockContext is Lock that gives up when ctx ends.
func (m *Mutex) LockContext(ctx context.Context) error {
	m.once.Do(func() { m.slot = make(chan struct{}, 1) })
	select {
	case m.slot <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
