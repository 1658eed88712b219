package workspacefs

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"syscall"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/workspace/vfs"
)

// An edit is a change that Unpack makes behind the kernel's back. It is in the ledger from before
// it is made until the kernel has been told, so that a successor can do that.
//
// In spaceEdits, key 0 has the number of words that follow it. An edit is an inode number, the length
// of a name, and the name.
const wordSize = 8

// noteEdit notes a change to a name in the directory ino, or without a name to ino's attributes.
// takeBack drops this note and all later ones.
func (c *Conn) noteEdit(ino uint64, name string) (takeBack func()) {
	before := c.ledger.Get(spaceEdits, 0)
	last := before
	add := func(word uint64) {
		last++
		c.ledger.Set(spaceEdits, last, word)
	}
	add(ino)
	add(uint64(len(name)))
	for at := 0; at < len(name); at += wordSize {
		var word [wordSize]byte
		copy(word[:], name[at:])
		add(binary.NativeEndian.Uint64(word[:]))
	}
	c.ledger.Set(spaceEdits, 0, last)
	return func() { c.dropEditsAfter(before) }
}

func (c *Conn) dropEditsAfter(keep uint64) {
	last := c.ledger.Get(spaceEdits, 0)
	c.ledger.Set(spaceEdits, 0, keep)
	for ; last > keep; last-- {
		c.ledger.Set(spaceEdits, last, 0)
	}
}

// eachEdit calls fn for the edits that are noted.
func (c *Conn) eachEdit(fn func(ino uint64, name string)) {
	at := uint64(0)
	next := func() uint64 {
		at++
		return c.ledger.Get(spaceEdits, at)
	}
	for last := c.ledger.Get(spaceEdits, 0); at < last; {
		ino, length := next(), int(min(next(), vfs.MaxName))
		var name []byte
		for len(name) < length {
			name = binary.NativeEndian.AppendUint64(name, next())
		}
		fn(ino, string(name[:length]))
	}
}

// invalidateEdits has the kernel drop what it has cached of the edited names and inodes.
func (c *Conn) invalidateEdits(ctx context.Context) error {
	var messages [][]byte
	type invalidated struct {
		id      uint64
		listing bool
	}
	done := map[invalidated]bool{}
	c.eachEdit(func(ino uint64, name string) {
		id, known := c.nodes.find(ino)
		if !known {
			return
		}
		if name != "" {
			messages = append(messages, fusemsg.InvalidateEntry(id, name))
		}
		if node := (invalidated{id, name != ""}); !done[node] {
			done[node] = true
			messages = append(messages, fusemsg.InvalidateInode(id, node.listing))
		}
	})
	if len(messages) > 0 {
		// A kernel that is out of touch has not always ended, so its next server has to tell it.
		if err := cmp.Or(c.opts.Notify(ctx, messages), context.Cause(ctx)); err != nil {
			return fmt.Errorf("programs may not see all the files that were copied: %w", err)
		}
	}
	c.dropEditsAfter(0)
	return nil
}

// rememberName notes what a name leads to before the batch first edits it, if that could be watched.
// It is called within a step.
func (u *unpacking) rememberName(link vfs.Link) error {
	_, seen := u.edited[link]
	if _, known := u.nodes.find(link.Dir); seen || !known || u.opts.Helper == nil {
		return nil
	}
	was, err := u.fs.Lookup(u.ctx, link.Dir, link.Name)
	if _, missing := err.(syscall.Errno); missing { //nolint:errorlint // a wrapped one is a failure
		was, err = vfs.Inode{}, nil
	}
	u.edited[link] = was
	return err
}

// announceEdits brings the kernel up to date with the batch, and raises its events. A temporary name
// has come and gone by now, and raises none.
func (u *unpacking) announceEdits(ctx context.Context) error {
	defer clear(u.edited)
	defer u.unsettle()()
	if err := u.invalidateEdits(ctx); err != nil || len(u.edited) == 0 {
		return err
	}
	u.raiseEvents(ctx, func(p *eventPlan) error {
		for link, was := range u.edited {
			if !p.isWatched(link.Dir) && (was.Mode == 0 || !p.isWatched(was.Ino)) {
				continue
			}
			if is := p.at(u.fs, link); is.Ino != was.Ino {
				p.changes = append(p.changes, change{Link: link, was: was, is: is})
			}
		}
		return nil
	})
	return nil
}
