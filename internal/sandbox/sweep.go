package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sync/errgroup"

	"wsfs/client"
	"wsfs/internal/vmm"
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
	sweeps.SetLimit(sweepsAtOnce)
	for _, entry := range entries {
		if entry.IsDir() {
			sweeps.Go(func() error { return m.sweepDir(ctx, entry.Name()) })
		}
	}
	return sweeps.Wait()
}

func (m *Manager) sweepDir(ctx context.Context, id string) error {
	name, _ := m.local.readRun(id)
	monitor, err := vmm.FindProcess(m.local.vmDir(id))
	if err == nil && name != "" {
		var r record
		if r, err = m.fetch(ctx, name); err == nil && m.adoptable(r, id) {
			if err = m.adopt(r, monitor); err == nil {
				return nil
			}
		}
	}
	if err != nil && !errors.Is(err, vmm.ErrNoMonitor) && !errors.Is(err, errTakenOver) {
		return fmt.Errorf("adopt the VM of sandbox %s, which waits for the next daemon: %w", name, err)
	} else if monitor != nil {
		monitor.Kill()
	}
	if name == "" {
		m.dropFiles(id)
		return nil
	}
	r, err := m.current(ctx, name)
	switch {
	case err != nil:
		m.log.Warn("cannot tell whether a VM's files are needed", "sandbox", name, "error", err)
	case r.ID != id:
		m.dropFiles(id)
	case r.State == client.Lost && m.local.hasNewestDisks(r):
		m.salvage(ctx, r)
	default:
		// It was paused or stopped, or has run elsewhere. Then the journal becomes
		// a recovery workspace.
		m.storeJournal(ctx, r)
		if r.State != client.Paused && r.State != client.Resuming {
			_ = m.keepUnpublished(r) // which logs them
		}
		m.dropFiles(id)
	}
	return nil
}

func (m *Manager) storeJournal(ctx context.Context, r record) {
	if !r.hasWorkspace() {
		return
	}
	if err := m.store.Replay(ctx, r.mounted()); err != nil {
		m.log.Warn("a sandbox's last writes are still only in its journal", "sandbox", r.Name, "error", err)
	}
}

// salvage keeps what it can of a sandbox whose VM and daemon died on this host.
func (m *Manager) salvage(ctx context.Context, r record) {
	log := m.log.With("sandbox", r.Name)
	m.storeJournal(ctx, r)
	switch pausing, err := m.finishPause(ctx, r); {
	case !pausing:
		log.Warn("a sandbox is lost; `snapd start` boots it again", "reason", r.Reason)
		_ = m.keepUnpublished(r) // which logs them
		m.keepOnlyDisks(r.ID)
	case err != nil:
		log.Warn("cannot finish a pause that was cut short; the next daemon tries again", "error", err)
	default:
		log.Info("finished a pause that was cut short")
	}
}
