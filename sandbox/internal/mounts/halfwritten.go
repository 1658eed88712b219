package mounts

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"wsfs/internal/fuse/bucketfs"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
)

// A file that a guest was writing to a bucket mount when its processes ended is
// incomplete, and must not replace its object. It is stored beside that under another
// name. If it cannot be uploaded, it moves to unpublished/ in the state directory.
// Either way a notice says where it is.

// namedFiles is how many files of one mount get a notice of their own.
const namedFiles = 10

// notifyEach gives a notice for the first few texts. The log has them all.
func (p *Provider) notifyEach(c *record.Claim, texts []string, rest string) {
	for i, text := range texts {
		if i < namedFiles {
			c.Notify("%s", text)
		} else {
			p.volumes.Log().Warn(text, "sandbox", c.Record().Name)
		}
	}
	if len(texts) > namedFiles {
		c.Notify("%d more files are kept %s", len(texts)-namedFiles, rest)
	}
}

func (p *Provider) notifyKept(c *record.Claim, kept []bucketfs.Kept) {
	var texts []string
	for _, file := range kept {
		texts = append(texts, fmt.Sprint(file))
	}
	p.notifyEach(c, texts, "beside their objects, as NAME.partial-* or NAME.conflict-*")
}

// RescueSpools empties the spools in the directory of a VM that has ended.
func (p *Provider) RescueSpools(ctx context.Context, c *record.Claim, dir string) {
	r := c.Record()
	for i, mt := range r.AllMounts() {
		if mt.Source == "" || mt.ReadOnly {
			continue
		}
		kept, err := bucketfs.RescueSpool(ctx, p.bucketOptions(r, i, dir))
		p.notifyKept(c, kept)
		if err != nil {
			p.volumes.Log().Warn("cannot upload half-written files", "sandbox", r.Name, "error", err)
		}
	}
	p.keepUnpublished(c, dir)
}

// keepUnpublished is KeepSpools with notices.
func (p *Provider) keepUnpublished(c *record.Claim, dir string) {
	texts := p.KeepSpools(c.Record().Name, dir)
	for i, text := range texts {
		texts[i] = fmt.Sprintf("on host %q, %s", p.dir.HostName, text)
	}
	p.notifyEach(c, texts, "in the same directory")
}

// KeepSpools moves the files that are left in the spools of a VM's directory to
// unpublished/, and returns a sentence for each.
func (p *Provider) KeepSpools(sandbox, dir string) (texts []string) {
	for i := range record.MaxMounts + 1 { // the workspace has an index too
		spool := filepath.Join(dir, saved.SpoolDir(i))
		if len(bucketfs.Leftovers(spool)) == 0 {
			continue
		}
		kept, err := p.moveToUnpublished(sandbox, spool)
		if err != nil {
			texts = append(texts, fmt.Sprintf("what was written to a bucket mount and not uploaded is lost: %v", err))
		}
		texts = append(texts, bucketfs.Leftovers(kept)...)
	}
	return texts
}

func (p *Provider) moveToUnpublished(sandbox, spool string) (kept string, _ error) {
	kept = filepath.Join(p.volumes.Config().StateDir, "unpublished", sandbox+"-"+record.NewID())
	return kept, p.dir.WithRoom("the directory unpublished", func() error {
		return errors.Join(os.MkdirAll(filepath.Dir(kept), 0o700), os.Rename(spool, kept))
	})
}

// RescuePausedFiles rescues the files that a paused guest had half written. It comes
// before its memory is given up. With force, those that cannot be uploaded stay on
// this host.
func (p *Provider) RescuePausedFiles(ctx context.Context, c *record.Claim, force bool) error {
	r := c.Record()
	if !r.WritesBuckets() {
		return nil
	}
	dir, err := os.MkdirTemp(p.dir.Path, "closing-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }() // or else the next daemon removes it
	manifest, err := p.saved.FetchOf(ctx, r, dir, func(manifest saved.Manifest) ([]string, error) {
		if !manifest.HasMountsOf(r) {
			return nil, saved.ErrMismatch
		}
		return manifest.SpoolFiles(), nil
	})
	if err != nil && (!force || !saved.BeyondRepair(err)) {
		return fmt.Errorf("sandbox %s stays paused, because what it was writing to a bucket cannot be fetched: %w", r.Name, err)
	} else if err != nil {
		c.Notify("files that it was writing to a bucket, if any, are lost: %v", err)
		return nil
	}
	for i, mt := range manifest.Mounts {
		if r.AllMounts()[i].Source != "" {
			err = errors.Join(err, p.rescueSaved(ctx, c, p.bucketOptions(r, i, dir), mt, force))
		}
	}
	if err != nil && !force {
		return fmt.Errorf("sandbox %s stays paused, because what it was writing to a bucket cannot be uploaded; "+
			"`snapd kill %[1]s` or `snapd rm --force %[1]s` leaves that in the daemon's state directory: %w", r.Name, err)
	} else if err != nil {
		c.Notify("%v", err)
		p.keepUnpublished(c, dir)
	}
	return nil
}

func (p *Provider) rescueSaved(ctx context.Context, c *record.Claim, opts bucketfs.Options, state *saved.Mount, force bool) error {
	opts.Notify = func(context.Context, [][]byte) error { return nil }
	conn, err := bucketfs.Resume(ctx, opts, state.FUSE)
	if err != nil && force && len(state.Files) > 0 {
		// Nothing yet says which object each file was for, so KeepSpools would drop them.
		kept, failed := p.moveToUnpublished(c.Record().Name, opts.Dir)
		if failed == nil {
			c.Notify("on host %q, the files that it was writing to %s are in %s", p.dir.HostName, opts.Config.URL, kept)
		}
		return errors.Join(err, failed)
	} else if err != nil {
		return err
	}
	defer conn.Close()
	kept, err := conn.Rescue(ctx)
	p.notifyKept(c, kept)
	return err
}
