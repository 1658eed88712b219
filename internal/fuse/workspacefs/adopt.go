package workspacefs

import (
	"context"
	"errors"
	"fmt"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/workspace/vfs"
)

// A workspace's spaces in the ledger.
const (
	spaceLookups    = dispatch.FirstFreeSpace + iota // by node ID
	spaceExceptions                                  // by node ID
	spaceConn
	spaceEdits   // see noteEdit
	spaceHelpers // by thread; see fromHelper
)

// The keys of spaceConn.
const (
	keyStoredOwner = iota
	keyShownOwner
	keyReplacing // set while the kernel, the ledger and the store may disagree on the tree
	keyHasACLs
)

// ErrAmidReplace reports a connection that cannot be adopted.
var ErrAmidReplace = errors.New("its server ended while the whole tree was being replaced")

// Adopt returns a connection for a kernel whose server died, from the Options.Ledger which
// that server left. Nobody may have changed fs since. Pass Handle the requests that the
// kernel has no reply to before any other.
//
// A lookup that both servers answer is counted twice. The only effect is that the file, if
// it is removed, keeps its space until the mount ends.
func Adopt(ctx context.Context, fs *vfs.FS, opts Options) (*Conn, error) {
	if opts.Ledger.Get(spaceConn, keyReplacing) != 0 {
		return nil, ErrAmidReplace
	}
	c := newConn(fs, opts, opts.Ledger.Get(spaceConn, keyHasACLs) != 0)
	owner := func(key uint64) vfs.Owner {
		word := c.ledger.Get(spaceConn, key)
		return vfs.Owner{UID: uint32(word >> 32), GID: uint32(word)}
	}
	c.owners.Store(&vfs.OwnerMap{Stored: owner(keyStoredOwner), Shown: owner(keyShownOwner)})
	stale := c.nodes.index()
	// The server may have died after removing a name and before recording that in the ledger.
	err := fs.EachUnlinked(ctx, func(ino uint64) error {
		c.unlinked(ino)
		return nil
	})
	if err == nil {
		err = fs.Watch(ctx, c, nil)
	}
	if err != nil {
		c.Close()
		return nil, fmt.Errorf("find the files that are open and have no name: %w", err)
	}
	for _, id := range stale {
		c.invalidateLater(id) // the dead server may not have got to it
	}
	return c, nil
}

func (c *Conn) setOwners(m *vfs.OwnerMap) {
	for key, o := range map[uint64]vfs.Owner{keyStoredOwner: m.Stored, keyShownOwner: m.Shown} {
		c.ledger.Set(spaceConn, key, uint64(o.UID)<<32|uint64(o.GID))
	}
	c.owners.Store(m)
}

// once makes a change that must not be repeated. If an earlier server has made it for this
// request, once only reports that. change must be a single transaction on the FS that it
// is given.
func (a *adapter) once(h *fuse.InHeader, change func(*vfs.FS) error) (earlier bool, err error) {
	if a.dispatcher.Done(h.Unique) {
		return true, nil
	}
	return false, change(a.fs.Announcing(func(record uint64) { a.dispatcher.Mark(h.Unique, record) }))
}
