package vfs

import (
	"context"
	"errors"
	"syscall"

	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
)

// errUnproven ends a CheckChanges that has met a fault, or a change that it cannot judge.
var errUnproven = errors.New("the tree needs a whole check")

// CheckChanges reports whether Check would find no fault in the tree to, given that it finds none
// in the tree from. It reads only what the two do not share. It never says so wrongly, but may fail
// to: then only Check can tell, and name the faults.
//
// It calls chunk for each blob of a new or changed chunk. If the tree is sound, Check would make
// moreBlobs more such calls for it than for from.
func CheckChanges(ctx context.Context, s *volume.Store, from, to volume.Root, chunk func(ino uint64, ref pack.Ref) error) (sound bool, moreBlobs int64, err error) {
	c := &changeChecker{from: At(s, from), budget: minChangeBudget + to.Inodes}
	c.checker = checker{ctx: ctx, f: At(s, to), total: from.Usage, fault: func(uint64, string) { c.faulty = true }}
	c.chunk = func(ino uint64, ref pack.Ref) error {
		moreBlobs++
		return chunk(ino, ref)
	}
	err = btree.Diff(ctx, s.Nodes(), from.Ref, to.Ref, c.change)
	if err == nil {
		err = c.leave()
	}
	if errors.Is(err, errUnproven) || errors.Is(err, pack.ErrDamaged) {
		return false, 0, nil
	}
	return err == nil && !c.faulty && c.total == to.Usage, moreBlobs - c.droppedBlobs, err
}

// minChangeBudget is how many keys may change in the smallest tree. Past its budget, a whole check
// is cheaper. Chunks do not count, since they cost no lookups.
const minChangeBudget = 1000

// changeChecker has its checker visit each key that is new, or that depends on one which has gone.
// An inode's counts start from what it stated before, which was true.
type changeChecker struct {
	checker
	from         *FS
	budget       int64
	faulty       bool
	droppedBlobs int64

	ino uint64 // whose changes are being visited; checker.n is zero if the new tree lacks it
	old Inode  // zero if the old tree lacks it
}

func (c *changeChecker) change(d btree.Difference) error {
	ino, k, suffix := splitKey(d.Key)
	if k != kindChunk {
		c.budget--
	}
	switch {
	case c.faulty || c.budget < 0 || len(d.Key) < prefixSize:
		return errUnproven
	case ino == 0 && k == kindUnlinked:
		return c.changeUnlinked(d)
	case ino == 0 || k >= kindUnlinked || k == kindInode && suffix != "":
		return errUnproven
	case ino != c.ino:
		if err := errors.Join(c.leave(), c.enter(ino)); err != nil {
			return err
		}
	}
	if k == kindInode {
		return nil
	}
	if d.InOld {
		if err := c.drop(d.Key, d.Old); err != nil {
			return err
		}
	}
	if d.InNew {
		return c.visit(d.Key, d.New)
	}
	return nil
}

func (c *changeChecker) changeUnlinked(d btree.Difference) error {
	if d.InNew {
		return c.visit(d.Key, d.New)
	}
	ino, _ := splitNumber(d.Key)
	n, err := c.f.storedInode(c.ctx, ino)
	c.faulty = c.faulty || n.unlinked()
	return err
}

// enter starts on the changes of an inode.
func (c *changeChecker) enter(ino uint64) (err error) {
	c.ino = ino
	if c.old, err = c.from.storedInode(c.ctx, ino); err != nil {
		return err
	}
	if c.n, err = c.f.storedInode(c.ctx, ino); err != nil || c.old.Ino == 0 {
		return err
	}
	old := &c.old
	if c.n.Ino != 0 && (c.n.Type() != old.Type() || old.unlinked() && !c.n.unlinked()) {
		return errUnproven // what was not checked before matters now
	}
	c.total.Inodes--
	c.total.Bytes -= old.charged()
	c.counts[kindChunk], c.counts[kindParent], c.xattrs = old.chunks, uint64(old.Nlink), old.xattrBytes
	if old.IsDir() {
		c.counts[kindName], c.counts[kindCookie], c.subdirs = old.Size, old.Size, uint64(old.Nlink)-2
	}
	if old.unlinked() {
		c.total.Unlinked--
	} else if old.IsDir() && ino == RootIno {
		c.counts[kindParent] = 0
	} else if old.IsDir() {
		c.counts[kindParent] = 1
	}
	return nil
}

// leave checks the keys that have stayed, where the change of their inode may have broken them.
func (c *changeChecker) leave() error {
	if c.ino == 0 {
		return nil
	}
	var forbidden [][2]string // ranges that must be empty
	switch {
	case c.n.Ino == 0:
		forbidden = append(forbidden, [2]string{inodeKey(c.ino), keyOf(c.ino, kindUnlinked, "")})
	case c.n.unlinked() && c.n.IsDir() && c.n.Size > 0:
		return errUnproven // no path leads to what is beneath it
	case c.n.Size < c.old.Size:
		forbidden = append(forbidden, [2]string{chunkKey(c.ino, (c.n.Size+chunkSize-1)/chunkSize), endOf(c.ino, kindChunk)})
	}
	if !c.n.unlinked() {
		forbidden = append(forbidden, [2]string{unlinkedKey(c.ino), unlinkedKey(c.ino + 1)})
	}
	found := false
	err := c.f.view(c.ctx, func(t *txn) error {
		found = false
		for _, r := range forbidden {
			t.Scan(r[0], r[1], func(string, string) bool {
				found = true
				return false
			})
		}
		return nil
	})
	c.faulty = c.faulty || found
	err = errors.Join(err, c.endInode())
	c.counts, c.subdirs, c.xattrs = [kindUnlinked]uint64{}, 0, 0
	return err
}

// drop takes a key of the old tree out of the counts, and checks again the key that depends on it.
func (c *changeChecker) drop(key, value string) error {
	_, k, suffix := splitKey(key)
	c.counts[k]--
	switch k {
	case kindName, kindCookie:
		e, err := decodeEntry(key, value)
		if err != nil {
			return err
		}
		if k == kindCookie {
			return c.revisit(keyOf(c.ino, kindName, e.Name))
		}
		if e.Type == syscall.S_IFDIR {
			c.subdirs--
		}
		return c.revisit(parentKey(e.Ino, c.ino, e.Name))
	case kindParent:
		dir, name := splitNumber(key)
		return c.revisit(keyOf(dir, kindName, name))
	case kindChunk:
		stored, err := volume.DecodeStored(value)
		for range stored.Blobs {
			c.droppedBlobs++
		}
		return err
	}
	c.xattrs -= uint64(len(suffix) + len(value))
	return nil
}

// revisit checks an entry or a reverse entry, if the new tree has it, and counts nothing.
func (c *changeChecker) revisit(key string) error {
	value, exists, err := c.f.storedValue(c.ctx, key)
	if !exists || err != nil {
		return err
	}
	aside := checker{ctx: c.ctx, f: c.f, fault: c.fault}
	aside.n.Ino, _, _ = splitKey(key)
	return aside.visit(key, value)
}

func (f *FS) storedValue(ctx context.Context, key string) (value string, exists bool, err error) {
	err = f.view(ctx, func(t *txn) error {
		value, exists = t.Get(key)
		return nil
	})
	return value, exists, err
}

// storedInode returns the zero Inode if there is none.
func (f *FS) storedInode(ctx context.Context, ino uint64) (n Inode, _ error) {
	value, exists, err := f.storedValue(ctx, inodeKey(ino))
	if exists && err == nil {
		err = n.decode(ino, value)
	}
	return n, err
}
