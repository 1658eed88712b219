package bucketfs

import (
	"slices"
	"time"
)

// On most servers a listing has no metadata, so a program that looks at each file in it causes
// a request for each. Once it does so in order, the names that follow are looked up ahead of it.

const (
	maxRecentPages = 64
	// lookAheadAfter is how many names of a page are looked up in order before any is
	// looked up ahead. A gap of up to lookAheadGap names still counts as in order.
	lookAheadAfter = 3
	lookAheadGap   = 8
	maxLookAhead   = 32
	// maxHeld bounds the nodes that wait for the kernel to ask for them.
	maxHeld = 1024
)

// recentPage is a page of a listing, and how far lookups have come in it.
type recentPage struct {
	dir     *node
	entries []entry
	at      time.Time
	last    int // the entry that was looked up last
	streak  int // how many were looked up in order
	next    int // the first entry that has not been looked up ahead

	// after and token continue the listing, if lookups asked for the page and nothing has done so yet.
	after, token string
}

// recentPages are the pages that were listed last, oldest first. state.mu guards them.
type recentPages []*recentPage

// add returns the new page, or nil if there are no entries.
func (pages *recentPages) add(dir *node, entries []entry, at time.Time) *recentPage {
	if len(entries) == 0 {
		return nil
	}
	if len(*pages) == maxRecentPages {
		*pages = slices.Delete(*pages, 0, 1)
	}
	page := &recentPage{dir: dir, entries: entries, at: at}
	*pages = append(*pages, page)
	return page
}

// endedBefore returns the latest page of a place's directory, if that can be continued, and lookups
// have gone through it in order and on to the place. Otherwise it returns nil.
func (pages recentPages) endedBefore(p place) *recentPage {
	for _, page := range slices.Backward(pages) {
		if page.dir != p.node {
			continue
		}
		if page.token != "" && p.name > page.after && page.streak >= lookAheadAfter && page.last+lookAheadGap >= len(page.entries) {
			return page
		}
		break
	}
	return nil
}

// find returns the latest page that has a place, or nil, and the entry's index.
func (pages recentPages) find(p place) (*recentPage, int) {
	for _, page := range slices.Backward(pages) {
		if page.dir != p.node {
			continue
		}
		for _, key := range [...]string{p.name, p.name + "/"} {
			if i, found := slices.BinarySearchFunc(page.entries, entry{Key: key}, byKey); found {
				return page, i
			}
		}
	}
	return nil, 0
}

// lookAhead notes a lookup by the kernel. Call it inside update.
func (r *resolver) lookAhead(p place) {
	page, i := r.lister.recent.find(p)
	if page == nil || i == page.last && page.streak > 0 {
		return
	}
	if i < page.last || i > page.last+lookAheadGap {
		page.streak, page.next = 0, 0
	}
	page.last = i
	if page.streak++; page.streak < lookAheadAfter {
		return
	}
	end := min(i+1+min(2*page.streak, maxLookAhead), len(page.entries))
	for page.next = max(page.next, i+1); page.next < end && len(r.ahead) < maxLookAhead; page.next++ {
		next := place{p.node, page.entries[page.next].name()}
		if n := next.child(); r.ahead[next] != nil || n != nil && r.nodes.fresh(n.checked) {
			continue
		}
		if _, _, described := r.describedByListing(next); described {
			continue
		}
		done := make(chan struct{})
		if r.tasks.start(func() {
			_ = r.ask(r.tasks.ctx, next, r.hold) // the kernel's own lookup meets the same failure
			r.mu.Lock()
			defer r.mu.Unlock()
			delete(r.ahead, next)
			close(done)
		}) {
			r.ahead[next] = done
		}
	}
}

// hold keeps a node until the kernel asks for it, or maxHeld others have come. Call it
// inside update.
func (r *resolver) hold(n *node) {
	n.held, r.held = true, append(r.held, n)
	if len(r.held) <= maxHeld {
		return
	}
	oldest := r.held[0]
	r.held[0], r.held = nil, r.held[1:]
	if oldest.held {
		oldest.held = false
		r.nodes.freeUnused(oldest)
	}
}
