package sandbox

import (
	"context"
	"errors"
	"fmt"

	"wsfs/client"
)

// recoverDirLater has recoverDir tried in the background until it succeeds.
func (m *Manager) recoverDirLater(id string) {
	m.retry(id, func(ctx context.Context) error { return m.recoverDir(ctx, id) })
}

// recoverDir keeps whatever the directory of an ended VM holds that the store lacks,
// and removes the rest. It may be repeated, and leaves a directory alone that is in
// use again.
func (m *Manager) recoverDir(ctx context.Context, id string) error {
	mark, err := m.markOf(ctx, id)
	if err != nil || mark.name == "" {
		return err // with no mark it is gone, or a sandbox is coming up in it
	}
	return m.change(ctx, mark.name, func(context.Context) error {
		if v := m.vm(mark.name); v != nil && v.claim.record().ID == id || m.uploads.running(mark.name) {
			return nil
		} else if now, _ := readMark(m.local.vmDir(id)); now != mark {
			return nil // whoever had the turn has dealt with it
		}
		r, err := m.current(ctx, mark.name)
		if err != nil {
			return err
		}
		return m.recoverRun(ctx, r, id, mark)
	})
}

// dropOrphan clears a directory that belongs to no sandbox.
func (m *Manager) dropOrphan(ctx context.Context, id, name string) {
	for _, text := range m.keepSpools(name, m.local.vmDir(id)) {
		m.log.Warn(text, "sandbox", name) // its removal has said where they would go
	}
	m.dropFiles(id)
	// No record names its workspace, which may have outlived it.
	if err := m.store.ReplayAll(ctx); err != nil {
		m.log.Warn("some writes are still only in a journal", "error", err)
	}
}

// recoverRun needs the sandbox's turn, and r as it is now.
func (m *Manager) recoverRun(ctx context.Context, r record, id string, mark runMark) error {
	if r.ID != id {
		m.dropOrphan(ctx, id, mark.name)
		return nil
	}
	// If the sandbox has run elsewhere, the journal becomes a recovery workspace.
	m.storeJournal(ctx, r)
	switch {
	case m.adoptable(r, id):
		// Its lease stands only because the dead daemon had another name for this host.
		r.State, r.Reason, r.Lease = client.Lost, r.Lease.lapse(), nil
		return m.salvage(ctx, r, mark)
	case r.Run == mark.run && r.Lease != nil:
		return refusal(r) // whether these disks are still needed shows once that has ended
	case r.Run == mark.run && r.State == client.Lost:
		return m.salvage(ctx, r, mark)
	case m.local.isLeftBehind(r, mark):
		return m.setAside(r, mark)
	}
	m.dropFiles(id) // it was stored or is being removed, and only the cleaning up was cut short
	return nil
}

// salvage keeps what it can of a lost sandbox whose newest disks are on this host.
func (m *Manager) salvage(ctx context.Context, r record, mark runMark) error {
	// Memory is never synced, so a pause can be finished only within the same boot.
	if mark.boot == m.local.boot {
		if pausing, err := m.finishPause(ctx, r); err != nil {
			return fmt.Errorf("finish the pause of sandbox %s: %w", r.Name, err)
		} else if pausing {
			m.log.Info("finished a pause that was cut short", "sandbox", r.Name)
			return nil
		}
	}
	c, err := m.claim(ctx, r, func(*record) {})
	if err != nil {
		return err
	}
	m.log.Warn("a sandbox is lost; `snapd start` boots it again", "sandbox", r.Name, "reason", r.Reason)
	return m.storeLost(ctx, c)
}

// replayJournal stores the writes to a sandbox's workspace that only this host has.
func (m *Manager) replayJournal(ctx context.Context, r record) error {
	if !r.hasWorkspace() {
		return nil
	}
	err := m.store.Replay(ctx, r.mounted())
	if err == nil && m.store.HasDeadJournal(ctx, r.mounted()) {
		err = errors.New("its workspace's lease still stands")
	}
	return err
}

// storeJournal is replayJournal that leaves a failure to retryJournals.
func (m *Manager) storeJournal(ctx context.Context, r record) {
	if err := m.replayJournal(ctx, r); err != nil {
		m.log.Warn("a sandbox's last writes are still only in its journal, which will be tried again", "sandbox", r.Name, "error", err)
		m.unstored.Store(r.mounted(), true)
	}
}

// retryJournals goes on where storeJournal met an outage, or the lease of a daemon
// that had another name for this host, as each Kubernetes pod does.
func (m *Manager) retryJournals(ctx context.Context) {
	for key := range m.unstored.Range {
		if name := key.(string); m.store.Replay(ctx, name) == nil && !m.store.HasDeadJournal(ctx, name) {
			m.unstored.Delete(name)
		}
	}
}
