package bucketfs

import (
	"context"
	"errors"
	"io"
	"math"
	"syscall"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
)

const (
	maxFileSize = 5 << 40 // S3's limit
	// maxPreserved is the largest open file that is downloaded before it loses its name.
	maxPreserved = 256 << 20
	// mtimeGrain is the resolution of the time that a write sets. It is as fine as a
	// disk's, and spares a run of small writes one step of the recovery log each.
	mtimeGrain = time.Millisecond
)

// editor changes the content of files, in their spool files. Except for write, its methods
// expect the caller to hold an exclusive path lock on the file.
type editor struct{ *state }

// span says what a change needs of a spool file.
type span struct {
	from int64 // the first byte that changes
	keep int64 // the bytes from here on are dropped
	room int64 // the size that the file may reach
}

// everything is the span that has all of a file on the local disk.
var everything = span{keep: math.MaxInt64}

// ensureSpoolFile gives a node a spool file that suits a change, and then calls ready inside
// update. It downloads the bytes that stay, unless the change only adds to a large object.
func (e *editor) ensureSpoolFile(ctx context.Context, n *node, s span, ready func()) error {
	var old, created *spoolFile
	var key, etag string
	var fetch int64
	err := e.tryUpdate(func() (err error) {
		if old = n.spool; old != nil && (n.parent != nil || n.Unlinked) && s.from >= old.Base {
			if err := e.spool.reserve(old, max(old.Base+old.reserved, s.room)); err != nil {
				return err
			}
			ready()
			return nil
		}
		s.keep, etag = min(s.keep, n.Size), n.ETag
		var base int64
		if old == nil && s.from >= n.Size && n.Size >= minCopied && !e.bucket.noCopies.Load() {
			base = n.Size
		} else {
			fetch = min(s.keep, n.remoteSize())
		}
		if fetch > 0 && pack.IsNoWait(ctx) {
			return pack.ErrWouldWait
		}
		// A file that was removed here can still be truncated, which needs no object.
		if key, err = e.nodes.keyOf(n); err == nil || n.Unlinked && s.keep == 0 {
			created, err = e.spool.create(base, max(s.keep, s.room))
		}
		return err
	})
	if err != nil || created == nil {
		return err
	}
	if old != nil && len(old.Unconfirmed) > 0 && fetch > 0 {
		_, err = e.stat(ctx, n, key)
		etag = n.ETag
	}
	if err == nil {
		err = e.bucket.download(ctx, key, etag, created.file, fetch)
	}
	if err == nil && old != nil && s.keep > fetch {
		_, err = io.Copy(io.NewOffsetWriter(created.file, fetch), io.NewSectionReader(old.file, 0, s.keep-fetch))
	}
	return e.tryUpdate(func() error {
		if err == nil && n.parent == nil && !n.Unlinked {
			err = syscall.ESTALE
		}
		if err != nil {
			e.spool.discard(created)
			if errors.Is(err, objstore.ErrConflict) {
				e.nodes.markStale(n)
			}
			return err
		}
		created.Stored = n.Size
		if old != nil && n.spool == old {
			created.Stored, created.pendingUpload = old.Stored, old.pendingUpload
			e.reports.solved(old.File)
			e.spool.detach(n)
		}
		n.Size = s.keep
		e.spool.attach(n, created)
		if created.Dirty {
			e.nodes.writeURLFile(n)
		}
		ready()
		return nil
	})
}

// preserve downloads an open file that is about to lose its name, so that programs can go
// on using it. If that fails, they get ESTALE.
func (e *editor) preserve(ctx context.Context, n *node) {
	e.mu.Lock()
	wanted := n.handles > 0 && n.Size <= maxPreserved
	e.mu.Unlock()
	if wanted {
		_ = e.ensureSpoolFile(ctx, n, everything, func() { e.nodes.freeUnused(n) })
	}
}

// edit has apply change a node's spool file, and return the file's new size. written is as
// for markDirty.
func (e *editor) edit(ctx context.Context, n *node, s span, written bool, apply func(f *spoolFile, oldSize int64) (size int64, err error)) error {
	if e.opts.ReadOnly {
		return syscall.EROFS
	}
	if err := e.tryUpdate(func() error { return e.nodes.checkWritable(n) }); err != nil {
		return err
	}
	var f *spoolFile
	var oldSize int64
	if err := e.ensureSpoolFile(ctx, n, s, func() {
		e.nodes.markDirty(n, written)
		e.nodes.markChanged(n, s.from)
		f, oldSize = n.spool, n.Size
	}); err != nil {
		return err
	}
	size, err := apply(f, oldSize)
	if err != nil {
		size = oldSize
		_ = f.file.Truncate(oldSize - f.Base) // a write may have gone part of the way
	}
	e.update(func() {
		if n.spool != f {
			return
		}
		n.Size = size // not logged: a successor takes it from the file
		if age := time.Since(time.Unix(n.Mtime.Sec, int64(n.Mtime.Nsec))); age < 0 || age >= mtimeGrain {
			n.Mtime = now()
			e.log.nodeChanged(n)
		}
		_ = e.spool.reserve(f, size) // cannot fail, since it is no more than before
		e.nodes.freeUnused(n)
	})
	return err
}

// write takes the path lock itself.
func (e *editor) write(ctx context.Context, n *node, offset uint64, data []byte) error {
	if offset > maxFileSize-uint64(len(data)) {
		return syscall.EFBIG
	}
	if len(data) == 0 {
		return nil
	}
	end := int64(offset) + int64(len(data))
	return e.withPathLock(ctx, exclusive, place{node: n}, func() error {
		return e.edit(ctx, n, span{int64(offset), math.MaxInt64, end}, true, func(f *spoolFile, oldSize int64) (int64, error) {
			_, err := f.file.WriteAt(data, int64(offset)-f.Base)
			return max(oldSize, end), err
		})
	})
}

// truncate sets the size of a file and changes its attributes, unless an earlier process has
// done so for this request. Doing it twice could undo a write, or repeat an upload.
func (e *editor) truncate(ctx context.Context, request uint64, n *node, size uint64, change attrChange, written bool) error {
	if size > maxFileSize {
		return syscall.EFBIG
	}
	if e.doneEarlier(request) {
		return nil
	}
	if err := e.edit(ctx, n, span{int64(size), int64(size), int64(size)}, written, func(f *spoolFile, _ int64) (int64, error) {
		return int64(size), f.file.Truncate(int64(size) - f.Base)
	}); err != nil {
		return err
	}
	e.update(func() {
		e.nodes.setAttrs(n, change)
		e.markDone(request)
	})
	return nil
}
