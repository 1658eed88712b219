package workspacefs

import (
	"context"
	"slices"
	"strings"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/workspace/vfs"
)

// servedXattr leaves out the system namespace. That holds ACLs, which would be
// stored but not enforced; refusing them makes tools fall back to plain modes.
func servedXattr(name string) bool {
	namespace, _, found := strings.Cut(name, ".")
	return found && (namespace == "user" || namespace == "trusted" || namespace == "security")
}

// listedXattrs returns the attributes that a program can read. An archive may have brought others,
// which stay for the next persist.
func (c *Conn) listedXattrs(ctx context.Context, n *vfs.Inode, isRoot bool) ([]vfs.Xattr, error) {
	if !n.HasXattrs() {
		return nil, nil
	}
	all, err := c.fs.Xattrs(ctx, n.Ino)
	return slices.DeleteFunc(all, func(x vfs.Xattr) bool {
		return !servedXattr(x.Name) || strings.HasPrefix(x.Name, "trusted.") && !isRoot ||
			strings.HasPrefix(x.Name, "user.") && !n.IsRegular() && !n.IsDir()
	}), err
}

// sizeOrCopy answers a request that asks for a size if dest is empty.
func sizeOrCopy(dest []byte, value string) (uint32, error) {
	if copy(dest, value) < len(value) {
		return uint32(len(value)), syscall.ERANGE
	}
	return uint32(len(value)), nil
}

func (a *adapter) GetXAttr(_ <-chan struct{}, h *fuse.InHeader, name string, dest []byte) (size uint32, status fuse.Status) {
	status = a.on(h, func(ctx context.Context, ino uint64) (err error) {
		value := a.Control
		switch {
		case servedXattr(name):
			value, err = a.fs.GetXattr(ctx, ino, name)
		case name != dispatch.ControlXattr || ino != vfs.RootIno || value == "":
			err = syscall.EOPNOTSUPP
		}
		if err == nil {
			size, err = sizeOrCopy(dest, value)
		}
		return err
	})
	return size, status
}

func (a *adapter) ListXAttr(_ <-chan struct{}, h *fuse.InHeader, dest []byte) (size uint32, status fuse.Status) {
	status = a.on(h, func(ctx context.Context, ino uint64) error {
		n, err := a.fs.Stat(ctx, ino)
		if err != nil {
			return err
		}
		listed, err := a.listedXattrs(ctx, &n, h.Uid == 0)
		if err != nil {
			return err
		}
		var names strings.Builder
		for _, x := range listed {
			names.WriteString(x.Name + "\x00")
		}
		size, err = sizeOrCopy(dest, names.String())
		return err
	})
	return size, status
}

func (a *adapter) SetXAttr(_ <-chan struct{}, in *fuse.SetXAttrIn, name string, value []byte) fuse.Status {
	if !servedXattr(name) {
		return fuse.ENOTSUP
	} else if _, rest, _ := strings.Cut(name, "."); rest == "" {
		return fuse.EINVAL
	}
	return a.on(&in.InHeader, func(ctx context.Context, ino uint64) error {
		_, err := a.once(&in.InHeader, func(fs *vfs.FS) error { return fs.SetXattr(ctx, ino, name, string(value), in.Flags) })
		return err
	})
}

func (a *adapter) RemoveXAttr(_ <-chan struct{}, h *fuse.InHeader, name string) fuse.Status {
	if !servedXattr(name) {
		return fuse.ENOTSUP
	}
	return a.on(h, func(ctx context.Context, ino uint64) error {
		_, err := a.once(h, func(fs *vfs.FS) error { return fs.RemoveXattr(ctx, ino, name) })
		return err
	})
}
