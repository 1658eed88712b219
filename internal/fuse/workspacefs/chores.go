package workspacefs

import (
	"errors"

	"wsfs/internal/storage/pack"
)

// unlinked arranges for an inode with no name to go once the kernel forgets it.
func (c *Conn) unlinked(ino uint64) {
	if ino != 0 && !c.nodes.amend(ino, func(e *exception) { e.unlinked = true }) {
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
	if c.reclaims = append(c.reclaims, ino); len(c.reclaims) == 1 {
		c.running.Go(c.reclaimQueued)
	}
}

// reclaimQueued runs for as long as the queue is not empty.
func (c *Conn) reclaimQueued() {
	for more := true; more; {
		c.mu.Lock()
		ino := c.reclaims[0]
		c.mu.Unlock()
		if c.gate.enter(c.ctx) == nil {
			_ = c.status(ino, c.fs.Reclaim(c.ctx, ino)) // which logs a failure
			c.gate.leave()
		}
		c.mu.Lock()
		c.reclaims = c.reclaims[1:]
		more = len(c.reclaims) > 0
		c.mu.Unlock()
	}
}

// invalidateLater has the kernel drop what it caches of a node. That cannot be
// done while a request on the node is unanswered.
func (c *Conn) invalidateLater(id uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.notices[id] = true; !c.notifying {
		c.notifying = true
		c.running.Go(c.sendNotices)
	}
}

func (c *Conn) sendNotices() {
	for {
		var messages [][]byte
		c.mu.Lock()
		for id := range c.notices {
			messages = append(messages, invalidateInode(id, true))
		}
		clear(c.notices)
		c.notifying = len(messages) > 0
		c.mu.Unlock()
		if len(messages) == 0 {
			return
		}
		_ = c.opts.Notify(c.ctx, messages) // fails only when the kernel is gone
	}
}
