package workspacefs

import (
	"context"

	"wsfs/internal/workspace/vfs"
)

// mapOwners sets the map from the root's owner, and reports whether it changed.
func (c *Conn) mapOwners(ctx context.Context) (changed bool, err error) {
	var m vfs.OwnerMap
	if c.opts.Owner != nil {
		if m, err = c.fs.MapOwner(ctx, *c.opts.Owner); err != nil {
			return false, err
		}
	}
	old := c.owners.Load()
	c.setOwners(&m)
	return old != nil && *old != m, nil
}
