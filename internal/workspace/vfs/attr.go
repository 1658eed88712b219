package vfs

import (
	"context"
	"syscall"
)

// Stat returns an inode.
func (f *FS) Stat(ctx context.Context, ino uint64) (n Inode, err error) {
	tree, there := f.holding(ino)
	err = tree.view(ctx, func(t *txn) (err error) {
		n, err = t.peek(there)
		return err
	})
	if err == nil && tree != f {
		n.Ino, n.Nlink = ino, 0
	}
	return n, err
}

// Field is a set of attributes to change.
type Field uint

// The attributes that SetAttr can change.
const (
	SetPerm Field = 1 << iota
	SetUID
	SetGID
	SetSize
	SetAtime
	SetMtime
	SetAtimeNow
	SetMtimeNow
	// DropSetID clears the set-id bits, as a write or a chown must.
	DropSetID
)

// SetAttr copies the chosen fields from to, and returns the result.
func (f *FS) SetAttr(ctx context.Context, ino uint64, fields Field, to Inode) (result Inode, err error) {
	if fields&SetSize != 0 {
		if err := f.freeInSteps(ctx, ino, to.Size, MaxFileSize, true); err != nil {
			return result, err
		}
	}
	err = f.update(ctx, func(t *txn) error {
		n, err := t.inode(ino)
		if err == nil && fields&SetSize != 0 {
			_, err = t.file(ino)
			if err == nil {
				err = t.resize(n, to.Size)
			}
		}
		if err != nil {
			return err
		}
		if fields&DropSetID != 0 {
			n.dropSetID()
		}
		if fields&(SetUID|SetGID|SetSize) != 0 {
			t.dropCapabilities(n)
		}
		if fields&SetPerm != 0 {
			n.Mode = n.Type() | to.Mode&permBits
		}
		if fields&SetUID != 0 {
			n.UID = to.UID
		}
		if fields&SetGID != 0 {
			n.GID = to.GID
		}
		if fields&SetAtimeNow != 0 {
			n.Atime = t.now
		} else if fields&SetAtime != 0 {
			n.Atime = to.Atime
		}
		if fields&SetMtimeNow != 0 {
			n.Mtime = t.now
		} else if fields&SetMtime != 0 {
			n.Mtime = to.Mtime
		}
		n.Ctime = t.now
		result = *n
		return nil
	})
	return result, err
}

func (n *Inode) dropSetID() {
	if n.IsDir() {
		return
	}
	n.Mode &^= syscall.S_ISUID
	// Without group execute, the bit does not grant anything.
	if n.Mode&syscall.S_IXGRP != 0 {
		n.Mode &^= syscall.S_ISGID
	}
}

// dropCapabilities takes away the privileges that were given to a file's former
// content or owner.
func (t *txn) dropCapabilities(n *Inode) {
	if n.IsRegular() {
		t.removeXattr(n, "security.capability")
	}
}
