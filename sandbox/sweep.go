package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/sandbox/vmm"
)

const (
	// sweepsAtOnce is how many directories of a dead daemon are looked at together.
	sweepsAtOnce = 16

	// firstRetry is the wait before work on a VM's directory is tried again. Later
	// waits double, up to a quarter of a lease.
	firstRetry = 500 * time.Millisecond
)

// sweep adopts the VMs that a dead daemon left running, and recovers what the ended
// ones left. A directory that cannot be judged now stays untouched, with its VM, and
// is tried again in the background. If sweep fails, the process must end, so that the
// next one finds the VMs as they are.
func (m *Manager) sweep(ctx context.Context) error {
	entries, err := os.ReadDir(m.local.dir)
	if err != nil {
		return err
	}
	var sweeps errgroup.Group
	sweeps.SetLimit(sweepsAtOnce)
	for _, entry := range entries {
		id := entry.Name()
		if !entry.IsDir() {
			continue
		} else if isSetAside(id) {
			m.keepLeftDisksLater(id)
			continue
		}
		sweeps.Go(func() error {
			if err := m.sweepDir(ctx, id); err != nil && ctx.Err() == nil {
				m.log.Warn("cannot tell what a VM's directory holds; trying again", "directory", m.local.vmDir(id), "error", err)
				m.retry(id, func(ctx context.Context) error { return m.sweepDir(ctx, id) })
			}
			return context.Cause(ctx)
		})
	}
	return sweeps.Wait()
}

// retry repeats work on a VM's directory in the background, until it succeeds or the
// daemon stops. The next daemon's sweep finds what is left.
func (m *Manager) retry(id string, work func(context.Context) error) {
	m.watches.Go(func() {
		logged := ""
		for wait := firstRetry; ; wait = min(2*wait, m.opts.Lease/4) {
			select {
			case <-m.working.Done():
				return
			case <-time.After(wait):
			}
			err := work(m.working)
			if err == nil || m.working.Err() != nil {
				return
			} else if err.Error() != logged {
				logged = err.Error()
				m.log.Warn("cannot recover what a VM left; trying again", "directory", m.local.vmDir(id), "error", err)
			}
		}
	})
}

// sweepDir deals with one directory. Until it has found out whether the VM there is
// to run on, that sandbox cannot be changed.
func (m *Manager) sweepDir(ctx context.Context, id string) error {
	adopted, err := m.adoptOrKill(ctx, id)
	if err != nil {
		m.unswept.Store(id, err)
		return err
	}
	if _, err := readMark(m.local.vmDir(id)); errors.Is(err, fs.ErrNotExist) {
		m.dropOrphan(ctx, id, id) // its VM never ran
	}
	if m.unswept.Delete(id); !adopted && m.recoverDir(ctx, id) != nil {
		m.recoverDirLater(id)
	}
	return nil
}

// adoptOrKill deals with the monitor in a VM's directory, if there is one. It kills
// one only once the store has shown that its sandbox has moved on.
func (m *Manager) adoptOrKill(ctx context.Context, id string) (adopted bool, _ error) {
	monitor, err := m.monitorIn(id)
	if err != nil {
		return false, err
	}
	mark, err := m.markOf(ctx, id)
	if err == nil && monitor != nil && mark.name == "" {
		mark, err = m.restoreMark(ctx, id) // a monitor outlives its daemon only once it has a mark
	}
	if err != nil || monitor == nil {
		return false, err
	}
	for mark.name != "" {
		r, err := m.fetch(ctx, mark.name)
		if err != nil {
			return false, err
		} else if !m.adoptable(r, id) {
			break
		} else if err := m.canAdopt(r); err != nil {
			return false, fmt.Errorf("%w, or kill process %d to give the VM's memory up", err, monitor.PID())
		}
		// A conflict may be with the dead daemon's last write, which has only now arrived.
		if err := m.adopt(r, monitor); !errors.Is(err, errTakenOver) {
			if err == nil {
				m.found.Delete(id)
			}
			return err == nil, err
		}
	}
	monitor.Kill()
	m.found.Delete(id)
	return false, nil
}

// swept refuses a sandbox whose directory the sweep has not been able to judge.
func (m *Manager) swept(r record) error {
	if why, ok := m.unswept.Load(r.ID); ok {
		return errcode.Errorf(errcode.Busy, "sandbox %s may still have a VM on this host, which the daemon keeps trying to adopt: %v", r.Name, why)
	}
	return nil
}

// monitorIn returns the monitor that a dead daemon left in a directory, or nil. It is
// looked for only once, since two readers would each get half of its console.
func (m *Manager) monitorIn(id string) (*vmm.Process, error) {
	if found, ok := m.found.Load(id); ok {
		select {
		case <-found.(*vmm.Process).Exited():
			m.found.Delete(id)
		default:
			return found.(*vmm.Process), nil
		}
	}
	monitor, err := vmm.FindProcess(m.local.vmDir(id))
	if errors.Is(err, vmm.ErrNoMonitor) {
		return nil, nil
	} else if err == nil {
		m.found.Store(id, monitor)
	}
	return monitor, err
}

// markOf returns the mark of a directory, which is empty if there is none. It restores
// one that cannot be read.
func (m *Manager) markOf(ctx context.Context, id string) (runMark, error) {
	mark, err := readMark(m.local.vmDir(id))
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return mark, nil
	}
	m.log.Warn("restoring the mark of a VM's directory from its sandbox's record", "error", err)
	return m.restoreMark(ctx, id)
}

// restoreMark writes a directory's mark anew. If no sandbox has a use for the disks
// there, it removes the mark instead, and returns an empty one.
func (m *Manager) restoreMark(ctx context.Context, id string) (mark runMark, err error) {
	all, err := m.List(ctx)
	if err != nil {
		return mark, err
	}
	if i := slices.IndexFunc(all, func(s client.Sandbox) bool { return s.ID == id }); i >= 0 {
		r, err := m.current(ctx, all[i].Name)
		if err != nil {
			return mark, err
		}
		for _, run := range append(r.LeftBehind, r.newestRun()) {
			if run.ID != "" && (run.Home == "" || strings.HasPrefix(run.Home, m.local.id+"@")) {
				mark = runMark{boot: "unknown", name: r.Name, run: run.ID}
			}
		}
	} else if i := slices.IndexFunc(all, func(s client.Sandbox) bool { return s.State == client.Unreadable }); i >= 0 {
		return mark, fmt.Errorf("it may belong to sandbox %s: %s", all[i].Name, all[i].Reason)
	}
	if mark.name == "" {
		return mark, m.local.unmark(id)
	}
	return mark, mark.write(m.local.vmDir(id))
}
