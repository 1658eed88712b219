package workspacefs

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"sync"

	"wsfs/internal/storage/volume"
	"wsfs/internal/storage/wire"
	"wsfs/internal/workspace/vfs"
)

// The versions of a saved state differ only in whether its kernel was asked for aclCapabilities.
const (
	savedWithoutACLs = 1
	savedVersion     = 2
)

// Save returns all that Resume needs besides the workspace. Call it after Drain,
// and keep the workspace's tree as it then is in a snapshot.
func (c *Conn) Save() []byte {
	version := byte(savedWithoutACLs)
	if c.hasACLs {
		version = savedVersion
	}
	b := wire.AppendBytes([]byte{version}, c.dispatcher.InitRequest())
	m := c.owners.Load()
	for _, id := range [...]uint32{m.Stored.UID, m.Stored.GID, m.Shown.UID, m.Shown.GID} {
		b = binary.AppendUvarint(b, uint64(id))
	}
	t := &c.nodes
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, id := range slices.Sorted(slices.Values(t.ledger.Keys(spaceLookups))) {
		e := t.exception(id)
		for _, v := range [...]uint64{id, t.lookups(id), e.ino, e.flags()} {
			b = binary.AppendUvarint(b, v)
		}
	}
	return b
}

// Resume returns a connection for a kernel that was served until Save, when the
// workspace had the tree before. The caller pins that tree
// until it has committed the workspace again.
//
// Start passing requests to Handle, then call Invalidate, and only then let
// programs run.
//
// A file that was edited meanwhile keeps its node, so that open descriptors see
// the edit. An executable is the exception, since it may be running.
func Resume(ctx context.Context, fs *vfs.FS, saved []byte, before volume.Root, opts Options) (*Conn, error) {
	c := newConn(fs, opts, len(saved) > 0 && saved[0] > savedWithoutACLs)
	if err := c.load(saved); err != nil {
		return nil, fmt.Errorf("the saved FUSE state: %w", err)
	}
	err := fs.Watch(ctx, c, func(now volume.Root) (err error) {
		if now != before {
			_, release := fs.Writer().Pin()
			c.unpin = sync.OnceFunc(release)
		}
		c.outdated, err = c.reconcile(ctx, before, now, func(d vfs.Delta) bool { return d.Before.Mode&0o111 != 0 })
		return err
	})
	if err != nil {
		c.unpin()
		return nil, fmt.Errorf("catch up with changes to the workspace: %w", err)
	}
	return c, nil
}

// Invalidate makes a resumed kernel drop what has changed since Save, and an adopted one what
// an Unpack of the dead server's has changed.
func (c *Conn) Invalidate(ctx context.Context) error {
	if c.outdated == nil {
		return c.invalidateEdits(ctx)
	}
	defer c.unsettle()()
	if err := c.invalidate(ctx, c.outdated); err != nil {
		return err
	}
	c.oldNames.clear()
	c.announce(ctx, c.outdated)
	c.outdated = nil
	c.unpin()
	return nil
}

func (c *Conn) load(saved []byte) error {
	in := wire.NewReader(saved)
	if v := in.Fixed(1); v > savedVersion {
		return fmt.Errorf("%w (version %d): upgrade this one", volume.ErrVersion, v)
	}
	if !c.dispatcher.ReplayInit(in.Bytes()) {
		return wire.ErrMalformed
	}
	owner := func() vfs.Owner { return vfs.Owner{UID: uint32(in.Uint()), GID: uint32(in.Uint())} }
	c.setOwners(&vfs.OwnerMap{Stored: owner(), Shown: owner()})
	for in.Len() > 0 {
		id, lookups, ino, flags := in.Uint(), in.Uint(), in.Uint(), in.Uint()
		c.ledger.Set(spaceLookups, id, lookups)
		c.nodes.setException(id, exceptionOf(min(ino, noInode), flags))
	}
	c.nodes.index()
	return in.Err()
}
