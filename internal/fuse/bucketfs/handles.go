package bucketfs

import (
	"cmp"
	"context"
	"syscall"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
)

const (
	maxHandles  = 65_536
	maxListings = 4096
)

// handleFacts is what a pause and the trail keep of a handle.
type handleFacts struct {
	Request  uint64   `json:"request,omitempty"` // that opened it
	Write    bool     `json:"write,omitempty"`
	Diverted bool     `json:"diverted,omitempty"` // its writes go to a conflict copy or a partial copy
	Killed   bool     `json:"killed,omitempty"`   // the last process to close it was killed
	Listing  *listing `json:"listing,omitempty"`  // of a directory
}

type handle struct {
	handleFacts
	id      uint64
	node    *node
	stream  stream
	reading bool // a request is fetching a page of Listing
}

func (c *Conn) roomForHandle(dir bool) error {
	if len(c.handles) >= maxHandles || dir && c.listings >= maxListings {
		return syscall.ENFILE
	}
	return nil
}

func (c *Conn) addHandle(id uint64, n *node, f handleFacts) {
	c.handles[id] = &handle{handleFacts: f, id: id, node: n}
	c.touchHandle(c.handles[id])
	if n.handles++; f.Write {
		n.writers++
	}
	if f.Listing != nil {
		c.listings++
		c.listed += len(f.Listing.Entries)
	}
}

func (c *Conn) newHandle(n *node, f handleFacts) (id uint64, err error) {
	if c.nodes[n.ID] != n {
		return 0, syscall.ESTALE // forgotten meanwhile
	} else if err := c.roomForHandle(n.Dir); err != nil {
		return 0, err
	}
	c.lastID++
	c.addHandle(c.lastID, n, f)
	if f.Write && c.interrupted {
		n.Interrupted = true
		c.touch(n)
	}
	return c.lastID, nil
}

// reopened returns the handle that an earlier process made for a request, if any.
// A second one would never be released, and keep its file from being uploaded.
func (c *Conn) reopened(request uint64) *handle { return c.handles[c.opened[request]] }

func (c *Conn) closeHandle(id uint64) {
	h := c.handles[id]
	delete(c.handles, id)
	c.touchHandle(h)
	if h.node.handles--; h.Write {
		h.node.writers--
	}
	if h.Killed && h.node.writers == 0 {
		h.node.Interrupted = true
		c.touch(h.node)
	}
	if h.Listing != nil {
		c.listings--
		c.setListing(h, listing{})
		h.Listing = nil
	}
	c.tidy(h.node)
}

func writes(flags uint32) bool { return flags&syscall.O_ACCMODE != syscall.O_RDONLY }

// open makes sure that the node is the current version. If it is not, ESTALE has
// the kernel look the name up again and retry, so programs never see that.
func (c *Conn) open(ctx context.Context, request uint64, n *node, flags uint32) (id uint64, err error) {
	truncates := flags&syscall.O_TRUNC != 0
	switch {
	case n.Dir:
		return 0, syscall.EISDIR
	case c.opts.ReadOnly && (writes(flags) || truncates):
		return 0, syscall.EROFS
	case pack.IsNoWait(ctx):
		return 0, pack.ErrWouldWait
	}
	if err := c.setAside(ctx, n); err != nil {
		return 0, err
	}
	if id, err = c.openHandle(ctx, request, n, writes(flags)); err != nil || !truncates {
		return id, err
	}
	if err = c.claimed(ctx, exclusive, place{node: n}, func() error { return c.truncate(ctx, request, n, 0, false) }); err != nil {
		c.release(id)
	}
	return id, err
}

func (c *Conn) openHandle(ctx context.Context, request uint64, n *node, write bool) (uint64, error) {
	c.mu.Lock()
	h := c.reopened(request)
	c.mu.Unlock()
	if h != nil {
		return h.id, nil
	} else if err := c.verify(ctx, n, !write); err != nil {
		return 0, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !n.Opened || n.Unseen {
		n.Opened, n.Unseen = true, false
		c.touch(n)
	}
	return c.newHandle(n, handleFacts{Request: request, Write: write})
}

// verify asks the bucket about a file. For a first reader it does so by fetching
// the first block, so that a small file costs one request.
func (c *Conn) verify(ctx context.Context, n *node, reader bool) error {
	var k *block
	var isNew bool
	c.mu.Lock()
	ours, misnamed := n.dirty() || n.Unlinked, n.Misnamed
	if !ours && reader && !n.Opened && n.draft == nil && n.Size > 0 {
		k, isNew = c.needBlock(n, 0)
	}
	c.mu.Unlock()
	if k != nil {
		fetched := isNew && allReady(ctx, []*block{k}) == nil
		if c.opts.Budget.release(k, 0); fetched {
			return nil
		}
	}
	if misnamed {
		return syscall.ESTALE
	} else if ours {
		return nil
	}
	return c.claimed(ctx, shared, place{node: n}, func() error {
		c.mu.Lock()
		key, err := c.key(place{node: n})
		ours = n.dirty() || n.Unlinked
		c.mu.Unlock()
		if ours {
			return nil
		} else if err != nil {
			return err
		}
		at := time.Now()
		o, err := c.bucket.stat(ctx, key)
		return c.locked(func() error {
			if err == nil && o.ETag != n.ETag {
				c.outdate(n)
				return objstore.ErrConflict
			} else if err == nil && at.After(n.checked) {
				n.checked = at
			}
			return err
		})
	})
}

// release uploads what no close has: pages written through mmap, and a file that
// was only created or truncated.
func (c *Conn) release(id uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if h := c.handles[id]; h != nil {
		c.closeHandle(id)
		c.publishSoon(h.node)
	}
}

// create makes an empty draft and opens it, and calls found with its node under Conn.mu.
func (c *Conn) create(ctx context.Context, request uint64, p place, perm, flags uint32, found func(*node)) (id uint64, err error) {
	err = c.claimed(ctx, exclusive, p, func() error {
		return c.locked(func() error {
			if h := c.reopened(request); h != nil {
				id = h.id
				found(h.node)
				return nil
			} else if c.marked(request) && p.child() != nil { // by mknod, which keeps no handle
				found(p.child())
				return nil
			} else if err := cmp.Or(c.checkChange(p), c.roomForHandle(false)); err != nil {
				return err
			} else if p.child() != nil && flags&syscall.O_EXCL != 0 {
				return syscall.EEXIST
			} else if p.child() != nil {
				return syscall.ESTALE // the kernel then finds it, and opens it
			}
			d, err := c.newDraft(0)
			if err != nil {
				return err
			}
			n, err := c.add(p, entry{})
			if err != nil {
				c.discard(d)
				return err
			}
			n.draft, c.drafts[n], n.Opened = d, true, true
			c.soil(n, false)
			c.born(n, perm)
			found(n)
			c.mark(request)
			id, err = c.newHandle(n, handleFacts{Request: request, Write: writes(flags)})
			return err
		})
	})
	return id, err
}

// born finishes a node that was made through the mount.
func (c *Conn) born(n *node, perm uint32) {
	if perm &= 0o777; perm != n.Perm {
		n.Perm = perm
		c.keep(n)
	}
	n.Mtime, n.checked = now(), time.Now()
	n.parent.Mtime = n.Mtime
	c.touch(n)
	c.touch(n.parent)
}
