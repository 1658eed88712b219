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
	// Once open directories have maxListed entries, further pages are small.
	maxListed     = 200_000
	smallPageSize = 32

	// dots is the number of offsets that "." and ".." take.
	dots = 2
	// unknownIno is shown for a name that has no node. Programs skip an entry
	// whose inode number is zero.
	unknownIno = 0xffffffff
	// unknownType has programs that care for the type of an entry look it up.
	unknownType = 0
)

// listing is the current page of an open directory. An entry's offset is its number since
// the start of the directory. One reply never spans two pages, so the kernel's next
// request is for this page or the next. Any other offset is found by listing again from
// the start.
type listing struct {
	First   uint64  `json:"first,omitempty"` // the number of Entries[0]
	Entries []entry `json:"entries,omitempty"`
	After   string  `json:"after,omitempty"` // the key after which the next page starts
	Last    bool    `json:"last,omitempty"`

	token string    // continues the listing in the bucket
	at    time.Time // when the page was requested; zero if it may be out of date
}

// lister reads directories.
type lister struct {
	*state
	recent recentPages
}

// listNames returns the entries of a page that can be file names, and reports the others.
func (ls *lister) listNames(ctx context.Context, q query) (names []entry, raw page, err error) {
	if raw, err = ls.bucket.list(ctx, q); err != nil {
		return nil, raw, err
	}
	find := func(key string) (entry, bool) {
		i, found := slices.BinarySearchFunc(raw.entries, entry{Key: key}, byKey)
		if !found {
			return entry{}, false
		}
		return raw.entries[i], true
	}
	// isDir and isFile ask the bucket about a name that would be on another page.
	isDir := func(name string) (found bool, err error) {
		key := name + "/"
		if key <= q.after || raw.token != "" && key > raw.entries[len(raw.entries)-1].Key {
			_, found, err = ls.bucket.firstBeneath(ctx, q.prefix+name)
			return found, err
		}
		_, found = find(key)
		return found, nil
	}
	isFile := func(name string) (bool, error) {
		if name <= q.after {
			o, err := ls.bucket.stat(ctx, q.prefix+name)
			return o.exists(), err
		}
		_, found := find(name)
		return found, nil
	}
	names = make([]entry, 0, len(raw.entries))
	for _, e := range raw.entries {
		var why string
		hidden := false
		switch {
		case e.Key == "" && e.Size == 0:
			continue // the directory's marker
		case e.Key == "":
			hidden, why = true, dirWithContent
		case !e.Dir && e.Size == 0 && isFolderKey(e.Key):
			e = entry{Key: e.Key, Dir: true, twinned: true}
			if hidden, err = isDir(e.name()); err == nil && !hidden {
				hidden, err = isFile(e.name())
			}
		case checkName(e.name()) != nil:
			hidden, why = true, badName
		case e.Dir:
			twin, found := find(e.name())
			e.twinned = found && twin.Size == 0
		default:
			if hidden, err = isDir(e.Key); e.Size > 0 { // an empty one may be an old marker
				why = hiddenByDir
			}
		}
		switch {
		case err != nil:
			return nil, raw, err
		case !hidden:
			names = append(names, e)
		case why != "":
			ls.update(func() { ls.reports.hiddenKey(q.prefix+e.Key, why) })
		}
	}
	return names, raw, nil
}

// nextPage replaces a handle's page with the next.
func (ls *lister) nextPage(ctx context.Context, h *handle) error {
	return ls.withPathLock(ctx, shared, place{node: h.node}, func() error {
		var q query
		var before map[*node]bool
		if err := ls.tryUpdate(func() error {
			key, err := ls.nodes.keyOf(h.node)
			if err != nil || h.Listing == nil {
				return syscall.ENOENT
			}
			q = query{prefix: dirKey(key), after: h.Listing.After, token: h.Listing.token, limit: pageSize, described: true}
			if ls.handles.listed > maxListed {
				q.limit = smallPageSize
			}
			before = ls.nodes.localChildren(h.node)
			return nil
		}); err != nil {
			return err
		}
		at := time.Now()
		entries, raw, err := ls.listNames(ctx, q)
		return ls.tryUpdate(func() error {
			if err != nil || h.Listing == nil {
				return err
			}
			l := listing{First: h.Listing.First + uint64(len(h.Listing.Entries)), Last: raw.token == "", token: raw.token, at: at}
			if !l.Last {
				l.After = raw.entries[len(raw.entries)-1].Key
			}
			l.Entries = ls.mergeLocal(h.node, before, entries, q, l)
			if len(l.Entries) > q.limit {
				l.Entries = slices.Clone(l.Entries[:q.limit])
				l.After, l.Last, l.token = l.Entries[q.limit-1].Key, false, ""
			}
			ls.handles.setListing(h, l)
			ls.recent.add(h.node, l.Entries, at)
			h.node.listedMany = h.node.listedMany || len(l.Entries) >= manyNames
			return nil
		})
	})
}

// mergeLocal adds to a page the local children whose names fall within it. local has the
// children from before the page was requested, since one of them may have been uploaded
// just too late to be listed.
func (ls *lister) mergeLocal(dir *node, local map[*node]bool, entries []entry, q query, l listing) []entry {
	entries = slices.DeleteFunc(entries, func(e entry) bool {
		n := dir.children[e.name()]
		if local[n] && n.Dir && !e.Dir && e.Size > 0 {
			ls.reports.hiddenKey(q.prefix+e.Key, hiddenByDir)
		}
		return local[n] && (n.Dir != e.Dir || n.Dir && !strings.HasSuffix(e.Key, "/"))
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

// describedFile reports whether a listed entry has the attributes of a file or a symlink.
func (e entry) describedFile() bool { return e.attributes != nil && !e.Dir && !e.marksDirectory() }

// readDir adds to out the entries from an offset on. With plus, it also hands the kernel
// the nodes that there are, and those that the page describes. It asks the bucket about no
// other, since many programs want only the names.
func (ls *lister) readDir(ctx context.Context, h *handle, offset uint64, out *fuse.DirEntryList, plus bool) error {
	if pack.IsNoWait(ctx) && offset == 0 {
		return pack.ErrWouldWait
	}
	index := max(offset, dots) - dots
	needsPage := false
	// answer fills out if the handle's page has the offset, and otherwise sets needsPage.
	answer := func() error {
		page := h.Listing
		if page.Last || index < page.First+uint64(len(page.Entries)) {
			ls.fill(h, offset, out, plus)
			return nil
		}
		if pack.IsNoWait(ctx) {
			return pack.ErrWouldWait
		}
		h.reading, needsPage = true, true
		return nil
	}
	err := ls.tryUpdate(func() error {
		if h.reading || h.Listing == nil {
			return syscall.EBADF // a kernel sends one request at a time, and none after the release
		}
		if offset == 0 || index < h.Listing.First {
			ls.handles.setListing(h, listing{})
		}
		return answer()
	})
	for needsPage {
		fetchErr := ls.nextPage(ctx, h)
		err = ls.tryUpdate(func() error {
			h.reading, needsPage = false, false
			if fetchErr != nil || h.Listing == nil {
				return fetchErr
			}
			return answer()
		})
	}
	return err
}

// fill adds to out as much of a handle's page as fits. Call it inside update.
func (ls *lister) fill(h *handle, offset uint64, out *fuse.DirEntryList, plus bool) {
	dir, l := h.node, h.Listing
	add := func(e fuse.DirEntry, n *node) bool {
		if !plus {
			return out.AddDirEntry(e)
		}
		lookup := out.AddDirLookupEntry(e)
		if lookup != nil && n != nil {
			ls.nodes.fillEntry(lookup, n)
		}
		return lookup != nil
	}
	for i, n := range [dots]*node{dir, dir.parent} {
		if n == nil {
			n = dir
		}
		e := fuse.DirEntry{Name: ".."[:i+1], Ino: n.ID, Mode: syscall.S_IFDIR, Off: uint64(i + 1)}
		if e.Off > offset && !add(e, nil) {
			return
		}
	}
	index := max(offset, dots) - dots
	for fits := true; fits && index-l.First < uint64(len(l.Entries)); index++ {
		e := l.Entries[index-l.First]
		p := place{dir, e.name()}
		if !e.local() && !l.at.IsZero() {
			ls.compare(p, e, l.at)
		}
		n := p.child()
		if plus && n == nil {
			n = ls.nodeFromListing(p, e, l.at)
		}
		shown := fuse.DirEntry{Name: p.name, Ino: unknownIno, Off: index + dots + 1}
		if n != nil {
			shown.Ino = n.ID
		}
		switch {
		case n != nil && (e.local() || n.permanent || n.dirty() || ls.nodes.fresh(n.checked)):
			shown.Mode = n.fileType()
		case e.Dir:
			shown.Mode = syscall.S_IFDIR
		case e.Link:
			shown.Mode = syscall.S_IFLNK
		case e.Size > 0 || e.describedFile():
			shown.Mode = syscall.S_IFREG
		default:
			shown.Mode = unknownType // it may be an old marker
		}
		if fits = add(shown, n); !fits {
			ls.nodes.freeUnused(n)
		}
	}
}

// nodeFromListing makes the node that a lookup would, or returns nil. Call it inside update.
func (ls *lister) nodeFromListing(p place, e entry, at time.Time) *node {
	_, absent := ls.nodes.absent[p]
	if absent || !p.node.complete.IsZero() || !p.node.named() || len(ls.nodes.byID) >= pruneAbove || !ls.nodes.describes(p, e, at) {
		return nil
	}
	n, _ := ls.nodes.observeObject(p, object{entry: e}, at) // the kernel's own lookup meets the same failure
	return n
}

// compare corrects what is known of a place by its entry in a listing. If the two differ, the
// next lookup asks the bucket.
func (ls *lister) compare(p place, e entry, at time.Time) {
	switch n := p.child(); {
	case n == nil:
		if !ls.nodes.absent[p].After(at) {
			delete(ls.nodes.absent, p)
		}
		if !p.node.complete.After(at) {
			p.node.complete = time.Time{}
		}
	case n.dirty() || n.checked.After(at) || n.Dir && e.Dir:
	case n.matches(e):
		n.checked = at
	case n.Dir || e.Dir || n.ETag != e.ETag || n.Modified != 0:
		n.checked = time.Time{}
	}
}
