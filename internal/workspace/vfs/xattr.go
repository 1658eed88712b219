package vfs

import (
	"context"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Xattr is an extended attribute.
type Xattr struct{ Name, Value string }

// GetXattr returns the value of an attribute, or ENODATA. For an ACL, use FS.ACL.
func (f *FS) GetXattr(ctx context.Context, ino uint64, name string) (value string, err error) {
	f, ino = f.holding(ino)
	err = f.view(ctx, func(t *txn) error {
		var ok bool
		value, ok = t.Get(keyOf(ino, kindXattr, name))
		if !ok {
			return syscall.ENODATA
		}
		return nil
	})
	return value, err
}

// Xattrs returns all attributes of an inode, by name.
func (f *FS) Xattrs(ctx context.Context, ino uint64) (all []Xattr, err error) {
	f, ino = f.holding(ino)
	err = f.view(ctx, func(t *txn) error {
		n, err := t.peek(ino)
		all = t.xattrs(&n)
		return err
	})
	return all, err
}

func (t *txn) xattrs(n *Inode) (all []Xattr) {
	if !n.HasXattrs() {
		return nil
	}
	t.scanKind(n.Ino, kindXattr, "", func(key, value string) bool {
		x := Xattr{key[prefixSize:], value}
		if list := t.aclIn(n, x); list != nil {
			x.Value = list.Encode()
		}
		all = append(all, x)
		return true
	})
	return all
}

// maxXattrBytes bounds all attributes of one inode, names and values together,
// so that even with every name escaped they fit an archive's header.
const maxXattrBytes = 256 << 10

// SetXattr is setxattr, with its flags. For an ACL, use SetACL.
func (f *FS) SetXattr(ctx context.Context, ino uint64, name, value string, flags uint32) error {
	switch {
	case name == "" || len(name) > MaxName || strings.Contains(name, "\x00"):
		return syscall.ERANGE
	case len(value) > MaxXattrValue:
		return syscall.E2BIG
	}
	return f.update(ctx, func(t *txn) error {
		n, err := t.inode(ino)
		if err != nil {
			return err
		}
		switch existed := t.removeXattr(n, name); {
		case existed && flags&unix.XATTR_CREATE != 0:
			return syscall.EEXIST
		case !existed && flags&unix.XATTR_REPLACE != 0:
			return syscall.ENODATA
		}
		n.Ctime = t.now
		return t.addXattrIfItFits(n, Xattr{name, value})
	})
}

// RemoveXattr removes an attribute, or fails with ENODATA.
func (f *FS) RemoveXattr(ctx context.Context, ino uint64, name string) error {
	return f.update(ctx, func(t *txn) error {
		n, err := t.inode(ino)
		if err != nil {
			return err
		}
		if !t.removeXattr(n, name) {
			return syscall.ENODATA
		}
		n.Ctime = t.now
		return nil
	})
}

// addXattrIfItFits is addXattr within the bounds on all attributes of an inode.
func (t *txn) addXattrIfItFits(n *Inode, x Xattr) error {
	if !xattrsFit(append(t.xattrs(n), x)) {
		return syscall.ENOSPC
	}
	t.addXattr(n, x)
	return nil
}

// addXattr adds an attribute that n does not have.
func (t *txn) addXattr(n *Inode, x Xattr) {
	t.Put(keyOf(n.Ino, kindXattr, x.Name), x.Value)
	n.xattrBytes += uint64(len(x.Name) + len(x.Value))
}

func (t *txn) removeXattr(n *Inode, name string) (existed bool) {
	if !n.HasXattrs() {
		return false
	}
	key := keyOf(n.Ino, kindXattr, name)
	value, existed := t.Get(key)
	if existed {
		t.Delete(key)
		n.xattrBytes -= uint64(len(name) + len(value))
	}
	return existed
}

// replaceXattrs gives n exactly the attributes in all.
func (t *txn) replaceXattrs(n *Inode, all []Xattr) {
	for _, x := range t.xattrs(n) {
		t.Delete(keyOf(n.Ino, kindXattr, x.Name))
	}
	n.xattrBytes = 0
	for _, x := range all {
		t.addXattr(n, x)
	}
}
