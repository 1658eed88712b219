package vfs

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"syscall"
	"time"

	"wsfs/internal/storage/volume"
)

// txn is a transaction that sees its own changes to inodes. Each inode that it
// loads is written back, and the usage adjusted, if it differs at the end.
type txn struct {
	*volume.Tx
	now    Time
	inodes []*loaded
	spare  []*loaded
	owners OwnerMap

	restricted bool
	renamed    []renamed // kept only if restricted
}

type loaded struct {
	now, before Inode // a zero Mode stands for no inode
}

var txnPool = sync.Pool{New: func() any { return new(txn) }}

func begin(tx *volume.Tx) *txn {
	t := txnPool.Get().(*txn)
	t.Tx = tx
	return t
}

func (t *txn) end() {
	t.Tx, t.spare, t.inodes = nil, append(t.spare, t.inodes...), t.inodes[:0]
	t.owners, t.restricted, t.renamed = OwnerMap{}, false, t.renamed[:0]
	txnPool.Put(t)
}

func (f *FS) view(ctx context.Context, fn func(*txn) error) error {
	return f.vol.View(ctx, func(tx *volume.Tx) error {
		t := begin(tx)
		defer t.end()
		t.owners = f.owners
		return fn(t)
	})
}

// update runs fn, and refuses its result if that would grow past the quota or break the
// Rules.
func (f *FS) update(ctx context.Context, fn func(*txn) error) error {
	return f.updateWithin(ctx, f.quota, fn)
}

func (f *FS) updateWithin(ctx context.Context, quota int64, fn func(*txn) error) error {
	var refusal *Refusal
	err := f.vol.Update(ctx, func(tx *volume.Tx) error {
		t := begin(tx)
		defer t.end()
		t.now, t.restricted, refusal = TimeOf(time.Now()), f.rules != nil, nil
		before := tx.Usage
		tx.Announce = f.announce
		err := fn(t)
		full := errors.Is(err, errOverQuota)
		if err != nil && !full {
			return err
		}
		if t.restricted {
			if refusal, err = f.rules.check(t, f.replaced.Load()); err != nil || refusal != nil {
				return cmp.Or(err, error(syscall.EROFS))
			}
		}
		for _, l := range t.inodes {
			t.writeBack(l)
		}
		if !full && !exceeds(quota, before, tx.Usage) {
			return nil
		}
		if t.restricted {
			refusal = &Refusal{Path: t.subject()}
		}
		return syscall.ENOSPC
	})
	// Report a refusal only if it was the result. If a read failed, its error has
	// replaced the errno, and the refusal may be wrong.
	if _, bare := err.(syscall.Errno); bare && refusal != nil { //nolint:errorlint // a wrapped errno is not the filesystem's
		f.rules.Refused(*refusal)
	}
	return err
}

func (t *txn) writeBack(l *loaded) {
	if l.now == l.before {
		return
	}
	ino := l.before.Ino
	t.Usage.Bytes += l.now.charged() - l.before.charged()
	if l.before.Mode == 0 {
		t.Usage.Inodes++
	}
	if l.now.Mode == 0 {
		t.Usage.Inodes--
		t.Delete(inodeKey(ino))
	} else {
		t.Put(inodeKey(ino), l.now.encode())
	}
	switch was, is := l.before.unlinked(), l.now.unlinked(); {
	case is && !was:
		t.Usage.Unlinked++
		t.Put(unlinkedKey(ino), "")
	case was && !is:
		t.Usage.Unlinked--
		t.Delete(unlinkedKey(ino))
	}
}

func (n *Inode) unlinked() bool { return n.Mode != 0 && n.Nlink == 0 }

func (t *txn) track(before, now Inode) *Inode {
	var l *loaded
	if last := len(t.spare) - 1; last >= 0 {
		l, t.spare = t.spare[last], t.spare[:last]
	} else {
		l = new(loaded)
	}
	l.before, l.now = before, now
	t.inodes = append(t.inodes, l)
	return &l.now
}

// add makes n an inode of the tree.
func (t *txn) add(n Inode) *Inode { return t.track(Inode{Ino: n.Ino}, n) }

// peek reads an inode that the transaction will not change.
func (t *txn) peek(ino uint64) (n Inode, err error) {
	value, ok := t.Get(inodeKey(ino))
	switch {
	case ok:
		err = n.decode(ino, value)
		n.Owner = t.owners.Swap(n.Owner)
	case ino == RootIno: // its first writer has yet to make it
		n = newRoot(Owner{}, Time{})
	default:
		err = syscall.ESTALE
	}
	return n, err
}

func newRoot(owner Owner, now Time) Inode {
	return Inode{Ino: RootIno, Mode: syscall.S_IFDIR | 0o755, Owner: owner, Nlink: 2, Atime: now, Mtime: now, Ctime: now, Birth: now}
}

// inode returns an inode to change. It is valid until the transaction ends.
func (t *txn) inode(ino uint64) (*Inode, error) {
	for _, l := range t.inodes {
		if l.before.Ino == ino {
			return &l.now, nil
		}
	}
	n, err := t.peek(ino)
	if err != nil {
		return nil, err
	}
	return t.track(n, n), nil
}

// dir is inode for a directory that can take entries.
func (t *txn) dir(ino uint64) (*Inode, error) {
	n, err := t.inode(ino)
	switch {
	case err != nil:
		return nil, err
	case !n.IsDir():
		return nil, syscall.ENOTDIR
	case n.Nlink == 0:
		return nil, syscall.ENOENT
	}
	return n, nil
}

// file is inode for a regular file.
func (t *txn) file(ino uint64) (*Inode, error) {
	n, err := t.inode(ino)
	if err == nil {
		err = checkRegular(n)
	}
	if err != nil {
		return nil, err
	}
	return n, nil
}

func checkRegular(n *Inode) error {
	switch {
	case n.IsDir():
		return syscall.EISDIR
	case !n.IsRegular():
		return syscall.EINVAL
	}
	return nil
}

// scanKind calls fn for the keys of one kind, from the given suffix on.
func (t *txn) scanKind(ino uint64, k kind, from string, fn func(key, value string) bool) {
	t.Scan(keyOf(ino, k, from), endOf(ino, k), fn)
}
