package workspacefs

import (
	"slices"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/base/inotify"
	"wsfs/internal/workspace/vfs"
)

// A ghost is an empty file or directory that only the helper is shown. Its node ID says all that there
// is to it, so no table has it. The kernel may not cache its name, so each program that comes upon that
// asks again, and gets the truth.
const (
	ghostFile = noInode - 1
	ghostDir  = noInode - 2
)

func isGhost(id uint64) bool { return shownIno(id) == ghostFile || shownIno(id) == ghostDir }

// newGhost returns a ghost that can stand in for n.
func (c *Conn) newGhost(n *vfs.Inode) uint64 {
	id := c.script.ghosts.Add(1) * incarnation
	if n.IsDir() {
		return id + ghostDir
	}
	return id + ghostFile
}

func (c *Conn) inoOrGhost(id uint64) (uint64, error) {
	if isGhost(id) {
		return id, nil
	}
	ino, _, err := c.nodes.resolve(id)
	return ino, err
}

// ghostAttr gives a ghost to the caller, who thus needs no rights to the real file.
func ghostAttr(h *fuse.InHeader, id uint64) fuse.Attr {
	attr := fuse.Attr{Ino: shownIno(id), Mode: syscall.S_IFREG | 0o600, Nlink: 1, Owner: h.Owner}
	if attr.Ino == ghostDir {
		attr.Mode, attr.Nlink = syscall.S_IFDIR|0o700, 2
	}
	return attr
}

func ghostEntry(h *fuse.InHeader, id uint64) fuse.EntryOut {
	return fuse.EntryOut{NodeId: id, AttrValid: cacheSeconds, Attr: ghostAttr(h, id)}
}

// eventAdapter answers the helper's requests, none of which changes anything, and passes on the rest.
type eventAdapter struct{ *adapter }

// pretence returns what the current step pretends about a name, or nil.
func (a eventAdapter) pretence(dirNode uint64, name string) (*step, *pretence) {
	current := a.script.current.Load()
	if dir, err := a.inoOrGhost(dirNode); err == nil && current != nil {
		if i := slices.IndexFunc(current.pretences, func(p pretence) bool { return p.Link == vfs.Link{Dir: dir, Name: name} }); i >= 0 {
			return current, &current.pretences[i]
		}
	}
	return current, nil
}

// isOutdated reports whether a program has changed a name again. The kernel has told of that, and an
// event that came after those would mislead.
func (a eventAdapter) isOutdated(h *fuse.InHeader, p *pretence) (bool, error) {
	if isGhost(p.Dir) {
		return false, nil
	}
	n, err := a.fs.Lookup(a.contextOf(h), p.Dir, p.Name)
	if _, missing := err.(syscall.Errno); missing { //nolint:errorlint // a wrapped one is a failure
		return p.truth != 0, nil
	}
	return n.Ino != p.truth, err
}

func (a eventAdapter) Lookup(cancel <-chan struct{}, h *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if a.script.current.Load() == nil || !a.fromHelper(h) {
		return a.adapter.Lookup(cancel, h, name, out)
	}
	_, p := a.pretence(h.NodeId, name)
	if p == nil {
		return a.adapter.Lookup(cancel, h, name, out)
	}
	switch outdated, err := a.isOutdated(h, p); {
	case err != nil:
		return a.status(p.Dir, err)
	case outdated:
		return a.adapter.Lookup(cancel, h, name, out)
	case p.node == 0:
		return fuse.ENOENT
	case isGhost(p.node):
		*out = ghostEntry(h, p.node)
		return fuse.OK
	}
	ino, _, err := a.nodes.resolve(p.node)
	var n vfs.Inode
	if err == nil {
		n, err = a.fs.Stat(a.contextOf(h), ino)
	}
	if err == nil {
		err = a.nodes.rememberAgain(p.node)
	}
	if err == nil {
		out.NodeId = p.node
		a.fillAttr(&out.Attr, p.node, &n)
	}
	return a.status(ino, err)
}

// pretend answers a helper's request to change a name. Only the current step succeeds.
func (a eventAdapter) pretend(h *fuse.InHeader, action inotify.Action, dirNode uint64, name string) fuse.Status {
	current, p := a.pretence(dirNode, name)
	if p == nil || current.Action != action {
		return fuse.EPERM
	}
	outdated, err := a.isOutdated(h, p)
	if err == nil && outdated {
		return fuse.EPERM
	}
	return a.status(p.Dir, err)
}

func (a eventAdapter) GetXAttr(cancel <-chan struct{}, h *fuse.InHeader, name string, dest []byte) (uint32, fuse.Status) {
	if name != inotify.NextStep || !a.fromHelper(h) {
		return a.adapter.GetXAttr(cancel, h, name, dest)
	}
	size, err := sizeOrCopy(dest, a.script.next())
	return size, a.status(vfs.RootIno, err)
}

func (a eventAdapter) GetAttr(cancel <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	if !isGhost(in.NodeId) {
		return a.adapter.GetAttr(cancel, in, out)
	}
	out.Attr = ghostAttr(&in.InHeader, in.NodeId)
	return fuse.OK
}

func (a eventAdapter) SetAttr(cancel <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	if !a.fromHelper(&in.InHeader) {
		return a.adapter.SetAttr(cancel, in, out)
	} else if a.script.current.Load() == nil {
		return fuse.EPERM
	}
	return a.GetAttr(cancel, &fuse.GetAttrIn{InHeader: in.InHeader}, out)
}

func (a eventAdapter) Mknod(cancel <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	if !a.fromHelper(&in.InHeader) {
		return a.adapter.Mknod(cancel, in, name, out)
	}
	*out = ghostEntry(&in.InHeader, a.newGhost(&vfs.Inode{Mode: syscall.S_IFREG}))
	return a.pretend(&in.InHeader, inotify.CreateFile, in.NodeId, name)
}

func (a eventAdapter) Mkdir(cancel <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	if !a.fromHelper(&in.InHeader) {
		return a.adapter.Mkdir(cancel, in, name, out)
	}
	*out = ghostEntry(&in.InHeader, a.newGhost(&vfs.Inode{Mode: syscall.S_IFDIR}))
	return a.pretend(&in.InHeader, inotify.CreateDir, in.NodeId, name)
}

func (a eventAdapter) Unlink(cancel <-chan struct{}, h *fuse.InHeader, name string) fuse.Status {
	if !a.fromHelper(h) {
		return a.adapter.Unlink(cancel, h, name)
	}
	return a.pretend(h, inotify.RemoveFile, h.NodeId, name)
}

func (a eventAdapter) Rmdir(cancel <-chan struct{}, h *fuse.InHeader, name string) fuse.Status {
	if !a.fromHelper(h) {
		return a.adapter.Rmdir(cancel, h, name)
	}
	return a.pretend(h, inotify.RemoveDir, h.NodeId, name)
}

func (a eventAdapter) Rename(cancel <-chan struct{}, in *fuse.RenameIn, oldName, newName string) fuse.Status {
	if !a.fromHelper(&in.InHeader) {
		return a.adapter.Rename(cancel, in, oldName, newName)
	}
	if status := a.pretend(&in.InHeader, inotify.Move, in.NodeId, oldName); !status.Ok() {
		return status
	}
	return a.pretend(&in.InHeader, inotify.Move, in.Newdir, newName)
}
