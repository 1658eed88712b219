package vfs

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"syscall"

	"wsfs/internal/storage/pack"
)

// MergeError reports a path that is a directory in just one of two merged trees.
type MergeError struct{ Path string }

func (e *MergeError) Error() string {
	return fmt.Sprintf("cannot merge %q, which is a directory on one side only", e.Path)
}

// graft changes a workspace's tree into a staged one, touching only what
// differs. So a directory or a file whose path survives keeps its
// inode number, and the two trees share all the nodes that they can.
type graft struct {
	ctx        context.Context
	from, onto *FS
	merge      bool              // keep what the staged tree does not have
	implied    map[uint64]bool   // staged directories that the archive needed but did not list
	damaged    map[pack.ID]bool  // an old file with a chunk in these gets the staged chunks
	placed     map[uint64]uint64 // hard-linked staged files → their inode number in onto
	kept       map[uint64]bool   // hard-linked old files that were reused for a staged one
}

func (g *graft) root() error {
	staged, err := g.from.Stat(g.ctx, RootIno)
	if err != nil {
		return err
	}
	return g.dir(".", RootIno, staged, false)
}

// dir makes the directory ino, at the path at, match a staged one. isNew says that ino is
// a fresh copy of it, with no entries yet.
func (g *graft) dir(at string, ino uint64, staged Inode, isNew bool) error {
	changed := false
	if !g.merge && !isNew {
		err := g.onto.Each(g.ctx, ino, func(old Listed) error {
			_, err := g.from.Lookup(g.ctx, staged.Ino, old.Name)
			if errors.Is(err, syscall.ENOENT) {
				changed = true
				return g.remove(ino, old.Entry, 0)
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	err := g.from.Each(g.ctx, staged.Ino, func(child Listed) error {
		placed, err := g.entry(at, ino, child)
		changed = changed || placed
		return err
	})
	if err != nil || isNew {
		return err
	}
	// In a merge, a directory that the archive did not list keeps its attributes. In a
	// replacement it gets those of a new directory, but for the mtime. The root always
	// keeps its own.
	described := !g.implied[staged.Ino]
	if described || !g.merge && ino != RootIno {
		if err := g.copyAttributes(ino, staged, described); err != nil {
			return err
		}
	}
	if !changed {
		return nil
	}
	return g.onto.update(g.ctx, func(t *txn) error {
		n, err := t.inode(ino)
		if err != nil {
			return err
		}
		n.Ctime = t.now
		if !described {
			n.Mtime = t.now
		}
		return nil
	})
}

// entry puts a staged entry into dir, and reports whether it had to change dir.
func (g *graft) entry(at string, dir uint64, staged Listed) (bool, error) {
	old, err := g.onto.Lookup(g.ctx, dir, staged.Name)
	exists := err == nil
	if !exists && !errors.Is(err, syscall.ENOENT) {
		return false, err
	}
	ino, placed := g.placed[staged.Ino]
	switch {
	case exists && old.IsDir() && staged.Inode.IsDir():
		return false, g.dir(path.Join(at, staged.Name), old.Ino, staged.Inode, false)
	case exists && g.merge && old.IsDir() != staged.Inode.IsDir():
		return false, &MergeError{path.Join(at, staged.Name)}
	case exists && placed && old.Ino == ino:
		return false, nil
	case exists && !placed:
		if reused, err := g.reuse(old, staged.Inode); err != nil || reused {
			return false, err
		}
	}
	if exists {
		if err := g.remove(dir, Entry{Name: staged.Name, Ino: old.Ino, Type: old.Type()}, 0); err != nil {
			return false, err
		}
	}
	if !placed {
		ino = staged.Ino
		g.rememberLinks(staged.Inode, staged.Inode)
		if err := g.onto.copyInode(g.ctx, g.from, staged.Inode, ino); err != nil {
			return false, err
		}
	}
	err = g.onto.update(g.ctx, func(t *txn) error {
		parent, err := t.dir(dir)
		if err != nil {
			return err
		}
		n, err := t.inode(ino)
		if err == nil {
			t.attach(parent, staged.Name, staged.Cookie, n)
		}
		return err
	})
	if err == nil && staged.Inode.IsDir() {
		err = g.dir(path.Join(at, staged.Name), ino, staged.Inode, true)
	}
	return true, err
}

// rememberLinks records that staged has become the inode chosen, for the other hard links
// of either.
func (g *graft) rememberLinks(staged, chosen Inode) {
	if staged.IsDir() {
		return
	}
	if staged.Nlink > 1 {
		g.placed[staged.Ino] = chosen.Ino
	}
	if staged.Nlink > 1 || chosen.Nlink > 1 {
		g.kept[chosen.Ino] = true
	}
}

// reuse keeps an old inode for a staged file, unless that would change what some other
// hard link leads to. A regular file may get new content. So a program that has a log
// open for appending goes on writing to the same file, as it does after a restore.
func (g *graft) reuse(old, staged Inode) (reused bool, err error) {
	if old.Type() != staged.Type() || old.Target != staged.Target || old.Rdev != staged.Rdev || g.kept[old.Ino] {
		return false, nil
	}
	same := old.Size == staged.Size
	if same && old.IsRegular() {
		if same, err = sameContent(g.ctx, g.onto, old.Ino, g.from, staged.Ino, 0); err != nil {
			return false, err
		}
	}
	if old.Nlink > 1 && (g.merge || !same) {
		if all, err := g.namesLeadTo(old, staged); err != nil || !all {
			return false, err
		}
	}
	if same && old.IsRegular() && len(g.damaged) > 0 {
		err := g.onto.EachExtent(g.ctx, old.Ino, func(e Extent) error {
			same = same && !e.Stored.Needs(g.damaged)
			return nil
		})
		if err != nil {
			return false, err
		}
	}
	if !same {
		if err := g.rewrite(old.Ino, staged); err != nil {
			return false, err
		}
	}
	g.rememberLinks(staged, old)
	return true, g.copyAttributes(old.Ino, staged, true)
}

// namesLeadTo reports whether every name of an old file is one of a staged file.
func (g *graft) namesLeadTo(old, staged Inode) (bool, error) {
	if old.Nlink > staged.Nlink {
		return false, nil
	}
	paths, err := g.onto.Paths(g.ctx, old.Ino)
	for _, at := range paths {
		n, err := g.from.Resolve(g.ctx, at)
		if errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.ENOTDIR) {
			return false, nil
		}
		if err != nil || n.Ino != staged.Ino {
			return false, err
		}
	}
	return err == nil, err
}

// rewrite gives a regular file the content of a staged one.
func (g *graft) rewrite(ino uint64, staged Inode) error {
	change := func(page []Extent, keep bool) error {
		return g.onto.update(g.ctx, func(t *txn) error {
			n, err := t.inode(ino)
			if err != nil {
				return err
			}
			for _, e := range page {
				if key := chunkKey(ino, e.Offset/chunkSize); keep {
					t.PutChunk(key, e.Stored)
				} else {
					t.Delete(key)
				}
			}
			n.Size, n.chunks, n.Ctime = staged.Size, staged.chunks, t.now
			return nil
		})
	}
	each := func(f *FS, from uint64, keep bool) error {
		for offset := uint64(0); ; {
			page, err := f.Extents(g.ctx, from, offset, pageSize)
			if err == nil {
				err = change(page, keep)
			}
			if err != nil || len(page) < pageSize {
				return err
			}
			offset = page[len(page)-1].Offset + chunkSize
		}
	}
	if err := each(g.onto, ino, false); err != nil {
		return err
	}
	return each(g.from, staged.Ino, true)
}

func (g *graft) sameAttributes(old, staged Inode) (same bool, xattrs []Xattr, err error) {
	var oldXattrs []Xattr
	if old.HasXattrs() || staged.HasXattrs() {
		xattrs, err = g.from.Xattrs(g.ctx, staged.Ino)
		if err == nil {
			oldXattrs, err = g.onto.Xattrs(g.ctx, old.Ino)
		}
	}
	return old.Mode == staged.Mode && old.Owner == staged.Owner && old.Mtime == staged.Mtime && slices.Equal(xattrs, oldXattrs), xattrs, err
}

// copyAttributes gives an inode the attributes of a staged one, if they differ.
func (g *graft) copyAttributes(ino uint64, staged Inode, withMtime bool) error {
	old, err := g.onto.Stat(g.ctx, ino)
	if err != nil {
		return err
	}
	if !withMtime {
		staged.Mtime = old.Mtime
	}
	same, xattrs, err := g.sameAttributes(old, staged)
	if err != nil || same {
		return err
	}
	return g.onto.update(g.ctx, func(t *txn) error {
		n, err := t.inode(ino)
		if err == nil {
			n.Mode, n.Owner, n.Mtime, n.Ctime = staged.Mode, staged.Owner, staged.Mtime, t.now
			t.replaceXattrs(n, xattrs)
		}
		return err
	})
}

// remove takes an entry and all beneath it away, and leaves the times alone.
func (g *graft) remove(dir uint64, e Entry, depth int) error {
	const maxDepth = 1 << 16 // keeps a hostile tree from overflowing the stack
	if depth > maxDepth {
		return fmt.Errorf("the workspace has directories nested more than %d deep: remove them, or restore a snapshot, first", maxDepth)
	}
	if e.Type == syscall.S_IFDIR {
		if err := g.onto.Each(g.ctx, e.Ino, func(child Listed) error { return g.remove(e.Ino, child.Entry, depth+1) }); err != nil {
			return err
		}
	}
	err := g.onto.update(g.ctx, func(t *txn) error {
		parent, entry, n, err := t.named(dir, e.Name)
		if err == nil {
			t.detach(parent, entry, n)
		}
		return err
	})
	if err != nil {
		return err
	}
	return g.onto.Reclaim(g.ctx, e.Ino)
}
