package sandbox

import (
	"context"
	"fmt"
	"sync"

	"golang.org/x/sync/semaphore"
)

// When a VM dies, its root disk is newer than the stored one, and only its host has
// it. That host uploads the disk, so that any other can start the sandbox on it.
//
// Until the upload is through, the daemon keeps the lease of the lost sandbox, so
// other daemons pass a start on to it. On this host the lease does not count: a
// change of state interrupts the upload, and finds the disk where it is.

// diskUploads are the uploads under way, by the name of their sandbox.
type diskUploads struct {
	slots      *semaphore.Weighted
	interrupts sync.Map // of func(), which returns once the upload has ended its claim
}

func (u *diskUploads) running(name string) bool {
	_, ok := u.interrupts.Load(name)
	return ok
}

// interrupt needs the sandbox's turn, which keeps a new upload from beginning.
func (u *diskUploads) interrupt(name string) {
	if interrupt, ok := u.interrupts.Load(name); ok {
		interrupt.(func())()
	}
}

// storeLost takes over the claim of a sandbox that is recorded as lost, and whose
// newest disks are here. It rescues the half-written files, and begins the upload.
// The caller has the sandbox's turn.
func (m *Manager) storeLost(ctx context.Context, c *claim) error {
	r := c.record()
	m.keepOnlyDisks(ctx, c)
	if err := c.update(ctx, func(*record) {}); err != nil { // which records the notices
		c.end()
		return err
	}
	ctx, cancel := context.WithCancel(m.ctx)
	ended := make(chan struct{})
	m.uploads.interrupts.Store(r.Name, func() {
		cancel()
		<-ended
	})
	m.watches.Go(func() {
		defer cancel()
		err := m.uploadDisks(ctx, c)
		// After a failure the lease is not released: it lasts until the next try renews it.
		c.end()
		m.uploads.interrupts.Delete(r.Name)
		close(ended)
		if err == nil {
			return
		} else if ctx.Err() == nil {
			m.log.Warn("the root disk of a lost sandbox is still only on this host", "sandbox", r.Name, "error", err)
		}
		m.recoverDirLater(r.ID)
	})
	return nil
}

func (m *Manager) uploadDisks(ctx context.Context, c *claim) error {
	// Once the lease is released, another host may start it on the workspace's last commit.
	if err := m.replayJournal(ctx, c.record()); err != nil {
		return fmt.Errorf("store its last writes: %w", err)
	} else if err := m.uploads.slots.Acquire(ctx, 1); err != nil {
		return err
	}
	defer m.uploads.slots.Release(1)
	id := c.record().ID
	saved, err := m.storeFiles(ctx, c, m.local.vmDir(id), savedVM{}, diskFiles)
	if err == nil {
		err = c.release(ctx, func(r *record) { r.stored(saved) })
	}
	if err != nil {
		return fmt.Errorf("store its disks: %w", err)
	}
	m.dropFiles(id)
	return nil
}
