package fuseconn

import (
	"context"

	"wsfs/internal/vfs"
)

// ownerMap swaps two users and two groups, so it is its own inverse, and no two
// owners ever become one. The zero value changes nothing.
type ownerMap struct{ stored, shown vfs.Owner }

func (m *ownerMap) swap(o vfs.Owner) vfs.Owner {
	return vfs.Owner{UID: swap(o.UID, m.stored.UID, m.shown.UID), GID: swap(o.GID, m.stored.GID, m.shown.GID)}
}

func swap(id, a, b uint32) uint32 {
	switch id {
	case a:
		return b
	case b:
		return a
	}
	return id
}

// mapOwners sets the map from the root's owner, and reports whether it changed.
func (c *Conn) mapOwners(ctx context.Context) (changed bool, err error) {
	m := &ownerMap{}
	if c.opts.Owner != nil {
		root, err := c.fs.Stat(ctx, vfs.RootIno)
		if err != nil {
			return false, err
		}
		m = &ownerMap{root.Owner, *c.opts.Owner}
	}
	old := c.owners.Swap(m)
	return old != nil && *old != *m, nil
}
