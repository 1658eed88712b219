package vfs

import (
	"context"
	"fmt"
	"syscall"

	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
)

// Check reads every key of a tree that does not change, in little memory. It
// calls fault for each broken invariant, and chunk for each blob of a chunk. Its
// error says that the tree could not be read to the end.
func (f *FS) Check(ctx context.Context, fault func(ino uint64, problem string), chunk func(ino uint64, ref pack.Ref) error) error {
	c := &checker{ctx: ctx, f: f, fault: fault, chunk: chunk}
	if err := c.visitRange("", btree.End); err != nil {
		return err
	}
	if err := c.endInode(); err != nil {
		return err
	}
	if want := f.Usage(); c.total != want {
		fault(RootIno, fmt.Sprintf("the totals say %+v, but the tree holds %+v", want, c.total))
	}
	return nil
}

// CheckData calls chunk as Check does, but only for some inodes, of a tree that has no fault.
func (f *FS) CheckData(ctx context.Context, inos []uint64, chunk func(ino uint64, ref pack.Ref) error) error {
	for _, ino := range inos {
		c := &checker{ctx: ctx, f: f, fault: func(uint64, string) {}, chunk: chunk}
		var err error
		if c.n, err = f.storedInode(ctx, ino); err == nil {
			err = c.visitRange(chunkKey(ino, 0), endOf(ino, kindChunk))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *checker) visitRange(from, to string) error {
	type pair struct{ key, value string }
	var page []pair
	for ; ; from = page[len(page)-1].key + "\x00" {
		err := c.f.view(c.ctx, func(t *txn) error {
			page = page[:0]
			t.Scan(from, to, func(key, value string) bool {
				page = append(page, pair{key, value})
				return len(page) < batchSize
			})
			return c.ctx.Err()
		})
		for i := 0; err == nil && i < len(page); i++ {
			err = c.visit(page[i].key, page[i].value)
		}
		if err != nil || len(page) < batchSize {
			return err
		}
	}
}

type checker struct {
	ctx   context.Context
	f     *FS
	fault func(uint64, string)
	chunk func(uint64, pack.Ref) error
	total volume.Usage

	n       Inode // whose keys are being visited
	counts  [kindUnlinked]uint64
	subdirs uint64
	xattrs  uint64
}

// expect reports a fault unless key has a value that ok accepts.
func (c *checker) expect(key, problem string, ok func(value string) bool) error {
	found := false
	err := c.f.view(c.ctx, func(t *txn) error {
		value, exists := t.Get(key)
		found = exists && (ok == nil || ok(value))
		return nil
	})
	if err == nil && !found {
		c.fault(c.n.Ino, problem)
	}
	return err
}

func (c *checker) inodeIs(ino uint64, problem string, ok func(n *Inode) bool) error {
	return c.expect(inodeKey(ino), problem, func(value string) bool {
		var n Inode
		return n.decode(ino, value) == nil && ok(&n)
	})
}

func (c *checker) visit(key, value string) error {
	ino, k, suffix := splitKey(key)
	if k == kindInode {
		if err := c.endInode(); err != nil {
			return err
		}
		return c.n.decode(ino, value)
	}
	number, name := splitNumber(key)
	if ino == 0 && k == kindUnlinked {
		return c.inodeIs(number, fmt.Sprintf("inode %d is listed as unlinked but is not", number), (*Inode).unlinked)
	}
	if ino != c.n.Ino || k >= kindUnlinked {
		c.fault(ino, fmt.Sprintf("a key of kind %d belongs to no inode", k))
		return nil
	}
	c.counts[k]++
	switch k {
	case kindName:
		return c.visitEntry(key, value)
	case kindParent:
		entry := keyOf(number, kindName, name)
		return c.expect(entry, fmt.Sprintf("its name %q is not in directory %d", name, number), func(value string) bool {
			e, err := decodeEntry(entry, value)
			return err == nil && e.Ino == ino
		})
	case kindChunk:
		stored, err := volume.DecodeStored(value)
		if err != nil || !c.n.IsRegular() || number*chunkSize >= c.n.Size {
			c.fault(ino, fmt.Sprintf("chunk %d is malformed or lies past the end", number))
			return nil
		}
		for ref := range stored.Blobs {
			if err := c.chunk(ino, ref); err != nil {
				return err
			}
		}
	case kindXattr:
		c.xattrs += uint64(len(suffix) + len(value))
	}
	return nil
}

func (c *checker) visitEntry(key, value string) error {
	e, err := decodeEntry(key, value)
	if err != nil {
		return err
	}
	if e.Type == syscall.S_IFDIR {
		c.subdirs++
	}
	problem := fmt.Sprintf("the records of its entry %q disagree", e.Name)
	if err := c.expect(numberKey(c.n.Ino, kindCookie, e.Cookie), problem, func(v string) bool { return v == e.byCookie() }); err != nil {
		return err
	}
	if err := c.expect(parentKey(e.Ino, c.n.Ino, e.Name), problem, nil); err != nil {
		return err
	}
	return c.inodeIs(e.Ino, problem, func(n *Inode) bool { return n.Type() == e.Type })
}

// endInode compares an inode with the keys that were counted for it.
func (c *checker) endInode() (err error) {
	n := &c.n
	if n.Ino == 0 {
		return nil
	}
	defer func() { c.counts, c.subdirs, c.xattrs = [kindUnlinked]uint64{}, 0, 0 }()
	c.total.Inodes++
	c.total.Bytes += n.charged()
	count := func(what string, stated, found uint64) {
		if stated != found {
			c.fault(n.Ino, fmt.Sprintf("it states %d %s but has %d", stated, what, found))
		}
	}
	names, entries := c.counts[kindParent], uint64(0)
	if n.IsDir() {
		entries = n.Size
	}
	count("entries", entries, c.counts[kindName])
	count("listed entries", entries, c.counts[kindCookie])
	if n.unlinked() {
		// It may be half reclaimed, so its content is not counted.
		c.total.Unlinked++
		count("links", 0, names)
		return c.expect(unlinkedKey(n.Ino), "it has no name and is not listed as unlinked", nil)
	}
	count("chunks", n.chunks, c.counts[kindChunk])
	count("bytes of attributes", n.xattrBytes, c.xattrs)
	if !n.IsDir() {
		count("links", uint64(n.Nlink), names)
		return nil
	}
	count("links", uint64(n.Nlink), 2+c.subdirs)
	if n.Ino == RootIno {
		count("names", 0, names)
		return nil
	}
	count("names", 1, names)
	return c.checkReachable()
}

func (c *checker) checkReachable() error {
	dir := c.n.Ino
	err := c.f.view(c.ctx, func(t *txn) error {
		dir = c.n.Ino
		for steps := t.Usage.Inodes; steps > 0 && dir > RootIno; steps-- {
			dir = t.firstLink(dir).Dir
		}
		return nil
	})
	if err == nil && dir != RootIno {
		c.fault(c.n.Ino, "no path from the root leads to it")
	}
	return err
}
