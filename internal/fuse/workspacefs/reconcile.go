package workspacefs

import (
	"context"
	"errors"
	"fmt"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// Suspend implements vfs.Watcher. It keeps requests out while the tree is replaced.
func (c *Conn) Suspend(ctx context.Context) (func(context.Context, volume.Root, volume.Root) error, error) {
	if err := c.dispatcher.Barrier.Close(ctx); err != nil {
		return nil, err
	}
	c.ledger.Set(spaceConn, keyReplacing, 1)
	return func(ctx context.Context, before, after volume.Root) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(c.dispatcher.Context(), cancel)()
		messages, err := c.reconcile(ctx, before, after, func(vfs.Delta) bool { return true })
		// The kernel may need answers before it can act on the messages.
		c.dispatcher.Barrier.Open()
		if len(messages) > 0 {
			err = errors.Join(err, c.opts.Notify(ctx, messages))
		}
		c.oldNames.clear()
		if err != nil {
			return fmt.Errorf("the tree was replaced, but programs on the mount may still see parts of the old one; mount it again: %w", err)
		}
		// The new tree is in no journal, so a successor can rely on it only once it is
		// stored. The caller syncs too, and reports a failure.
		if before == after || c.fs.Writer().AwaitStored(ctx) == nil {
			c.ledger.Set(spaceConn, keyReplacing, 0)
		}
		return nil
	}, nil
}

// reconcile updates the node table for a tree that was changed from outside the mount, and
// returns the notifications that do the same for the kernel. No request may be under way.
//
// A node whose inode is gone lives on as an unlinked copy, since a program may have it
// open. The same happens to a file whose content changed, if replaces says so. Its name
// then leads to a new node, as after a rename over it, so neither a dirty mapped page nor
// a running program can mix the two versions.
func (c *Conn) reconcile(ctx context.Context, before, after volume.Root, replaces func(vfs.Delta) bool) (messages [][]byte, err error) {
	if before == after {
		return nil, nil
	}
	earlier := vfs.At(c.fs.Store(), before)
	// Only a name that now leads elsewhere is invalidated, because that also
	// detaches whatever is mounted beneath it.
	invalidateName := func(link vfs.Link) error {
		if id, known := c.nodes.find(link.Dir); known {
			messages = append(messages, fusemsg.InvalidateEntry(id, link.Name))
			c.oldNames.add(link)
		}
		return nil
	}
	var gone []vfs.Delta
	err = vfs.Compare(ctx, c.fs.Store(), before, after, invalidateName, func(d vfs.Delta) error {
		id, known := c.nodes.find(d.Ino)
		if !known {
			return nil
		}
		n, err := earlier.Stat(ctx, d.Ino)
		if err != nil {
			return err
		}
		differs := d.Before != d.After
		// A tree from another workspace uses the same numbers for other files.
		unrelated := differs && d.Ino != vfs.RootIno && (d.After.Birth != n.Birth || d.After.Type() != n.Type())
		d.Before, d.Content = n, d.Content && n.IsRegular()
		switch {
		case n.Nlink == 0 || differs && d.After.Nlink == 0:
			gone = append(gone, vfs.Delta{Ino: d.Ino, Before: n})
		case unrelated || d.Content && replaces(d):
			gone = append(gone, d)
			links, err := earlier.Links(ctx, d.Ino)
			for _, link := range links {
				_ = invalidateName(link) // cannot fail
			}
			if err != nil {
				return err
			}
		default:
			if d.Content {
				c.nodes.changeException(d.Ino, func(e *exception) { e.staleSize = true })
			}
			messages = append(messages, fusemsg.InvalidateInode(id, d.Content || n.IsDir()))
			return nil
		}
		messages = append(messages, fusemsg.InvalidateInode(id, n.IsDir()))
		return nil
	})
	// This comes last, because the comparison finds directories through their old nodes.
	var reviveErr error
	for _, d := range gone {
		var revived uint64
		if reviveErr == nil {
			revived, reviveErr = c.fs.Revive(ctx, earlier, d.Ino)
		}
		if reviveErr != nil {
			revived = noInode
		}
		c.nodes.changeException(d.Ino, func(e *exception) {
			*e = exception{ino: revived, unlinked: true, staleSize: e.staleSize || d.Content, mayLink: d.Before.Nlink == 0}
		})
	}
	c.staged.revive(ctx, c.fs, earlier)
	remapped, mapErr := c.mapOwners(ctx)
	if remapped {
		for _, id := range c.nodes.all() {
			messages = append(messages, fusemsg.InvalidateInode(id, false))
		}
	}
	return messages, errors.Join(err, reviveErr, mapErr)
}
