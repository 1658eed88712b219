package workspacefs

import (
	"context"

	"golang.org/x/sys/unix"

	"wsfs/internal/workspace/vfs"
)

// Dir is a directory as one of the kernel's users reaches it, without the kernel. It is a tarutil.Source.
type Dir struct{ source }

// Root returns the root directory for a user. It can be used until ctx ends.
func (c *Conn) Root(ctx context.Context, user User) (Dir, error) {
	reader := &copier{c, ctx, user}
	root, err := c.fs.Stat(ctx, vfs.RootIno)
	return Dir{source{reader.handleOf(&root)}}, err
}

// Search fails unless the user may look names up in d.
func (d Dir) Search() error {
	return d.on("", func(n *vfs.Inode) error { return d.access(n, unix.X_OK) })
}

// Enter is OpenDir for a step of a path, which needs no right to read the directory.
func (d Dir) Enter(name string) (next Dir, err error) {
	err = d.on(name, func(n *vfs.Inode) error {
		if next = (Dir{source{d.handleOf(n)}}); !n.IsDir() {
			return unix.ENOTDIR
		}
		return nil
	})
	return next, err
}
