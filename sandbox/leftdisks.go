package sandbox

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"

	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/model"
)

// A lost sandbox whose host is gone starts elsewhere on its stored root disk, which is older.
// The start says so, and notes in the record which run it has left behind. If that host comes
// back, it renames the VM's directory to ID.RUN, and keeps the disk as a new, stopped sandbox.

// leaveRunBehind records that a claimed sandbox goes on without what its last host has not stored.
// That must come before a served run's writer is fenced out, so that its host then looks for the
// rest of the disk in the right place.
func (rc *recovery) leaveRunBehind(ctx context.Context, c *record.Claim) (err error) {
	var manifest saved.Manifest
	if r := c.Record(); r.Saved != "" {
		if manifest, _, err = rc.saved.ManifestOf(ctx, r); err != nil {
			return err
		}
	}
	err = c.Update(ctx, func(r *record.Record) {
		r.LeaveBehind(manifest.StoredAt)
		if r.Served {
			r.Saved = r.Run // which names the snapshot that its journal goes on from
		}
		r.SetStored(r.Saved)
	})
	if err != nil {
		return err
	}
	return rc.saved.FenceOut(ctx, c)
}

// isLeftBehind reports whether the sandbox has gone on without the disks in its directory here.
// For whole disks it does not rely on the record's list, which older daemons drop.
func (rc *recovery) isLeftBehind(r record.Record, mark statedir.Mark) bool {
	if statedir.IsServed(rc.dir.VM(r.ID)) {
		return r.HasLeftBehind(mark.Run)
	}
	return mark.Run != "" && mark.Run != r.Run && !rc.isStored(r)
}

// isStored reports whether the record names what was last stored from the sandbox's directory here.
func (rc *recovery) isStored(r record.Record) bool {
	manifest, err := saved.ReadLocalManifest(rc.dir.VM(r.ID))
	return err == nil && manifest.ID == r.Saved
}

// runsNotKept returns the runs that a sandbox has left behind, and that are not sandboxes yet.
func (rc *recovery) runsNotKept(ctx context.Context, r record.Record) []record.Run {
	return slices.DeleteFunc(slices.Clone(r.LeftBehind), func(run record.Run) bool {
		kept, err := rc.records.Read(ctx, record.RecoveredName(r.Name, run.ID))
		return err == nil && kept.EverStored() && !kept.Recovering
	})
}

// forgetKeptRuns comes before a save. It lets that remove the snapshots which have waited for the
// journals of runs that are sandboxes by now. The next save makes up for a failure.
func (rc *recovery) forgetKeptRuns(ctx context.Context, c *record.Claim) {
	r := c.Record()
	if len(r.LeftBehind) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, rc.opts.Lease/4)
	defer cancel()
	if rest := rc.runsNotKept(ctx, r); len(rest) < len(r.LeftBehind) {
		_ = c.Update(ctx, func(r *record.Record) { r.LeftBehind = rest })
	}
}

// releaseKeptRuns does the same for a paused or stopped sandbox, which may never be saved again.
func (rc *recovery) releaseKeptRuns(ctx context.Context, r record.Record) error {
	c, err := rc.lifecycle.claim(ctx, r, nil)
	if err != nil {
		return err
	}
	rc.forgetKeptRuns(ctx, c)
	return errors.Join(rc.saved.PruneStored(ctx, c), c.Release(ctx, nil))
}

// notifyOfDisksGivenUp says, as a sandbox is removed, what other hosts still have of it.
func (rc *recovery) notifyOfDisksGivenUp(ctx context.Context, c *record.Claim) {
	r := c.Record()
	runs := rc.runsNotKept(ctx, r)
	if r.Run != "" && !rc.dir.HasNewestDisks(r) {
		runs = append(runs, r.NewestRun())
	}
	for _, run := range runs {
		c.Notify("a root disk that only %s has is given up. If that host comes back, it moves "+
			"half-written files of bucket mounts to unpublished/ in its state directory", run.Host())
	}
}

// isSetAside reports whether a directory has the name that setAside gives.
func isSetAside(dir string) bool { return strings.Contains(dir, ".") }

// setAsideLeftDisks frees a sandbox's directory of disks that it has left behind. It needs the
// sandbox's lock.
func (rc *recovery) setAsideLeftDisks(ctx context.Context, r record.Record) error {
	if r.State == record.Removed {
		return nil
	}
	mark, err := rc.markOf(ctx, r.ID)
	if err != nil || !rc.isLeftBehind(r, mark) {
		return err
	}
	return rc.setAside(r, mark)
}

// setAside renames a directory, and has its disks kept in the background.
func (rc *recovery) setAside(r record.Record, mark statedir.Mark) error {
	aside := r.ID + "." + mark.Run
	if err := os.Rename(rc.dir.VM(r.ID), rc.dir.VM(aside)); err != nil {
		return err
	}
	rc.keepLeftDisksLater(aside)
	return nil
}

func (rc *recovery) keepLeftDisksLater(aside string) {
	rc.retry(aside, func(ctx context.Context) error { return rc.keepLeftDisks(ctx, aside) })
}

// keepLeftDisks makes a stopped sandbox of a directory that was set aside.
func (rc *recovery) keepLeftDisks(ctx context.Context, aside string) error {
	mark, err := rc.dir.ReadMark(aside)
	if errors.Is(err, os.ErrNotExist) {
		rc.dir.Remove(aside) // its removal was cut short
		return nil
	} else if err != nil {
		return err
	}
	source, err := rc.records.Read(ctx, mark.Sandbox)
	if err != nil {
		return err
	}
	// A served run has no disk without the snapshot that its sandbox keeps for it.
	if !strings.HasPrefix(aside, source.ID+".") || statedir.IsServed(rc.dir.VM(aside)) && !source.HasLeftBehind(mark.Run) {
		if err := rc.removeHalfRecovered(ctx, mark); err != nil {
			return err
		}
		rc.removeOrphan(ctx, aside, mark.Sandbox)
		return nil
	}
	rc.storeJournal(ctx, source)

	// The new sandbox gets no labels, by which programs would take it for the source.
	first := source.CopyAs(record.RecoveredName(mark.Sandbox, mark.Run))
	first.ID, first.Labels, first.DiskAhead, first.Recovering = mark.Run, nil, false, true
	first.DropLifetimes()
	return rc.registry.withLock(ctx, first.Name, func(ctx context.Context) error {
		r, err := rc.records.Current(ctx, first.Name)
		if err != nil {
			return err
		}
		manifest, err := saved.ReadLocalManifest(rc.dir.VM(aside))
		switch {
		case err == nil && manifest.ID == r.Saved: // an earlier try has stored it
		case r.State != record.Removed && (r.ID != first.ID || !r.Recovering || r.State == model.Removing):
			return errExists(first.Name)
		default:
			if err := rc.storeRecovered(ctx, r, first, source, rc.dir.VM(aside)); err != nil {
				return err
			}
		}
		rc.dir.Remove(aside)
		return nil
	})
}

// removeHalfRecovered removes the sandbox that an earlier try began to make of disks that have
// since been given up. It could never be started.
func (rc *recovery) removeHalfRecovered(ctx context.Context, mark statedir.Mark) error {
	name := record.RecoveredName(mark.Sandbox, mark.Run)
	return rc.registry.withLock(ctx, name, func(ctx context.Context) error {
		r, err := rc.records.Current(ctx, name)
		if err != nil || r.ID != mark.Run || !r.Recovering {
			return err
		}
		return rc.lifecycle.removeStored(ctx, r, removal{reason: "the sandbox whose disk it was to keep has given that up"})
	})
}

// storeRecovered replaces the record before by first, and gives that sandbox the disks in dir
// and a fork of the source's workspace.
func (rc *recovery) storeRecovered(ctx context.Context, before, first, source record.Record, dir string) error {
	c, err := rc.lifecycle.claim(ctx, before, func(r *record.Record) { *r = first })
	if err != nil {
		return err
	}
	defer c.End()
	if err := rc.saved.ForkLeftDisk(ctx, source, first, dir); err != nil {
		return err
	}
	if first.HasWorkspace() {
		if err := rc.workspaces.ForkOrCreate(ctx, source.WorkspaceName(), first.WorkspaceName()); err != nil {
			return err
		}
	}
	rc.mountProvider.RescueSpools(ctx, c, dir)
	manifestID, err := rc.saved.Save(ctx, c, dir, saved.Manifest{})
	if err != nil {
		return err
	}
	c.Notify("it has the root disk that sandbox %s left on host %q before it was started elsewhere, and a private copy of that one's workspace",
		source.Name, rc.opts.HostName)
	return c.Release(ctx, func(r *record.Record) {
		r.Enter(model.Stopped)
		r.SetStored(manifestID)
		r.Recovering = false
	})
}
