package workspacefs

import (
	"context"
	"maps"
	"sync"
	"syscall"
	"time"

	"wsfs/internal/base/acl"
	"wsfs/internal/base/atomicfile"
	"wsfs/internal/workspace/vfs"
)

// stagedFile implements tarutil.NewFile.
type stagedFile struct {
	handle
	err error // of writing its data

	// These are set by Create.
	dir  target
	name string
}

func (f *stagedFile) write(offset int64, data []byte) error {
	return f.on("", func(n *vfs.Inode) (err error) {
		for done := 0; done < len(data) && err == nil; done += vfs.MaxWrite {
			_, err = f.fs.Write(f.ctx, n.Ino, uint64(offset)+uint64(done), data[done:min(len(data), done+vfs.MaxWrite)], 0)
		}
		return err
	})
}

func (f *stagedFile) SetXattr(attribute, value string) error {
	return f.on("", func(n *vfs.Inode) error { return f.setXattr(n, attribute, value) })
}

func (f *stagedFile) Commit(mode uint32, modTime time.Time) error {
	dir, name := f.dir, f.name
	if _, err := dir.Stat(name); err == nil {
		name = atomicfile.TempName()
	}
	err := dir.edit(name, func(parent *vfs.Inode) error {
		n, err := f.inode()
		if err != nil {
			return err
		}
		if err := f.inheritACL(parent, &n); err != nil {
			return err
		}
		// A hydrate may have changed which stored owner stands for the user.
		fields, to := vfs.SetPerm|vfs.SetUID|vfs.SetGID|vfs.SetMtime, vfs.Inode{Mode: mode, Owner: f.stored(), Mtime: vfs.TimeOf(modTime)}
		if parent.Mode&syscall.S_ISGID != 0 {
			to.GID = parent.GID
		}
		if modTime.IsZero() {
			fields &^= vfs.SetMtime
		}
		if _, err = f.fs.SetAttr(f.ctx, n.Ino, fields, to); err == nil {
			_, err = f.restricted.Link(f.ctx, n.Ino, parent.Ino, name)
		}
		if err == nil {
			f.unstage()
		}
		return err
	})
	if err != nil {
		return err
	}
	if name != f.name {
		if err = dir.Rename(name, f.name); err != nil {
			_ = dir.Remove(name)
		}
	}
	return err
}

// inheritACL gives the file the ACL that it would have had, had it been made in its directory.
func (f *stagedFile) inheritACL(dir, n *vfs.Inode) error {
	if !dir.HasXattrs() {
		return nil
	}
	list, err := f.fs.ACL(f.ctx, dir.Ino, acl.Default)
	if err != nil || list == nil {
		return err
	}
	return f.fs.SetACL(f.ctx, n.Ino, acl.Access, list, false)
}

func (f *stagedFile) Discard() {
	if f.isStaged {
		_ = f.on("", func(n *vfs.Inode) error { return f.fs.Reclaim(f.ctx, n.Ino) }) // or else the next server does
		f.unstage()
	}
}

func (f *stagedFile) unstage() {
	f.staged.remove(f.ino)
	f.isStaged = false
}

// stagedInodes has the files of all batches. A new tree has no inode without a name, so each gets
// a copy when the tree is replaced, as the kernel's open files do. The zero value is ready to use.
type stagedInodes struct {
	mu     sync.Mutex        // guards inodes
	inodes map[uint64]uint64 // by their first number
}

func (s *stagedInodes) add(ino uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.inodes == nil {
		s.inodes = map[uint64]uint64{}
	}
	s.inodes[ino] = ino
}

func (s *stagedInodes) remove(first uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.inodes, first)
}

func (s *stagedInodes) current(first uint64) uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.inodes[first]
}

// revive copies the files from the earlier tree. If it cannot, their Unpack fails. No step may be
// under way.
func (s *stagedInodes) revive(ctx context.Context, fs, earlier *vfs.FS) {
	s.mu.Lock()
	inodes := maps.Clone(s.inodes)
	s.mu.Unlock()
	for first, ino := range inodes {
		revived, err := fs.Revive(ctx, earlier, ino)
		if err != nil {
			return
		}
		s.mu.Lock()
		if s.inodes[first] != 0 {
			s.inodes[first] = revived
		}
		s.mu.Unlock()
	}
}
