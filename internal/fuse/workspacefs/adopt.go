package workspacefs

import (
	"context"
	"errors"
	"fmt"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/fuse/ledger"
	"wsfs/internal/workspace/vfs"
)

// A workspace's spaces in the ledger.
const (
	spaceLookups    = OwnSpaces + iota // by node ID
	spaceExceptions                    // by node ID
	spaceFacts
)

// The keys of spaceFacts.
const (
	factStoredOwner = iota
	factShownOwner
	factReplacing // the kernel, the ledger and the store may disagree on the tree
)

// ErrAmidReplace reports a connection that Adopt cannot go on with.
var ErrAmidReplace = errors.New("its server ended while the whole tree was being replaced")

// Adopt returns a connection for a kernel whose server died, from the
// Options.Ledger that it left. Nobody may have changed fs since. Pass Handle the
// requests that the kernel has no reply to before any other.
//
// A lookup that is answered twice is counted twice. That only keeps the space of
// a file, if it is removed, until the mount ends.
func Adopt(ctx context.Context, fs *vfs.FS, opts Options) (*Conn, error) {
	if opts.Ledger.Get(spaceFacts, factReplacing) != 0 {
		return nil, ErrAmidReplace
	}
	c := newConn(fs, opts)
	owner := func(key uint64) vfs.Owner {
		word := c.ledger.Get(spaceFacts, key)
		return vfs.Owner{UID: uint32(word >> 32), GID: uint32(word)}
	}
	c.owners.Store(&vfs.OwnerMap{Stored: owner(factStoredOwner), Shown: owner(factShownOwner)})
	stale := c.nodes.index()
	// The server may have died between a removal and its note of that.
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
		c.invalidateLater(id) // the dead server may have meant to
	}
	return c, nil
}

func (c *Conn) setOwners(m *vfs.OwnerMap) {
	for key, o := range map[uint64]vfs.Owner{factStoredOwner: m.Stored, factShownOwner: m.Shown} {
		c.ledger.Set(spaceFacts, key, uint64(o.UID)<<32|uint64(o.GID))
	}
	c.owners.Store(m)
}

// once makes a change that must not be repeated, unless an earlier server has.
// The change is a single transaction on the tree that it is given.
func (a *adapter) once(h *fuse.InHeader, change func(*vfs.FS) error) (earlier bool, err error) {
	if a.Done(h) {
		return true, nil
	}
	return false, change(a.fs.Announcing(func(record uint64) { a.Mark(h, record) }))
}

func ledgerOf(l *ledger.Ledger) *ledger.Ledger {
	if l == nil {
		return ledger.Create(nil)
	}
	return l
}
