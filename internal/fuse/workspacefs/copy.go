package workspacefs

import (
	"context"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/acl"
	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/workspace/vfs"
)

// Pack and Unpack copy a tree for one of the kernel's users, without a request for each file. They
// give the results that tarutil's functions would have on the mount. So the checks of permissions
// that the kernel would make are made here.

// User is a user of the kernel. Its IDs are those that the kernel is shown.
type User struct {
	vfs.Owner
	Groups []uint32
	Umask  uint32
}

// copier is one call of Pack or Unpack.
type copier struct {
	*Conn
	ctx  context.Context
	user User
}

// step runs fn as a request would run, so never while the tree is replaced. It fails with the errno
// that a program would get.
func (c *copier) step(fn func() error) error {
	err := c.dispatcher.Barrier.Enter(c.ctx)
	if err == nil {
		err = fn()
		c.dispatcher.Barrier.Leave()
	}
	status, report := dispatch.Status(dispatch.Workspace, err)
	if report && c.ctx.Err() == nil {
		c.fs.Store().Log().Error("a file operation of a copy failed", "error", err)
	}
	switch errno := syscall.Errno(status); errno {
	case 0:
		return nil
	case syscall.ESTALE: // a kernel would have kept the inode, without its name
		return syscall.ENOENT
	default:
		return errno
	}
}

// release is Conn.unlinked for a caller that may wait.
func (c *copier) release(ino uint64) {
	if ino != 0 && !c.nodes.changeException(ino, func(e *exception) { e.unlinked = true }) {
		_ = c.fs.Reclaim(c.ctx, ino) // or else the next server does
	}
}

func (c *copier) shown(n *vfs.Inode) vfs.Owner { return c.owners.Load().Swap(n.Owner) }

// stored returns the owner that the user's new files get in the workspace.
func (c *copier) stored() vfs.Owner { return c.owners.Load().Swap(c.user.Owner) }

func (c *copier) isRoot() bool { return c.user.UID == 0 }

func (c *copier) owns(n *vfs.Inode) bool { return c.isRoot() || c.shown(n).UID == c.user.UID }

func (c *copier) inGroup(gid uint32) bool {
	return gid == c.user.GID || slices.Contains(c.user.Groups, gid)
}

func (c *copier) inGroupOf(n *vfs.Inode) bool { return c.isRoot() || c.inGroup(c.shown(n).GID) }

// access is access(2). X_OK is only for directories. It is called within a step.
func (c *copier) access(n *vfs.Inode, want uint32) (err error) {
	var list acl.ACL
	if !c.owns(n) && n.HasXattrs() && n.Mode&syscall.S_IRWXG != 0 { // Linux skips an ACL whose mask is empty
		if list, err = c.shownACL(c.ctx, n.Ino, acl.Access); err != nil {
			return err
		}
	}
	allowed := n.Mode&want == want
	switch {
	case c.owns(n):
		allowed = c.isRoot() || n.Mode>>6&want == want
	case list != nil:
		allowed = list.Allows(want, c.user.UID, c.shown(n).GID, c.inGroup)
	case c.inGroupOf(n):
		allowed = n.Mode>>3&want == want
	}
	if !allowed {
		return syscall.EACCES
	}
	return nil
}

// handle is an open file or directory.
type handle struct {
	*copier
	ino   uint64
	birth vfs.Time // a restore may bring another file with the same number
	// node, if set, is counted as a lookup. The file then outlives its name, as it would for a program.
	node uint64
	// isStaged says that ino is a key of Conn.staged.
	isStaged bool
}

func (c *copier) handleOf(n *vfs.Inode) handle { return handle{copier: c, ino: n.Ino, birth: n.Birth} }

// openNode opens a directory that the kernel has named.
func (c *copier) openNode(id uint64) (h handle, err error) {
	err = c.step(func() error {
		ino, _, err := c.nodes.resolve(id)
		if err != nil {
			return err
		}
		n, err := c.fs.Stat(c.ctx, ino)
		if h = c.handleOf(&n); err == nil && !n.IsDir() {
			return syscall.ENOTDIR
		}
		return err
	})
	return h, err
}

// inode is called within a step.
func (h handle) inode() (n vfs.Inode, err error) {
	ino := h.ino
	if h.isStaged {
		ino = h.staged.current(ino)
	} else if h.node != 0 {
		if ino, _, err = h.nodes.resolve(h.node); err != nil {
			return n, err
		}
	}
	if n, err = h.fs.Stat(h.ctx, ino); err == nil && n.Birth != h.birth {
		err = syscall.ESTALE
	}
	return n, err
}

// find returns the inode that has a name in h, or h's own for "" and ".". It is called within a step.
func (h handle) find(name string) (vfs.Inode, error) {
	n, err := h.inode()
	if err != nil || name == "" || name == "." {
		return n, err
	}
	if err := h.access(&n, unix.X_OK); err != nil {
		return n, err
	}
	return h.fs.Lookup(h.ctx, n.Ino, name)
}

// on runs a step on the inode that find returns.
func (h handle) on(name string, fn func(*vfs.Inode) error) error {
	return h.step(func() error {
		n, err := h.find(name)
		if err != nil {
			return err
		}
		return fn(&n)
	})
}

func (h handle) Stat(name string) (st unix.Stat_t, err error) {
	err = h.on(name, func(n *vfs.Inode) error {
		owner := h.shown(n)
		st = unix.Stat_t{
			Ino: n.Ino, Mode: n.Mode, Uid: owner.UID, Gid: owner.GID, Rdev: uint64(n.Rdev), Size: int64(n.Size),
			Mtim: unix.Timespec{Sec: n.Mtime.Sec, Nsec: int64(n.Mtime.Nsec)},
		}
		setCount(&st.Nlink, n.Nlink)
		return nil
	})
	return st, err
}

// setCount sets a field whose width depends on the processor.
func setCount[T uint32 | uint64](field *T, count uint32) { *field = T(count) }

func (h handle) openDir(name string) (dir handle, err error) {
	err = h.on(name, func(n *vfs.Inode) error {
		if !n.IsDir() {
			return syscall.ENOTDIR
		}
		dir = h.handleOf(n)
		return h.access(n, unix.R_OK)
	})
	return dir, err
}

func (h handle) Close() {
	if h.node == 0 {
		return
	}
	if ino := h.nodes.forget(h.node, 1); ino != 0 {
		_ = h.step(func() error { return h.fs.Reclaim(h.ctx, ino) }) // or else the next server does
	}
}
