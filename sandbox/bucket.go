package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/fuse/bucketfs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/s3io"
)

// bucketMemory bounds the buffers of all a Manager's bucket mounts together.
const bucketMemory = 512 << 20

// bucketMount shows ordinary objects in the guest.
type bucketMount struct {
	relayed
	opts bucketfs.Options
	conn *bucketfs.Conn
}

// spoolDir is where, within a VM's directory, a mount keeps half-written files.
func spoolDir(index int) string { return "mount" + strconv.Itoa(index) }

// bucketConfig gives a mount the daemon's own endpoint and keys, unless it
// names others.
func (m *Manager) bucketConfig(mt client.Mount) objstore.Config {
	return m.store.Config().Store.Beside(mt.Source, mt.Endpoint, mt.Profile)
}

func (m *Manager) bucketOptions(r record, index int, dir string) bucketfs.Options {
	mt, writable := r.plan()[index], int64(0)
	for _, other := range r.Mounts {
		if !other.ReadOnly {
			writable++
		}
	}
	const noLimit = 1 << 50
	spool := max(cmp.Or(m.opts.WorkspaceQuota, noLimit)/max(writable, 1), 1)
	return bucketfs.Options{
		Config: m.bucketConfig(mt), ReadOnly: mt.ReadOnly, Owner: r.Account.owner(), MountPoints: r.mountPoints(mt.Path),
		Dir: filepath.Join(dir, spoolDir(index)), SpoolLimit: spool, Budget: m.buffers,
		Log: m.log.With("sandbox", r.Name, "mount", mt.Path),
	}
}

// checkBuckets returns why a sandbox's bucket mounts would not work on this host.
// Unless strict, one that cannot be reached only answers with errors, so that a
// bucket which is gone does not lock a sandbox's disk away.
func (m *Manager) checkBuckets(ctx context.Context, r record, strict bool) error {
	own := m.store.Config().Store
	for _, mt := range r.Mounts {
		// Whatever the endpoint, since one server has many names.
		if s3io.InsideStore(mt.Source, own) || s3io.InsideStore(own.URL, objstore.Config{URL: mt.Source}) {
			return errcode.Errorf(errcode.Forbidden, "%q holds the store, or lies inside it; mount a prefix beside it", mt.Source)
		}
		if err := bucketfs.Check(ctx, m.bucketConfig(mt)); err != nil && strict {
			return fmt.Errorf("the mount at %s: %w", mt.Path, err)
		} else if err != nil {
			m.log.Warn("a bucket mount will answer with errors", "sandbox", r.Name, "mount", mt.Path, "error", err)
		}
	}
	return nil
}

func (b *bucketMount) attach(ctx context.Context, saved *savedMount) (err error) {
	if b.opts.Notify = b.notify; saved == nil {
		b.conn, err = bucketfs.New(ctx, b.opts)
	} else {
		b.conn, err = bucketfs.Resume(ctx, b.opts, saved.FUSE)
	}
	if err != nil {
		return err
	}
	return b.serve(ctx, b.conn, saved)
}

func (b *bucketMount) adopt(ctx context.Context) (err error) {
	b.opts.Notify = b.notify
	if b.conn, err = bucketfs.Adopt(ctx, b.opts); err != nil {
		return err
	}
	return b.serve(ctx, b.conn, &savedMount{})
}

func (b *bucketMount) catchUp(ctx context.Context) error { return b.conn.Invalidate(ctx) }

func (b *bucketMount) detach(ctx context.Context) (*savedMount, error) {
	saved, err := b.drain(ctx)
	if err == nil {
		saved.FUSE, saved.Files, err = b.conn.Save()
	}
	return saved, err
}

func (b *bucketMount) finish(ctx context.Context) error {
	// An upload may take longer than a guest may, so only the store bounds these.
	if err := errors.Join(b.relay.Disconnect(ctx), b.conn.Drain(ctx)); err != nil {
		return err
	}
	kept, err := b.conn.Rescue(ctx)
	notifyKept(b.v.claim, kept)
	return err
}

// interruptWriters comes before the jobs are ended. The guest's kernel then closes their
// files, which must not pass for finished ones.
func (v *vm) interruptWriters() {
	for _, mt := range v.mounts {
		if b, ok := mt.(*bucketMount); ok {
			b.conn.Interrupt()
		}
	}
}

// problems returns what the bucket mounts cannot show or upload, and a full disk.
func (v *vm) problems() (all []string) {
	if full := v.m.diskProblem(); full != "" {
		all = append(all, full)
	}
	for _, mt := range v.mounts {
		if b, ok := mt.(*bucketMount); ok {
			for _, problem := range b.conn.Status().Problems {
				all = append(all, b.at.path+": "+problem)
			}
		}
	}
	return all
}

// uploading reports whether a bucket mount has files that a job may be waiting for.
func (v *vm) uploading() bool {
	return slices.ContainsFunc(v.mounts, func(mt mount) bool {
		b, ok := mt.(*bucketMount)
		return ok && b.conn.Status().PendingFiles > 0
	})
}
