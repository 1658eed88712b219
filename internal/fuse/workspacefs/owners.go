package workspacefs

import (
	"context"

	"wsfs/internal/workspace/vfs"
)

// mapOwners derives the swap of owners from the current owner of the root, and reports
// whether the swap has changed.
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
