package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"wsfs/client"
	"wsfs/internal/storage/volume"
)

// A lost sandbox whose host is gone starts elsewhere on its stored root disk, which is
// older. The start says so, and notes in the record which run it has left behind. If
// that host comes back, it keeps the disk as a new, stopped sandbox.

// maxLeftBehind is how many such runs a record remembers.
const maxLeftBehind = 32

// hostRun is one run of a sandbox, and the daemon that has its disks.
type hostRun struct {
	ID   string `json:"id"`
	Home string `json:"home,omitempty"` // as in a lease
}

func (run hostRun) host() string {
	if _, name, known := strings.Cut(run.Home, "@"); known {
		return fmt.Sprintf("host %q", name)
	}
	return "the host that it ran on"
}

// recoveredName names the sandbox that keeps the disk of a run.
func recoveredName(sandbox, run string) string {
	const maxPrefix = 80 // leaves room for the rest
	return sandbox[:min(len(sandbox), maxPrefix)] + "-recovered-" + run[:min(len(run), 8)]
}

func (r *record) newestRun() hostRun { return hostRun{r.Run, r.RunHome} }

// isLeftBehind reports whether the sandbox has gone on without the disks in its
// directory here. It does not ask the record's list, which older daemons drop.
func (l *localState) isLeftBehind(r record, mark runMark) bool {
	manifest, err := readManifest(l.vmDir(r.ID))
	return mark.run != "" && mark.run != r.Run && (err != nil || manifest.ID != r.Saved)
}

// leaveBehind notes that the sandbox starts without the disks of its newest run, on
// those that were stored at a time. That is zero if none were.
func (r *record) leaveBehind(storedAt time.Time) {
	run, disk := r.newestRun(), "a new root disk, as at its creation at "+r.Created.Format(time.RFC3339)
	if !storedAt.IsZero() {
		disk = fmt.Sprintf("the root disk that was stored at %s, %v ago", storedAt.UTC().Format(time.RFC3339), time.Since(storedAt).Round(time.Second))
	}
	r.addNotices([]notice{{At: time.Now().UTC(), Text: fmt.Sprintf("it started on %s, and on the last commit of its workspace. "+
		"What it wrote later is only on %s; if that comes back with the disk, it keeps it as the sandbox %s",
		disk, run.host(), recoveredName(r.Name, run.ID))}})
	r.LeftBehind = append(slices.Clone(r.LeftBehind[max(0, len(r.LeftBehind)+1-maxLeftBehind):]), run)
}

// noteDisksGivenUp says, as a sandbox is removed, what other hosts still have of it.
func (m *Manager) noteDisksGivenUp(ctx context.Context, c *claim) {
	r := c.record()
	runs := slices.DeleteFunc(slices.Clone(r.LeftBehind), func(run hostRun) bool {
		kept, err := m.fetch(ctx, recoveredName(r.Name, run.ID))
		return err == nil && kept.etag != "" && !kept.Recovering
	})
	if r.Run != "" && !m.local.hasNewestDisks(r) {
		runs = append(runs, r.newestRun())
	}
	for _, run := range runs {
		c.notify("a root disk that only %s has is given up. If that host comes back, it moves "+
			"half-written files of bucket mounts to unpublished/ in its state directory", run.host())
	}
}

// isSetAside reports whether a directory's name is ID.RUN, which setAside gives.
func isSetAside(dir string) bool { return strings.Contains(dir, ".") }

// setAsideLeftDisks frees a sandbox's directory of disks that it has left behind. The
// caller has the sandbox's turn.
func (m *Manager) setAsideLeftDisks(ctx context.Context, r record) error {
	if r.State == removed {
		return nil
	}
	mark, err := m.markOf(ctx, r.ID)
	if err != nil || !m.local.isLeftBehind(r, mark) {
		return err
	}
	return m.setAside(r, mark)
}

// setAside renames a directory, and has its disks kept in the background.
func (m *Manager) setAside(r record, mark runMark) error {
	aside := r.ID + "." + mark.run
	if err := os.Rename(m.local.vmDir(r.ID), m.local.vmDir(aside)); err != nil {
		return err
	}
	m.keepLeftDisksLater(aside)
	return nil
}

func (m *Manager) keepLeftDisksLater(aside string) {
	m.retry(aside, func(ctx context.Context) error { return m.keepLeftDisks(ctx, aside) })
}

// keepLeftDisks makes a stopped sandbox of a directory that was set aside.
func (m *Manager) keepLeftDisks(ctx context.Context, aside string) error {
	dir := m.local.vmDir(aside)
	mark, err := readMark(dir)
	if errors.Is(err, os.ErrNotExist) {
		m.dropFiles(aside) // their removal was cut short
		return nil
	} else if err != nil {
		return err
	}
	source, err := m.fetch(ctx, mark.name)
	if err != nil {
		return err
	} else if !strings.HasPrefix(aside, source.ID+".") {
		m.dropOrphan(ctx, aside, mark.name)
		return nil
	}
	m.storeJournal(ctx, source)
	name := recoveredName(mark.name, mark.run)
	return m.change(ctx, name, func(ctx context.Context) error {
		r, err := m.current(ctx, name)
		if err != nil {
			return err
		}
		switch manifest, err := readManifest(dir); {
		case err == nil && manifest.ID == r.Saved: // an earlier try got this far
		case r.State != removed && (r.ID != mark.run || !r.Recovering):
			return errExists(name)
		default:
			if err := m.storeRecovered(ctx, r, source.recoveredAs(name, mark.run), source, dir); err != nil {
				return err
			}
		}
		m.dropFiles(aside)
		return nil
	})
}

// recoveredAs returns the first record of the sandbox that keeps a run's disks. It has
// a private workspace, and no labels, by which programs would take it for the source.
func (r record) recoveredAs(name, run string) record {
	r = r.copyAs(client.ForkSpec{Name: name})
	r.ID, r.Labels, r.Lifetime, r.DiskAhead, r.Recovering = run, nil, client.Lifetime{}, false, true
	return r
}

func (m *Manager) storeRecovered(ctx context.Context, before, fresh, source record, dir string) error {
	c, err := m.claim(ctx, before, func(r *record) { *r = fresh })
	if err != nil {
		return err
	}
	defer c.end()
	// Without this fork there is only more to upload.
	_ = m.store.Fork(ctx, volume.Spec{Workspace: source.vmWorkspace()}, fresh.vmWorkspace())
	if fresh.hasWorkspace() {
		if err := m.forkOrCreate(ctx, source.mounted(), fresh.mounted()); err != nil {
			return err
		}
	}
	m.rescueSpools(ctx, c, dir)
	saved, err := m.storeFiles(ctx, c, dir, savedVM{}, diskFiles)
	if err != nil {
		return err
	}
	c.notify("it has the root disk that sandbox %s left on host %q before it was started elsewhere, and a private copy of that one's workspace",
		source.Name, m.opts.HostName)
	return c.release(ctx, func(r *record) {
		r.rest(client.Stopped, saved)
		r.Recovering = false
	})
}

// forkOrCreate makes a fork of a workspace, or an empty one if that has been removed.
func (m *Manager) forkOrCreate(ctx context.Context, from, name string) error {
	err := m.store.Fork(ctx, volume.Spec{Workspace: from}, name)
	if errors.Is(err, volume.ErrExists) {
		return nil
	} else if !errors.Is(err, volume.ErrNotFound) {
		return err
	}
	files, err := m.openWritable(ctx, name, volume.Options{Create: true, Purpose: "recovery"})
	if err != nil {
		return err
	}
	return files.Close(ctx)
}
