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
	"wsfs/internal/storage/s3io"
	"wsfs/internal/storage/wire"
)

// maxRenamed bounds the objects in a directory that is renamed. Past it, EXDEV
// has mv copy them one by one.
const maxRenamed = 10_000

// move is a rename under way. It copies first and deletes afterwards, so whatever
// interrupts it, each object is under one name or both.
type move struct {
	*nameChanger
	in             *intent
	from, to       place
	fromKey, toKey string
	source, target *node // target may be nil
}

// plan is what the rename of a directory found before it began.
type plan struct {
	Objects []entry `json:"objects,omitempty"` // beneath the source
	Marked  bool    `json:"marked,omitempty"`  // the target has a marker
	Marker  string  `json:"marker,omitempty"`  // its ETag, if the source's marker is to replace it
}

// run carries the rename out. It uses the mount's context and not the request's, so that
// the death of the calling program cannot leave it half done.
func (m *move) run() error {
	err := m.tryUpdate(m.check)
	if err != nil || m.from == m.to {
		return err
	}
	if m.source.Dir {
		err = m.moveDirectory(m.tasks.ctx)
	} else {
		err = m.moveFile(m.tasks.ctx)
	}
	if err == nil {
		return nil
	}
	return m.tryUpdate(func() error {
		m.nodes.expire(m.from)
		m.nodes.expire(m.to)
		switch {
		case errors.Is(err, s3io.ErrChanged):
			return syscall.ESTALE // the kernel tries again, with the source's new version
		case errors.Is(err, errNoCopy):
			return syscall.EXDEV // mv then copies through the mount
		case errors.Is(err, objstore.ErrConflict):
			return m.refuse()
		}
		return err
	})
}

// refuse reports that someone else has changed the target, and returns the errno. That is
// not ESTALE, on which the kernel would try again and overwrite the target. Call it inside
// update.
func (m *move) refuse() error {
	m.reports.problem(keyTopic(m.toKey), "%q was changed by someone else, so %q was not renamed over it", m.bucket.url(m.toKey), m.bucket.url(m.fromKey))
	if m.target == nil {
		return syscall.EEXIST
	}
	m.target.Opened, m.target.Unseen = false, false // the user has been told, so a second try works
	m.target.Refused = m.in.Request
	m.log.nodeChanged(m.target)
	return syscall.EBUSY
}

// check finds the nodes and keys, and returns an error if the rename is not allowed. Call
// it inside update.
func (m *move) check() error {
	m.source, m.target = m.from.child(), m.to.child()
	m.fromKey, _ = m.nodes.key(m.from)
	m.toKey, _ = m.nodes.key(m.to)
	switch source, target := m.source, m.target; {
	case source == nil:
		return syscall.ESTALE
	case source.permanent || target != nil && target.permanent:
		return syscall.EBUSY
	case m.to.node.within(source):
		return syscall.EINVAL
	case len(m.toKey)+longestSuffix(source) > maxKey:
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
		return syscall.EBUSY // an earlier process refused this very request
	case target.Unseen && source.ID < max(target.ID, target.Followed):
		// As with sed -i: the source was begun from a version of the target that someone
		// else has since replaced.
		return m.refuse()
	}
	return nil
}

// longestSuffix returns by how much the longest key beneath a node is longer than the
// node's own.
func longestSuffix(n *node) (longest int) {
	for name, child := range n.children {
		longest = max(longest, len(name)+longestSuffix(child))
	}
	if n.Dir {
		longest++
	}
	return longest
}

// recordCopies logs that the new objects all exist, so that the old ones may be removed.
func (m *move) recordCopies(etags []string) {
	m.update(func() {
		m.in.Copies = etags
		m.intents.record(m.in)
	})
}

func (m *move) moveFile(ctx context.Context) (err error) {
	if len(m.in.Copies) == 0 {
		etag, err := m.copyFile(ctx)
		if err != nil {
			return err
		}
		m.recordCopies([]string{etag})
	}
	if m.source.ETag != "" {
		err = m.removeVersion(ctx, m.fromKey, m.source.ETag)
	}
	if err != nil && ctx.Err() != nil {
		return err // the Conn is closing, and a successor finishes the rename
	}
	return m.tryUpdate(func() error {
		m.source.ETag, m.source.Modified = m.in.Copies[0], 0
		if m.source.dirty() {
			m.nodes.markClean(m.source)
		}
		return m.finish(err)
	})
}

func (m *move) copyFile(ctx context.Context) (etag string, err error) {
	var dirty bool
	token := m.in.Token
	m.update(func() {
		dirty = m.source.dirty()
		if dirty {
			token = m.nodes.uploadToken(m.source)
		}
	})
	there, err := m.uploader.stat(ctx, m.target, m.toKey)
	if err != nil || there.token() == token {
		return there.ETag, err
	}
	if there.exists() && (m.target == nil || there.ETag != m.target.ETag) {
		return "", objstore.ErrConflict
	}
	if m.target != nil {
		m.editor.preserve(ctx, m.target)
	}
	w := m.bucket.newWrite(m.toKey, there.ETag, token)
	if !dirty {
		return w.copy(ctx, m.fromKey, m.source.ETag)
	}
	like, err := m.uploader.stat(ctx, m.source, m.fromKey)
	if err != nil {
		return "", err
	}
	return m.uploader.send(ctx, m.source, w, like)
}

// finish moves the node, even if removing the old keys failed with the error removal. Call
// it inside update.
func (m *move) finish(removal error) error {
	at := time.Now()
	m.succeed(m.in)
	m.log.nodeChanged(m.to.node)
	m.nodes.markEmptied(m.from.node)
	m.nodes.unlink(m.source, at)
	if there := m.to.child(); there != nil {
		m.nodes.detachRemoved(there)
	}
	m.nodes.link(m.source, m.to)
	m.source.checked, m.source.Misnamed = at, false
	m.to.node.Mtime = now()
	for n := range m.spool.nodes {
		if n.dirty() && n.within(m.source) {
			m.nodes.writeURLFile(n)
		}
	}
	m.nodes.freeUnused(m.source)
	if removal == nil {
		return nil
	}
	m.source.Unremoved = m.in.Request
	m.log.nodeChanged(m.source)
	m.invalidations.dropName(m.from)
	m.invalidations.dropName(m.to)
	err := fmt.Errorf("%q was copied to %q, but not removed: %w", m.bucket.url(m.fromKey), m.bucket.url(m.toKey), removal)
	m.reports.problem(keyTopic(m.fromKey), "%v", err)
	return err
}

// listSource lists every object beneath the source.
func (m *move) listSource(ctx context.Context) (all []entry, err error) {
	for q := (query{prefix: m.fromKey + "/", limit: pageSize, recursive: true}); ; {
		p, err := m.bucket.list(ctx, q)
		if err != nil {
			return nil, err
		}
		all = append(all, p.entries...)
		if len(all) > maxRenamed {
			return nil, syscall.EXDEV
		}
		if p.token == "" {
			return all, nil
		}
		q.token = p.token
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
				m.update(func() { m.reports.hiddenKey(m.fromKey+"/"+e.Key, badName) })
				return syscall.EINVAL
			}
		}
	}
	return nil
}

// inParallel runs fn for each number below count, several at once. After a failure it
// starts no more calls, but lets those under way finish, so that their outcome is known.
func inParallel(ctx context.Context, count int, fn func(i int) error) error {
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

// confirmUploads finds out which unconfirmed uploads beneath the source have succeeded.
// That cannot be done after the rename, since the copies have another token.
func (m *move) confirmUploads(ctx context.Context) error {
	var unconfirmed []*node
	var keys []string
	m.mu.Lock()
	for n := range m.spool.nodes {
		if key, err := m.nodes.keyOf(n); err == nil && len(n.spool.Unconfirmed) > 0 && n.within(m.source) {
			unconfirmed, keys = append(unconfirmed, n), append(keys, key)
		}
	}
	m.mu.Unlock()
	return inParallel(ctx, len(unconfirmed), func(i int) error {
		_, err := m.uploader.stat(ctx, unconfirmed[i], keys[i])
		return err
	})
}

func (m *move) makePlan(ctx context.Context) error {
	if m.target != nil {
		if err := m.modernize(ctx, m.target, m.toKey); err != nil {
			return err
		}
	}
	marker, err := m.checkEmpty(ctx, m.toKey, m.target)
	if err != nil {
		return err
	}
	if err := m.modernize(ctx, m.source, m.fromKey); err != nil {
		return err
	}
	if err := m.confirmUploads(ctx); err != nil {
		return err
	}
	all, err := m.listSource(ctx)
	if err != nil {
		return err
	}
	m.update(func() {
		m.in.Plan = &plan{all, marker != "", marker}
		m.intents.record(m.in)
	})
	return nil
}

// copyAll returns the ETags of the copies. If one copy fails, it removes the others.
func (m *move) copyAll(ctx context.Context, all []entry) (copies []string, err error) {
	copies = make([]string, len(all))
	if m.in.inherited {
		err = inParallel(ctx, len(all), func(i int) error {
			o, err := m.bucket.stat(ctx, m.toKey+"/"+all[i].Key)
			if err == nil && o.token() == m.in.Token {
				copies[i] = o.ETag
			}
			return err
		})
	}
	if err == nil {
		err = inParallel(ctx, len(all), func(i int) error {
			e := all[i]
			over := ""
			if e.Key == "" {
				over = m.in.Plan.Marker
			}
			if copies[i] != "" || e.Key == "" && m.in.Plan.Marked && over == "" {
				return nil
			}
			etag, err := m.bucket.newWrite(m.toKey+"/"+e.Key, over, m.in.Token).copy(ctx, m.fromKey+"/"+e.Key, e.ETag)
			if err == nil {
				copies[i] = etag
			}
			return err
		})
	}
	if err == nil {
		return copies, nil
	}
	if undo := inParallel(ctx, len(all), func(i int) error {
		if copies[i] == "" || all[i].Key == "" && m.in.Plan.Marked {
			return nil
		}
		return m.removeVersion(ctx, m.toKey+"/"+all[i].Key, copies[i])
	}); undo != nil {
		m.update(func() {
			m.reports.problem(keyTopic(m.toKey+"/"), "a rename of %q failed, and left copies in %q: %v", m.bucket.url(m.fromKey), m.bucket.url(m.toKey), undo)
		})
	}
	return nil, err
}

func (m *move) moveDirectory(ctx context.Context) error {
	if m.in.Plan == nil {
		if err := m.makePlan(ctx); err != nil {
			return err
		}
	}
	all, copies := m.in.Plan.Objects, m.in.Copies
	err := m.checkKeys(all)
	if err != nil {
		return err
	}
	if len(copies) == 0 {
		if copies, err = m.copyAll(ctx, all); err != nil {
			return err
		}
		m.recordCopies(copies)
	} else if len(copies) != len(all) {
		return wire.ErrMalformed
	}
	err = inParallel(ctx, len(all), func(i int) error { return m.removeVersion(ctx, m.fromKey+"/"+all[i].Key, all[i].ETag) })
	if err != nil && ctx.Err() != nil {
		return err // the Conn is closing, and a successor finishes the rename
	}
	return m.tryUpdate(func() error {
		for i, e := range all {
			n := m.source
			for name := range strings.SplitSeq(e.Key, "/") {
				if n != nil {
					n = n.children[name]
				}
			}
			if n != nil && !n.Dir && n.ETag == e.ETag {
				n.ETag, n.Modified, n.checked = copies[i], 0, time.Now()
				m.log.nodeChanged(n)
			}
		}
		m.nodes.outdateListings(m.source)
		for _, h := range m.handles.byID {
			if h.Listing != nil && h.node.within(m.source) {
				h.Listing.token, h.Listing.at = "", time.Time{} // both are about the old keys
			}
		}
		return m.finish(err)
	})
}
