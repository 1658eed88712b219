package workspacefs

import (
	"context"
	"errors"
	"strings"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/base/acl"
	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/workspace/vfs"
)

// servedXattr leaves out the system namespace, of which only ACLs are served.
func servedXattr(name string) bool {
	namespace, _, found := strings.Cut(name, ".")
	return found && (namespace == "user" || namespace == "trusted" || namespace == "security")
}

// listedXattrs returns the attributes that a program can read. An archive may have brought others,
// which stay for the next persist.
func (c *Conn) listedXattrs(ctx context.Context, n *vfs.Inode, isRoot bool) (listed []vfs.Xattr, err error) {
	if !n.HasXattrs() {
		return nil, nil
	}
	all, err := c.fs.Xattrs(ctx, n.Ino)
	if err != nil {
		return nil, err
	}
	for _, x := range all {
		if c.servesACL(x.Name) {
			if x.Value, err = c.aclValue(ctx, n.Ino, x.Name); errors.Is(err, syscall.ENODATA) {
				continue
			} else if err != nil {
				return nil, err
			}
		} else if !servedXattr(x.Name) || strings.HasPrefix(x.Name, "trusted.") && !isRoot ||
			strings.HasPrefix(x.Name, "user.") && !n.IsRegular() && !n.IsDir() {
			continue
		}
		listed = append(listed, x)
	}
	return listed, nil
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
		case a.servesACL(name):
			value, err = a.aclValue(ctx, ino, name)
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
	if a.servesACL(name) {
		list, err := acl.Parse(string(value))
		if err != nil {
			return fuse.EINVAL
		}
		return a.setACL(&in.InHeader, name, list, in.SetXAttrFlags&fuse.SETXATTR_ACL_KILL_SGID != 0)
	}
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
	if a.servesACL(name) {
		return a.setACL(h, name, nil, false)
	} else if !servedXattr(name) {
		return fuse.ENOTSUP
	}
	return a.on(h, func(ctx context.Context, ino uint64) error {
		_, err := a.once(h, func(fs *vfs.FS) error { return fs.RemoveXattr(ctx, ino, name) })
		return err
	})
}
