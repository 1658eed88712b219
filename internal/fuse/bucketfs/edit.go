package bucketfs

import (
	"context"
	"errors"
	"math"
	"os"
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

// ensureSpoolFile gives a node a spool file, with space for room bytes. For a new one it
// downloads at most the first keep bytes of the object. It then calls ready inside update.
func (e *editor) ensureSpoolFile(ctx context.Context, n *node, keep, room int64, ready func()) error {
	var created *spoolFile
	var key, etag string
	err := e.tryUpdate(func() (err error) {
		if n.spool != nil && (n.parent != nil || n.Unlinked) {
			if err := e.spool.reserve(n.spool, max(n.spool.reserved, room)); err != nil {
				return err
			}
			ready()
			return nil
		}
		keep, etag = min(keep, n.Size), n.ETag
		if keep > 0 && pack.IsNoWait(ctx) {
			return pack.ErrWouldWait
		}
		// A file that was removed here can still be truncated, which needs no object.
		if key, err = e.nodes.keyOf(n); err == nil || n.Unlinked && keep == 0 {
			created, err = e.spool.create(max(keep, room))
		}
		return err
	})
	if err != nil || created == nil {
		return err
	}
	err = e.bucket.download(ctx, key, etag, created.file, keep)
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
		n.Size = keep
		e.spool.attach(n, created)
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
		_ = e.ensureSpoolFile(ctx, n, math.MaxInt64, 0, func() { e.nodes.freeUnused(n) })
	}
}

// edit has apply change a node's spool file, and return its new size. keep and room are as
// for ensureSpoolFile, and written is as for markDirty.
func (e *editor) edit(ctx context.Context, n *node, keep, room int64, written bool, apply func(f *os.File, oldSize int64) (size int64, err error)) error {
	if e.opts.ReadOnly {
		return syscall.EROFS
	}
	var f *spoolFile
	var oldSize int64
	if err := e.ensureSpoolFile(ctx, n, keep, room, func() {
		e.nodes.markDirty(n, written)
		f, oldSize = n.spool, n.Size
	}); err != nil {
		return err
	}
	size, err := apply(f.file, oldSize)
	if err != nil {
		size = oldSize
		_ = f.file.Truncate(oldSize) // a write may have gone part of the way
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
		return e.edit(ctx, n, math.MaxInt64, end, true, func(f *os.File, oldSize int64) (int64, error) {
			_, err := f.WriteAt(data, int64(offset))
			return max(oldSize, end), err
		})
	})
}

// truncate sets the size of a file, unless an earlier process has done so for this request.
// Doing it twice could undo a write, or repeat an upload.
func (e *editor) truncate(ctx context.Context, request uint64, n *node, size uint64, written bool) error {
	if size > maxFileSize {
		return syscall.EFBIG
	}
	if e.doneEarlier(request) {
		return nil
	}
	if err := e.edit(ctx, n, int64(size), int64(size), written, func(f *os.File, _ int64) (int64, error) {
		return int64(size), f.Truncate(int64(size))
	}); err != nil {
		return err
	}
	e.update(func() { e.markDone(request) })
	return nil
}
