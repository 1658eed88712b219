package snapshot

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"syscall"
	"time"

	"wsfs/fs"
	"wsfs/internal/base/rawname"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// File describes a file of any type.
type File struct {
	Name string `json:"name"`
	// Type is "file", "directory", "symlink", "fifo", "socket" or "device".
	Type     string    `json:"type"`
	Mode     uint32    `json:"mode"` // the 12 permission bits
	UID      uint32    `json:"uid"`
	GID      uint32    `json:"gid"`
	Links    uint32    `json:"links"`
	Size     int64     `json:"size"` // for a directory, its number of entries
	Modified time.Time `json:"modified"`
	Target   string    `json:"target,omitempty"`
	// These have the bytes of a Name or Target that is not UTF-8, which JSON alters.
	NameBase64   string `json:"name_base64,omitempty"`
	TargetBase64 string `json:"target_base64,omitempty"`
}

var typeNames = map[uint32]string{
	syscall.S_IFREG: "file", syscall.S_IFDIR: "directory", syscall.S_IFLNK: "symlink", syscall.S_IFIFO: "fifo",
	syscall.S_IFSOCK: "socket", syscall.S_IFCHR: "device", syscall.S_IFBLK: "device",
}

func fileOf(name string, n vfs.Inode) File {
	// JSON can only carry the years 0 to 9999.
	const first, last = -62167219200, 253402300799
	n.Mtime.Sec = min(max(n.Mtime.Sec, first), last)
	return File{
		name, typeNames[n.Type()], n.Mode &^ syscall.S_IFMT, n.UID, n.GID, n.Nlink, int64(n.Size), n.Mtime.Time().UTC(), n.Target,
		rawname.Base64(name), rawname.Base64(n.Target),
	}
}

// Tree is an open workspace or snapshot. It is for package sandbox, whose trees may have no spec.
type Tree struct {
	Reader *volume.Reader
	Name   string // what errors call it
}

// withTree calls fn with the tree of spec.
func withTree(ctx context.Context, s *fs.Store, spec string, fn func(Tree) error) error {
	r, err := read(ctx, s, spec)
	if err != nil {
		return err
	}
	defer r.Close()
	return fn(Tree{r, spec})
}

// open calls fn with the file at a path.
func (t Tree) open(ctx context.Context, name string, fn func(*vfs.FS, vfs.Inode) error) error {
	tree := vfs.New(t.Reader)
	n, err := tree.Resolve(ctx, path.Clean("/"+name))
	switch {
	case errors.Is(err, syscall.ENOTDIR):
		return fmt.Errorf("%q in %s: %w: part of the path is not a directory, and symbolic links are not followed", name, t.Name, fs.ErrNotFound)
	case errors.Is(err, syscall.ENOENT), errors.Is(err, syscall.ENAMETOOLONG), errors.Is(err, syscall.EINVAL):
		return fmt.Errorf("%q in %s: %w", name, t.Name, fs.ErrNotFound)
	case err != nil:
		return err
	}
	return fn(tree, n)
}

// ReadDir calls fn for each entry of a directory in spec, by name, or once if
// the path is not a directory. It follows no symbolic link.
func ReadDir(ctx context.Context, s *fs.Store, spec, dir string, fn func(File) error) error {
	return withTree(ctx, s, spec, func(t Tree) error { return t.ReadDir(ctx, dir, fn) })
}

// ReadFile copies a regular file in spec to dst. It follows no symbolic link.
func ReadFile(ctx context.Context, s *fs.Store, spec, name string, dst io.Writer) error {
	return withTree(ctx, s, spec, func(t Tree) error { return t.ReadFile(ctx, name, dst) })
}

// ReadDir is like the function ReadDir.
func (t Tree) ReadDir(ctx context.Context, dir string, fn func(File) error) error {
	if p := t.Reader.Point(); p.Root.Inodes == 0 && len(p.Log) == 0 && path.Clean("/"+dir) == "/" {
		return nil // the empty tree lacks even a root
	}
	return t.open(ctx, dir, func(tree *vfs.FS, n vfs.Inode) error {
		if !n.IsDir() {
			return fn(fileOf(path.Base(dir), n))
		}
		return tree.Each(ctx, n.Ino, func(l vfs.Listed) error { return fn(fileOf(l.Name, l.Inode)) })
	})
}

// ReadFile is like the function ReadFile.
func (t Tree) ReadFile(ctx context.Context, name string, dst io.Writer) error {
	return t.open(ctx, name, func(tree *vfs.FS, n vfs.Inode) error {
		if n.Target != "" {
			return fmt.Errorf("%w: %q is a symbolic link to %q: give that path", fs.ErrInvalid, name, n.Target)
		}
		if !n.IsRegular() {
			return fmt.Errorf("%w: %q is a %s, not a file", fs.ErrInvalid, name, typeNames[n.Type()])
		}
		buf := make([]byte, min(n.Size, 1<<20))
		for offset := uint64(0); offset < n.Size; offset += uint64(len(buf)) {
			got, err := tree.Read(ctx, n.Ino, offset, buf)
			if err = errors.Join(err, ctx.Err()); err != nil {
				return fmt.Errorf("read %q: %w", name, err)
			}
			if _, err := dst.Write(buf[:got]); err != nil {
				return err
			}
		}
		return nil
	})
}
