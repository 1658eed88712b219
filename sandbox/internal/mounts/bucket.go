package mounts

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"wsfs/internal/base/errcode"
	"wsfs/internal/fuse/bucketfs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/s3io"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
)

// bucketMemory bounds the buffers of all a Manager's bucket mounts together.
const bucketMemory = 512 << 20

// bucketMount shows ordinary objects in the guest.
type bucketMount struct {
	relayed
	opts bucketfs.Options
	conn *bucketfs.Conn
}

// bucketConfig gives a mount the daemon's own endpoint and keys, unless it
// names others.
func (p *Provider) bucketConfig(mt record.Mount) objstore.Config {
	cfg := p.volumes.Config().Store.Beside(mt.Source, mt.Endpoint, mt.Profile)
	cfg.Region, cfg.Anonymous = cmp.Or(mt.Region, cfg.Region), mt.Anonymous
	return cfg
}

func (p *Provider) bucketOptions(r record.Record, index int, dir string) bucketfs.Options {
	mt, writable := r.AllMounts()[index], int64(0)
	for _, other := range r.Mounts {
		if !other.ReadOnly {
			writable++
		}
	}
	const noLimit = 1 << 50
	spool := max(cmp.Or(p.workspaces.Quota, noLimit)/max(writable, 1), 1)
	return bucketfs.Options{
		Config: p.bucketConfig(mt), ReadOnly: mt.ReadOnly, Owner: vfs.Owner(r.Account), KeepOwners: r.Account.UID == 0,
		MountPoints: r.MountPointsBeneath(mt.Path),
		Dir:         filepath.Join(dir, saved.SpoolDir(index)), SpoolLimit: spool, Budget: p.buffers, Notes: s3io.NotesIn(p.volumes.Config().StateDir, p.volumes),
		Log: p.volumes.Log().With("sandbox", r.Name, "mount", mt.Path),
	}
}

// CheckBuckets returns why a sandbox's bucket mounts would not work on this host.
// Unless strict is set, it accepts a bucket that cannot be reached. That mount then answers
// with errors, but the sandbox starts and its disk can be read.
func (p *Provider) CheckBuckets(ctx context.Context, r record.Record, strict bool) error {
	own := p.volumes.Config().Store
	for _, mt := range r.Mounts {
		// The endpoints are not compared, since one server has many names.
		if s3io.InsideStore(mt.Source, own) || s3io.InsideStore(own.URL, objstore.Config{URL: mt.Source}) {
			return errcode.Errorf(errcode.Forbidden, "%q holds the store, or lies inside it; mount a prefix beside it", mt.Source)
		}
		if own.LendsLogin(p.bucketConfig(mt)) {
			return errcode.Errorf(errcode.Forbidden, "the mount at %q names the daemon's own profile, whose keys go only to its own endpoint", mt.Path)
		}
		if err := bucketfs.Check(ctx, p.bucketConfig(mt)); err != nil && strict {
			return fmt.Errorf("the mount at %s: %w", mt.Path, err)
		} else if err != nil {
			p.volumes.Log().Warn("a bucket mount will answer with errors", "sandbox", r.Name, "mount", mt.Path, "error", err)
		}
	}
	return nil
}

func (b *bucketMount) attach(ctx context.Context, state *saved.Mount) (err error) {
	b.opts.Notify = b.notifyKernel
	if state == nil {
		b.conn, err = bucketfs.New(ctx, b.opts)
	} else {
		b.conn, err = bucketfs.Resume(ctx, b.opts, state.FUSE)
	}
	if err != nil {
		return err
	}
	return b.serve(ctx, b.conn, state)
}

func (b *bucketMount) adopt(ctx context.Context) (err error) {
	b.opts.Notify = b.notifyKernel
	if b.conn, err = bucketfs.Adopt(ctx, b.opts); err != nil {
		return err
	}
	return b.serve(ctx, b.conn, &saved.Mount{})
}

func (b *bucketMount) catchUp(ctx context.Context) error { return b.conn.Invalidate(ctx) }

func (b *bucketMount) detach(ctx context.Context) (*saved.Mount, error) {
	state, err := b.drain(ctx)
	if err == nil {
		b.conn.UploadLogs(ctx)
		state.FUSE, state.Files, err = b.conn.Save()
	}
	return state, err
}

func (b *bucketMount) finish(ctx context.Context) error {
	// An upload may take longer than a guest may, so only the store bounds these.
	if err := errors.Join(b.relay.Disconnect(ctx), b.conn.Drain(ctx)); err != nil {
		return err
	}
	kept, err := b.conn.Rescue(ctx)
	b.set.provider.notifyKept(b.set.claim, kept)
	return err
}

// InterruptWriters comes before the jobs are ended. The guest's kernel then closes their
// files, which must not pass for finished ones.
func (set *Set) InterruptWriters() {
	for _, mt := range set.mounts {
		if b, ok := mt.(*bucketMount); ok {
			b.conn.Interrupt()
		}
	}
}

// Problems returns what the bucket mounts cannot show or upload.
func (set *Set) Problems() (all []string) {
	for _, mt := range set.mounts {
		if b, ok := mt.(*bucketMount); ok {
			for _, problem := range b.conn.Status().Problems {
				all = append(all, b.at.path+": "+problem)
			}
		}
	}
	return all
}

// Uploading reports whether a bucket mount has files that a job may be waiting for.
func (set *Set) Uploading() bool {
	return slices.ContainsFunc(set.mounts, func(mt mount) bool {
		b, ok := mt.(*bucketMount)
		return ok && b.conn.Status().PendingFiles > 0
	})
}
