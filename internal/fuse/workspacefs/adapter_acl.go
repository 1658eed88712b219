package workspacefs

import (
	"context"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/base/acl"
	"wsfs/internal/workspace/vfs"
)

// aclCapabilities have the kernel enforce ACLs, leave the umask to the server, and say when a new ACL
// clears the set-group-ID bit.
//
// A kernel cannot be asked again. So on a connection that began without them, which Conn.hasACLs
// tells, ACLs cannot be read or set. New files still inherit them, but have lost the umask's bits.
const aclCapabilities = fuse.CAP_POSIX_ACL | fuse.CAP_DONT_MASK | fuse.CAP_SETXATTR_EXT

func (c *Conn) servesACL(name string) bool { return c.hasACLs && acl.IsName(name) }

// shownACL returns an ACL with the IDs that the kernel is shown, or nil if the inode has none.
func (c *Conn) shownACL(ctx context.Context, ino uint64, name string) (acl.ACL, error) {
	list, err := c.fs.ACL(ctx, ino, name)
	return c.owners.Load().SwapACL(list), err
}

// aclValue is shownACL as getxattr(2) gives it.
func (c *Conn) aclValue(ctx context.Context, ino uint64, name string) (string, error) {
	list, err := c.shownACL(ctx, ino, name)
	if err != nil {
		return "", err
	} else if list == nil {
		return "", syscall.ENODATA
	}
	return list.Encode(), nil
}

// setACL needs no mark, since repeating it changes nothing.
func (a *adapter) setACL(h *fuse.InHeader, name string, list acl.ACL, dropSetGID bool) fuse.Status {
	return a.on(h, func(ctx context.Context, ino uint64) error {
		return a.fs.SetACL(ctx, ino, name, a.owners.Load().SwapACL(list), dropSetGID)
	})
}

// warnOfUnenforcedACL says once that a new inode has inherited an ACL of which the kernel knows nothing.
func (c *Conn) warnOfUnenforcedACL(made *vfs.Inode) {
	if !c.hasACLs && made.HasXattrs() && !c.warnedOfACL.Swap(true) {
		c.fs.Store().Log().Warn("this mount began under a version without ACLs, so it does not enforce them, and the umask narrows " +
			"a default ACL: mount it again, or stop and start the sandbox")
	}
}
