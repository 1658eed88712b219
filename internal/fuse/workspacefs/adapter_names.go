package workspacefs

import (
	"cmp"
	"context"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/workspace/vfs"
)

func (a *adapter) Lookup(_ <-chan struct{}, h *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if name == "." || name == ".." {
		return a.lookupDots(h, name, out)
	}
	return a.on(h, func(ctx context.Context, dir uint64) error {
		n, err := a.fs.Lookup(ctx, dir, name)
		if err == nil {
			a.fillEntry(out, &n)
		} else if err == error(syscall.ENOENT) { //nolint:errorlint // a wrapped one is a failure
			out.EntryValid, err = a.cacheTime(), nil // node 0 lets the kernel cache the absence
		}
		if err == nil {
			a.oldNames.remove(vfs.Link{Dir: dir, Name: name})
		}
		return err
	})
}

// lookupDots serves a kernel that opens a file by its handle, as overlayfs and an NFS server do. "."
// is then a node that it may have forgotten, and ".." leads from a directory back towards the root.
func (a *adapter) lookupDots(h *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	ctx, id := a.contextOf(h), cmp.Or(h.NodeId, vfs.RootIno)
	n, err := a.fs.Stat(ctx, shownIno(id))
	if err == nil && n.Nlink == 0 {
		err = syscall.ESTALE
	}
	if err == nil && name == ".." {
		var parent uint64
		if parent, err = a.parentOf(ctx, n.Ino); err == nil {
			n, err = a.fs.Stat(ctx, parent)
		}
	}
	if err != nil {
		return a.status(shownIno(id), err)
	}
	if a.fillEntry(out, &n); name == "." && out.NodeId != id { // the file was replaced from outside
		a.Forget(out.NodeId, 1)
		return fuse.Status(syscall.ESTALE)
	}
	return fuse.OK
}

// parentOf returns the directory itself if it has no name.
func (a *adapter) parentOf(ctx context.Context, dir uint64) (uint64, error) {
	links, err := a.fs.Links(ctx, dir)
	if len(links) == 0 {
		return dir, err
	}
	return links[0].Dir, err
}

func (a *adapter) Forget(id, count uint64) {
	if ino := a.nodes.forget(id, count); ino != 0 {
		a.reclaim(ino)
	}
}

func (a *adapter) caller(h *fuse.InHeader) vfs.Owner {
	return a.owners.Load().Swap(vfs.Owner{UID: h.Uid, GID: h.Gid})
}

func (a *adapter) create(h *fuse.InHeader, name string, spec vfs.Inode, umask uint32, out *fuse.EntryOut) fuse.Status {
	spec.Owner = a.caller(h)
	return a.on(h, func(ctx context.Context, dir uint64) error {
		return a.addName(ctx, h, dir, name, out, func(fs *vfs.FS) (vfs.Inode, error) {
			n, err := fs.CreateMasked(ctx, dir, name, spec, umask)
			a.warnOfUnenforcedACL(&n)
			return n, err
		})
	})
}

// addName makes a directory entry, unless an earlier server has made it for this request.
// In that case the entry is still there, because the kernel keeps the directory locked
// until it has the reply.
func (a *adapter) addName(ctx context.Context, h *fuse.InHeader, dir uint64, name string, out *fuse.EntryOut, add func(*vfs.FS) (vfs.Inode, error)) error {
	var n vfs.Inode
	earlier, err := a.once(h, func(fs *vfs.FS) (err error) {
		n, err = add(fs)
		return err
	})
	if earlier {
		n, err = a.fs.Lookup(ctx, dir, name)
	}
	if err == nil {
		a.fillEntry(out, &n)
	}
	return err
}

// removeName makes a change that may remove an inode's last name, unless an earlier server
// has made it for this request.
func (a *adapter) removeName(h *fuse.InHeader, drop func(*vfs.FS) (unlinked uint64, err error)) error {
	_, err := a.once(h, func(fs *vfs.FS) error {
		ino, err := drop(fs)
		if err == nil {
			a.unlinked(ino)
		}
		return err
	})
	return err
}

// Mknod also makes regular files, since CREATE is not served.
func (a *adapter) Mknod(_ <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	return a.create(&in.InHeader, name, vfs.Inode{Mode: in.Mode, Rdev: in.Rdev}, in.Umask, out)
}

func (a *adapter) Mkdir(_ <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	return a.create(&in.InHeader, name, vfs.Inode{Mode: syscall.S_IFDIR | in.Mode&^syscall.S_IFMT}, in.Umask, out)
}

func (a *adapter) Symlink(_ <-chan struct{}, h *fuse.InHeader, target, name string, out *fuse.EntryOut) fuse.Status {
	return a.create(h, name, vfs.Inode{Mode: syscall.S_IFLNK, Target: target}, 0, out)
}

func (a *adapter) Tmpfile(_ <-chan struct{}, in *fuse.CreateIn, out *fuse.CreateOut) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, dir uint64) error {
		n, err := a.fs.CreateUnnamed(ctx, dir, in.Mode, in.Umask, a.caller(&in.InHeader))
		if err == nil {
			a.warnOfUnenforcedACL(&n)
			a.fillEntry(&out.EntryOut, &n)
			out.OpenFlags = fuse.FOPEN_KEEP_CACHE
			a.unlinked(n.Ino)
		}
		return err
	})
}

func (a *adapter) Link(_ <-chan struct{}, in *fuse.LinkIn, name string, out *fuse.EntryOut) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, dir uint64) error {
		ino, e, err := a.nodes.resolve(in.Oldnodeid)
		if err != nil {
			return err
		}
		if e.ino != 0 && !e.mayLink {
			return syscall.ENOENT // as for any file that has lost its last name
		}
		return a.addName(ctx, &in.InHeader, dir, name, out, func(fs *vfs.FS) (vfs.Inode, error) { return fs.Link(ctx, ino, dir, name) })
	})
}

func (a *adapter) remove(h *fuse.InHeader, name string, wantDir bool) fuse.Status {
	return a.on(h, func(ctx context.Context, dir uint64) error {
		return a.removeName(h, func(fs *vfs.FS) (uint64, error) { return fs.Remove(ctx, dir, name, wantDir) })
	})
}

func (a *adapter) Unlink(_ <-chan struct{}, h *fuse.InHeader, name string) fuse.Status {
	return a.remove(h, name, false)
}

func (a *adapter) Rmdir(_ <-chan struct{}, h *fuse.InHeader, name string) fuse.Status {
	return a.remove(h, name, true)
}

func (a *adapter) Rename(_ <-chan struct{}, in *fuse.RenameIn, oldName, newName string) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, from uint64) error {
		to, _, err := a.nodes.resolve(in.Newdir)
		if err != nil {
			return err
		}
		old, next := vfs.Link{Dir: from, Name: oldName}, vfs.Link{Dir: to, Name: newName}
		if a.oldNames.has(old) || a.oldNames.has(next) {
			return syscall.ESTALE
		}
		return a.removeName(&in.InHeader, func(fs *vfs.FS) (uint64, error) { return fs.RenameAs(ctx, a.caller(&in.InHeader), old, next, in.Flags) })
	})
}

func (a *adapter) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, dir uint64) error { return a.list(ctx, dir, in, out, false) })
}

func (a *adapter) ReadDirPlus(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, dir uint64) error { return a.list(ctx, dir, in, out, true) })
}

// dots is the number of offsets that "." and ".." take before the cookies.
const dots = 2

func (a *adapter) list(ctx context.Context, dir uint64, in *fuse.ReadIn, out *fuse.DirEntryList, plus bool) error {
	smallestEntry, parent := 32, dir
	if plus {
		smallestEntry += 128
	}
	page, err := a.fs.ReadDir(ctx, dir, max(in.Offset, dots)-dots, int(in.Size)/smallestEntry+1, plus)
	if in.Offset < dots {
		var parentErr error
		parent, parentErr = a.parentOf(ctx, dir)
		err = cmp.Or(err, parentErr)
	}
	if err != nil {
		return err
	}
	// Nothing can fail from here on, so the kernel gets every node that is counted.
	add := func(e fuse.DirEntry, n *vfs.Inode) bool {
		if !plus {
			return out.AddDirEntry(e)
		}
		entry := out.AddDirLookupEntry(e)
		if entry != nil && n != nil {
			a.fillEntry(entry, n)
		}
		return entry != nil
	}
	for _, e := range [dots]fuse.DirEntry{{Name: ".", Ino: dir, Off: 1}, {Name: "..", Ino: parent, Off: 2}} {
		e.Mode = syscall.S_IFDIR
		if e.Off > in.Offset && !add(e, nil) {
			return nil
		}
	}
	for i := range page {
		if l := &page[i]; !add(fuse.DirEntry{Name: l.Name, Ino: l.Ino, Mode: l.Type, Off: l.Cookie + dots}, &l.Inode) {
			break
		}
	}
	return nil
}
