package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/model"
	"wsfs/sandbox/vmm"
)

// sweepsAtOnce is how many directories of a dead daemon are looked at together.
const sweepsAtOnce = 16

// sweep goes through the state directory when a daemon starts. It adopts the VMs that a dead
// daemon left running, and recovers what the ended ones left. A directory that cannot be
// judged now stays untouched, with its VM, and is tried again in the background. If sweep
// fails, the process must end, so that the next one finds the VMs as they are.
func (rc *recovery) sweep(ctx context.Context) error {
	entries, err := os.ReadDir(rc.dir.Path)
	if err != nil {
		return err
	}
	rc.journalsLeft.Store(true) // not every journal that a dead daemon left has a directory
	var group errgroup.Group
	group.SetLimit(sweepsAtOnce)
	for _, entry := range entries {
		id := entry.Name()
		if !entry.IsDir() {
			continue
		} else if isSetAside(id) {
			rc.keepLeftDisksLater(id)
			continue
		}
		group.Go(func() error {
			if err := rc.sweepDir(ctx, id); err != nil && ctx.Err() == nil {
				rc.log.Warn("cannot tell what a VM's directory holds; trying again", "directory", rc.dir.VM(id), "error", err)
				rc.retry(id, func(ctx context.Context) error { return rc.sweepDir(ctx, id) })
			}
			return context.Cause(ctx)
		})
	}
	return group.Wait()
}

// sweepDir deals with one directory. Until it has found out whether the VM there is to run
// on, that sandbox cannot be changed.
func (rc *recovery) sweepDir(ctx context.Context, id string) error {
	adopted, err := rc.adoptOrKill(ctx, id)
	if err != nil {
		rc.unswept.Store(id, err)
		return err
	}
	if _, err := rc.dir.ReadMark(id); errors.Is(err, fs.ErrNotExist) {
		rc.removeOrphan(ctx, id, id) // its VM never ran
	}
	rc.unswept.Delete(id)
	if !adopted && rc.recoverDir(ctx, id) != nil {
		rc.recoverDirLater(id)
	}
	return nil
}

// checkSwept refuses a sandbox whose directory the sweep has not been able to judge.
func (rc *recovery) checkSwept(r record.Record) error {
	if why, ok := rc.unswept.Load(r.ID); ok {
		return errcode.Errorf(errcode.Busy, "sandbox %s may still have a VM on this host, which the daemon keeps trying to adopt: %v", r.Name, why)
	}
	return nil
}

// adoptOrKill deals with the monitor in a VM's directory, if there is one. It kills a monitor
// only once the store has shown that its sandbox has gone on without it.
func (rc *recovery) adoptOrKill(ctx context.Context, id string) (adopted bool, _ error) {
	monitor, err := rc.monitorIn(id)
	if err != nil {
		return false, err
	}
	mark, err := rc.markOf(ctx, id)
	if err == nil && monitor != nil && mark.Sandbox == "" {
		// A monitor outlives its daemon only once it has a mark, so this one's was deleted.
		mark, err = rc.restoreMark(ctx, id)
	}
	if err != nil || monitor == nil {
		return false, err
	}
	for mark.Sandbox != "" {
		r, err := rc.records.Read(ctx, mark.Sandbox)
		if err != nil {
			return false, err
		}
		if !rc.isAdoptable(r, id) {
			break
		}
		if err := rc.canAdopt(r); err != nil {
			return false, fmt.Errorf("%w, or kill process %d to give the VM's memory up", err, monitor.PID())
		}
		err = rc.adopt(r, monitor)
		if errors.Is(err, record.ErrStale) {
			continue // the dead daemon's last write may only now have arrived
		} else if err != nil {
			return false, err
		}
		rc.monitors.Delete(id)
		return true, nil
	}
	monitor.Kill()
	rc.monitors.Delete(id)
	return false, nil
}

// monitorIn returns the monitor that a dead daemon left in a directory, or nil. It looks for
// a monitor only once, since two readers would each get half of its console.
func (rc *recovery) monitorIn(id string) (vmm.Monitor, error) {
	if known, ok := rc.monitors.Load(id); ok {
		select {
		case <-known.(vmm.Monitor).Exited():
			rc.monitors.Delete(id)
		default:
			return known.(vmm.Monitor), nil
		}
	}
	monitor, err := rc.host.FindMonitor(rc.dir.VM(id))
	if errors.Is(err, vmm.ErrNoMonitor) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	rc.monitors.Store(id, monitor)
	return monitor, nil
}

// markOf returns the run mark of a directory, which is empty if there is none. It restores a
// mark that cannot be read.
func (rc *recovery) markOf(ctx context.Context, id string) (statedir.Mark, error) {
	mark, err := rc.dir.ReadMark(id)
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return mark, nil
	}
	rc.log.Warn("restoring the mark of a VM's directory from its sandbox's record", "error", err)
	return rc.restoreMark(ctx, id)
}

// restoreMark writes a directory's mark anew. If no sandbox has a use for the disks there, it
// removes the mark instead, and returns an empty one.
func (rc *recovery) restoreMark(ctx context.Context, id string) (mark statedir.Mark, err error) {
	all, err := rc.records.List(ctx)
	if err != nil {
		return mark, err
	}
	if i := slices.IndexFunc(all, func(s model.Sandbox) bool { return s.ID == id }); i >= 0 {
		r, err := rc.records.Current(ctx, all[i].Name)
		if err != nil {
			return mark, err
		}
		for _, run := range append(r.LeftBehind, r.NewestRun()) {
			if run.MayBeIn(rc.dir.ID) {
				mark = statedir.Mark{Boot: "unknown", Sandbox: r.Name, Run: run.ID}
			}
		}
	} else if i := slices.IndexFunc(all, func(s model.Sandbox) bool { return s.State == model.Unreadable }); i >= 0 {
		return mark, fmt.Errorf("it may belong to sandbox %s: %s", all[i].Name, all[i].Reason)
	}
	if mark.Sandbox == "" {
		return mark, rc.dir.RemoveMark(id)
	}
	return mark, rc.dir.WriteMark(id, mark)
}
