package workspacefs

import (
	"context"
	"io"
	"syscall"

	"golang.org/x/sys/unix"

	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// Pack is tarutil.Pack for a user, of the directory that has a node ID. Programs may run meanwhile,
// but the kernel must first have sent the pages that they have written.
func (c *Conn) Pack(ctx context.Context, user User, node uint64, dst io.Writer, as string) (tarutil.Summary, error) {
	dir, err := (&copier{c, ctx, user}).openNode(node)
	if err != nil {
		return tarutil.Summary{}, err
	}
	return tarutil.PackFrom(ctx, dst, source{dir}, ".", as)
}

// source implements tarutil.Source.
type source struct{ handle }

func (s source) OpenDir(name string) (tarutil.Source, error) {
	dir, err := s.openDir(name)
	return source{dir}, err
}

func (s source) OpenFile(name string) (tarutil.Source, error) {
	var file handle
	err := s.on(name, func(n *vfs.Inode) error {
		if err := s.access(n, unix.R_OK); err != nil {
			return err
		}
		file = s.handleOf(n)
		file.node = s.nodes.remember(n.Ino)
		// If it has lost its name since it was found, its removal may have begun.
		now, err := file.inode()
		if err == nil && now.Nlink == 0 {
			err = syscall.ENOENT
		}
		return err
	})
	if err != nil {
		file.Close()
	}
	return source{file}, err
}

func (s source) Readlink(name string) (target string, err error) {
	err = s.on(name, func(n *vfs.Inode) error {
		if target = n.Target; n.Type() != syscall.S_IFLNK {
			return syscall.EINVAL
		}
		return nil
	})
	return target, err
}

func (s source) Xattrs(name string) (values map[string]string, err error) {
	err = s.on(name, func(n *vfs.Inode) error {
		listed, err := s.listedXattrs(s.ctx, n, s.isRoot())
		values = make(map[string]string, len(listed))
		for _, x := range listed {
			values[x.Name] = x.Value
		}
		return err
	})
	return values, err
}

// namesAtOnce bounds the names that Pack holds of each directory. A guest can make any number.
const namesAtOnce = 512

func (s source) Names(after string) (names []string, more bool, err error) {
	err = s.on("", func(n *vfs.Inode) (err error) {
		names, err = s.fs.Names(s.ctx, n.Ino, after, namesAtOnce)
		return err
	})
	return names, len(names) == namesAtOnce, err
}

func (s source) Pread(p []byte, offset int64) (size int, err error) {
	err = s.on("", func(n *vfs.Inode) (err error) {
		size, err = s.fs.Read(s.ctx, n.Ino, uint64(offset), p)
		return err
	})
	return size, err
}

func (s source) Lseek(offset int64, whence int) (int64, error) {
	var found uint64
	err := s.on("", func(n *vfs.Inode) (err error) {
		found, err = s.fs.Seek(s.ctx, n.Ino, uint64(offset), whence == unix.SEEK_HOLE)
		return err
	})
	return int64(found), err
}
