package vfs

import (
	"context"
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
)

// Rename is renameat2. Like Remove, it returns the inode that lost its last name, if any.
func (f *FS) Rename(ctx context.Context, fromDir uint64, fromName string, toDir uint64, toName string, flags uint32) (unlinked uint64, err error) {
	return f.RenameAs(ctx, Owner{}, Link{fromDir, fromName}, Link{toDir, toName}, flags)
}

// RenameAs is Rename for a caller, who owns what RENAME_WHITEOUT leaves under the old name.
func (f *FS) RenameAs(ctx context.Context, caller Owner, old, next Link, flags uint32) (unlinked uint64, err error) {
	exchange := flags == unix.RENAME_EXCHANGE
	if flags&^(unix.RENAME_NOREPLACE|unix.RENAME_WHITEOUT) != 0 && !exchange {
		return 0, syscall.EINVAL
	}
	err = f.update(ctx, func(t *txn) error {
		from, src, moved, err := t.named(old.Dir, old.Name)
		if err != nil {
			return err
		}
		to, dst, other, err := t.named(next.Dir, next.Name)
		if err != nil && (to == nil || exchange || !errors.Is(err, syscall.ENOENT)) {
			return err
		}
		switch {
		case other != nil && flags&unix.RENAME_NOREPLACE != 0:
			return syscall.EEXIST
		case other == moved:
			return nil
		case from != to && (t.contains(moved, next.Dir) || exchange && t.contains(other, old.Dir)):
			return syscall.EINVAL
		}

		// A name that stays, and a file that stays in its directory, keep their
		// place in a listing: nobody reading it misses them or meets them twice.
		cookie := dst.Cookie
		t.dropEntry(from, src)
		switch {
		case exchange:
			t.dropEntry(to, dst)
			t.addEntry(from, old.Name, src.Cookie, other)
		case other != nil:
			if err := checkRemoval(other, moved.IsDir()); err != nil {
				return err
			}
			t.detach(to, dst, other)
		case from == to && flags&unix.RENAME_WHITEOUT == 0:
			cookie = src.Cookie
		default:
			cookie = t.NewIno()
		}
		t.addEntry(to, next.Name, cookie, moved)
		if flags&unix.RENAME_WHITEOUT != 0 {
			whiteout, err := t.newInode(from, Inode{Mode: syscall.S_IFCHR, Owner: caller})
			if err != nil {
				return err
			}
			t.inherit(from, whiteout, 0)
			t.attach(from, old.Name, src.Cookie, whiteout)
		}
		from.touch(t.now)
		to.touch(t.now)
		moved.Ctime = t.now
		if other != nil {
			other.Ctime = t.now
		}
		unlinked = other.inoIfUnlinked()
		return nil
	})
	return unlinked, err
}

// contains reports whether dir is n or lies beneath it.
func (t *txn) contains(n *Inode, dir uint64) bool {
	for n.IsDir() && dir != 0 {
		if dir == n.Ino {
			return true
		}
		dir = t.firstLink(dir).Dir
	}
	return false
}
