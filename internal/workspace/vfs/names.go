package vfs

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"syscall"
)

func checkName(name string) error {
	switch {
	case len(name) > MaxName:
		return syscall.ENAMETOOLONG
	case name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00"):
		return syscall.EINVAL
	}
	return nil
}

// entry looks a name up, and fails with ENOENT if it is not there.
func (t *txn) entry(dir uint64, name string) (Entry, error) {
	if err := checkName(name); err != nil {
		return Entry{}, err
	}
	key := keyOf(dir, kindName, name)
	value, ok := t.Get(key)
	if !ok {
		return Entry{}, syscall.ENOENT
	}
	return decodeEntry(key, value)
}

// vacant returns the directory if it can take an entry of this name.
func (t *txn) vacant(dirIno uint64, name string) (*Inode, error) {
	dir, err := t.dir(dirIno)
	if err != nil {
		return nil, err
	}
	if _, err := t.entry(dirIno, name); !errors.Is(err, syscall.ENOENT) {
		return nil, cmp.Or(err, error(syscall.EEXIST))
	}
	return dir, nil
}

// attach gives n one more name. It keeps the counts right, and leaves the times
// alone. A directory must be empty.
func (t *txn) attach(dir *Inode, name string, cookie uint64, n *Inode) {
	t.addEntry(dir, name, cookie, n)
	n.Nlink++
	if n.IsDir() {
		n.Nlink++
	}
}

// detach is the inverse of attach.
func (t *txn) detach(dir *Inode, e Entry, n *Inode) {
	t.dropEntry(dir, e)
	n.Nlink--
	if n.IsDir() {
		n.Nlink = 0
	}
}

// addEntry is the directory's side of attach.
func (t *txn) addEntry(dir *Inode, name string, cookie uint64, n *Inode) {
	e := Entry{name, n.Ino, n.Type(), cookie}
	t.noteEntry(dir, e)
	t.Put(keyOf(dir.Ino, kindName, name), e.byName())
	t.Put(numberKey(dir.Ino, kindCookie, cookie), e.byCookie())
	t.Put(parentKey(n.Ino, dir.Ino, name), "")
	dir.Size++
	if n.IsDir() {
		dir.Nlink++
	}
}

func (t *txn) dropEntry(dir *Inode, e Entry) {
	t.noteEntry(dir, e)
	t.Delete(keyOf(dir.Ino, kindName, e.Name))
	t.Delete(numberKey(dir.Ino, kindCookie, e.Cookie))
	t.Delete(parentKey(e.Ino, dir.Ino, e.Name))
	dir.Size--
	if e.Type == syscall.S_IFDIR {
		dir.Nlink--
	}
}

// Lookup returns the inode that a name leads to.
func (f *FS) Lookup(ctx context.Context, dir uint64, name string) (n Inode, err error) {
	err = f.view(ctx, func(t *txn) error {
		e, err := t.entry(dir, name)
		if err == nil {
			n, err = t.peek(e.Ino)
		}
		return err
	})
	return n, err
}

// Create makes a file of any type, with the Mode, Owner, Rdev and Target of spec.
func (f *FS) Create(ctx context.Context, dirIno uint64, name string, spec Inode) (Inode, error) {
	return f.CreateMasked(ctx, dirIno, name, spec, 0)
}

// CreateMasked is Create for a caller with a umask, which a default ACL of the directory overrides.
func (f *FS) CreateMasked(ctx context.Context, dirIno uint64, name string, spec Inode, umask uint32) (n Inode, err error) {
	err = f.update(ctx, func(t *txn) error {
		dir, err := t.vacant(dirIno, name)
		if err != nil {
			return err
		}
		made, err := t.newInode(dir, spec)
		if err != nil {
			return err
		}
		t.inherit(dir, made, umask)
		t.attach(dir, name, made.Ino, made)
		dir.touch(t.now)
		n = *made
		return nil
	})
	return n, err
}

// CreateUnnamed makes a regular file with no name, as O_TMPFILE does. With the directory 0, it
// inherits no group and no ACL.
func (f *FS) CreateUnnamed(ctx context.Context, dirIno uint64, perm, umask uint32, owner Owner) (n Inode, err error) {
	err = f.update(ctx, func(t *txn) (err error) {
		dir := new(Inode)
		if dirIno != 0 {
			if dir, err = t.dir(dirIno); err != nil {
				return err
			}
		}
		made, err := t.newInode(dir, Inode{Mode: syscall.S_IFREG | perm&permBits, Owner: owner})
		if err == nil {
			t.inherit(dir, made, umask)
			n = *made
		}
		return err
	})
	return n, err
}

func (t *txn) newInode(dir *Inode, spec Inode) (*Inode, error) {
	n := Inode{Mode: spec.Mode & (syscall.S_IFMT | permBits), Owner: spec.Owner, Atime: t.now, Mtime: t.now, Ctime: t.now, Birth: t.now}
	switch n.Type() {
	case syscall.S_IFREG, syscall.S_IFDIR, syscall.S_IFIFO, syscall.S_IFSOCK:
	case syscall.S_IFCHR, syscall.S_IFBLK:
		n.Rdev = spec.Rdev
	case syscall.S_IFLNK:
		if len(spec.Target) > MaxTarget {
			return nil, syscall.ENAMETOOLONG
		}
		if spec.Target == "" {
			return nil, syscall.ENOENT
		}
		n.Mode, n.Target, n.Size = syscall.S_IFLNK|0o777, spec.Target, uint64(len(spec.Target))
	default:
		return nil, syscall.EINVAL
	}
	if dir.Mode&syscall.S_ISGID != 0 {
		n.GID = dir.GID
		if n.IsDir() {
			n.Mode |= syscall.S_ISGID
		}
	}
	n.Ino = t.NewIno()
	return t.add(n), nil
}

// Link gives a file another name, or an unnamed one its first.
func (f *FS) Link(ctx context.Context, ino, dirIno uint64, name string) (n Inode, err error) {
	err = f.update(ctx, func(t *txn) error {
		dir, err := t.vacant(dirIno, name)
		if err != nil {
			return err
		}
		target, err := t.inode(ino)
		if err != nil {
			return err
		}
		if target.IsDir() {
			return syscall.EPERM
		}
		t.attach(dir, name, t.NewIno(), target)
		dir.touch(t.now)
		target.Ctime = t.now
		n = *target
		return nil
	})
	return n, err
}

// Remove is unlink, or rmdir if wantDir is set. If that was the inode's last
// name it returns its number: the inode stays usable until it is reclaimed.
func (f *FS) Remove(ctx context.Context, dirIno uint64, name string, wantDir bool) (unlinked uint64, err error) {
	err = f.update(ctx, func(t *txn) error {
		dir, e, n, err := t.named(dirIno, name)
		if err == nil {
			err = checkRemoval(n, wantDir)
		}
		if err != nil {
			return err
		}
		t.detach(dir, e, n)
		dir.touch(t.now)
		n.Ctime = t.now
		unlinked = n.inoIfUnlinked()
		return nil
	})
	return unlinked, err
}

func (n *Inode) inoIfUnlinked() uint64 {
	if n != nil && n.unlinked() {
		return n.Ino
	}
	return 0
}

// named loads an entry and the inodes on both sides of it. If only the entry is
// missing, it returns the directory with ENOENT.
func (t *txn) named(dirIno uint64, name string) (dir *Inode, e Entry, n *Inode, err error) {
	if dir, err = t.dir(dirIno); err != nil {
		return nil, e, nil, err
	}
	e, err = t.entry(dirIno, name)
	if err == nil {
		n, err = t.inode(e.Ino)
	}
	return dir, e, n, err
}

func checkRemoval(n *Inode, wantDir bool) error {
	switch {
	case wantDir && !n.IsDir():
		return syscall.ENOTDIR
	case !wantDir && n.IsDir():
		return syscall.EISDIR
	case wantDir && n.Size > 0:
		return syscall.ENOTEMPTY
	}
	return nil
}
