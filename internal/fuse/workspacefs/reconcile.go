package workspacefs

import (
	"context"
	"errors"
	"fmt"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// maxNewNames bounds the notifications that are held for names that the earlier tree lacked. The
// kernel may have cached the absence of any, so no count of nodes bounds those.
const maxNewNames = 4096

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
		defer c.unsettle()()
		r, err := c.reconcile(ctx, before, after, func(vfs.Delta) bool { return true })
		// The kernel may need answers before it can act on the messages.
		c.dispatcher.Barrier.Open()
		err = errors.Join(err, c.invalidate(ctx, r))
		c.oldNames.clear()
		if err != nil {
			return fmt.Errorf("the tree was replaced, but programs on the mount may still see parts of the old one; mount it again: %w", err)
		}
		// The new tree is in no journal, so a successor can rely on it only once it is
		// stored. The caller syncs too, and reports a failure.
		if before == after || c.fs.Writer().AwaitStored(ctx) == nil {
			c.ledger.Set(spaceConn, keyReplacing, 0)
		}
		c.announce(ctx, r)
		return nil
	}, nil
}

// replacement is what it means to the kernel that one tree takes the place of another. Its size
// follows the nodes that the kernel knows.
type replacement struct {
	before, after *volume.Reader // nil if they are the same

	messages     [][]byte
	manyNewNames bool       // messages has only some of them
	names        []vfs.Link // that led to a node, and now lead elsewhere
	edited       []uint64   // the inodes that keep their node, with other content
	gone         []vfs.Delta
	oldNodes     map[uint64]uint64 // by inode of gone
}

// reconcile updates the node table for a tree that was changed from outside the mount. No request
// may be under way. Even after an error, the result is for invalidate.
func (c *Conn) reconcile(ctx context.Context, before, after volume.Root, replaces func(vfs.Delta) bool) (*replacement, error) {
	if before == after {
		return new(replacement), nil
	}
	r, err := c.compare(ctx, c.fs.Store().AtRoot(before), c.fs.Store().AtRoot(after), replaces)
	return r, errors.Join(err, c.apply(ctx, r))
}

// compare changes nothing.
//
// A node whose inode is gone will live on as an unlinked copy, since a program may have it
// open. The same happens to a file whose content changed, if replaces says so. Its name
// then leads to a new node, as after a rename over it, so neither a dirty mapped page nor
// a running program can mix the two versions.
func (c *Conn) compare(ctx context.Context, before, after *volume.Reader, replaces func(vfs.Delta) bool) (*replacement, error) {
	r, earlier := &replacement{before: before, after: after, oldNodes: map[uint64]uint64{}}, vfs.New(before)
	// Only a name that now leads elsewhere is invalidated, because that also
	// detaches whatever is mounted beneath it.
	invalidateName := func(link vfs.Link) {
		if id, known := c.nodes.find(link.Dir); known {
			r.messages, r.names = append(r.messages, fusemsg.InvalidateEntry(id, link.Name)), append(r.names, link)
		}
	}
	newNames := 0
	return r, vfs.CompareReaders(ctx, before, after, func(name vfs.Relink) error {
		if name.Before != 0 {
			if _, known := c.nodes.find(name.Before); known {
				invalidateName(name.Link)
			}
		} else if id, known := c.nodes.find(name.Dir); known {
			newNames++
			if r.manyNewNames = newNames > maxNewNames; !r.manyNewNames {
				r.messages = append(r.messages, fusemsg.InvalidateEntry(id, name.Name))
			}
		}
		return nil
	}, func(d vfs.Delta) error {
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
		unrelated := differs && !n.Is(&d.After)
		d.Before, d.Content = n, d.Content && n.IsRegular()
		switch {
		case n.Nlink == 0 || differs && d.After.Nlink == 0:
			r.gone = append(r.gone, vfs.Delta{Ino: d.Ino, Before: n})
		case unrelated || d.Content && replaces(d):
			r.gone = append(r.gone, d)
			links, err := earlier.Links(ctx, d.Ino)
			for _, link := range links {
				invalidateName(link)
			}
			if err != nil {
				return err
			}
		default:
			if d.Content {
				r.edited = append(r.edited, d.Ino)
			}
			r.messages = append(r.messages, fusemsg.InvalidateInode(id, d.Content || n.IsDir()))
			return nil
		}
		r.messages, r.oldNodes[d.Ino] = append(r.messages, fusemsg.InvalidateInode(id, n.IsDir())), id
		return nil
	})
}

// apply updates the node table, once c.fs has the later tree. No request may be under way.
func (c *Conn) apply(ctx context.Context, r *replacement) error {
	earlier := vfs.New(r.before)
	for _, link := range r.names {
		c.oldNames.add(link)
	}
	for _, ino := range r.edited {
		c.nodes.changeException(ino, func(e *exception) { e.staleSize = true })
	}
	var reviveErr error
	for _, d := range r.gone {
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
			r.messages = append(r.messages, fusemsg.InvalidateInode(id, false))
		}
	}
	return errors.Join(reviveErr, mapErr)
}

// invalidate has the kernel drop what it has cached of the earlier tree.
func (c *Conn) invalidate(ctx context.Context, r *replacement) error {
	if err := c.notify(ctx, r.messages); err != nil || !r.manyNewNames {
		return err
	}
	var batch [][]byte
	err := vfs.CompareReaders(ctx, r.before, r.after, func(name vfs.Relink) (err error) {
		if id, known := c.nodes.find(name.Dir); known && name.Before == 0 {
			if batch = append(batch, fusemsg.InvalidateEntry(id, name.Name)); len(batch) == maxNewNames {
				batch, err = nil, c.notify(ctx, batch)
			}
		}
		return err
	}, func(vfs.Delta) error { return nil })
	return errors.Join(err, c.notify(ctx, batch))
}

func (c *Conn) notify(ctx context.Context, messages [][]byte) error {
	if len(messages) == 0 {
		return nil
	}
	return c.opts.Notify(ctx, messages)
}

// announce raises the events of a replacement, after invalidate.
func (c *Conn) announce(ctx context.Context, r *replacement) {
	if r.before != nil {
		c.raiseEvents(ctx, func(p *eventPlan) error { return p.addReplacement(r) })
	}
}
