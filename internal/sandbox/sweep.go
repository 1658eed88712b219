package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"wsfs/client"
	"wsfs/internal/vmm"
	"wsfs/internal/volume"
)

// sweepsAtOnce is how many directories of a dead daemon are looked at together.
const sweepsAtOnce = 16

// sweep adopts the VMs that a dead daemon left running, and removes the rest of
// what it left, apart from the disks that a lost sandbox can start on. If it
// fails, the process must end, so that the next one finds the VMs as they are.
func (m *Manager) sweep(ctx context.Context) error {
	entries, err := os.ReadDir(m.local.dir)
	if err != nil {
		return err
	}
	var sweeps errgroup.Group
	var orphans atomic.Bool
	sweeps.SetLimit(sweepsAtOnce)
	for _, entry := range entries {
		if entry.IsDir() {
			sweeps.Go(func() error {
				name, _ := m.local.readRun(entry.Name())
				adopted, err := m.adoptOrKill(ctx, entry.Name(), name)
				if err == nil && !adopted && !m.sweepDir(ctx, entry.Name(), name) {
					orphans.Store(true)
				}
				return err
			})
		}
	}
	if err := sweeps.Wait(); err != nil || !orphans.Load() {
		return err
	}
	// No record names their workspaces, which may have outlived them.
	if err := m.store.ReplayAll(ctx); err != nil {
		m.log.Warn("some writes are still only in a journal", "error", err)
	}
	return nil
}

// adoptOrKill deals with the monitor in a VM's directory, if there is one.
func (m *Manager) adoptOrKill(ctx context.Context, id, name string) (adopted bool, _ error) {
	monitor, err := vmm.FindProcess(m.local.vmDir(id))
	if errors.Is(err, vmm.ErrNoMonitor) {
		return false, nil
	}
	for err == nil && name != "" {
		var r record
		if r, err = m.fetch(ctx, name); err != nil || !m.adoptable(r, id) {
			break
		} else if err = m.adopt(r, monitor); err == nil {
			return true, nil
		} else if errors.Is(err, errTakenOver) {
			err = nil // the other write may be the dead daemon's last, which has only now arrived
		}
	}
	if err != nil {
		return false, fmt.Errorf("adopt the VM of sandbox %s, which waits for the next daemon: %w", name, err)
	}
	monitor.Kill()
	return false, nil
}

// sweepDir clears the directory of a VM that has ended. It reports false if that
// belongs to no sandbox.
func (m *Manager) sweepDir(ctx context.Context, id, name string) (known bool) {
	if volume.CheckName("sandbox", name) != nil {
		m.dropFiles(id)
		return false
	}
	r, err := m.current(ctx, name)
	switch {
	case err != nil:
		m.log.Warn("cannot tell whether a VM's files are needed", "sandbox", name, "error", err)
	case r.ID != id:
		m.dropFiles(id)
		return false
	case r.State == client.Lost && m.local.hasNewestDisks(r):
		m.salvage(ctx, r)
	case m.adoptable(r, id):
		// Its lease stands only because the dead daemon had another name for this host.
		r.State, r.Reason = client.Lost, r.Lease.lapse()
		m.salvage(ctx, r)
	default:
		// It was paused or stopped, or the host has restarted. If it has run elsewhere,
		// the journal becomes a recovery workspace.
		m.storeJournal(ctx, r)
		if manifest, err := readManifest(m.local.vmDir(id)); err != nil || manifest.ID != r.Saved {
			_ = m.keepUnpublished(r) // which logs them
		}
		m.dropFiles(id)
	}
	return true
}

func (m *Manager) storeJournal(ctx context.Context, r record) {
	if !r.hasWorkspace() {
		return
	}
	err := m.store.Replay(ctx, r.mounted())
	if err == nil && m.store.HasDeadJournal(ctx, r.mounted()) {
		err = errors.New("its workspace's lease still stands")
	}
	if err != nil {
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

// salvage keeps what it can of a sandbox whose VM and daemon died on this host.
func (m *Manager) salvage(ctx context.Context, r record) {
	log := m.log.With("sandbox", r.Name)
	m.storeJournal(ctx, r)
	switch pausing, err := m.finishPause(ctx, r); {
	case !pausing:
		log.Warn("a sandbox is lost; `snapd start` boots it again", "reason", r.Reason)
		m.keepOnlyDisks(r)
	case err != nil:
		log.Warn("cannot finish a pause that was cut short; the next daemon tries again", "error", err)
	default:
		log.Info("finished a pause that was cut short")
	}
}
