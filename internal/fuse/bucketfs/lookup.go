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
	"wsfs/internal/storage/s3io"
)

const (
	// refreshAfter is how many lookups of files that no fresh listing has make it cheaper to
	// list the names that follow than to ask for each, in a directory with manyNames.
	refreshAfter = 16
	manyNames    = 4 * refreshAfter
	// permanentLimit bounds the wait for the attributes of a permanent directory.
	permanentLimit = 2 * time.Second
	// followTries is for an object that changes again while it is compared.
	followTries = 3
)

// resolver finds the node that a name leads to, and its attributes.
type resolver struct {
	*state
	lister   *lister
	follower *follower

	// Guarded by state.mu.
	ahead map[place]chan struct{} // names being looked up ahead; each channel is closed at the end
	held  []*node                 // nodes that were looked up ahead, oldest first
}

// lookup calls found with the node at a place, inside update.
func (r *resolver) lookup(ctx context.Context, p place, found func(*node)) error {
	if err := r.lookupCached(p, found); !errors.Is(err, pack.ErrWouldWait) || pack.IsNoWait(ctx) {
		return err
	}
	r.mu.Lock()
	done := r.ahead[p]
	r.mu.Unlock()
	if done != nil {
		if err := await(ctx, done); err != nil {
			return err
		}
	}
	return r.ask(ctx, p, found)
}

// ask is lookup for a name that memory had no answer for.
func (r *resolver) ask(ctx context.Context, p place, found func(*node)) error {
	return r.withPathLock(ctx, shared, p, func() error {
		r.refreshPage(ctx, p)
		if err := r.lookupCached(p, found); !errors.Is(err, pack.ErrWouldWait) {
			return err
		}
		r.mu.Lock()
		key, err := r.nodes.key(p)
		old, known := p.child(), r.cluesFor(p)
		r.mu.Unlock()
		if err != nil {
			return err
		}
		o, at, err := r.probeAndFollow(ctx, key, known, old)
		if err != nil {
			return err
		}
		return r.tryUpdate(func() error {
			if !p.node.named() {
				return syscall.ENOENT
			}
			n, err := r.nodes.observeObject(p, o, at)
			if err != nil {
				return err
			}
			if !n.Dir && !known.listedFile {
				p.node.misses++
			}
			found(n)
			return nil
		})
	})
}

// describedByListing returns all that probe would find out about a file, if a listing that
// still holds has it, and the time of that. It expects state.mu to be held.
func (r *resolver) describedByListing(p place) (e entry, at time.Time, ok bool) {
	page, i := r.lister.recent.find(p)
	if page == nil || !r.nodes.describes(p, page.entries[i], page.at) {
		return entry{}, time.Time{}, false
	}
	return page.entries[i], page.at, true
}

// probeAndFollow is probe, with its time. It moves old, which may be nil, on to the object if it can.
func (r *resolver) probeAndFollow(ctx context.Context, key string, known clues, old *node) (o object, at time.Time, err error) {
	for range followTries {
		at = time.Now()
		if o, err = r.probe(ctx, key, known); err == nil && old != nil {
			err = r.follower.follow(ctx, old, o)
		}
		if !errors.Is(err, objstore.ErrConflict) {
			return o, at, err
		}
	}
	return o, at, nil
}

// lookupCached answers a lookup from memory, or gives pack.ErrWouldWait.
func (r *resolver) lookupCached(p place, found func(*node)) error {
	return r.tryUpdate(func() error {
		if err := r.nodes.checkPlace(p); err != nil {
			return err
		}
		n := p.child()
		switch {
		case n != nil && (n.permanent || n.dirty() || r.nodes.fresh(n.checked)):
			found(n)
			return nil
		case n == nil && (r.nodes.fresh(r.nodes.absent[p]) || r.nodes.fresh(p.node.complete)):
			return syscall.ENOENT
		}
		e, at, described := r.describedByListing(p)
		if !described {
			return pack.ErrWouldWait
		}
		n, err := r.nodes.observeObject(p, object{entry: e}, at)
		if err == nil {
			found(n)
		}
		return err
	})
}

// lookupCreated is lookup for a name that the same request has made. It trusts the node
// there however old it is.
func (r *resolver) lookupCreated(ctx context.Context, p place, found func(*node)) error {
	var n *node
	r.update(func() {
		if n = p.child(); n != nil {
			found(n)
		}
	})
	if n != nil {
		return nil
	}
	return r.lookup(ctx, p, found)
}

// clues are what is known of a name, and save probe some requests.
type clues struct {
	listedFile, listedDir bool  // by a listing that is still fresh
	wasFile, wasDir       bool  // by its node
	modified              int64 // as in its node
}

// cluesFor expects state.mu to be held.
func (r *resolver) cluesFor(p place) (c clues) {
	if n := p.child(); n != nil {
		c.wasFile, c.wasDir, c.modified = !n.Dir, n.Dir, n.Modified
	}
	if page, i := r.lister.recent.find(p); page != nil && r.nodes.fresh(page.at) {
		e := page.entries[i]
		c.listedFile = !e.Dir && !c.wasDir
		c.listedDir = e.Dir && !e.local() && !e.twinned && !p.node.changed.After(page.at)
	}
	return c
}

// probe asks the bucket what is at a key. A directory with a marker or with keys beneath it
// hides an object of the same name, which in turn hides KEY_$folder$.
func (r *resolver) probe(ctx context.Context, key string, known clues) (o object, err error) {
	if known.listedDir {
		o, err = r.bucket.statMarker(ctx, key)
		return o.asDirectory(), err
	}
	if known.listedFile {
		if o, err = r.bucket.stat(ctx, key); err != nil || o.exists() && !o.marksDirectory() {
			return o, err
		}
	}
	var dir, folder object
	var group errgroup.Group
	group.Go(func() (err error) {
		dir, err = r.probeDir(ctx, key, known.modified)
		return err
	})
	if known.wasDir { // it most likely still is one, which saves the other requests
		if err := group.Wait(); err != nil || dir.exists() {
			return dir, err
		}
	}
	if !known.wasFile {
		group.Go(func() (err error) {
			folder, err = r.bucket.statFolder(ctx, key)
			return err
		})
	}
	o, err = r.bucket.stat(ctx, key)
	if otherErr := group.Wait(); err == nil {
		err = otherErr
	}
	if err == nil && known.wasFile && !dir.exists() && !o.exists() {
		folder, err = r.bucket.statFolder(ctx, key)
	}
	switch {
	case err != nil:
		return object{}, err
	case dir.attributes == nil && o.marksDirectory():
		dir = o.asDirectory()
		dir.covers = true
		return dir, nil
	case dir.exists() && o.exists() && !o.marksDirectory():
		r.update(func() { r.reports.hiddenKey(key, hiddenByDir) })
		return dir, nil
	case dir.attributes == nil && !o.exists() && folder.exists():
		return folder.asDirectory(), nil
	case dir.exists():
		return dir, nil
	case o.Size == 0 && isFolderKey(key):
		return object{}, nil
	}
	return o, nil
}

// isFolderKey reports whether a key has the form of the old marker NAME_$folder$.
func isFolderKey(key string) bool {
	name, found := strings.CutSuffix(key[strings.LastIndexByte(key, '/')+1:], folderSuffix)
	return found && checkName(name) == nil
}

// probeDir returns the zero object unless some key starts with key and a slash. It fetches
// the headers of the marker, unless that was last modified at the time given.
func (r *resolver) probeDir(ctx context.Context, key string, modified int64) (object, error) {
	first, found, err := r.bucket.firstBeneath(ctx, key)
	if err != nil || !found {
		return object{}, err
	}
	var marker object
	if first.Key == "" && first.Modified != modified {
		marker, err = r.bucket.statMarker(ctx, key)
	}
	return marker.asDirectory(), err
}

// refreshPage lists a page from a place on, after enough lookups that no listing has helped
// with. That is for programs which list a large directory first, and look at its files only
// after the listing has expired or left the recent pages. Once they reach the end of that page,
// it lists the next by its token, since on MinIO each new listing reads the whole directory.
func (r *resolver) refreshPage(ctx context.Context, p place) {
	r.mu.Lock()
	key, err := r.nodes.keyOf(p.node)
	large := p.node.listedMany || len(p.node.children) >= manyNames
	_, lastRune := utf8.DecodeLastRuneInString(p.name)
	q := query{prefix: dirKey(key), after: p.name[:len(p.name)-lastRune], limit: pageSize}
	// Metadata more than doubles the time that MinIO takes, and is not needed to confirm nodes.
	q.described = p.child() == nil || p.child().Modified == 0
	if page := r.lister.recent.endedBefore(p); page != nil && r.nodes.fresh(page.at) && !p.node.changed.After(page.at) {
		q.after, q.token, page.token = page.after, page.token, ""
	}
	due := err == nil && (p.node.misses >= refreshAfter && large || q.token != "") && !p.node.refreshing
	if due {
		p.node.misses, p.node.refreshing = 0, true
	}
	r.mu.Unlock()
	if !due {
		return
	}
	at := time.Now()
	// If this fails, the lookup that follows meets the same failure and reports it.
	entries, raw, _ := r.lister.listNames(ctx, q)
	r.mu.Lock()
	defer r.mu.Unlock()
	p.node.misses, p.node.refreshing = 0, false
	if page := r.lister.recent.add(p.node, entries, at); page != nil && raw.token != "" {
		page.after, page.token = raw.entries[len(raw.entries)-1].Key, raw.token
	}
	for _, e := range entries {
		if n := p.node.children[e.Key]; n != nil && n.matches(e) && at.After(n.checked) {
			n.checked = at
		}
	}
}

// renew brings a node's attributes up to date for GETATTR. For an open file that someone
// else has removed, or replaced by a version that does more than add to it, it gives ESTALE.
// Otherwise a program that waits at the end of the file would wait for good.
func (r *resolver) renew(ctx context.Context, n *node) error {
	r.mu.Lock()
	p, watched, undescribed := place{n.parent, n.Name}, n.watched(), n.permanent && n.marker == nil
	r.mu.Unlock()
	if undescribed {
		return r.describePermanent(ctx, n)
	}
	if watched && p.node != nil {
		if err := r.lookup(ctx, p, r.nodes.freeUnused); err != nil && !errors.Is(err, syscall.ENOENT) {
			return err
		}
	}
	r.mu.Lock()
	stale := n.watched() && !n.named()
	r.mu.Unlock()
	if stale {
		return syscall.ESTALE
	}
	return r.follower.showGrowth(ctx, n)
}

// describePermanent tries once to read the marker of a directory that is never looked up in
// the bucket. Such a directory must work while the bucket does not.
func (r *resolver) describePermanent(ctx context.Context, n *node) error {
	var marker object
	r.mu.Lock()
	key, _ := r.nodes.keyOf(n)
	r.mu.Unlock()
	if key != "" && !n.mountPoint {
		if pack.IsNoWait(ctx) {
			return pack.ErrWouldWait
		}
		limited, cancel := context.WithTimeout(ctx, permanentLimit)
		defer cancel()
		if o, err := r.bucket.statOnce(limited, key+"/"); err == nil {
			marker = o
		}
	}
	r.update(func() {
		if n.marker == nil {
			n.marker = &s3io.Attributes{}
			r.nodes.describe(n, marker)
		}
	})
	return nil
}
