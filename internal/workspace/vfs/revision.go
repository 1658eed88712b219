package vfs

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"syscall"

	"wsfs/internal/storage/volume"
)

const (
	// maxStoring bounds the chunks that a Revision hashes and compresses at a time.
	maxStoring = 32

	// maxRevisedDepth bounds each walk from a directory towards the root. No archive may be that deep.
	maxRevisedDepth = 4096
)

// Revision is a copy of a workspace's tree that takes changes by inode number, and can then replace
// that tree in one step. Until then the workspace is untouched, and the data skips the journal.
//
// Times change only as the caller says, and what is set to the value that it has stays as it is. A
// file or a directory that loses its last name lasts until Finish, and may get another. A Revision
// is not safe for concurrent use, and is of no further use after an error.
type Revision struct {
	ctx    context.Context
	cancel context.CancelFunc
	target *FS
	base   volume.Root
	old    *FS // at base
	result volume.Root
	filesEditor

	loose map[uint64]bool // directories without a name
	moved map[uint64]bool // directories that were given a name
	grown map[uint64]bool // directories that were given an entry

	made     Link   // the name of the file that was made last
	madeFile uint64 // that file
	storing  []*storingChunk
}

// storingChunk is a chunk on its way into a pack. The fields after done are valid once it is closed.
type storingChunk struct {
	ino, index uint64
	done       chan struct{}
	old, now   volume.Stored
	err        error
}

// Revise starts from base, which is the workspace's committed tree, and which the caller has pinned.
// The caller must Close the Revision.
func (f *FS) Revise(ctx context.Context, base volume.Root) *Revision {
	r := &Revision{target: f, base: base, old: At(f.Store(), base), loose: map[uint64]bool{}, moved: map[uint64]bool{}, grown: map[uint64]bool{}}
	r.ctx, r.cancel = context.WithCancel(ctx)
	r.draft, r.damaged = f.writer.NewDraft(r.ctx, base), f.Store().DamagedPacks()
	r.tree = New(r.draft)
	if f.quota > 0 { // until Finish, all the old files may be there beside the new
		r.tree.quota = 2 * max(f.quota, base.Bytes, max(base.Inodes, inodeQuota(f.quota))*entryCost)
	}
	return r
}

// Close ends the Revision. What it did not install is left to the collector.
func (r *Revision) Close() {
	r.cancel()
	for _, c := range r.storing {
		<-c.done
	}
	r.draft.Close()
}

// Lookup returns the inode that a name leads to.
func (r *Revision) Lookup(dir uint64, name string) (Inode, error) {
	return r.tree.Lookup(r.ctx, dir, name)
}

// addName runs add on a directory that lacks a name. A socket or a device gives way.
func (r *Revision) addName(dirIno uint64, name string, add func(t *txn, dir *Inode) error) error {
	r.grown[dirIno] = true
	return r.tree.update(r.ctx, func(t *txn) error {
		if dir, e, n, err := t.named(dirIno, name); err == nil && slices.Contains([]uint32{syscall.S_IFSOCK, syscall.S_IFCHR, syscall.S_IFBLK}, e.Type) {
			t.detach(dir, e, n)
		}
		dir, err := t.vacant(dirIno, name)
		if err != nil {
			return err
		}
		dir.Ctime = t.now
		return add(t, dir)
	})
}

// Make adds a file as Builder.Add does, and returns its number.
func (r *Revision) Make(dir uint64, name string, spec Inode, xattrs []Xattr) (ino uint64, err error) {
	if !xattrsFit(xattrs) {
		return 0, syscall.E2BIG
	}
	err = r.addName(dir, name, func(t *txn, _ *Inode) error {
		n, err := t.place(dir, name, spec, xattrs)
		if err == nil {
			ino = n.Ino
		}
		return err
	})
	r.made, r.madeFile = Link{dir, name}, ino
	return ino, err
}

// Link gives a file another name, or a directory that has none a new one.
func (r *Revision) Link(dirIno uint64, name string, ino uint64) error {
	err := r.addName(dirIno, name, func(t *txn, dir *Inode) error {
		n, err := t.inode(ino)
		if err != nil {
			return err
		}
		if n.Ctime = t.now; !n.IsDir() {
			t.attach(dir, name, t.NewIno(), n)
			return nil
		} else if !r.loose[ino] {
			return syscall.EPERM
		}
		for above, depth := dirIno, 0; above != 0; above, depth = t.firstLink(above).Dir, depth+1 {
			if above == ino || depth == maxRevisedDepth {
				return syscall.ELOOP
			}
		}
		t.addEntry(dir, name, t.NewIno(), n)
		return nil
	})
	if r.loose[ino] {
		delete(r.loose, ino)
		r.moved[ino] = true
	}
	return err
}

// Unlink takes a name away. A directory keeps what it holds.
func (r *Revision) Unlink(dirIno uint64, name string) error {
	var gone Entry
	err := r.tree.update(r.ctx, func(t *txn) error {
		dir, e, n, err := t.named(dirIno, name)
		if err != nil {
			return err
		}
		if gone, dir.Ctime, n.Ctime = e, t.now, t.now; n.IsDir() {
			t.dropEntry(dir, e)
		} else {
			t.detach(dir, e, n)
		}
		return nil
	})
	if gone.Type == syscall.S_IFDIR {
		r.loose[gone.Ino] = true
	}
	return err
}

// Set gives a file the Mode, Owner, Mtime and Size of spec, and exactly these extended attributes,
// which are in order. If it shrinks, the chunk in which it now ends becomes a hole.
func (r *Revision) Set(ino uint64, spec Inode, xattrs []Xattr) error {
	n, err := r.tree.Stat(r.ctx, ino)
	switch {
	case err != nil:
		return err
	case spec.Type() != n.Type() || spec.Target != n.Target:
		return syscall.EINVAL
	case spec.Size > MaxFileSize:
		return syscall.EFBIG
	case !xattrsFit(xattrs):
		return syscall.E2BIG
	case n.IsRegular() && spec.Size < n.Size:
		if err := r.awaitChunks(0); err != nil {
			return err
		}
		from := spec.Size / chunkSize * chunkSize
		if err := r.zero(r.ctx, ino, Range{from, n.Size - from}); err != nil {
			return err
		}
	}
	return r.tree.update(r.ctx, func(t *txn) error {
		n, err := t.inode(ino)
		if err != nil {
			return err
		}
		before := *n
		if n.Owner, n.Mtime = spec.Owner, spec.Mtime; n.IsRegular() {
			n.Size = spec.Size
		}
		if n.Type() != syscall.S_IFLNK {
			n.Mode = n.Type() | spec.Mode&permBits
		}
		if !slices.Equal(t.xattrs(n), xattrs) {
			t.replaceXattrs(n, xattrs)
		} else if *n == before {
			return nil
		}
		n.Ctime = t.now
		return nil
	})
}

// PutChunk replaces a chunk of a regular file by data, and zeros after it. It does not upload what
// the file, or the one that had its name, has there already. An error may come from a later call.
func (r *Revision) PutChunk(ino, index uint64, data []byte) error {
	n, err := r.tree.Stat(r.ctx, ino)
	if err == nil {
		err = checkRegular(&n)
	}
	if err != nil {
		return err
	} else if len(data) > chunkSize || index >= (n.Size+chunkSize-1)/chunkSize || index*chunkSize+uint64(len(data)) > n.Size {
		return syscall.EINVAL
	}
	var name Link
	if ino == r.madeFile {
		name = r.made
	}
	c, data := &storingChunk{ino: ino, index: index, done: make(chan struct{})}, slices.Clone(data)
	r.storing = append(r.storing, c)
	go func() {
		defer close(c.done)
		_ = r.old.view(r.ctx, func(t *txn) error { // failing only costs an upload
			former := ino
			if name.Dir != 0 {
				e, _ := t.entry(name.Dir, name.Name)
				former = e.Ino
			}
			c.old = t.Chunk(chunkKey(former, index), 0, chunkSize).Stored
			return nil
		})
		c.now, c.err = r.store(r.ctx, data, c.old, index, isPageable(n.Size, index), true)
	}()
	return r.awaitChunks(maxStoring)
}

// Share gives a regular file the content of one in a committed tree, whose chunks the workspace may
// refer to. No data moves.
func (r *Revision) Share(ino uint64, tree *FS, source Inode) error {
	if err := r.awaitChunks(0); err != nil {
		return err
	}
	return (&graft{ctx: r.ctx, from: tree, onto: r.tree}).rewrite(ino, source)
}

// awaitChunks puts stored chunks into the tree, oldest first, until at most left are on their way.
func (r *Revision) awaitChunks(left int) error {
	for len(r.storing) > left {
		c := r.storing[0]
		<-c.done
		if r.storing = r.storing[1:]; c.err != nil {
			return c.err
		}
		err := r.tree.update(r.ctx, func(t *txn) error {
			n, err := t.file(c.ino)
			if err != nil || t.Chunk(chunkKey(c.ino, c.index), 0, chunkSize).Stored == c.now {
				return err
			}
			if n.Ctime = t.now; c.now.IsZero() {
				t.punch(n, c.index*chunkSize, (c.index+1)*chunkSize)
			} else {
				t.setChunk(n, c.index, c.now)
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// Finish removes what has no name, and stores the new tree. It fails with ENOSPC if that has grown
// past the quota.
//
// checkPath, if not nil, may refuse a path for its length or its depth. Finish calls it enough to be
// sure of all the paths that are new.
func (r *Revision) Finish(checkPath func(string) error) (root volume.Root, err error) {
	if err := r.awaitChunks(0); err != nil {
		return root, err
	}
	for ino := range r.loose {
		if err := r.removeLoose(ino); err != nil {
			return root, err
		}
	}
	if err := r.tree.Sweep(r.ctx); err != nil {
		return root, err
	} else if exceeds(r.target.quota, r.base.Usage, r.tree.Usage()) {
		return root, syscall.ENOSPC
	} else if err := r.checkPaths(checkPath); err != nil {
		return root, err
	}
	r.result, err = r.draft.Root()
	return r.result, err
}

func (r *Revision) removeLoose(ino uint64) error {
	g := graft{ctx: r.ctx, onto: r.tree}
	if err := r.tree.Each(r.ctx, ino, func(child Listed) error { return g.remove(ino, child.Entry, 0) }); err != nil {
		return err
	}
	return r.tree.update(r.ctx, func(t *txn) error {
		n, err := t.inode(ino)
		if err == nil {
			n.Nlink = 0
		}
		return err
	})
}

func (r *Revision) checkPaths(check func(string) error) error {
	if check == nil {
		return nil
	}
	pathIn := func(f *FS, dir uint64) (string, error) {
		paths, err := f.pathEnds(r.ctx, dir, maxRevisedDepth)
		return cmp.Or(paths...), cmp.Or(err, r.ctx.Err())
	}
	walked := map[uint64]bool{}
	var walk func(dir uint64, at string, deep bool) error
	walk = func(dir uint64, at string, deep bool) error {
		if walked[dir] {
			return nil
		}
		walked[dir] = deep
		return r.tree.Each(r.ctx, dir, func(child Listed) error {
			at := path.Join(at, child.Name)
			if err := check(at); err != nil || !deep || child.Type != syscall.S_IFDIR {
				return err
			}
			return walk(child.Ino, at, true)
		})
	}
	for dir := range r.moved {
		now, errNow := pathIn(r.tree, dir)
		before, errBefore := pathIn(r.old, dir)
		err := cmp.Or(errNow, errBefore)
		if err == nil && before != "" && (len(now) > len(before) || strings.Count(now, "/") > strings.Count(before, "/")) {
			err = walk(dir, now, true)
		}
		if err != nil {
			return err
		}
	}
	longestName := strings.Repeat("n", MaxName)
	for dir := range r.grown {
		now, err := pathIn(r.tree, dir)
		if err == nil && now != "" && check(path.Join(now, longestName)) != nil {
			err = walk(dir, now, false)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Install makes the finished tree the workspace's, which must not have changed meanwhile. For the
// guarantees on return, see FS.Replace.
func (r *Revision) Install() error {
	return r.target.Replace(r.ctx, nil, func(now volume.Root) (volume.Root, error) {
		if now != r.base {
			return now, fmt.Errorf("the workspace is %w: something else has changed it meanwhile", volume.ErrInUse)
		}
		return r.result, nil
	})
}
