package bucketfs

import (
	"context"
	"errors"
	"strings"
	"syscall"
	"time"
	"unicode/utf8"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
)

// sweepAfter is how many lookups of expired names in a directory make it cheaper
// to list the names that follow.
const sweepAfter = 16

// recall answers a lookup from memory, or gives pack.ErrWouldWait.
func (c *Conn) recall(p place, found func(*node)) error {
	if err := c.checkPlace(p); err != nil {
		return err
	}
	switch n := p.child(); {
	case n != nil && (n.pinned || n.dirty() || c.fresh(n.checked)):
		found(n)
		return nil
	case n == nil && (c.fresh(c.absent[p]) || c.fresh(p.node.whole)):
		return syscall.ENOENT
	}
	return pack.ErrWouldWait
}

// lookup calls found under Conn.mu with the node at a place.
func (c *Conn) lookup(ctx context.Context, p place, found func(*node)) error {
	recall := func() error { return c.recall(p, found) }
	if err := c.locked(recall); !errors.Is(err, pack.ErrWouldWait) || pack.IsNoWait(ctx) {
		return err
	}
	return c.claimed(ctx, shared, p, func() error {
		c.sweep(ctx, p)
		if err := c.locked(recall); !errors.Is(err, pack.ErrWouldWait) {
			return err
		}
		c.mu.Lock()
		key, err := c.key(p)
		wasDir := p.child() != nil && p.child().Dir
		c.mu.Unlock()
		if err != nil {
			return err
		}
		at := time.Now()
		e, err := c.probe(ctx, key, wasDir)
		return c.locked(func() error {
			if err != nil {
				return err
			} else if !p.node.named() {
				return syscall.ENOENT
			}
			n, err := c.observe(p, e, at)
			if err == nil {
				found(n)
			}
			return err
		})
	})
}

// probe finds out what a key is. A directory wins over an object of its name.
func (c *Conn) probe(ctx context.Context, key string, wasDir bool) (entry, error) {
	var isDir bool
	var group errgroup.Group
	group.Go(func() (err error) {
		isDir, err = c.bucket.isDir(ctx, key)
		return err
	})
	if wasDir {
		if err := group.Wait(); err != nil || isDir {
			return entry{Dir: true}, err
		}
	}
	o, err := c.bucket.stat(ctx, key)
	if listErr := group.Wait(); err == nil {
		err = listErr
	}
	if err != nil || !isDir {
		return o.entry, err
	}
	if o.exists() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.reportKey(key, hiddenByDir)
	}
	return entry{Dir: true}, nil
}

// sweep confirms a page of files with one request, for programs that list a large
// directory first and look at its files only once the listing has expired.
func (c *Conn) sweep(ctx context.Context, p place) {
	c.mu.Lock()
	key, err := c.key(place{node: p.node})
	if n := p.child(); n != nil && !n.Dir {
		p.node.misses++
	}
	due := err == nil && p.node.misses >= sweepAfter && len(p.node.children) >= 4*sweepAfter
	if due {
		p.node.misses = 0
	}
	c.mu.Unlock()
	if !due {
		return
	}
	at := time.Now()
	_, last := utf8.DecodeLastRuneInString(p.name)
	entries, _, _ := c.listDir(ctx, query{prefix: dirKey(key), after: p.name[:len(p.name)-last], limit: pageSize}) // the lookup meets any failure
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range entries {
		if n := p.node.children[e.Key]; n != nil && !n.Dir && n.ETag == e.ETag && at.After(n.checked) {
			n.checked = at
		}
	}
}

// checkChange checks a name that the kernel wants to make or remove.
func (c *Conn) checkChange(p place) error {
	if c.opts.ReadOnly || p.node.covered {
		return syscall.EROFS
	}
	return c.checkPlace(p)
}

// doubt makes the next lookup of a name ask the bucket.
func (c *Conn) doubt(p place) {
	delete(c.absent, p)
	p.node.whole, p.node.changed = time.Time{}, time.Now()
	if n := p.child(); n != nil {
		n.checked = time.Time{}
	}
}

// mkdir writes the empty object that consoles and other tools take for a directory.
func (c *Conn) mkdir(ctx context.Context, in *intent, p place, key string, n *node) error {
	if n != nil {
		return syscall.EEXIST
	} else if len(key) >= maxKey {
		return syscall.ENAMETOOLONG
	}
	_, err := c.bucket.newWrite(key+"/", "", in.Token).upload(ctx, strings.NewReader(""), 0)
	return c.locked(func() error {
		if errors.Is(err, objstore.ErrConflict) {
			err = syscall.EEXIST
		}
		if err != nil {
			c.doubt(p)
			return err
		}
		empty, ok := c.absent[p] // when it was last known to have no keys
		if !ok {
			empty = p.node.whole
		}
		n, err := c.observe(p, entry{Dir: true}, time.Now())
		if err == nil {
			n.whole = empty
			c.born(n, in.Mode)
			c.fulfil(in)
		}
		return err
	})
}

// made is lookup for a name that the request has just made, however long ago that is.
func (c *Conn) made(ctx context.Context, p place, found func(*node)) error {
	c.mu.Lock()
	n := p.child()
	if n != nil {
		found(n)
	}
	if c.mu.Unlock(); n != nil {
		return nil
	}
	return c.lookup(ctx, p, found)
}

// vacate notes that we took a name out of a directory. A directory that only its
// objects imply would vanish with the last, under the feet of rm -r.
func (c *Conn) vacate(dir *node) {
	c.touch(dir)
	if dir.Mtime, dir.changed = now(), time.Now(); dir.parent != nil {
		dir.Emptied, c.local[dir] = true, true
	}
}

// unlinked takes its name from a node that we removed or replaced.
func (c *Conn) unlinked(n *node) {
	if n.Unlinked = true; n.draft != nil {
		c.clean(n)
	}
	c.detach(n, time.Now())
}

func (c *Conn) unlink(ctx context.Context, in *intent, p place, key string, n *node) (err error) {
	if n.Dir {
		return syscall.EISDIR
	}
	c.preserve(ctx, n)
	c.mu.Lock()
	dirty := n.dirty()
	c.mu.Unlock()
	switch {
	case dirty:
		err = c.removeBase(ctx, n, key)
	case in.inherited: // another version may have come after the removal
		err = c.removeOurs(ctx, key, n.ETag)
	default:
		err = c.bucket.remove(ctx, key)
	}
	return c.locked(func() error {
		if c.doubt(p); err == nil {
			c.vacate(p.node)
			c.unlinked(n)
			if listed := p.child(); listed != nil && !listed.Dir {
				c.detach(listed, time.Now())
			}
			c.fulfil(in)
		}
		return err
	})
}

// removeBase removes the version that a dirty file started from. Another one was
// never shown here, so it stays.
func (c *Conn) removeBase(ctx context.Context, n *node, key string) error {
	if len(n.draft.Unsure) > 0 {
		if _, err := c.look(ctx, n, key); err != nil {
			return err
		}
	}
	if n.ETag == "" {
		return nil
	}
	return c.removeOurs(ctx, key, n.ETag)
}

// removeOurs is removeVersion that only reports a version of someone else's.
func (c *Conn) removeOurs(ctx context.Context, key, etag string) error {
	err := c.bucket.removeVersion(ctx, key, etag)
	if !errors.Is(err, objstore.ErrConflict) {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.report("/"+key, "%q was changed by someone else while it was being moved or removed here, so their version stays", c.bucket.url(key))
	return nil
}

// checkEmpty returns the ETag of the directory's own object, if it has one.
func (c *Conn) checkEmpty(ctx context.Context, key string, dir *node) (marker string, err error) {
	if err := c.locked(func() error {
		if dir != nil && dir.pinned {
			return syscall.EBUSY
		} else if dir != nil && len(c.localChildren(dir)) > 0 {
			return syscall.ENOTEMPTY
		}
		return nil
	}); err != nil {
		return "", err
	}
	p, err := c.bucket.list(ctx, query{prefix: key + "/", limit: 2})
	for _, e := range p.entries {
		if e.Key != "" || e.Size > 0 {
			return "", syscall.ENOTEMPTY
		}
		marker = e.ETag
	}
	return marker, err
}

func (c *Conn) rmdir(ctx context.Context, in *intent, p place, key string, n *node) error {
	if !n.Dir {
		return syscall.ENOTDIR
	}
	_, err := c.checkEmpty(ctx, key, n)
	if err == nil {
		err = c.bucket.remove(ctx, key+"/")
	}
	return c.locked(func() error {
		if c.doubt(p); err == nil {
			c.vacate(p.node)
			c.unlinked(n)
			c.fulfil(in)
		}
		return err
	})
}
