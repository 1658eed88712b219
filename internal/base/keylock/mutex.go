package keylock

import "sync"

// Mutex is a sync.Mutex for a lock that is held across calls to the store. A wait for it
// lets the fake clock of testing/synctest advance, which a wait for a sync.Mutex does not.
// The zero value is unlocked.
type Mutex struct {
	once sync.Once
	slot chan struct{} // full while it is locked
}

// Lock waits until the Mutex is free, and takes it.
func (m *Mutex) Lock() {
	m.once.Do(func() { m.slot = make(chan struct{}, 1) })
	m.slot <- struct{}{}
}

// Unlock frees a Mutex that is locked.
func (m *Mutex) Unlock() { <-m.slot }
