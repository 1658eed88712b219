package bucketfs

import (
	"cmp"
	"context"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
)

// opener serves the requests that open, create, resize and release files.
type opener struct {
	*state
	reader   *reader
	editor   *editor
	uploader *uploader
}

func writes(flags uint32) bool { return flags&syscall.O_ACCMODE != syscall.O_RDONLY }

// newHandle returns the record of the handle that a request opens.
func (o *opener) newHandle(request *fuse.InHeader, flags uint32) handleRecord {
	r := handleRecord{Request: request.Unique, Write: writes(flags)}
	if r.Write {
		r.Append, r.Opener = flags&syscall.O_APPEND != 0, request.Pid
		if o.opts.Process != nil {
			r.Opener = o.opts.Process(request.Pid)
		}
	}
	return r
}

// open returns the ID of a new handle, if the node is the current version of its object.
// If it is not, the answer is ESTALE. The kernel then looks the name up again and retries,
// so programs never see that error.
func (o *opener) open(ctx context.Context, request *fuse.InHeader, n *node, flags uint32) (uint64, error) {
	truncates := flags&syscall.O_TRUNC != 0
	switch {
	case n.Dir:
		return 0, syscall.EISDIR
	case n.Link:
		return 0, syscall.ELOOP
	case o.opts.ReadOnly && (writes(flags) || truncates):
		return 0, syscall.EROFS
	case pack.IsNoWait(ctx):
		return 0, pack.ErrWouldWait
	}
	if err := o.uploader.uploadInterrupted(ctx, n); err != nil {
		return 0, err
	}
	id, err := o.openHandle(ctx, n, o.newHandle(request, flags))
	if err != nil || !truncates {
		return id, err
	}
	err = o.withPathLock(ctx, exclusive, place{node: n}, func() error { return o.editor.truncate(ctx, request.Unique, n, 0, attrChange{}, false) })
	if err != nil {
		o.release(id)
	}
	return id, err
}

func (o *opener) openHandle(ctx context.Context, n *node, r handleRecord) (id uint64, err error) {
	o.mu.Lock()
	h := o.handles.openedEarlier(r.Request)
	o.mu.Unlock()
	if h != nil {
		return h.id, nil
	}
	if err := o.checkCurrent(ctx, n, !r.Write); err != nil {
		return 0, err
	}
	o.update(func() {
		if !n.Opened || n.Unseen {
			n.Opened, n.Unseen = true, false
			o.log.nodeChanged(n)
		}
		id, err = o.handles.open(n, r)
	})
	return id, err
}

// checkCurrent asks the bucket whether a node is the current version of its object. For the
// first reader it does so by fetching the first block, so that a small file costs one
// request.
func (o *opener) checkCurrent(ctx context.Context, n *node, forReading bool) error {
	var first *block
	var isNew bool
	o.mu.Lock()
	local, misnamed := n.dirty() || n.Unlinked, n.Misnamed
	if !local && forReading && !n.Opened && n.spool == nil && n.Size > 0 {
		first, isNew = o.reader.needBlock(n, 0)
	}
	o.mu.Unlock()
	if first != nil {
		fetched := isNew && awaitBlocks(ctx, []*block{first}) == nil
		o.opts.Budget.release(first, 0)
		if fetched {
			return nil
		}
	}
	if misnamed {
		return syscall.ESTALE
	}
	if local {
		return nil
	}
	return o.withPathLock(ctx, shared, place{node: n}, func() error { return o.checkETag(ctx, n, forReading) })
}

// checkETag is checkCurrent by a HEAD request. The caller holds a path lock.
func (o *opener) checkETag(ctx context.Context, n *node, forReading bool) error {
	o.mu.Lock()
	key, err := o.nodes.keyOf(n)
	local := n.dirty() || n.Unlinked
	o.mu.Unlock()
	if local {
		return nil
	}
	if err != nil {
		return err
	}
	at := time.Now()
	current, err := o.bucket.stat(ctx, key)
	if err != nil {
		return err
	}
	return o.tryUpdate(func() error {
		switch {
		case current.ETag == n.ETag:
			if at.After(n.checked) {
				n.checked = at
				o.nodes.describe(n, current)
			}
			return nil
		case !forReading && n.watched():
			o.nodes.giveUp(n) // or it might follow its object, and the kernel's one retry fail too
		default:
			o.nodes.markStale(n)
		}
		return objstore.ErrConflict
	})
}

func (o *opener) openDir(request uint64, n *node) (id uint64, err error) {
	if !n.Dir {
		return 0, syscall.ENOTDIR
	}
	o.update(func() {
		if h := o.handles.openedEarlier(request); h != nil {
			id = h.id
		} else {
			id, err = o.handles.open(n, handleRecord{Request: request, Listing: &listing{}})
		}
	})
	return id, err
}

// release closes a handle. In the background it uploads what no close has: pages that were
// written through mmap, what the opener's children wrote after its close, and a file that was
// only created or truncated.
func (o *opener) release(id uint64) {
	o.update(func() {
		if h := o.handles.byID[id]; h != nil {
			o.handles.close(id)
			o.uploader.noteRelease(h)
		}
	})
}

// create makes an empty file and opens it. It calls found with the node, inside update.
func (o *opener) create(ctx context.Context, header *fuse.InHeader, p place, perm, flags uint32, found func(*node)) (id uint64, err error) {
	request, r := header.Unique, o.newHandle(header, flags)
	err = o.withPathLock(ctx, exclusive, p, func() error {
		return o.tryUpdate(func() error {
			if h := o.handles.openedEarlier(request); h != nil {
				id = h.id
				found(h.node)
				return nil
			}
			if o.doneEarlier(request) && p.child() != nil { // by mknod, which keeps no handle
				found(p.child())
				return nil
			}
			n, err := o.addEmptyFile(p, perm, flags)
			if err != nil {
				return err
			}
			found(n)
			o.markDone(request)
			id, err = o.handles.open(n, r)
			return err
		})
	})
	return id, err
}

// addEmptyFile makes the node and the spool file for create. Call it inside update.
func (o *opener) addEmptyFile(p place, perm, flags uint32) (*node, error) {
	if err := cmp.Or(o.nodes.checkChange(p), o.handles.checkRoom(false)); err != nil {
		return nil, err
	}
	if p.child() != nil {
		if flags&syscall.O_EXCL != 0 {
			return nil, syscall.EEXIST
		}
		return nil, syscall.ESTALE // the kernel then finds the file, and opens it
	}
	f, err := o.spool.create(0, 0)
	if err != nil {
		return nil, err
	}
	n, err := o.nodes.add(p, entry{})
	if err != nil {
		o.spool.discard(f)
		return nil, err
	}
	n.Opened = true
	o.spool.attach(n, f)
	o.nodes.markDirty(n, false)
	o.nodes.setCreated(n, attrChange{Perm: &perm, Mtime: new(now())})
	return n, nil
}

// resize serves ftruncate if the file is open, and otherwise truncate. The latter uploads
// the file at once, since no close will follow.
func (o *opener) resize(ctx context.Context, request uint64, n *node, size uint64, change attrChange, open bool) error {
	if n.Dir {
		return syscall.EISDIR
	}
	if n.Link {
		return syscall.EINVAL
	}
	if pack.IsNoWait(ctx) {
		return pack.ErrWouldWait
	}
	return o.withPathLock(ctx, exclusive, place{node: n}, func() error {
		if open {
			return o.editor.truncate(ctx, request, n, size, change, true)
		}
		o.setResizing(n, true)
		defer o.setResizing(n, false)
		if err := o.editor.truncate(ctx, request, n, size, change, true); err != nil {
			return err
		}
		if err := o.uploader.upload(ctx, n, false); err != nil || !o.doneEarlier(request) {
			return err
		}
		o.mu.Lock()
		defer o.mu.Unlock()
		if n.Misnamed || !n.named() && !n.Unlinked { // the upload of an earlier process met a conflict
			return syscall.ESTALE
		}
		return nil
	})
}

func (o *opener) setResizing(n *node, resizing bool) {
	o.update(func() {
		n.Resizing = resizing
		o.log.nodeChanged(n)
	})
}
