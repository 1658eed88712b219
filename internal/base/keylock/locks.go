// Package keylock has a lock for each key. Callers get a lock in the order in which they came.
package keylock

import (
	"context"
	"errors"
	"sync"
)

var errQueueFull = errors.New("too many are waiting")

// Locks keeps only the locks that are in use. The zero value is ready.
type Locks struct {
	mu    sync.Mutex
	locks map[string]*lock
}

type lock struct {
	held    chan struct{} // has a value while the lock is held
	callers int           // holding or waiting; guarded by Locks.mu
}

// Lock waits for a key's lock, or until ctx ends.
func (s *Locks) Lock(ctx context.Context, key string) (unlock func(), err error) {
	return s.lock(ctx, key, 0)
}

// lock refuses a caller if the key has maxCallers already, unless that is zero.
func (s *Locks) lock(ctx context.Context, key string, maxCallers int) (unlock func(), err error) {
	s.mu.Lock()
	if s.locks == nil {
		s.locks = map[string]*lock{}
	}
	l := s.locks[key]
	if l == nil {
		l = &lock{held: make(chan struct{}, 1)}
		s.locks[key] = l
	} else if l.callers == maxCallers {
		s.mu.Unlock()
		return nil, errQueueFull
	}
	l.callers++
	s.mu.Unlock()
	forget := func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		l.callers--
		if l.callers == 0 {
			delete(s.locks, key)
		}
	}
	select {
	case l.held <- struct{}{}:
		return func() { <-l.held; forget() }, nil
	case <-ctx.Done():
		forget()
		return nil, context.Cause(ctx)
	}
}
