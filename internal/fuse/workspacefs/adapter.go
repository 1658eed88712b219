package workspacefs

import (
	"context"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// served lists the requests that a workspace serves. The kernel remembers ENOSYS for any
// other, and does without it. Leaving out OPEN, OPENDIR and FLUSH is what makes open files
// stateless, and leaving out the lock requests keeps locks in the kernel.
var served = dispatch.Opcodes(
	fusemsg.Lookup, fusemsg.GetAttr, fusemsg.SetAttr, fusemsg.Readlink, fusemsg.StatFs,
	fusemsg.Symlink, fusemsg.Mknod, fusemsg.Mkdir, fusemsg.Tmpfile, fusemsg.Link,
	fusemsg.Unlink, fusemsg.Rmdir, fusemsg.Rename, fusemsg.Rename2,
	fusemsg.Read, fusemsg.Write, fusemsg.Fsync, fusemsg.Release,
	fusemsg.Fallocate, fusemsg.Lseek, fusemsg.CopyFileRange,
	fusemsg.SetXattr, fusemsg.GetXattr, fusemsg.ListXattr, fusemsg.RemoveXattr,
	fusemsg.ReadDir, fusemsg.ReadDirPlus, fusemsg.FsyncDir,
)

// cacheSeconds is how long the kernel may cache names and attributes. It can be long,
// because we invalidate whatever changes from outside the mount.
const cacheSeconds = 365 * 24 * 60 * 60

// adapter turns go-fuse's raw calls into calls of the filesystem. The Dispatcher reaches it
// through go-fuse, which calls the method that is named after the request.
type adapter struct {
	fuse.RawFileSystem
	*Conn
	fs        *vfs.FS // Conn.fs with Options.Rules applied; it shadows that field
	contextOf dispatch.ContextFunc
}

// on runs a request's work on the inode that the request names.
func (a *adapter) on(h *fuse.InHeader, fn func(ctx context.Context, ino uint64) error) fuse.Status {
	ino, _, err := a.nodes.resolve(h.NodeId)
	if err == nil {
		err = fn(a.contextOf(h), ino)
	}
	return a.status(ino, err)
}

func (a *adapter) fillAttr(out *fuse.Attr, id uint64, n *vfs.Inode) {
	owner := a.owners.Load().Swap(n.Owner)
	*out = fuse.Attr{
		Ino: shownIno(id), Size: n.Size, Blocks: uint64(n.Allocated()+511) / 512, Blksize: volume.ChunkSize,
		Atime: uint64(n.Atime.Sec), Mtime: uint64(n.Mtime.Sec), Ctime: uint64(n.Ctime.Sec),
		Atimensec: n.Atime.Nsec, Mtimensec: n.Mtime.Nsec, Ctimensec: n.Ctime.Nsec,
		Mode: n.Mode, Nlink: n.Nlink, Owner: fuse.Owner{Uid: owner.UID, Gid: owner.GID}, Rdev: n.Rdev,
	}
	if n.IsDir() {
		out.Size, out.Blksize = vfs.BlockSize, vfs.BlockSize
	}
}

// fillEntry describes an inode in a reply, and counts that as a lookup by the kernel.
func (a *adapter) fillEntry(out *fuse.EntryOut, n *vfs.Inode) {
	// In this order, whoever unsettles the connection finds every node that the kernel may cache.
	out.NodeId = a.nodes.remember(n.Ino)
	out.EntryValid = a.cacheTime()
	out.AttrValid = out.EntryValid
	a.fillAttr(&out.Attr, out.NodeId, n)
}

func (a *adapter) fillAttrOut(out *fuse.AttrOut, id uint64, n *vfs.Inode) {
	out.AttrValid = a.cacheTime()
	a.fillAttr(&out.Attr, max(id, vfs.RootIno), n)
}

func (a *adapter) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, ino uint64) error {
		n, err := a.fs.Stat(ctx, ino)
		a.fillAttrOut(out, in.NodeId, &n)
		return err
	})
}

var attrFields = [...]struct {
	valid uint32
	field vfs.Field
}{
	{fuse.FATTR_MODE, vfs.SetPerm}, {fuse.FATTR_UID, vfs.SetUID}, {fuse.FATTR_GID, vfs.SetGID}, {fuse.FATTR_SIZE, vfs.SetSize},
	{fuse.FATTR_ATIME, vfs.SetAtime}, {fuse.FATTR_ATIME_NOW, vfs.SetAtimeNow},
	{fuse.FATTR_MTIME, vfs.SetMtime}, {fuse.FATTR_MTIME_NOW, vfs.SetMtimeNow}, {fuse.FATTR_KILL_SUIDGID, vfs.DropSetID},
}

func (a *adapter) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	var fields vfs.Field
	for _, f := range attrFields {
		if in.Valid&f.valid != 0 {
			fields |= f.field
		}
	}
	if fields == 0 {
		// The kernel sends this for chown(-1, -1), and before it changes the
		// content of a set-id file. In both cases we must clear the set-id bits.
		fields = vfs.DropSetID
	}
	const maxNsec = 999_999_999
	to := vfs.Inode{
		Mode: in.Mode, Size: in.Size, Owner: a.owners.Load().Swap(vfs.Owner{UID: in.Uid, GID: in.Gid}),
		Atime: vfs.Time{Sec: int64(in.Atime), Nsec: min(in.Atimensec, maxNsec)},
		Mtime: vfs.Time{Sec: int64(in.Mtime), Nsec: min(in.Mtimensec, maxNsec)},
	}
	return a.on(&in.InHeader, func(ctx context.Context, ino uint64) error {
		n, err := a.fs.SetAttr(ctx, ino, fields, to)
		a.fillAttrOut(out, in.NodeId, &n)
		return err
	})
}

func (a *adapter) Readlink(_ <-chan struct{}, h *fuse.InHeader) (target []byte, status fuse.Status) {
	status = a.on(h, func(ctx context.Context, ino uint64) error {
		n, err := a.fs.Stat(ctx, ino)
		target = []byte(n.Target)
		if err == nil && n.Type() != syscall.S_IFLNK {
			return syscall.EINVAL
		}
		return err
	})
	return target, status
}

func (a *adapter) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	used, free := a.fs.Space()
	freeBlocks := uint64(free.Bytes / vfs.BlockSize)
	*out = fuse.StatfsOut{
		Blocks: uint64((used.Bytes + free.Bytes) / vfs.BlockSize), Bfree: freeBlocks, Bavail: freeBlocks,
		Files: uint64(used.Inodes + free.Inodes), Ffree: uint64(free.Inodes),
		Bsize: vfs.BlockSize, Frsize: vfs.BlockSize, NameLen: vfs.MaxName,
	}
	return fuse.OK
}
