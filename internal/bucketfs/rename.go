package bucketfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"wsfs/internal/pack"
	"wsfs/internal/store"
)

// maxRenamed bounds the objects in a directory that is renamed. Past it, EXDEV
// has mv copy them one by one.
const maxRenamed = 10_000

// move is a rename under way. It copies first and deletes afterwards, so whatever
// interrupts it, each object is under one name or both.
type move struct {
	*Conn
	from, to       place
	fromKey, toKey string
	source, target *node // target may be nil
}

func (c *Conn) rename(ctx context.Context, from, to place, flags uint32) error {
	if flags&^unix.RENAME_NOREPLACE != 0 {
		return syscall.EINVAL
	} else if ctx == pack.NoWait {
		return pack.ErrWouldWait
	}
	release, err := c.claim(ctx, exclusive, from, to)
	if err != nil {
		return err
	}
	defer release()
	m := &move{Conn: c, from: from, to: to}
	if err := c.locked(func() error { return m.check(flags != 0) }); err != nil || from == to {
		return err
	}
	// From here on the death of the caller must not leave it half done.
	if m.source.Dir {
		err = m.directory(c.ctx)
	} else {
		err = m.file(c.ctx)
	}
	if err == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.doubt(from)
	c.doubt(to)
	switch {
	case errors.Is(err, errSourceChanged):
		return syscall.ESTALE // the kernel tries again, with the new version
	case errors.Is(err, store.ErrConflict):
		return m.refuse()
	}
	return err
}

// refuse does not answer ESTALE, on which the kernel would try again and overwrite.
func (m *move) refuse() error {
	m.report("/"+m.toKey, "%q was changed by someone else, so %q was not renamed over it", m.bucket.url(m.toKey), m.bucket.url(m.fromKey))
	if m.target == nil {
		return syscall.EEXIST
	}
	m.target.Opened, m.target.Unseen = false, false // it has been said once
	return syscall.EBUSY
}

func (m *move) check(noReplace bool) error {
	if err := cmp.Or(m.checkChange(m.from), m.checkChange(m.to)); err != nil {
		return err
	}
	m.source, m.target = m.from.child(), m.to.child()
	m.fromKey, _ = m.key(m.from)
	m.toKey, _ = m.key(m.to)
	switch source, target := m.source, m.target; {
	case source == nil:
		return syscall.ESTALE
	case source.pinned || target != nil && target.pinned:
		return syscall.EBUSY
	case m.to.node.within(source):
		return syscall.EINVAL
	case len(m.toKey)+depth(source) > maxKey:
		return syscall.ENAMETOOLONG
	case target == nil:
		return nil
	case noReplace:
		return syscall.EEXIST
	case source.Dir && !target.Dir:
		return syscall.ENOTDIR
	case !source.Dir && target.Dir:
		return syscall.EISDIR
	case target.Unseen && source.ID < target.ID:
		// As with sed -i: the replacement was begun from a version that has since gone.
		return m.refuse()
	}
	return nil
}

// depth returns how much longer than a node's key those beneath it are.
func depth(n *node) (longest int) {
	for name, child := range n.children {
		longest = max(longest, len(name)+depth(child))
	}
	if n.Dir {
		longest++
	}
	return longest
}

func (m *move) file(ctx context.Context) error {
	there, err := m.look(ctx, m.target, m.toKey)
	if err != nil {
		return err
	} else if there.exists() && (m.target == nil || there.ETag != m.target.ETag) {
		return store.ErrConflict
	}
	if m.target != nil {
		m.preserve(ctx, m.target)
	}
	m.mu.Lock()
	dirty := m.source.dirty()
	m.mu.Unlock()
	var etag string
	if w := m.bucket.newWrite(m.toKey, there.ETag); dirty {
		var like object
		if like, err = m.look(ctx, m.source, m.fromKey); err == nil {
			etag, err = m.send(ctx, m.source, w, like)
		}
	} else {
		etag, err = w.copy(ctx, m.fromKey, m.source.ETag)
	}
	if err != nil {
		return err
	}
	if m.source.ETag != "" {
		err = m.removeOurs(ctx, m.fromKey, m.source.ETag)
	}
	return m.locked(func() error {
		if m.source.ETag = etag; dirty {
			m.clean(m.source)
		}
		return m.finish(err)
	})
}

// finish moves the node, also if the old keys could not all be removed.
func (m *move) finish(removal error) error {
	at := time.Now()
	m.vacate(m.from.node)
	m.unhook(m.source, at)
	if there := m.to.child(); there != nil {
		m.unlinked(there)
	}
	m.attach(m.source, m.to)
	m.source.checked, m.source.Misnamed, m.to.node.Mtime = at, false, now()
	for n := range m.drafts {
		if n.dirty() && n.within(m.source) {
			m.writeNote(n)
		}
	}
	if m.tidy(m.source); removal == nil {
		return nil
	}
	m.dropName(m.from)
	m.dropName(m.to)
	err := fmt.Errorf("%q was copied to %q, but not removed: %w", m.bucket.url(m.fromKey), m.bucket.url(m.toKey), removal)
	m.report("/"+m.fromKey, "%v", err)
	return err
}

// contents lists all beneath the source, and checks that it can be moved.
func (m *move) contents(ctx context.Context) (all []entry, err error) {
	for q := (query{prefix: m.fromKey + "/", limit: pageSize, recursive: true}); ; {
		p, err := m.bucket.list(ctx, q)
		if err != nil {
			return nil, err
		} else if all = append(all, p.entries...); len(all) > maxRenamed {
			return nil, syscall.EXDEV
		} else if q.token = p.token; q.token == "" {
			break
		}
	}
	for _, e := range all {
		if len(m.toKey)+1+len(e.Key) > maxKey {
			return nil, syscall.ENAMETOOLONG
		}
		for name := range strings.SplitSeq(e.name(), "/") {
			if e.Key != "" && checkName(name) != nil {
				m.mu.Lock()
				m.reportKey(m.fromKey+"/"+e.Key, badName)
				m.mu.Unlock()
				return nil, syscall.EINVAL
			}
		}
	}
	return all, nil
}

// each runs fn for the numbers below count, several at once, and starts no more
// after a failure. Those under way go on, so that their outcome is known.
func each(ctx context.Context, count int, fn func(i int) error) error {
	group, failed := errgroup.WithContext(ctx)
	group.SetLimit(objectsAtOnce)
	for i := range count {
		group.Go(func() error {
			if err := failed.Err(); err != nil {
				return err
			}
			return fn(i)
		})
	}
	return group.Wait()
}

func (m *move) directory(ctx context.Context) error {
	marker, err := m.checkEmpty(ctx, m.toKey, m.target)
	if err != nil {
		return err
	}
	all, err := m.contents(ctx)
	if err != nil {
		return err
	}
	copies := make([]string, len(all))
	if err := each(ctx, len(all), func(i int) (err error) {
		if e := all[i]; e.Key != "" || marker == "" {
			copies[i], err = m.bucket.newWrite(m.toKey+"/"+e.Key, "").copy(ctx, m.fromKey+"/"+e.Key, e.ETag)
		}
		if err != nil {
			copies[i] = ""
		}
		return err
	}); err != nil {
		if undo := each(ctx, len(all), func(i int) error {
			if copies[i] == "" {
				return nil
			}
			return m.removeOurs(ctx, m.toKey+"/"+all[i].Key, copies[i])
		}); undo != nil {
			m.mu.Lock()
			defer m.mu.Unlock()
			m.report("/"+m.toKey+"/", "a rename of %q failed, and left copies in %q: %v", m.bucket.url(m.fromKey), m.bucket.url(m.toKey), undo)
		}
		return err
	}
	err = each(ctx, len(all), func(i int) error { return m.removeOurs(ctx, m.fromKey+"/"+all[i].Key, all[i].ETag) })
	return m.locked(func() error {
		for i, e := range all {
			n := m.source
			for name := range strings.SplitSeq(e.Key, "/") {
				if n != nil {
					n = n.children[name]
				}
			}
			if n != nil && !n.Dir && n.ETag == e.ETag {
				n.ETag, n.checked = copies[i], time.Now()
			}
		}
		for _, h := range m.handles {
			if h.Listing != nil && h.node.within(m.source) {
				h.Listing.token, h.Listing.at = "", time.Time{} // both are about the old keys
			}
		}
		return m.finish(err)
	})
}
