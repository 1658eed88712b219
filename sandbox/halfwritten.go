package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"wsfs/internal/fuse/bucketfs"
)

// A file that a guest was writing to a bucket mount when its processes ended is
// incomplete, and must not replace its object. It is stored beside that under another
// name. If it cannot be uploaded, it moves to unpublished/ in the state directory.
// Either way a notice says where it is.

// namedFiles is how many files of one mount get a notice of their own.
const namedFiles = 10

// notifyEach gives a notice for the first few texts. The log has them all.
func notifyEach[T any](c *claim, texts []T, rest string) {
	for i, text := range texts {
		if i < namedFiles {
			c.notify("%v", text)
		} else {
			c.m.log.Warn(fmt.Sprint(text), "sandbox", c.record().Name)
		}
	}
	if len(texts) > namedFiles {
		c.notify("%d more files are kept %s", len(texts)-namedFiles, rest)
	}
}

func notifyKept(c *claim, kept []bucketfs.Kept) {
	notifyEach(c, kept, "beside their objects, as NAME.partial-* or NAME.conflict-*")
}

// rescueSpools empties the spools in the directory of a VM that has ended.
func (m *Manager) rescueSpools(ctx context.Context, c *claim, dir string) {
	r := c.record()
	for i, mt := range r.plan() {
		if mt.Source == "" || mt.ReadOnly {
			continue
		}
		kept, err := bucketfs.RescueSpool(ctx, m.bucketOptions(r, i, dir))
		if notifyKept(c, kept); err != nil {
			m.log.Warn("cannot upload half-written files", "sandbox", r.Name, "error", err)
		}
	}
	m.keepUnpublished(c, dir)
}

// keepUnpublished is keepSpools with notices.
func (m *Manager) keepUnpublished(c *claim, dir string) {
	texts := m.keepSpools(c.record().Name, dir)
	for i, text := range texts {
		texts[i] = fmt.Sprintf("on host %q, %s", m.opts.HostName, text)
	}
	notifyEach(c, texts, "in the same directory")
}

// keepSpools moves the files that are left in the spools of a VM's directory to
// unpublished/, and returns a sentence for each.
func (m *Manager) keepSpools(sandbox, dir string) (texts []string) {
	for i := range maxMounts + 1 { // the workspace has an index too
		spool := filepath.Join(dir, spoolDir(i))
		if len(bucketfs.Leftovers(spool)) == 0 {
			continue
		}
		kept, err := m.moveToUnpublished(sandbox, spool)
		if err != nil {
			texts = append(texts, fmt.Sprintf("what was written to a bucket mount and not uploaded is lost: %v", err))
		}
		texts = append(texts, bucketfs.Leftovers(kept)...)
	}
	return texts
}

func (m *Manager) moveToUnpublished(sandbox, spool string) (kept string, _ error) {
	kept = filepath.Join(m.store.Config().StateDir, "unpublished", sandbox+"-"+newID())
	return kept, m.withRoom("the directory unpublished", func() error {
		return errors.Join(os.MkdirAll(filepath.Dir(kept), 0o700), os.Rename(spool, kept))
	})
}

// closeSavedFiles rescues the files that a paused guest had half written. It comes
// before its memory is given up. With force, those that cannot be uploaded stay on
// this host.
func (m *Manager) closeSavedFiles(ctx context.Context, c *claim, force bool) error {
	r := c.record()
	if !r.writesBuckets() {
		return nil
	}
	dir, err := os.MkdirTemp(m.local.dir, "closing-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }() // or else the next sweep will
	saved, err := m.fetchFiles(ctx, r.vmWorkspace(), dir, func(saved savedVM) ([]string, error) {
		if len(saved.Mounts) != len(r.plan()) || slices.Contains(saved.Mounts, nil) {
			return nil, errNotItsVM
		}
		return saved.spools(), nil
	})
	if err != nil && (!force || !beyondRepair(err)) {
		return fmt.Errorf("sandbox %s stays paused, because what it was writing to a bucket cannot be fetched: %w", r.Name, err)
	} else if err != nil {
		c.notify("files that it was writing to a bucket, if any, are lost: %v", err)
		return nil
	}
	for i, mt := range saved.Mounts {
		if r.plan()[i].Source != "" {
			err = errors.Join(err, m.rescueSaved(ctx, c, m.bucketOptions(r, i, dir), mt, force))
		}
	}
	if err != nil && !force {
		return fmt.Errorf("sandbox %s stays paused, because what it was writing to a bucket cannot be uploaded; "+
			"`snapd kill %[1]s` or `snapd rm --force %[1]s` leaves that in the daemon's state directory: %w", r.Name, err)
	} else if err != nil {
		c.notify("%v", err)
		m.keepUnpublished(c, dir)
	}
	return nil
}

func (m *Manager) rescueSaved(ctx context.Context, c *claim, opts bucketfs.Options, saved *savedMount, force bool) error {
	opts.Notify = func(context.Context, [][]byte) error { return nil }
	conn, err := bucketfs.Resume(ctx, opts, saved.FUSE)
	if err != nil && force && len(saved.Files) > 0 {
		// Nothing yet says which object each file was for, so keepSpools would drop them.
		kept, failed := m.moveToUnpublished(c.record().Name, opts.Dir)
		if failed == nil {
			c.notify("on host %q, the files that it was writing to %s are in %s", m.opts.HostName, opts.Config.URL, kept)
		}
		return errors.Join(err, failed)
	} else if err != nil {
		return err
	}
	defer conn.Close()
	kept, err := conn.Rescue(ctx)
	notifyKept(c, kept)
	return err
}
