package vfs

import (
	"cmp"
	"errors"
	"path"
	"syscall"

	"wsfs/internal/storage/volume"
)

// PathAction says what a PathChange does.
type PathAction string

// The actions.
const (
	WritePath  PathAction = "write" // makes a regular file
	MakeDir    PathAction = "mkdir"
	SetPath    PathAction = "set"    // changes only the owner or the mode
	RemovePath PathAction = "remove" // with all that is beneath it
)

// PathChange is a change to one path. Unlike an Edit, it fails where something is in its way. It
// crosses the control socket as JSON, so its fields cannot be renamed.
type PathChange struct {
	Action PathAction
	Path   string // clean, absolute and UTF-8; no symbolic link is followed
	Size   uint64 // of the content, for WritePath
	// Force makes missing parents, replaces a file, and accepts a directory that exists as it is.
	Force bool

	// Without these, what is new gets the owner of its directory and the usual mode.
	UID, GID, Mode *uint32
	// RootOwner is who the root belongs to in the caller's view. See MapOwner.
	RootOwner Owner
}

// Change is Install for one change, which it makes to the workspace as it is by then. staged is
// the content for WritePath, from Stage. The result has its owner in the caller's view.
func (b *Builder) Change(c PathChange, staged uint64) (result Inode, err error) {
	if !path.IsAbs(c.Path) || path.Clean(c.Path) != c.Path {
		return result, syscall.EINVAL
	}
	if err := b.chunks.finish(); err != nil {
		return result, err
	}
	err = b.replace(nil, func(content, old volume.Root, onto func() *FS) (_ volume.Root, err error) {
		e := editor{graft: graft{ctx: b.ctx, from: At(b.target.Store(), content), onto: onto()}, unseen: func(string) {}}
		result, err = e.changePath(c, staged)
		return old, err
	})
	return result, err
}

func (e *editor) changePath(c PathChange, staged uint64) (Inode, error) {
	dir, dirErr := e.onto.Resolve(e.ctx, path.Dir(c.Path))
	n, err := e.onto.Resolve(e.ctx, c.Path)
	exists := err == nil
	if makes := c.Action == WritePath || c.Action == MakeDir; makes && errors.Is(err, syscall.ENOENT) && (c.Force || dirErr == nil) {
		err = nil
	}
	switch {
	case err != nil:
	case c.Action == RemovePath && n.Ino == RootIno:
		err = syscall.EPERM
	case c.Action == RemovePath:
		return Inode{}, cmp.Or(dirErr, e.unlink(dir, path.Base(c.Path), n))
	case c.Action == SetPath:
	case c.Action == WritePath && n.IsDir():
		err = syscall.EISDIR
	case exists && (!c.Force || c.Action == MakeDir && !n.IsDir()):
		err = syscall.EEXIST
	case c.Action == WritePath:
		err = e.apply(Edit{Kind: PutFile, Path: c.Path[1:], Staged: staged})
	case c.Action != MakeDir:
		err = syscall.EINVAL
	case exists:
		c.UID, c.GID, c.Mode = nil, nil, nil
	default:
		err = e.apply(Edit{Kind: PutDir, Path: c.Path[1:]})
	}
	if err != nil {
		return n, err
	}
	return e.setAttributes(c)
}

func (e *editor) setAttributes(c PathChange) (Inode, error) {
	n, err := e.onto.Resolve(e.ctx, c.Path)
	if err != nil {
		return n, err
	}
	owners, err := e.onto.MapOwner(e.ctx, c.RootOwner)
	if err != nil {
		return n, err
	}
	shown := owners.Swap(n.Owner)
	to := Inode{Mode: *cmp.Or(c.Mode, &n.Mode), Owner: owners.Swap(Owner{UID: *cmp.Or(c.UID, &shown.UID), GID: *cmp.Or(c.GID, &shown.GID)})}
	var fields Field
	if to.Owner != n.Owner {
		fields |= SetUID | SetGID | DropSetID
	}
	if c.Mode != nil {
		fields |= SetPerm
	}
	// A new owner of the root would change how the owners of all other files are shown.
	if fields&SetUID != 0 && n.Ino == RootIno || fields&SetPerm != 0 && n.Type() == syscall.S_IFLNK {
		return n, syscall.EPERM
	} else if fields != 0 {
		n, err = e.onto.SetAttr(e.ctx, n.Ino, fields, to)
	}
	n.Owner = owners.Swap(n.Owner)
	return n, err
}
