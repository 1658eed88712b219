package workspacefs

import (
	"context"
	"errors"
	"fmt"
	"math"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// Suspend implements vfs.Watcher.
func (c *Conn) Suspend(ctx context.Context) (func(context.Context, volume.Root, volume.Root) error, error) {
	if err := c.gate.shut(ctx); err != nil {
		return nil, err
	}
	c.ledger.Set(spaceFacts, factReplacing, 1)
	return func(ctx context.Context, before, after volume.Root) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(c.ctx, cancel)()
		messages, err := c.reconcile(ctx, before, after, func(vfs.Delta) bool { return true })
		// The kernel may need answers before it can act on the messages.
		c.gate.open()
		if len(messages) > 0 {
			err = errors.Join(err, c.opts.Notify(ctx, messages))
		}
		if err != nil {
			return fmt.Errorf("the tree was replaced, but programs on the mount may still see parts of the old one; mount it again: %w", err)
		}
		// No journal has the new tree. The caller syncs too, and reports a failure.
		if before == after || c.fs.Writer().AwaitStored(ctx) == nil {
			c.ledger.Set(spaceFacts, factReplacing, 0)
		}
		return nil
	}, nil
}

// reconcile brings the node table in line with a tree that was changed from
// outside, and returns the messages that do the same for the kernel. No request
// may be under way.
//
// A node whose inode is gone lives on as an unlinked copy, since a program may
// have it open. So does a file whose content changed, if replaces says so: its
// name then leads to a new node, as after a rename over it, and neither a dirty
// mapped page nor a running program can mix the two versions.
func (c *Conn) reconcile(ctx context.Context, before, after volume.Root, replaces func(vfs.Delta) bool) (messages [][]byte, err error) {
	if before == after {
		return nil, nil
	}
	earlier := vfs.At(c.fs.Store(), before)
	// Only a name that now leads elsewhere is invalidated, because that also
	// detaches whatever is mounted beneath it.
	dropName := func(link vfs.Link) error {
		if id, known := c.nodes.find(link.Dir); known {
			messages = append(messages, InvalidateEntry(id, link.Name))
		}
		return nil
	}
	var gone []vfs.Delta
	err = vfs.Compare(ctx, c.fs.Store(), before, after, dropName, func(d vfs.Delta) error {
		id, known := c.nodes.find(d.Ino)
		if !known {
			return nil
		}
		n, err := earlier.Stat(ctx, d.Ino)
		if err != nil {
			return err
		}
		differs := d.Before != d.After
		d.Before, d.Content = n, d.Content && n.IsRegular()
		switch {
		case n.Nlink == 0 || differs && d.After.Nlink == 0:
			gone = append(gone, vfs.Delta{Ino: d.Ino})
		case d.Content && replaces(d):
			gone = append(gone, d)
			links, err := earlier.Links(ctx, d.Ino)
			for _, link := range links {
				_ = dropName(link) // cannot fail
			}
			if err != nil {
				return err
			}
		default:
			if d.Content {
				c.nodes.amend(d.Ino, func(e *exception) { e.staleSize = true })
			}
			messages = append(messages, invalidateInode(id, d.Content || n.IsDir()))
			return nil
		}
		messages = append(messages, invalidateInode(id, n.IsDir()))
		return nil
	})
	// Only now, since the names above are found through their old nodes.
	var reviveErr error
	for _, d := range gone {
		var revived uint64
		if reviveErr == nil {
			revived, reviveErr = c.fs.Revive(ctx, earlier, d.Ino)
		}
		if reviveErr != nil {
			revived = noInode
		}
		c.nodes.amend(d.Ino, func(e *exception) { e.ino, e.unlinked, e.staleSize = revived, true, e.staleSize || d.Content })
	}
	remapped, mapErr := c.mapOwners(ctx)
	if remapped {
		for _, id := range c.nodes.all() {
			messages = append(messages, invalidateInode(id, false))
		}
	}
	return messages, errors.Join(err, reviveErr, mapErr)
}

// go-fuse's ProtocolServer cannot send notifications, so they are encoded here.
const (
	notifyInvalidateInode = 2
	notifyInvalidateEntry = 3
)

func notification(code uint32, body []byte) []byte {
	b := order.AppendUint32(make([]byte, 0, outHeaderSize+len(body)), uint32(outHeaderSize+len(body)))
	return append(order.AppendUint64(order.AppendUint32(b, code), 0), body...)
}

// invalidateInode drops a node's attributes, and with content its pages, which
// for a directory are its listing.
func invalidateInode(id uint64, content bool) []byte {
	offset := uint64(math.MaxUint64) // -1
	if content {
		offset = 0
	}
	return notification(notifyInvalidateInode, order.AppendUint64(order.AppendUint64(order.AppendUint64(nil, id), offset), 0))
}

// InvalidateEntry drops a name, and detaches whatever is mounted beneath it.
func InvalidateEntry(dir uint64, name string) []byte {
	body := order.AppendUint32(order.AppendUint32(order.AppendUint64(nil, dir), uint32(len(name))), 0)
	return notification(notifyInvalidateEntry, append(append(body, name...), 0))
}
