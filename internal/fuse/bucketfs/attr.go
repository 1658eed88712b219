package bucketfs

import (
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/workspace/vfs"
)

// attrLifetime is how long the kernel may cache attributes. It can be long: a node changes
// only through its own kernel, and a change by someone else gives its name a new node.
const attrLifetime = 24 * time.Hour

func (t *nodeTable) fillAttr(out *fuse.Attr, n *node) {
	sec, nsec := uint64(n.Mtime.Sec), n.Mtime.Nsec
	*out = fuse.Attr{
		Ino: n.ID, Size: uint64(n.Size), Blocks: (uint64(n.Size) + 511) / 512, Blksize: blockSize, Mode: syscall.S_IFREG | n.Perm,
		Atime: sec, Mtime: sec, Ctime: sec, Atimensec: nsec, Mtimensec: nsec, Ctimensec: nsec,
		Owner: fuse.Owner{Uid: t.opts.Owner.UID, Gid: t.opts.Owner.GID},
	}
	if n.Dir {
		out.Mode, out.Size, out.Blksize = syscall.S_IFDIR|n.Perm, vfs.BlockSize, vfs.BlockSize
	}
	if n.named() {
		out.Nlink = 1 // a directory's subdirectories are not counted
	}
}

// fillEntry describes a node in a reply, and counts that as a lookup by the kernel. The
// kernel may cache the name for what is left of the refresh time.
func (t *nodeTable) fillEntry(out *fuse.EntryOut, n *node) {
	lifetime := t.opts.Refresh - min(time.Since(n.checked), t.opts.Refresh)
	if n.permanent {
		lifetime = attrLifetime
	} else if n.dirty() {
		lifetime = t.opts.Refresh
	}
	n.Lookups++
	n.expires, n.Misnamed = time.Now().Add(lifetime), false
	t.log.nodeChanged(n)
	out.NodeId = n.ID
	out.SetEntryTimeout(lifetime)
	out.SetAttrTimeout(attrLifetime)
	t.fillAttr(&out.Attr, n)
}

// setAttr applies the mode and the modification time of a SETATTR request.
func (t *nodeTable) setAttr(n *node, in *fuse.SetAttrIn) {
	t.log.nodeChanged(n)
	if perm := in.Mode & 0o777; in.Valid&fuse.FATTR_MODE != 0 && perm != n.Perm {
		n.Perm = perm
		t.retain(n)
	}
	if in.Valid&fuse.FATTR_MTIME == 0 {
		return
	}
	if in.Valid&fuse.FATTR_MTIME_NOW != 0 {
		n.Mtime = now()
	} else {
		n.Mtime = vfs.Time{Sec: int64(in.Mtime), Nsec: min(in.Mtimensec, 999_999_999)}
	}
	t.retain(n)
	if n.dirty() {
		n.spool.Written = true // this is the last thing that touch and tar do to an empty file
	}
}
