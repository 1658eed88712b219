package bucketfs

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/wire"
)

// maxRenamed bounds the objects in a directory that is renamed. Past it, EXDEV
// has mv copy them one by one.
const maxRenamed = 10_000

// move is a rename under way. It copies first and deletes afterwards, so whatever
// interrupts it, each object is under one name or both.
type move struct {
	*Conn
	in             *intent
	from, to       place
	fromKey, toKey string
	source, target *node // target may be nil
}

// plan is what the rename of a directory found before it began.
type plan struct {
	Objects []entry `json:"objects,omitempty"` // beneath the source
	Marked  bool    `json:"marked,omitempty"`  // the target has its own object
}

func (c *Conn) rename(in *intent, from, to place) error {
	m := &move{Conn: c, in: in, from: from, to: to}
	err := c.locked(m.check)
	if err != nil || from == to {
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
	case errors.Is(err, objstore.ErrConflict):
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
	m.target.Opened, m.target.Unseen, m.target.Refused = false, false, m.in.Request // it has been said once
	m.touch(m.target)
	return syscall.EBUSY
}

func (m *move) check() error {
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
	case m.in.Flags != 0: // RENAME_NOREPLACE
		return syscall.EEXIST
	case source.Dir && !target.Dir:
		return syscall.ENOTDIR
	case !source.Dir && target.Dir:
		return syscall.EISDIR
	case !m.adopted.IsZero() && target.Refused == m.in.Request:
		return syscall.EBUSY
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

// copied notes that the new objects all exist, so that the old ones may go.
func (m *move) copied(etags []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.in.Copies = etags
	m.intend(m.in)
}

func (m *move) file(ctx context.Context) (err error) {
	if len(m.in.Copies) == 0 {
		etag, err := m.copyFile(ctx)
		if err != nil {
			return err
		}
		m.copied([]string{etag})
	}
	if m.source.ETag != "" {
		err = m.removeOurs(ctx, m.fromKey, m.source.ETag)
	}
	if err != nil && ctx.Err() != nil {
		return err // a successor goes on from here
	}
	return m.locked(func() error {
		if m.source.ETag = m.in.Copies[0]; m.source.dirty() {
			m.clean(m.source)
		}
		return m.finish(err)
	})
}

func (m *move) copyFile(ctx context.Context) (etag string, err error) {
	m.mu.Lock()
	dirty, token := m.source.dirty(), m.in.Token
	if dirty {
		token = m.token(m.source)
	}
	m.mu.Unlock()
	there, err := m.look(ctx, m.target, m.toKey)
	if err != nil || there.token() == token {
		return there.ETag, err
	} else if there.exists() && (m.target == nil || there.ETag != m.target.ETag) {
		return "", objstore.ErrConflict
	}
	if m.target != nil {
		m.preserve(ctx, m.target)
	}
	w := m.bucket.newWrite(m.toKey, there.ETag, token)
	if !dirty {
		return w.copy(ctx, m.fromKey, m.source.ETag)
	}
	like, err := m.look(ctx, m.source, m.fromKey)
	if err != nil {
		return "", err
	}
	return m.send(ctx, m.source, w, like)
}

// finish moves the node, also if the old keys could not all be removed.
func (m *move) finish(removal error) error {
	at := time.Now()
	m.fulfil(m.in)
	m.touch(m.to.node)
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
	m.source.Unremoved = m.in.Request
	m.touch(m.source)
	m.dropName(m.from)
	m.dropName(m.to)
	err := fmt.Errorf("%q was copied to %q, but not removed: %w", m.bucket.url(m.fromKey), m.bucket.url(m.toKey), removal)
	m.report("/"+m.fromKey, "%v", err)
	return err
}

// contents lists all beneath the source.
func (m *move) contents(ctx context.Context) (all []entry, err error) {
	for q := (query{prefix: m.fromKey + "/", limit: pageSize, recursive: true}); ; {
		p, err := m.bucket.list(ctx, q)
		if err != nil {
			return nil, err
		} else if all = append(all, p.entries...); len(all) > maxRenamed {
			return nil, syscall.EXDEV
		} else if q.token = p.token; q.token == "" {
			return all, nil
		}
	}
}

// checkKeys checks that the contents of the source can be moved.
func (m *move) checkKeys(all []entry) error {
	for _, e := range all {
		if len(m.toKey)+1+len(e.Key) > maxKey {
			return syscall.ENAMETOOLONG
		}
		for name := range strings.SplitSeq(e.name(), "/") {
			if e.Key != "" && checkName(name) != nil {
				m.mu.Lock()
				m.reportKey(m.fromKey+"/"+e.Key, badName)
				m.mu.Unlock()
				return syscall.EINVAL
			}
		}
	}
	return nil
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

// lookAtDrafts finds the uploads beneath the source that landed unknown to us.
// Their copies will have another token.
func (m *move) lookAtDrafts(ctx context.Context) error {
	var unsure []*node
	var keys []string
	m.mu.Lock()
	for n := range m.drafts {
		if key, err := m.key(place{node: n}); err == nil && len(n.draft.Unsure) > 0 && n.within(m.source) {
			unsure, keys = append(unsure, n), append(keys, key)
		}
	}
	m.mu.Unlock()
	return each(ctx, len(unsure), func(i int) error {
		_, err := m.look(ctx, unsure[i], keys[i])
		return err
	})
}

func (m *move) makePlan(ctx context.Context) error {
	marker, err := m.checkEmpty(ctx, m.toKey, m.target)
	if err != nil {
		return err
	} else if err := m.lookAtDrafts(ctx); err != nil {
		return err
	}
	all, err := m.contents(ctx)
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.in.Plan = &plan{all, marker != ""}
	m.intend(m.in)
	return nil
}

// copyAll returns the ETags of the copies. If one fails, it removes the others.
func (m *move) copyAll(ctx context.Context, all []entry) (copies []string, err error) {
	copies = make([]string, len(all))
	if m.in.inherited {
		err = each(ctx, len(all), func(i int) error {
			o, err := m.bucket.stat(ctx, m.toKey+"/"+all[i].Key)
			if err == nil && o.token() == m.in.Token {
				copies[i] = o.ETag
			}
			return err
		})
	}
	if err == nil {
		err = each(ctx, len(all), func(i int) error {
			e := all[i]
			if copies[i] != "" || e.Key == "" && m.in.Plan.Marked {
				return nil
			}
			etag, err := m.bucket.newWrite(m.toKey+"/"+e.Key, "", m.in.Token).copy(ctx, m.fromKey+"/"+e.Key, e.ETag)
			if err == nil {
				copies[i] = etag
			}
			return err
		})
	}
	if err == nil {
		return copies, nil
	}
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
	return nil, err
}

func (m *move) directory(ctx context.Context) error {
	if m.in.Plan == nil {
		if err := m.makePlan(ctx); err != nil {
			return err
		}
	}
	all, copies := m.in.Plan.Objects, m.in.Copies
	err := m.checkKeys(all)
	if err != nil {
		return err
	} else if len(copies) == 0 {
		if copies, err = m.copyAll(ctx, all); err != nil {
			return err
		}
		m.copied(copies)
	} else if len(copies) != len(all) {
		return wire.ErrMalformed
	}
	err = each(ctx, len(all), func(i int) error { return m.removeOurs(ctx, m.fromKey+"/"+all[i].Key, all[i].ETag) })
	if err != nil && ctx.Err() != nil {
		return err // a successor goes on from here
	}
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
				m.touch(n)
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
