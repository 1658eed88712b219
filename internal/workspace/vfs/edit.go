package vfs

import (
	"context"
	"errors"
	"iter"
	"path"
	"strings"
	"syscall"

	"wsfs/internal/base/acl"
	"wsfs/internal/storage/volume"
)

// EditKind says what an Edit does.
type EditKind byte

// The kinds of Edit. The first two make missing directories, and remove whatever
// of another type is in their way.
const (
	PutFile EditKind = iota + 1
	PutDir
	RemoveFile // if it is a regular one
	RemoveDir  // if it is empty
)

// Edit is one change to a clean path beneath the root. What it makes belongs to
// the owner of its directory, and inherits a default ACL. A file that it rewrites
// keeps its mode, ACL and owner.
type Edit struct {
	Kind EditKind
	Path string
	// Staged is the content for PutFile, from Builder.Stage.
	Staged uint64
	// Seen is the file that the Edit's author saw at Path, or zero for none.
	Seen Digest
	// Clears is set if its author saw something of another type in the way.
	Clears bool
}

// editUmask applies to what an Edit makes.
const editUmask = 0o022

// ErrUnchanged reports Edits that found the workspace as they would leave it.
var ErrUnchanged = errors.New("nothing to change")

// Stage starts the content of a file that is meant for a path, which Write then fills. It
// has no effect unless an Edit names it.
func (b *Builder) Stage(name string, size uint64, mtime Time) (staged uint64, err error) {
	if err := b.chunks.endFile(); err != nil {
		return 0, err
	} else if size > MaxFileSize {
		return 0, syscall.EFBIG
	}
	var n Inode
	err = b.staged.update(b.ctx, func(t *txn) error {
		n = Inode{Ino: t.NewIno(), Mode: syscall.S_IFREG | 0o666, Nlink: 1, Size: size, Atime: mtime, Mtime: mtime, Ctime: t.now, Birth: t.now}
		t.add(n)
		return nil
	})
	former, missing := b.old.Resolve(b.ctx, name)
	if missing != nil || !former.IsRegular() { // it only serves to save uploads
		former.Ino = 0
	}
	b.chunks.startFile(n, former.Ino)
	return n.Ino, err
}

// Apply is Install for a Builder that was filled only through Stage. It makes all the
// Edits at once, to the workspace as it is by then. It calls unseen for each path where
// that removes something that the Edit's author had not seen.
func (b *Builder) Apply(keep *volume.Snapshot, edits iter.Seq2[Edit, error], unseen func(path string)) error {
	if err := b.chunks.finish(); err != nil {
		return err
	}
	return b.replace(keep, func(staged, old volume.Root, onto func() *FS) (volume.Root, error) {
		e := editor{graft: graft{ctx: b.ctx, from: At(b.target.Store(), staged), onto: onto()}, unseen: unseen}
		for edit, err := range edits {
			if err == nil {
				err = e.apply(edit)
			}
			if err != nil {
				return old, err
			}
		}
		if !e.changed {
			return old, ErrUnchanged
		}
		return old, nil
	})
}

// editor applies Edits to a copy of the workspace's tree.
type editor struct {
	graft
	unseen  func(path string)
	changed bool

	lastPath string // of the directory last entered
	last     Inode
}

// find returns the zero Inode if there is no such entry.
func find(ctx context.Context, f *FS, dir uint64, name string) (Inode, error) {
	n, err := f.Lookup(ctx, dir, name)
	if errors.Is(err, syscall.ENOENT) {
		return Inode{}, nil
	}
	return n, err
}

// enter returns the directory at a path. One that is missing is made for an Edit
// that puts something, and is otherwise the zero Inode.
func (e *editor) enter(at string, edit Edit) (Inode, error) {
	if e.last.Ino != 0 && e.lastPath == at {
		return e.last, nil
	}
	dir, err := e.onto.Stat(e.ctx, RootIno)
	walked := ""
	for name := range strings.SplitSeq(at, "/") {
		if err != nil || name == "." || name == "" {
			break
		}
		parent := dir
		walked = path.Join(walked, name)
		if dir, err = find(e.ctx, e.onto, parent.Ino, name); err != nil || dir.IsDir() {
			continue
		}
		if edit.Kind != PutFile && edit.Kind != PutDir {
			return Inode{}, nil
		}
		if dir.Ino != 0 {
			if !edit.Clears {
				e.unseen(walked)
			}
			if err := e.unlink(parent, name, dir); err != nil {
				return dir, err
			}
		}
		err = e.change(parent, func(t *txn, parent *Inode) error {
			made, err := t.place(parent.Ino, name, Inode{Mode: syscall.S_IFDIR | 0o777, Owner: parent.Owner, Mtime: t.now}, nil)
			if err == nil {
				t.inherit(parent, made, editUmask)
				dir = *made
			}
			return err
		})
	}
	e.lastPath, e.last = at, dir
	return dir, err
}

// change runs fn on an inode, and marks that as modified.
func (e *editor) change(n Inode, fn func(*txn, *Inode) error) error {
	e.changed = true
	return e.onto.update(e.ctx, func(t *txn) error {
		n, err := t.inode(n.Ino)
		if err != nil {
			return err
		}
		n.touch(t.now)
		return fn(t, n)
	})
}

func (e *editor) unlink(dir Inode, name string, n Inode) error {
	if err := e.remove(dir.Ino, Entry{Name: name, Ino: n.Ino, Type: n.Type()}, 0); err != nil {
		return err
	}
	return e.change(dir, func(*txn, *Inode) error { return nil })
}

func (e *editor) apply(edit Edit) error {
	if edit.Kind == PutDir {
		_, err := e.enter(edit.Path, edit)
		return err
	}
	dir, err := e.enter(path.Dir(edit.Path), edit)
	if err != nil || dir.Ino == 0 {
		return err
	}
	name := path.Base(edit.Path)
	old, err := find(e.ctx, e.onto, dir.Ino, name)
	var digest Digest
	if err == nil && old.IsRegular() {
		digest, err = e.onto.Digest(e.ctx, old)
	}
	switch {
	case err != nil:
		return err
	case edit.Kind == RemoveDir && old.IsDir() && old.Size == 0:
		return e.unlink(dir, name, old)
	case edit.Kind == RemoveDir, edit.Kind == RemoveFile && !old.IsRegular():
		return nil
	case old.IsRegular() && digest != edit.Seen, old.Ino != 0 && !old.IsRegular() && !edit.Clears:
		e.unseen(edit.Path)
	}
	if edit.Kind == RemoveFile {
		return e.unlink(dir, name, old)
	}
	return e.put(dir, name, old, edit.Staged)
}

// put gives a name the content of a staged file. old is what has the name now, if
// anything.
func (e *editor) put(dir Inode, name string, old Inode, stagedIno uint64) error {
	staged, err := e.from.Stat(e.ctx, stagedIno)
	if err != nil {
		return err
	}
	if old.IsRegular() && old.Nlink == 1 {
		if err := e.rewrite(old.Ino, staged); err != nil {
			return err
		}
		return e.change(old, func(_ *txn, n *Inode) error {
			n.Mtime = staged.Mtime
			return nil
		})
	}
	// If the old file has other hard links, they keep the old content.
	staged.Owner = dir.Owner
	var oldACL acl.ACL
	if old.IsRegular() {
		staged.Mode, staged.Owner = old.Mode, old.Owner
		if oldACL, err = e.onto.ACL(e.ctx, old.Ino, acl.Access); err != nil {
			return err
		}
	}
	if old.Ino != 0 {
		if err := e.unlink(dir, name, old); err != nil {
			return err
		}
	}
	if err := e.onto.copyInode(e.ctx, e.from, staged, staged.Ino); err != nil {
		return err
	}
	return e.change(dir, func(t *txn, dir *Inode) error {
		n, err := t.inode(staged.Ino)
		if err != nil {
			return err
		}
		if !old.IsRegular() {
			t.inherit(dir, n, editUmask)
		} else if oldACL != nil {
			t.addXattr(n, Xattr{acl.Access, oldACL.Encode()})
		}
		t.attach(dir, name, n.Ino, n)
		return nil
	})
}
