package vfs

import (
	"context"
	"errors"
	"slices"

	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/volume"
)

// Delta is what differs about one inode between two trees.
type Delta struct {
	Ino uint64
	// Before and After are set if the attributes differ. A zero Mode then stands
	// for no inode.
	Before, After Inode
	Content       bool // its data differs, or its size
	Xattrs        bool

	sameUpTo uint64 // the offset before which no chunk differs
}

// Relink is a name that comes, goes or leads to another inode.
type Relink struct {
	Link
	Before, After uint64 // 0 for no inode
}

// Compare reports how two trees differ, at a cost that follows the difference.
// It calls name for each entry that comes, goes or leads to another inode, and
// inode once for each inode that differs in any way, after its names.
func Compare(ctx context.Context, s *volume.Store, before, after volume.Root, name func(Link) error, inode func(Delta) error) error {
	return CompareReaders(ctx, s.AtRoot(before), s.AtRoot(after), func(r Relink) error { return name(r.Link) }, inode)
}

// CompareReaders is Compare for trees that may have logs. It reads no data, so it takes a chunk in a
// log to differ if its file's attributes do.
func CompareReaders(ctx context.Context, before, after *volume.Reader, name func(Relink) error, inode func(Delta) error) error {
	c := comparison{ctx: ctx, before: before, after: after, name: name, inode: inode}
	logged := slices.Concat(before.LogKeys(), after.LogKeys())
	slices.Sort(logged)
	logged = slices.Compact(logged)
	addLogged := func(upTo string) (err error) {
		for ; err == nil && len(logged) > 0 && logged[0] < upTo; logged = logged[1:] {
			err = c.addLogged(logged[0])
		}
		return err
	}
	err := btree.Diff(ctx, before.Store().Nodes(), before.Point().Root.Ref, after.Point().Root.Ref, func(d btree.Difference) error {
		if err := addLogged(d.Key); err != nil || len(logged) > 0 && logged[0] == d.Key {
			return err
		}
		return c.add(d)
	})
	if err == nil {
		err = addLogged(btree.End)
	}
	if err != nil {
		return err
	}
	return c.moveTo(0)
}

// comparison is one call of CompareReaders. It gets keys in their order.
type comparison struct {
	ctx           context.Context
	before, after *volume.Reader
	name          func(Relink) error
	inode         func(Delta) error

	delta Delta // of the last key's inode
}

func (c *comparison) moveTo(ino uint64) (err error) {
	if ino != c.delta.Ino {
		if c.delta.Ino != 0 {
			err = c.inode(c.delta)
		}
		c.delta = Delta{Ino: ino, sameUpTo: MaxFileSize}
	}
	return err
}

func (c *comparison) chunkDiffers(key string) {
	index, _ := splitNumber(key)
	c.delta.Content, c.delta.sameUpTo = true, min(c.delta.sameUpTo, index*chunkSize)
}

func (c *comparison) addLogged(key string) error {
	if ino, k, _ := splitKey(key); k == kindChunk {
		if ino == c.delta.Ino && c.delta.Before != c.delta.After {
			c.chunkDiffers(key)
		}
		return nil
	}
	d := btree.Difference{Key: key}
	get := func(r *volume.Reader, value *string, present *bool) error {
		return r.View(c.ctx, func(tx *volume.Tx) error {
			*value, *present = tx.Get(key)
			return nil
		})
	}
	if err := errors.Join(get(c.before, &d.Old, &d.InOld), get(c.after, &d.New, &d.InNew)); err != nil || d.InOld == d.InNew && d.Old == d.New {
		return err
	}
	return c.add(d)
}

func (c *comparison) add(d btree.Difference) error {
	ino, k, suffix := splitKey(d.Key)
	if err := c.moveTo(ino); err != nil {
		return err
	}
	var errBefore, errAfter error
	switch k {
	case kindInode:
		if d.InOld {
			errBefore = c.delta.Before.decode(ino, d.Old)
		}
		if d.InNew {
			errAfter = c.delta.After.decode(ino, d.New)
		}
		c.delta.Content = c.delta.Before.Size != c.delta.After.Size
	case kindChunk:
		var a, b volume.Stored
		a, errBefore = volume.DecodeStored(d.Old)
		if b, errAfter = volume.DecodeStored(d.New); a.Hash() != b.Hash() {
			c.chunkDiffers(d.Key)
		}
	case kindXattr:
		c.delta.Xattrs = true
	case kindName:
		// An absent entry does not decode, and leads to no inode.
		a, _ := decodeEntry(d.Key, d.Old)
		if b, _ := decodeEntry(d.Key, d.New); a.Ino != b.Ino {
			return c.name(Relink{Link{ino, suffix}, a.Ino, b.Ino})
		}
	}
	return errors.Join(errBefore, errAfter)
}
