package workspacefs

import (
	"errors"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/storage/pack"
)

// unlinked arranges for an inode that has no name to be removed once the kernel forgets
// it.
func (c *Conn) unlinked(ino uint64) {
	if ino != 0 && !c.nodes.changeException(ino, func(e *exception) { e.unlinked = true }) {
		c.reclaim(ino)
	}
}

// reclaim removes an unlinked inode. It never waits, because FORGET must not.
// An inode that cannot be removed stays until the next writer sweeps it.
func (c *Conn) reclaim(ino uint64) {
	if err := c.fs.Reclaim(pack.NoWait, ino); !errors.Is(err, pack.ErrWouldWait) {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reclaims = append(c.reclaims, ino)
	if len(c.reclaims) == 1 {
		c.dispatcher.Go(c.reclaimQueued)
	}
}

// reclaimQueued runs for as long as the queue is not empty.
func (c *Conn) reclaimQueued() {
	for more := true; more; {
		c.mu.Lock()
		ino := c.reclaims[0]
		c.mu.Unlock()
		if c.dispatcher.Barrier.Enter(c.dispatcher.Context()) == nil {
			_ = c.status(ino, c.fs.Reclaim(c.dispatcher.Context(), ino)) // which logs a failure
			c.dispatcher.Barrier.Leave()
		}
		c.mu.Lock()
		c.reclaims = c.reclaims[1:]
		more = len(c.reclaims) > 0
		c.mu.Unlock()
	}
}

// invalidateLater has the kernel drop what it caches of a node. It does so in the
// background, because the notification blocks while a request on the node is unanswered.
func (c *Conn) invalidateLater(id uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stale[id] = true
	if !c.notifying {
		c.notifying = true
		c.dispatcher.Go(c.sendInvalidations)
	}
}

func (c *Conn) sendInvalidations() {
	for {
		var messages [][]byte
		c.mu.Lock()
		for id := range c.stale {
			messages = append(messages, fusemsg.InvalidateInode(id, true))
		}
		clear(c.stale)
		c.notifying = len(messages) > 0
		c.mu.Unlock()
		if len(messages) == 0 {
			return
		}
		_ = c.opts.Notify(c.dispatcher.Context(), messages) // fails only when the kernel is gone
	}
}
