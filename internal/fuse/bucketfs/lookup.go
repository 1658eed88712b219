package bucketfs

import (
	"context"
	"errors"
	"syscall"
	"time"
	"unicode/utf8"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/pack"
)

// refreshAfter is how many lookups of expired names in a directory make it cheaper to
// list the names that follow than to ask for each.
const refreshAfter = 16

// resolver finds the node that a name leads to.
type resolver struct {
	*state
	lister *lister
}

// lookup calls found with the node at a place, inside update.
func (r *resolver) lookup(ctx context.Context, p place, found func(*node)) error {
	if err := r.lookupCached(p, found); !errors.Is(err, pack.ErrWouldWait) || pack.IsNoWait(ctx) {
		return err
	}
	return r.withPathLock(ctx, shared, p, func() error {
		r.refreshPage(ctx, p)
		if err := r.lookupCached(p, found); !errors.Is(err, pack.ErrWouldWait) {
			return err
		}
		r.mu.Lock()
		key, err := r.nodes.key(p)
		wasDir := p.child() != nil && p.child().Dir
		r.mu.Unlock()
		if err != nil {
			return err
		}
		at := time.Now()
		e, err := r.probe(ctx, key, wasDir)
		if err != nil {
			return err
		}
		return r.tryUpdate(func() error {
			if !p.node.named() {
				return syscall.ENOENT
			}
			n, err := r.nodes.observe(p, e, at)
			if err == nil {
				found(n)
			}
			return err
		})
	})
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
		return pack.ErrWouldWait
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

// probe asks the bucket what is at a key. A directory hides an object of the same name.
func (r *resolver) probe(ctx context.Context, key string, wasDir bool) (entry, error) {
	var isDir bool
	var group errgroup.Group
	group.Go(func() (err error) {
		isDir, err = r.bucket.isDir(ctx, key)
		return err
	})
	if wasDir { // it most likely still is one, which saves the second request
		if err := group.Wait(); err != nil || isDir {
			return entry{Dir: true}, err
		}
	}
	o, err := r.bucket.stat(ctx, key)
	if listErr := group.Wait(); err == nil {
		err = listErr
	}
	if err != nil || !isDir {
		return o.entry, err
	}
	if o.exists() {
		r.update(func() { r.reports.hiddenKey(key, hiddenByDir) })
	}
	return entry{Dir: true}, nil
}

// refreshPage counts a lookup of an expired name. After enough of them, it confirms a whole
// page of files with one listing. That helps programs which list a large directory first,
// and look at its files only after the listing has expired.
func (r *resolver) refreshPage(ctx context.Context, p place) {
	r.mu.Lock()
	key, err := r.nodes.keyOf(p.node)
	if n := p.child(); n != nil && !n.Dir {
		p.node.misses++
	}
	due := err == nil && p.node.misses >= refreshAfter && len(p.node.children) >= 4*refreshAfter
	if due {
		p.node.misses = 0
	}
	r.mu.Unlock()
	if !due {
		return
	}
	at := time.Now()
	_, lastRune := utf8.DecodeLastRuneInString(p.name)
	justBefore := p.name[:len(p.name)-lastRune]
	// If this fails, the lookup that follows meets the same failure and reports it.
	entries, _, _ := r.lister.listNames(ctx, query{prefix: dirKey(key), after: justBefore, limit: pageSize})
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, e := range entries {
		if n := p.node.children[e.Key]; n != nil && !n.Dir && n.ETag == e.ETag && at.After(n.checked) {
			n.checked = at
		}
	}
}
