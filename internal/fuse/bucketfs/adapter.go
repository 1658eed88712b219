package bucketfs

import (
	"cmp"
	"context"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/guest/proto"
	"wsfs/internal/workspace/vfs"
)

// served lists the requests that a bucket mount serves. For any other, the kernel turns
// ENOSYS into EOPNOTSUPP, or does without.
var served = dispatch.Opcodes(
	fusemsg.Lookup, fusemsg.GetAttr, fusemsg.SetAttr, fusemsg.GetXattr, fusemsg.StatFs,
	fusemsg.Symlink, fusemsg.Readlink, fusemsg.Mknod, fusemsg.Mkdir, fusemsg.Link,
	fusemsg.Unlink, fusemsg.Rmdir, fusemsg.Rename, fusemsg.Rename2,
	fusemsg.Create, fusemsg.Open, fusemsg.Read, fusemsg.Write, fusemsg.Flush, fusemsg.Fsync, fusemsg.Release,
	fusemsg.OpenDir, fusemsg.ReadDir, fusemsg.ReadDirPlus, fusemsg.ReleaseDir,
)

// adapter turns go-fuse's raw calls into calls of the workers.
type adapter struct {
	fuse.RawFileSystem
	*Conn
	contextOf dispatch.ContextFunc
}

func (a *adapter) node(id uint64) (*node, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if n := a.nodes.byID[max(id, fuse.FUSE_ROOT_ID)]; n != nil {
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
	return a.fuseStatus(err)
}

// inDir is on for a request that makes a name in the directory that it names.
func (a *adapter) inDir(h *fuse.InHeader, fn func(context.Context, *node) error) fuse.Status {
	return a.on(h, func(ctx context.Context, dir *node) error {
		if err := a.changer.uncover(ctx, dir); err != nil {
			return err
		}
		return fn(ctx, dir)
	})
}

// onHandle is on for a request that names a handle of a file, or of a directory.
func (a *adapter) onHandle(header *fuse.InHeader, id uint64, dir bool, fn func(context.Context, *handle) error) fuse.Status {
	return a.on(header, func(ctx context.Context, n *node) error {
		a.mu.Lock()
		h := a.handles.byID[id]
		a.mu.Unlock()
		if h == nil || h.node != n || n.Dir != dir {
			return syscall.EBADF
		}
		return fn(ctx, h)
	})
}

// into returns a function that hands a node to the kernel in a reply.
func (a *adapter) into(out *fuse.EntryOut) func(*node) {
	return func(n *node) { a.nodes.fillEntry(out, n) }
}

func (a *adapter) Lookup(_ <-chan struct{}, h *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	return a.on(h, func(ctx context.Context, dir *node) error {
		p := place{dir, name}
		return a.resolver.lookup(ctx, p, func(n *node) {
			a.nodes.fillEntry(out, n)
			a.resolver.lookAhead(p)
		})
	})
}

func (a *adapter) Forget(id, count uint64) {
	a.update(func() { a.nodes.forget(id, count) })
}

func (a *adapter) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, n *node) error {
		return a.describe(n, out, a.resolver.renew(ctx, n))
	})
}

// describe fills in the reply to a request that has ended with err.
func (a *adapter) describe(n *node, out *fuse.AttrOut, err error) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err == nil {
		a.nodes.fillAttrOut(out, n)
	}
	return err
}

func (a *adapter) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, n *node) error {
		switch {
		case a.opts.ReadOnly:
			return syscall.EROFS
		case in.Valid&fuse.FATTR_SIZE != 0:
			return a.describe(n, out, a.opener.resize(ctx, in.Unique, n, in.Size, changeOf(in), in.Valid&fuse.FATTR_FH != 0))
		}
		return a.describe(n, out, a.changer.setAttrs(ctx, in.Unique, n, changeOf(in)))
	})
}

func (a *adapter) Mknod(_ <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	if in.Mode&syscall.S_IFMT != syscall.S_IFREG {
		return fuse.EPERM
	}
	return a.inDir(&in.InHeader, func(ctx context.Context, dir *node) error {
		id, err := a.opener.create(ctx, &in.InHeader, place{dir, name}, in.Mode, syscall.O_EXCL, a.into(out))
		a.opener.release(id)
		return err
	})
}

func (a *adapter) Symlink(_ <-chan struct{}, h *fuse.InHeader, target, name string, out *fuse.EntryOut) fuse.Status {
	if target == "" || len(target) > vfs.MaxTarget {
		return fuse.EINVAL
	}
	return a.make(h, &intent{Kind: doSymlink, Target: []byte(target)}, name, 0o777, out)
}

func (a *adapter) Readlink(_ <-chan struct{}, h *fuse.InHeader) (target []byte, status fuse.Status) {
	status = a.on(h, func(ctx context.Context, n *node) (err error) {
		target, err = a.reader.readLink(ctx, n)
		return err
	})
	return target, status
}

func (a *adapter) Link(<-chan struct{}, *fuse.LinkIn, string, *fuse.EntryOut) fuse.Status {
	return fuse.EPERM
}

func (a *adapter) Mkdir(_ <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	return a.make(&in.InHeader, &intent{Kind: doMkdir}, name, in.Mode, out)
}

// make serves a request for a new directory or symlink.
func (a *adapter) make(h *fuse.InHeader, in *intent, name string, perm uint32, out *fuse.EntryOut) fuse.Status {
	in.Request, in.Attrs = h.Unique, attrChange{Perm: &perm, Mtime: new(now())}
	return a.inDir(h, func(ctx context.Context, dir *node) error {
		p := place{dir, name}
		if err := a.changer.change(ctx, in, p); err != nil {
			return err
		}
		return a.resolver.lookupCreated(ctx, p, a.into(out))
	})
}

func (a *adapter) Unlink(_ <-chan struct{}, h *fuse.InHeader, name string) fuse.Status {
	return a.on(h, func(ctx context.Context, dir *node) error {
		return a.changer.change(ctx, &intent{Request: h.Unique, Kind: doUnlink}, place{dir, name})
	})
}

func (a *adapter) Rmdir(_ <-chan struct{}, h *fuse.InHeader, name string) fuse.Status {
	return a.on(h, func(ctx context.Context, dir *node) error {
		return a.changer.change(ctx, &intent{Request: h.Unique, Kind: doRmdir}, place{dir, name})
	})
}

func (a *adapter) Rename(_ <-chan struct{}, in *fuse.RenameIn, oldName, newName string) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, from *node) error {
		to, err := a.node(in.Newdir)
		if err != nil {
			return err
		}
		if in.Flags&^unix.RENAME_NOREPLACE != 0 {
			return syscall.EINVAL
		}
		if err := a.changer.uncover(ctx, to); err != nil {
			return err
		}
		return a.changer.change(ctx, &intent{Request: in.Unique, Kind: doRename, Flags: in.Flags}, place{from, oldName}, place{to, newName})
	})
}

func (a *adapter) Create(_ <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	return a.inDir(&in.InHeader, func(ctx context.Context, dir *node) (err error) {
		out.OpenFlags = fuse.FOPEN_KEEP_CACHE
		out.Fh, err = a.opener.create(ctx, &in.InHeader, place{dir, name}, in.Mode, in.Flags, a.into(&out.EntryOut))
		return err
	})
}

func (a *adapter) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, n *node) (err error) {
		out.OpenFlags = fuse.FOPEN_KEEP_CACHE
		out.Fh, err = a.opener.open(ctx, &in.InHeader, n, in.Flags)
		return err
	})
}

func (a *adapter) Read(_ <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	count := 0
	status := a.onHandle(&in.InHeader, in.Fh, false, func(ctx context.Context, h *handle) (err error) {
		count, err = a.reader.read(ctx, h, in.Offset, buf)
		return err
	})
	return fuse.ReadResultData(buf[:count]), status
}

// Writev is given one slice, because the Dispatcher passes each request as one.
func (a *adapter) Writev(_ <-chan struct{}, in *fuse.WriteIn, parts [][]byte) (uint32, fuse.Status) {
	return in.Size, a.onHandle(&in.InHeader, in.Fh, false, func(ctx context.Context, h *handle) error {
		if !h.Write {
			return syscall.EBADF
		}
		if len(parts[0]) != int(in.Size) {
			return syscall.EINVAL
		}
		err := a.editor.write(ctx, h.node, in.Offset, parts[0])
		if err == nil && h.Append {
			a.uploader.noteAppend(h.node)
		}
		return err
	})
}

func (a *adapter) Flush(_ <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	if a.opts.ReadOnly {
		return fuse.ENOSYS // the kernel then stops sending FLUSH, which saves a round trip
	}
	return a.onHandle(&in.InHeader, in.Fh, false, func(ctx context.Context, h *handle) error {
		killed, closer := in.Unused == proto.FlushKilled, in.Padding // from a guest's agent
		if a.opts.Process != nil && h.Write {
			closer = a.opts.Process(in.Pid)
		}
		a.update(func() { a.handles.setKilled(h, killed, closer) })
		if killed {
			return nil
		}
		return a.uploader.flush(ctx, h, false, closer)
	})
}

func (a *adapter) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return a.onHandle(&in.InHeader, in.Fh, false, func(ctx context.Context, h *handle) error { return a.uploader.flush(ctx, h, true, 0) })
}

func (a *adapter) Release(_ <-chan struct{}, in *fuse.ReleaseIn) { a.opener.release(in.Fh) }

func (a *adapter) ReleaseDir(in *fuse.ReleaseIn) { a.opener.release(in.Fh) }

func (a *adapter) OpenDir(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	return a.on(&in.InHeader, func(_ context.Context, n *node) (err error) {
		out.Fh, err = a.opener.openDir(in.Unique, n)
		return err
	})
}

func (a *adapter) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return a.onHandle(&in.InHeader, in.Fh, true, func(ctx context.Context, h *handle) error { return a.lister.readDir(ctx, h, in.Offset, out, false) })
}

func (a *adapter) ReadDirPlus(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return a.onHandle(&in.InHeader, in.Fh, true, func(ctx context.Context, h *handle) error { return a.lister.readDir(ctx, h, in.Offset, out, true) })
}

// StatFs shows the size and the free space of the spool, since that is what bounds a
// write.
func (a *adapter) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	a.mu.Lock()
	defer a.mu.Unlock()
	free := uint64(max(a.opts.SpoolLimit-a.spool.used, 0) / vfs.BlockSize)
	*out = fuse.StatfsOut{
		Blocks: uint64(a.opts.SpoolLimit / vfs.BlockSize), Bfree: free, Bavail: free,
		Bsize: vfs.BlockSize, Frsize: vfs.BlockSize, NameLen: vfs.MaxName,
	}
	return fuse.OK
}

func (a *adapter) GetXAttr(_ <-chan struct{}, h *fuse.InHeader, name string, dest []byte) (uint32, fuse.Status) {
	switch value := a.opts.Control; {
	case value == "":
		return 0, fuse.ENOSYS // the kernel then stops asking
	case name != dispatch.ControlXattr || cmp.Or(h.NodeId, fuse.FUSE_ROOT_ID) != fuse.FUSE_ROOT_ID:
		return 0, fuse.ENOTSUP
	case copy(dest, value) < len(value):
		return uint32(len(value)), fuse.ERANGE
	default:
		return uint32(len(value)), fuse.OK
	}
}
