package bucketfs

import (
	"context"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/storage/pack"
)

const (
	pageSize = 1000
	// Once open directories hold maxListed entries, further pages are small.
	maxListed     = 200_000
	smallPageSize = 32

	// dots is the number of offsets that "." and ".." take.
	dots = 2
	// unknownIno is shown for a name that has no node. Programs skip a zero.
	unknownIno = 0xffffffff

	badName = `a part of it is empty, ".", "..", over 255 bytes long or not text`
)

// listing is the one page that an open directory holds. An entry's offset is its
// number since the start, and one reply never spans two pages, so the kernel
// comes back to this page or the next. Any other offset is found by counting anew.
type listing struct {
	First   uint64  `json:"first,omitempty"` // the number of Entries[0]
	Entries []entry `json:"entries,omitempty"`
	After   string  `json:"after,omitempty"` // the key after which the next page starts
	Last    bool    `json:"last,omitempty"`

	token string
	at    time.Time
}

func (c *Conn) setListing(h *handle, l listing) {
	c.listed += len(l.Entries) - len(h.Listing.Entries)
	*h.Listing = l
	c.touchHandle(h)
}

// listDir returns those entries of a page that can be names, and reports the rest.
func (c *Conn) listDir(ctx context.Context, q query) (names []entry, raw page, err error) {
	if raw, err = c.bucket.list(ctx, q); err != nil {
		return nil, raw, err
	}
	names = make([]entry, 0, len(raw.entries))
	for _, e := range raw.entries {
		var why string
		switch {
		case e.Key == "" && e.Size == 0:
			continue // the directory's own object
		case e.Key == "":
			why = "it ends in a slash, but has content"
		case checkName(e.name()) != nil:
			why = badName
		case !e.Dir:
			twin := entry{Key: e.Key + "/"}
			_, hidden := slices.BinarySearchFunc(raw.entries, twin, byKey)
			if raw.token != "" && twin.Key > raw.entries[len(raw.entries)-1].Key {
				if hidden, err = c.bucket.isDir(ctx, q.prefix+e.Key); err != nil {
					return nil, raw, err
				}
			}
			if hidden {
				why = hiddenByDir
			}
		}
		if why == "" {
			names = append(names, e)
			continue
		}
		c.mu.Lock()
		c.reportKey(q.prefix+e.Key, why)
		c.mu.Unlock()
	}
	return names, raw, nil
}

// turnPage replaces a handle's page with the next.
func (c *Conn) turnPage(ctx context.Context, h *handle) error {
	return c.claimed(ctx, shared, place{node: h.node}, func() error {
		var q query
		var before map[*node]bool
		if err := c.locked(func() error {
			key, err := c.key(place{node: h.node})
			if err != nil || h.Listing == nil {
				return syscall.ENOENT
			}
			q = query{prefix: dirKey(key), after: h.Listing.After, token: h.Listing.token, limit: pageSize}
			if c.listed > maxListed {
				q.limit = smallPageSize
			}
			before = c.localChildren(h.node)
			return nil
		}); err != nil {
			return err
		}
		at := time.Now()
		entries, raw, err := c.listDir(ctx, q)
		return c.locked(func() error {
			if err != nil || h.Listing == nil {
				return err
			}
			l := listing{First: h.Listing.First + uint64(len(h.Listing.Entries)), Last: raw.token == "", token: raw.token, at: at}
			if !l.Last {
				l.After = raw.entries[len(raw.entries)-1].Key
			}
			if l.Entries = c.mergeLocal(h.node, before, entries, q, l); len(l.Entries) > q.limit {
				l.Entries = slices.Clone(l.Entries[:q.limit])
				l.After, l.Last, l.token = l.Entries[q.limit-1].Key, false, ""
			}
			c.setListing(h, l)
			return nil
		})
	})
}

// mergeLocal adds to a page the local children that fall within it. They are
// those from before the request, since one may have been uploaded just after it.
func (c *Conn) mergeLocal(dir *node, local map[*node]bool, entries []entry, q query, l listing) []entry {
	entries = slices.DeleteFunc(entries, func(e entry) bool {
		n := dir.children[e.name()]
		if local[n] && n.Dir && !e.Dir {
			c.reportKey(q.prefix+e.Key, hiddenByDir)
		}
		return local[n] && n.Dir != e.Dir
	})
	listed := len(entries)
	for n := range local {
		e := entry{Key: n.Name, Dir: n.Dir, Size: -1}
		if n.Dir {
			e.Key += "/"
		}
		_, found := slices.BinarySearchFunc(entries[:listed], e, byKey)
		if !found && n.parent == dir && e.Key > q.after && (l.Last || e.Key <= l.After) {
			entries = append(entries, e)
		}
	}
	slices.SortFunc(entries, byKey)
	return entries
}

// local reports whether an entry came from mergeLocal, and so says nothing of the bucket.
func (e entry) local() bool { return e.Size < 0 }

func (c *Conn) readDir(ctx context.Context, h *handle, offset uint64, out *fuse.DirEntryList, plus bool) error {
	if pack.IsNoWait(ctx) && offset == 0 {
		return pack.ErrWouldWait
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	index := max(offset, dots) - dots
	if h.reading || h.Listing == nil {
		return syscall.EBADF // a kernel sends one request at a time, and none after the last
	} else if offset == 0 || index < h.Listing.First {
		c.setListing(h, listing{})
	}
	for l := h.Listing; !l.Last && index >= l.First+uint64(len(l.Entries)); {
		if pack.IsNoWait(ctx) {
			return pack.ErrWouldWait
		}
		h.reading = true
		c.mu.Unlock()
		err := c.turnPage(ctx, h)
		c.mu.Lock()
		if h.reading = false; err != nil || h.Listing == nil {
			return err
		}
	}

	dir, l := h.node, h.Listing
	add := func(e fuse.DirEntry, n *node) bool {
		if !plus {
			return out.AddDirEntry(e)
		}
		lookup := out.AddDirLookupEntry(e)
		if lookup != nil && n != nil {
			c.fillEntry(lookup, n)
		}
		return lookup != nil
	}
	for i, n := range [dots]*node{dir, dir.parent} {
		if n == nil {
			n = dir
		}
		if e := (fuse.DirEntry{Name: ".."[:i+1], Ino: n.ID, Mode: syscall.S_IFDIR, Off: uint64(i + 1)}); e.Off > offset && !add(e, nil) {
			return nil
		}
	}
	for fits := true; fits && index-l.First < uint64(len(l.Entries)); index++ {
		e := l.Entries[index-l.First]
		p := place{dir, strings.TrimSuffix(e.Key, "/")}
		n := p.child()
		known := n != nil
		if plus && !e.local() && dir.named() && !l.at.IsZero() && (!dir.changed.After(l.at) || known && n.ETag == e.ETag && n.Dir == e.Dir) {
			n, _ = c.observe(p, e, l.at) // without a node, the kernel looks the name up
		}
		shown := fuse.DirEntry{Name: p.name, Ino: unknownIno, Mode: syscall.S_IFREG, Off: index + dots + 1}
		if n != nil {
			shown.Ino, e.Dir = n.ID, n.Dir
		}
		if e.Dir {
			shown.Mode = syscall.S_IFDIR
		}
		if fits = add(shown, n); !fits && !known && n != nil {
			n.checked = time.Time{} // dropping it must not put other listings in doubt
		}
		c.tidy(n)
	}
	return nil
}
