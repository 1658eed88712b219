package vfs

import (
	"context"
	"syscall"

	"wsfs/internal/base/acl"
)

// An ACL is stored as its extended attribute. The mode has the last word on the three entries of an
// access ACL that it stands for, and they are filled in whenever the ACL is read. So nothing that
// changes a mode has to know of ACLs.

// aclIn returns the ACL that an attribute gives n, or nil. A tree of format 1 may have any bytes
// under these names, which then mean nothing.
func (t *txn) aclIn(n *Inode, x Xattr) acl.ACL {
	if !acl.IsName(x.Name) || checkTakesACL(n, x.Name) != nil {
		return nil
	}
	list, err := acl.Parse(x.Value)
	if err != nil || x.Name == acl.Access && !list.Extended() {
		return nil
	} else if x.Name == acl.Access {
		list = list.Chmod(n.Mode)
	}
	return t.owners.SwapACL(list)
}

func checkTakesACL(n *Inode, name string) error {
	switch {
	case n.Type() == syscall.S_IFLNK:
		return syscall.EOPNOTSUPP
	case name == acl.Default && !n.IsDir():
		return syscall.EACCES
	}
	return nil
}

func (t *txn) acl(n *Inode, name string) acl.ACL {
	if !n.HasXattrs() {
		return nil
	}
	value, ok := t.Get(keyOf(n.Ino, kindXattr, name))
	if !ok {
		return nil
	}
	return t.aclIn(n, Xattr{name, value})
}

// ACL returns an inode's acl.Access or acl.Default, or nil if it has none.
func (f *FS) ACL(ctx context.Context, ino uint64, name string) (list acl.ACL, err error) {
	f, ino = f.holding(ino)
	err = f.view(ctx, func(t *txn) error {
		n, err := t.peek(ino)
		list = t.acl(&n, name)
		return err
	})
	return list, err
}

// SetACL gives an inode its acl.Access or acl.Default, or with nil removes that. An access ACL sets
// the mode too. dropSetGID then clears that bit, as it must for a caller outside the file's group.
func (f *FS) SetACL(ctx context.Context, ino uint64, name string, list acl.ACL, dropSetGID bool) error {
	return f.update(ctx, func(t *txn) error {
		n, err := t.inode(ino)
		if err != nil {
			return err
		}
		if t.removeXattr(n, name) || list != nil {
			n.Ctime = t.now
		}
		if list == nil {
			return nil
		} else if err := checkTakesACL(n, name); err != nil {
			return err
		}
		if name == acl.Access {
			if n.Mode = list.Mode(n.Mode); dropSetGID {
				n.Mode &^= syscall.S_ISGID
			}
			if !list.Extended() {
				return nil
			}
		}
		return t.addXattrIfItFits(n, Xattr{name, list.Encode()})
	})
}

// inherit narrows the mode of a new inode by its directory's default ACL, and gives it that ACL. Only
// without one does the umask count.
func (t *txn) inherit(dir, n *Inode, umask uint32) {
	if n.Type() == syscall.S_IFLNK {
		return
	}
	list := t.acl(dir, acl.Default)
	if list == nil {
		n.Mode &^= umask & 0o777
		return
	}
	n.Mode &= list.Mode(n.Mode)
	if list.Extended() {
		t.addXattr(n, Xattr{acl.Access, list.Chmod(n.Mode).Encode()})
	}
	if n.IsDir() {
		t.addXattr(n, Xattr{acl.Default, list.Encode()})
	}
}
