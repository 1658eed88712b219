package vfs

import (
	"context"
	"errors"
	"path"
	"strings"
	"syscall"

	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
)

// Builder makes a whole tree beside a workspace, from paths and bytes in any
// order that an archive may have, and then installs it in one step. Until then
// the workspace is untouched. It is not safe for concurrent use.
type Builder struct {
	// ImpliedOwner owns the directories that are needed but never described.
	ImpliedOwner Owner
	// Veto, if set, is called once the new tree is known. An error from it fails Install.
	Veto func(before, after volume.Root) error

	ctx     context.Context
	cancel  context.CancelFunc
	target  *FS
	draft   *volume.Draft
	staged  *FS
	old     *FS              // the workspace when the Builder began, for chunks to reuse
	damaged map[pack.ID]bool // packs whose chunks are not reused
	release func()
	chunks  *chunkPipeline

	// open holds the directories along the path last used, from the root down.
	open []openDir
	// implied marks the directories that have been needed but not described.
	implied map[uint64]bool
}

type openDir struct {
	name string
	ino  uint64
	old  uint64 // the directory at that path in the old tree, or zero
}

// NewBuilder starts an empty tree whose root is like the workspace's. The
// caller must Close it.
func (f *FS) NewBuilder(ctx context.Context) (*Builder, error) {
	if f.writer == nil {
		return nil, volume.ErrReadOnly
	}
	if f.Usage().Inodes > 1 {
		if err := f.writer.Commit(ctx); err != nil {
			return nil, err
		}
	}
	root, err := f.Stat(ctx, RootIno)
	if err != nil {
		return nil, err
	}
	b := &Builder{target: f, open: []openDir{{ino: RootIno, old: RootIno}}, implied: map[uint64]bool{RootIno: true}}
	b.ctx, b.cancel = context.WithCancel(ctx)
	var pinned volume.Root
	pinned, b.release = f.writer.Pin()
	b.old, b.damaged = At(f.Store(), pinned), f.Store().DamagedPacks()
	b.draft = f.writer.NewDraft(b.ctx, volume.Root{})
	b.staged = &FS{vol: b.draft, quota: f.quota}
	b.chunks = newChunkPipeline(b)
	err = b.staged.update(ctx, func(t *txn) error {
		root.Size, root.Nlink, root.xattrBytes = 0, 2, 0
		t.add(root)
		return nil
	})
	if err != nil {
		b.Close()
		return nil, err
	}
	return b, nil
}

// Close ends the Builder. What it did not install is left to the collector.
func (b *Builder) Close() {
	b.cancel()
	_ = b.chunks.finish() // only stops the workers
	b.draft.Close()
	b.release()
}

// enter returns the directory at a path, and makes what is missing of it.
func (b *Builder) enter(dir string) (openDir, error) {
	depth := 1
	for name := range strings.SplitSeq(dir, "/") {
		if name == "" {
			continue
		}
		if depth == len(b.open) || b.open[depth].name != name {
			next, err := b.subdir(b.open[depth-1], name)
			if err != nil {
				return next, err
			}
			b.open = append(b.open[:depth], next)
		}
		depth++
	}
	return b.open[depth-1], nil
}

func (b *Builder) subdir(parent openDir, name string) (openDir, error) {
	n, err := b.staged.Lookup(b.ctx, parent.ino, name)
	if errors.Is(err, syscall.ENOENT) {
		err = b.staged.update(b.ctx, func(t *txn) error {
			made, err := t.place(parent.ino, name, Inode{Mode: syscall.S_IFDIR | 0o755, Owner: b.ImpliedOwner, Mtime: t.now}, nil)
			if err == nil {
				n = *made
			}
			return err
		})
		b.implied[n.Ino] = true
	}
	if err == nil && !n.IsDir() {
		err = syscall.ENOTDIR
	}
	return openDir{name, n.Ino, b.oldInode(parent, name, syscall.S_IFDIR)}, err
}

// oldInode returns the old tree's inode of that name and type, or zero. It only
// serves to save uploads, so an old tree that cannot be read is no obstacle.
func (b *Builder) oldInode(parent openDir, name string, fileType uint32) uint64 {
	if parent.old == 0 {
		return 0
	}
	if n, err := b.old.Lookup(b.ctx, parent.old, name); err == nil && n.Type() == fileType {
		return n.Ino
	}
	return 0
}

// Add puts a file of any type at a clean path, with the Mode, Owner, Mtime, Size and
// Target of spec. It replaces an earlier file there, or gives an earlier directory the
// new attributes. A regular file is all holes until Write fills it.
func (b *Builder) Add(name string, spec Inode, xattrs []Xattr) error {
	if err := b.chunks.endFile(); err != nil {
		return err
	} else if !xattrsFit(xattrs) {
		return syscall.E2BIG
	}
	dir, base := path.Split(name)
	parent, err := b.enter(dir)
	if err != nil {
		return err
	}
	var n Inode
	err = b.staged.update(b.ctx, func(t *txn) error {
		placed, err := t.place(parent.ino, base, spec, xattrs)
		if err == nil {
			n = *placed
		}
		return err
	})
	if err != nil {
		return err
	}
	delete(b.implied, n.Ino)
	if n.IsRegular() {
		b.chunks.startFile(n, b.oldInode(parent, base, syscall.S_IFREG))
	}
	return nil
}

// xattrsFit applies the bounds of SetXattr to all attributes of an inode.
func xattrsFit(xattrs []Xattr) bool {
	listed, total := 0, 0
	for _, x := range xattrs {
		listed, total = listed+len(x.Name)+1, total+len(x.Name)+len(x.Value)
	}
	return listed <= MaxXattrList && total <= maxXattrBytes
}

// place is the transaction of Add. The name "." stands for the directory itself.
func (t *txn) place(dirIno uint64, name string, spec Inode, xattrs []Xattr) (n *Inode, err error) {
	dir, err := t.dir(dirIno)
	if err != nil {
		return nil, err
	}
	n = dir
	if name != "." {
		if n, err = t.displace(dir, name, spec.IsDir()); err != nil {
			return nil, err
		}
	}
	if n == nil {
		if n, err = t.newInode(dir, spec); err != nil {
			return nil, err
		}
		t.attach(dir, name, n.Ino, n)
	} else if !spec.IsDir() {
		return nil, syscall.EISDIR
	}
	if n.IsRegular() {
		if n.Size, err = endOfRange(0, spec.Size); err != nil {
			return nil, err
		}
	}
	if n.Type() != syscall.S_IFLNK {
		n.Mode = n.Type() | spec.Mode&permBits
	}
	n.Owner, n.Atime, n.Mtime = spec.Owner, spec.Mtime, spec.Mtime
	t.replaceXattrs(n, xattrs)
	return n, nil
}

// displace unlinks a file that has the name, or returns the directory that does.
func (t *txn) displace(dir *Inode, name string, forDir bool) (*Inode, error) {
	_, e, n, err := t.named(dir.Ino, name)
	switch {
	case errors.Is(err, syscall.ENOENT):
		return nil, nil
	case err != nil:
		return nil, err
	case n.IsDir() && forDir:
		return n, nil
	case n.IsDir() || forDir:
		return nil, syscall.EEXIST
	}
	t.detach(dir, e, n)
	return nil, nil
}

// Link makes name a hard link to the earlier file at target.
func (b *Builder) Link(name, target string) error {
	n, err := b.staged.Resolve(b.ctx, target)
	if err != nil {
		return err
	}
	if n.IsDir() {
		return syscall.EPERM
	}
	dir, base := path.Split(name)
	parent, err := b.enter(dir)
	if err != nil {
		return err
	}
	return b.staged.update(b.ctx, func(t *txn) error {
		dir, err := t.dir(parent.ino)
		if err != nil {
			return err
		}
		linked, err := t.inode(n.Ino)
		if err != nil {
			return err
		}
		if _, err := t.displace(dir, base, false); err != nil {
			return err
		}
		t.attach(dir, base, t.NewIno(), linked)
		return nil
	})
}

// Write gives data to the file last added, at an offset beyond its earlier data.
func (b *Builder) Write(offset uint64, data []byte) error { return b.chunks.write(offset, data) }

// Install makes the tree the workspace's, or with merge lays it over that. For keep and
// the guarantees on return, see FS.Replace.
func (b *Builder) Install(keep *volume.Snapshot, merge bool) error {
	if err := b.chunks.finish(); err != nil {
		return err
	}
	if err := b.staged.Sweep(b.ctx); err != nil {
		return err
	}
	return b.replace(keep, func(staged, old volume.Root, onto func() *FS) (volume.Root, error) {
		if old.Inodes <= 1 && old.Bytes == 0 {
			return staged, nil
		}
		g := &graft{
			ctx: b.ctx, from: At(b.target.Store(), staged), onto: onto(), merge: merge,
			implied: b.implied, damaged: b.damaged, placed: map[uint64]uint64{}, kept: map[uint64]bool{},
		}
		return old, g.root()
	})
}

// replace gives the workspace a new tree. build either returns that tree, or calls onto
// for a writable copy of the old tree and edits the copy.
func (b *Builder) replace(keep *volume.Snapshot, build func(staged, old volume.Root, onto func() *FS) (volume.Root, error)) error {
	staged, err := b.draft.Root()
	if err != nil {
		return err
	}
	var grafted *volume.Draft
	defer func() {
		if grafted != nil {
			grafted.Close()
		}
	}()
	return b.target.Replace(b.ctx, keep, func(old volume.Root) (volume.Root, error) {
		root, err := build(staged, old, func() *FS {
			grafted = b.target.writer.NewDraft(b.ctx, old)
			return New(grafted)
		})
		if err == nil && grafted != nil {
			root, err = grafted.Root()
			if err == nil && exceeds(b.target.quota, old.Usage, root.Usage) {
				err = syscall.ENOSPC
			}
		}
		if err == nil && b.Veto != nil {
			err = b.Veto(old, root)
		}
		return root, err
	})
}
