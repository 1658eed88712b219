package bucketfs

import (
	"cmp"
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/pack"
	"wsfs/internal/workspace/vfs"
)

// served lists the requests that a bucket mount serves. For any other, the kernel turns
// ENOSYS into EOPNOTSUPP, or does without.
var served = dispatch.Opcodes(
	fusemsg.Lookup, fusemsg.GetAttr, fusemsg.SetAttr, fusemsg.GetXattr, fusemsg.StatFs,
	fusemsg.Symlink, fusemsg.Mknod, fusemsg.Mkdir, fusemsg.Link,
	fusemsg.Unlink, fusemsg.Rmdir, fusemsg.Rename, fusemsg.Rename2,
	fusemsg.Create, fusemsg.Open, fusemsg.Read, fusemsg.Write, fusemsg.Flush, fusemsg.Fsync, fusemsg.Release,
	fusemsg.OpenDir, fusemsg.ReadDir, fusemsg.ReadDirPlus, fusemsg.ReleaseDir,
)

// attrLifetime can be long: a node changes only through its kernel, and the
// changes of others give its name a new node.
const attrLifetime = 24 * time.Hour

// adapter turns go-fuse's raw calls into calls of the Conn.
type adapter struct {
	fuse.RawFileSystem
	*Conn
	contextOf dispatch.ContextFunc
}

// status returns the answer to a request, and reports an unexpected failure.
func (c *Conn) status(err error) fuse.Status {
	status, report := dispatch.Status(dispatch.Bucket, err)
	if !report {
		return status
	}
	if _, reported := errors.AsType[uploadError](err); !reported {
		c.mu.Lock()
		c.report("failure", "a request failed: %v", err)
		c.mu.Unlock()
	}
	return status
}

func (c *Conn) node(id uint64) (*node, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if n := c.nodes[max(id, fuse.FUSE_ROOT_ID)]; n != nil {
		return n, nil
	}
	return nil, syscall.ESTALE
}

// on runs a request's work on the node that the request names.
func (a *adapter) on(h *fuse.InHeader, fn func(context.Context, *node) error) fuse.Status {
	n, err := a.node(h.NodeId)
	if err == nil {
		err = fn(a.contextOf(h), n)
	}
	return a.status(err)
}

// onHandle is on for a request that names a handle of a file, or of a directory.
func (a *adapter) onHandle(header *fuse.InHeader, id uint64, dir bool, fn func(context.Context, *handle) error) fuse.Status {
	return a.on(header, func(ctx context.Context, n *node) error {
		a.mu.Lock()
		h := a.handles[id]
		a.mu.Unlock()
		if h == nil || h.node != n || n.Dir != dir {
			return syscall.EBADF
		}
		return fn(ctx, h)
	})
}

func (c *Conn) fillAttr(out *fuse.Attr, n *node) {
	sec, nsec := uint64(n.Mtime.Sec), n.Mtime.Nsec
	*out = fuse.Attr{
		Ino: n.ID, Size: uint64(n.Size), Blocks: (uint64(n.Size) + 511) / 512, Blksize: blockSize, Mode: syscall.S_IFREG | n.Perm,
		Atime: sec, Mtime: sec, Ctime: sec, Atimensec: nsec, Mtimensec: nsec, Ctimensec: nsec,
		Owner: fuse.Owner{Uid: c.opts.Owner.UID, Gid: c.opts.Owner.GID},
	}
	if n.Dir {
		out.Mode, out.Size, out.Blksize = syscall.S_IFDIR|n.Perm, vfs.BlockSize, vfs.BlockSize
	}
	if n.named() {
		out.Nlink = 1 // for a directory: its subdirectories are not counted
	}
}

// fillEntry hands a node to the kernel, for what is left of the refresh time.
func (c *Conn) fillEntry(out *fuse.EntryOut, n *node) {
	lifetime := c.opts.Refresh - min(time.Since(n.checked), c.opts.Refresh)
	if n.pinned {
		lifetime = attrLifetime
	} else if n.dirty() {
		lifetime = c.opts.Refresh
	}
	n.Lookups++
	c.touch(n)
	n.expires, n.Misnamed, out.NodeId = time.Now().Add(lifetime), false, n.ID
	out.SetEntryTimeout(lifetime)
	out.SetAttrTimeout(attrLifetime)
	c.fillAttr(&out.Attr, n)
}

func (a *adapter) into(out *fuse.EntryOut) func(*node) {
	return func(n *node) { a.fillEntry(out, n) }
}

func (a *adapter) Lookup(_ <-chan struct{}, h *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	return a.on(h, func(ctx context.Context, dir *node) error { return a.lookup(ctx, place{dir, name}, a.into(out)) })
}

func (a *adapter) Forget(id, count uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if n := a.nodes[id]; n != nil {
		n.Lookups -= min(count, n.Lookups)
		a.touch(n)
		a.tidy(n)
	}
}

func (a *adapter) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	return a.on(&in.InHeader, func(_ context.Context, n *node) error {
		a.mu.Lock()
		defer a.mu.Unlock()
		out.SetTimeout(attrLifetime)
		a.fillAttr(&out.Attr, n)
		return nil
	})
}

// SetAttr accepts an owner and an access time, and keeps neither.
func (a *adapter) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, n *node) error {
		if a.opts.ReadOnly {
			return syscall.EROFS
		} else if in.Valid&fuse.FATTR_SIZE != 0 {
			if err := a.resize(ctx, in.Unique, n, in.Size, in.Valid&fuse.FATTR_FH != 0); err != nil {
				return err
			}
		}
		a.mu.Lock()
		defer a.mu.Unlock()
		a.touch(n)
		if perm := in.Mode & 0o777; in.Valid&fuse.FATTR_MODE != 0 && perm != n.Perm {
			n.Perm = perm
			a.keep(n)
		}
		if in.Valid&fuse.FATTR_MTIME != 0 {
			if n.Mtime = now(); in.Valid&fuse.FATTR_MTIME_NOW == 0 {
				n.Mtime = vfs.Time{Sec: int64(in.Mtime), Nsec: min(in.Mtimensec, 999_999_999)}
			}
			if a.keep(n); n.dirty() {
				n.draft.Written = true // touch and tar are done with an empty file
			}
		}
		out.SetTimeout(attrLifetime)
		a.fillAttr(&out.Attr, n)
		return nil
	})
}

// resize uploads at once unless it came through a descriptor, whose close will.
func (c *Conn) resize(ctx context.Context, request uint64, n *node, size uint64, open bool) error {
	if n.Dir {
		return syscall.EISDIR
	} else if pack.IsNoWait(ctx) {
		return pack.ErrWouldWait
	}
	return c.claimed(ctx, exclusive, place{node: n}, func() error {
		if open {
			return c.truncate(ctx, request, n, size, true)
		}
		c.setResizing(n, true)
		defer c.setResizing(n, false)
		if err := c.truncate(ctx, request, n, size, true); err != nil {
			return err
		} else if err := c.publish(ctx, n); err != nil || !c.marked(request) {
			return err
		}
		return c.locked(func() error {
			if n.Misnamed { // by the upload of an earlier process
				return syscall.ESTALE
			}
			return nil
		})
	})
}

func (c *Conn) setResizing(n *node, resizing bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n.Resizing = resizing
	c.touch(n)
}

func (a *adapter) Mknod(_ <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	if in.Mode&syscall.S_IFMT != syscall.S_IFREG {
		return fuse.EPERM
	}
	return a.on(&in.InHeader, func(ctx context.Context, dir *node) error {
		id, err := a.create(ctx, in.Unique, place{dir, name}, in.Mode, syscall.O_EXCL, a.into(out))
		a.release(id)
		return err
	})
}

func (a *adapter) Symlink(<-chan struct{}, *fuse.InHeader, string, string, *fuse.EntryOut) fuse.Status {
	return fuse.EPERM
}

func (a *adapter) Link(<-chan struct{}, *fuse.LinkIn, string, *fuse.EntryOut) fuse.Status {
	return fuse.EPERM
}

func (a *adapter) Mkdir(_ <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, dir *node) error {
		p := place{dir, name}
		if err := a.change(ctx, &intent{Request: in.Unique, Kind: doMkdir, Mode: in.Mode}, p); err != nil {
			return err
		}
		return a.made(ctx, p, a.into(out))
	})
}

func (a *adapter) Unlink(_ <-chan struct{}, h *fuse.InHeader, name string) fuse.Status {
	return a.on(h, func(ctx context.Context, dir *node) error {
		return a.change(ctx, &intent{Request: h.Unique, Kind: doUnlink}, place{dir, name})
	})
}

func (a *adapter) Rmdir(_ <-chan struct{}, h *fuse.InHeader, name string) fuse.Status {
	return a.on(h, func(ctx context.Context, dir *node) error {
		return a.change(ctx, &intent{Request: h.Unique, Kind: doRmdir}, place{dir, name})
	})
}

func (a *adapter) Rename(_ <-chan struct{}, in *fuse.RenameIn, oldName, newName string) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, from *node) error {
		to, err := a.node(in.Newdir)
		if err != nil {
			return err
		} else if in.Flags&^unix.RENAME_NOREPLACE != 0 {
			return syscall.EINVAL
		}
		return a.change(ctx, &intent{Request: in.Unique, Kind: doRename, Flags: in.Flags}, place{from, oldName}, place{to, newName})
	})
}

func (a *adapter) Create(_ <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, dir *node) (err error) {
		out.OpenFlags = fuse.FOPEN_KEEP_CACHE
		out.Fh, err = a.create(ctx, in.Unique, place{dir, name}, in.Mode, in.Flags, a.into(&out.EntryOut))
		return err
	})
}

func (a *adapter) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, n *node) (err error) {
		out.OpenFlags = fuse.FOPEN_KEEP_CACHE
		out.Fh, err = a.open(ctx, in.Unique, n, in.Flags)
		return err
	})
}

func (a *adapter) Read(_ <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	count := 0
	status := a.onHandle(&in.InHeader, in.Fh, false, func(ctx context.Context, h *handle) (err error) {
		count, err = a.read(ctx, h, in.Offset, buf)
		return err
	})
	return fuse.ReadResultData(buf[:count]), status
}

// Writev is given one slice, because the Dispatcher passes each request as one.
func (a *adapter) Writev(_ <-chan struct{}, in *fuse.WriteIn, parts [][]byte) (uint32, fuse.Status) {
	return in.Size, a.onHandle(&in.InHeader, in.Fh, false, func(ctx context.Context, h *handle) error {
		if !h.Write {
			return syscall.EBADF
		} else if len(parts[0]) != int(in.Size) {
			return syscall.EINVAL
		}
		return a.write(ctx, h.node, in.Offset, parts[0])
	})
}

func (a *adapter) Flush(_ <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	if a.opts.ReadOnly {
		return fuse.ENOSYS // which saves a round trip at every later close
	}
	return a.onHandle(&in.InHeader, in.Fh, false, func(ctx context.Context, h *handle) error {
		killed := in.Unused == proto.FlushKilled
		if a.setKilled(h, killed); killed {
			return nil
		}
		return a.flush(ctx, h, false)
	})
}

func (a *adapter) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return a.onHandle(&in.InHeader, in.Fh, false, func(ctx context.Context, h *handle) error { return a.flush(ctx, h, true) })
}

func (a *adapter) Release(_ <-chan struct{}, in *fuse.ReleaseIn) { a.release(in.Fh) }

func (a *adapter) ReleaseDir(in *fuse.ReleaseIn) { a.release(in.Fh) }

func (a *adapter) OpenDir(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	return a.on(&in.InHeader, func(_ context.Context, n *node) (err error) {
		if !n.Dir {
			return syscall.ENOTDIR
		}
		a.mu.Lock()
		defer a.mu.Unlock()
		if h := a.reopened(in.Unique); h != nil {
			out.Fh = h.id
			return nil
		}
		out.Fh, err = a.newHandle(n, handleFacts{Request: in.Unique, Listing: &listing{}})
		return err
	})
}

func (a *adapter) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return a.onHandle(&in.InHeader, in.Fh, true, func(ctx context.Context, h *handle) error { return a.readDir(ctx, h, in.Offset, out, false) })
}

func (a *adapter) ReadDirPlus(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return a.onHandle(&in.InHeader, in.Fh, true, func(ctx context.Context, h *handle) error { return a.readDir(ctx, h, in.Offset, out, true) })
}

// StatFs shows the spool, whose room is what bounds a write.
func (a *adapter) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	a.mu.Lock()
	defer a.mu.Unlock()
	free := uint64(max(a.opts.SpoolLimit-a.spooled, 0) / vfs.BlockSize)
	*out = fuse.StatfsOut{
		Blocks: uint64(a.opts.SpoolLimit / vfs.BlockSize), Bfree: free, Bavail: free,
		Bsize: vfs.BlockSize, Frsize: vfs.BlockSize, NameLen: vfs.MaxName,
	}
	return fuse.OK
}

func (a *adapter) GetXAttr(_ <-chan struct{}, h *fuse.InHeader, name string, dest []byte) (uint32, fuse.Status) {
	switch value := a.opts.Control; {
	case value == "":
		return 0, fuse.ENOSYS // the kernel asks no more
	case name != dispatch.ControlXattr || cmp.Or(h.NodeId, fuse.FUSE_ROOT_ID) != fuse.FUSE_ROOT_ID:
		return 0, fuse.ENOTSUP
	case copy(dest, value) < len(value):
		return uint32(len(value)), fuse.ERANGE
	default:
		return uint32(len(value)), fuse.OK
	}
}
