package bucketfs

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/workspace/vfs"
)

const (
	// Past pruneAbove nodes, the kernel is asked to forget some. A kernel that does not
	// gets ENFILE at maxNodes.
	pruneAbove  = 200_000
	pruneBatch  = 50_000
	maxNodes    = 400_000
	maxRetained = 100_000
	maxAbsent   = 4096
)

// nodeTable is the tree of the nodes that the mount knows.
type nodeTable struct {
	opts          *Options
	bucket        *bucket // only for its prefix and URLs
	log           *recoveryLog
	spool         *spool
	locks         pathLocks
	reports       *reporter
	invalidations *invalidator

	root     *node
	started  vfs.Time // the time of a directory without a marker
	byID     map[uint64]*node
	lastID   uint64              // of nodes and handles
	local    map[*node]bool      // the nodes that exist whatever the bucket says
	absent   map[place]time.Time // names that the bucket did not have, and when
	retained int                 // nodes with Retained set
	pruned   time.Time
}

func newNodeTable(s *state) *nodeTable {
	root := newNode(nodeRecord{ID: fuse.FUSE_ROOT_ID, Dir: true, attrs: attrs{Perm: dirPerm, Mtime: now()}})
	root.permanent = true
	return &nodeTable{
		opts: &s.opts, bucket: s.bucket, log: s.log, spool: s.spool, locks: s.locks, reports: s.reports, invalidations: s.invalidations,
		root: root, started: root.Mtime, byID: map[uint64]*node{root.ID: root}, lastID: root.ID, local: map[*node]bool{}, absent: map[place]time.Time{},
	}
}

// addMountPoints makes the directories of Options.MountPoints.
func (t *nodeTable) addMountPoints() error {
	for _, path := range t.opts.MountPoints {
		dir := t.root
		for name := range strings.SplitSeq(path, "/") {
			err := t.checkPlace(place{dir, name})
			n := dir.children[name]
			if err == nil && n == nil {
				n, err = t.add(place{dir, name}, entry{Dir: true})
			}
			if err == nil && !n.Dir {
				err = errors.New("a file is in its way")
			}
			if err != nil {
				return fmt.Errorf("%w: the mount point %q in %s: %w", objstore.ErrConfig, path, t.opts.Config.URL, err)
			}
			n.permanent, t.local[n] = true, true
			dir = n
		}
		dir.mountPoint = true
	}
	return nil
}

// newID returns an ID for a node or a handle.
func (t *nodeTable) newID() uint64 {
	t.lastID++
	return t.lastID
}

// key returns the whole key of a place, with no slash at its end.
func (t *nodeTable) key(p place) (string, error) {
	if !p.node.named() {
		return "", syscall.ESTALE
	}
	key := p.name
	for n := p.node; n.parent != nil; n = n.parent {
		if key == "" {
			key = n.Name
		} else {
			key = n.Name + "/" + key
		}
	}
	return strings.TrimSuffix(t.bucket.prefix+key, "/"), nil
}

// keyOf is key for a node.
func (t *nodeTable) keyOf(n *node) (string, error) { return t.key(place{node: n}) }

// lockPath returns the path by which a place is locked. A node without a name gets a path
// that no key can have.
func (t *nodeTable) lockPath(p place) string {
	if key, err := t.key(p); err == nil {
		return dirKey(key)
	}
	return "\x00" + strconv.FormatUint(p.node.ID, 10) + "/"
}

// checkPlace checks a name that came from the kernel.
func (t *nodeTable) checkPlace(p place) error {
	if !p.node.Dir {
		return syscall.ENOTDIR
	}
	if err := checkName(p.name); err != nil {
		return err
	}
	key, err := t.key(p)
	if err != nil {
		return syscall.ENOENT // as in any directory that was removed
	}
	if len(key) > maxKey {
		return syscall.ENAMETOOLONG
	}
	return nil
}

// checkChange checks a name that the kernel wants to make or remove.
func (t *nodeTable) checkChange(p place) error {
	if t.opts.ReadOnly || p.node.mountPoint {
		return syscall.EROFS
	}
	return t.checkPlace(p)
}

// add makes a node. The caller hands it to the kernel, or calls freeUnused.
func (t *nodeTable) add(p place, e entry) (*node, error) {
	if len(t.byID) > pruneAbove {
		t.prune()
	}
	if len(t.byID) >= maxNodes {
		return nil, syscall.ENFILE
	}
	n := newNode(nodeRecord{ID: t.newID(), Dir: e.Dir, Link: e.Link, ETag: e.ETag, Size: e.Size, attrs: attrs{Perm: filePerm, Mtime: vfs.Time{Sec: e.Modified}}})
	if e.Dir {
		n.Perm, n.Mtime = dirPerm, t.started
	}
	t.link(n, p)
	return n, nil
}

// setCreated gives its attributes to a node that was made through the mount.
func (t *nodeTable) setCreated(n *node, c attrChange) {
	n.attrs, n.checked = t.changed(n.attrs, c), time.Now()
	n.parent.Mtime = n.Mtime
	t.log.nodeChanged(n)
	t.log.nodeChanged(n.parent)
}

// link puts a node in a directory.
func (t *nodeTable) link(n *node, p place) {
	n.parent, n.Name = p.node, strings.Clone(p.name)
	p.node.children[n.Name], t.byID[n.ID] = n, n
	delete(t.absent, p)
	t.log.nodeChanged(n)
}

// unlink takes a node out of its directory. A listing from before the time at may still
// show the name.
func (t *nodeTable) unlink(n *node, at time.Time) {
	t.log.nodeChanged(n)
	dir := n.parent
	if dir == nil {
		return
	}
	delete(dir.children, n.Name)
	n.parent = nil
	dir.complete = time.Time{}
	if at.After(dir.changed) {
		dir.changed = at
	}
}

// detach unlinks a node and all beneath it for good, and frees those that are unused.
func (t *nodeTable) detach(n *node, at time.Time) {
	for _, child := range n.children {
		t.detach(child, at)
	}
	t.unlink(n, at)
	if n.Retained {
		n.Retained = false
		t.retained--
	}
	n.Emptied, n.Unstored, n.held = false, false, false
	delete(t.local, n)
	t.freeUnused(n)
}

// detachRemoved is detach for a node that this mount has removed or replaced.
func (t *nodeTable) detachRemoved(n *node) {
	n.Unlinked = true
	if n.spool != nil {
		t.markClean(n)
	}
	t.detach(n, time.Now())
}

// markEmptied records that this mount has taken a name out of a directory. A directory
// that only its objects imply would otherwise vanish with the last of them, in the middle
// of an rm -r.
func (t *nodeTable) markEmptied(dir *node) {
	t.log.nodeChanged(dir)
	dir.Mtime, dir.changed = now(), time.Now()
	if dir.parent != nil {
		dir.Emptied, t.local[dir] = true, true
	}
}

// markStale is called on finding that someone else has replaced or removed a file. It has
// the kernel look the name up again.
func (t *nodeTable) markStale(n *node) {
	if n.parent != nil && !n.dirty() {
		n.checked = time.Time{}
		n.parent.changed = time.Now()
		t.invalidations.dropName(place{n.parent, n.Name})
	}
}

// giveUp takes its name from a file, so that the name leads to a new node.
func (t *nodeTable) giveUp(n *node) {
	if n.parent != nil {
		p := place{n.parent, n.Name}
		t.invalidations.dropName(p)
		t.expire(p)
		t.detach(n, time.Now())
	}
}

// checkWritable refuses a change of a node that has followed its object. The kernel appends
// at the size that it knows, which may be behind. After ESTALE it tries again, with a new node.
func (t *nodeTable) checkWritable(n *node) error {
	if n.Followed == 0 {
		return nil
	}
	t.giveUp(n)
	return syscall.ESTALE
}

// expire makes the next lookup of a name ask the bucket.
func (t *nodeTable) expire(p place) {
	delete(t.absent, p)
	p.node.complete, p.node.changed = time.Time{}, time.Now()
	if n := p.child(); n != nil {
		n.checked = time.Time{}
	}
}

// outdateListings is for a directory whose objects have all been replaced by copies.
func (t *nodeTable) outdateListings(dir *node) {
	dir.changed = time.Now()
	for _, n := range dir.children {
		if n.Dir {
			t.outdateListings(n)
		}
	}
}

// forget subtracts from the kernel's lookups of a node.
func (t *nodeTable) forget(id, count uint64) {
	if n := t.byID[id]; n != nil {
		n.Lookups -= min(count, n.Lookups)
		t.log.nodeChanged(n)
		t.freeUnused(n)
	}
}

// freeUnused drops what is not needed any more: a node's Interrupted mark, its spool file,
// the node itself, and then its ancestors. n may be nil.
func (t *nodeTable) freeUnused(n *node) {
	if n != nil && n.Interrupted && n.writers == 0 && !n.dirty() {
		n.Interrupted = false
		t.log.nodeChanged(n)
	}
	for n != nil && n.handles == 0 {
		if n.spool != nil && (!n.spool.Dirty || n.Unlinked) {
			t.spool.detach(n)
		}
		if n.Lookups > 0 || n.permanent || n.Retained || n.Unstored || n.held || t.local[n] || len(n.children) > 0 {
			return
		}
		dir := n.parent
		t.unlink(n, n.checked)
		delete(t.byID, n.ID)
		n = dir
	}
}

// retain keeps a node after the kernel forgets it, unless too many are kept already.
func (t *nodeTable) retain(n *node) {
	if !n.Retained && n.parent != nil && t.retained < maxRetained {
		n.Retained = true
		t.retained++
		t.log.nodeChanged(n)
	}
}

// prune asks the kernel to forget idle files, and if those are few, directories without
// children. A kernel with memory to spare would never do that by itself.
func (t *nodeTable) prune() {
	if t.invalidations.busy() || time.Since(t.pruned) < time.Second {
		return
	}
	t.pruned = time.Now()
	count := 0
	for _, dirs := range []bool{false, true} {
		for _, n := range t.byID {
			if count < pruneBatch && n.Dir == dirs && n.parent != nil && n.handles == 0 && len(n.children) == 0 && !n.Retained && !n.Unstored && !t.local[n] {
				t.invalidations.dropName(place{n.parent, n.Name})
				count++
			}
		}
	}
}

// localChildren returns the children of dir that exist whatever the bucket says.
func (t *nodeTable) localChildren(dir *node) map[*node]bool {
	children := map[*node]bool{}
	for n := range t.local {
		for n != nil && n.parent != dir {
			n = n.parent
		}
		if n != nil {
			children[n] = true
		}
	}
	return children
}

// needed reports whether a directory must stay although the bucket does not have it.
func (t *nodeTable) needed(dir *node) bool {
	return t.locks.exclusiveBeneath(t.lockPath(place{node: dir})) || t.local[dir] || len(t.localChildren(dir)) > 0
}

// fresh reports whether what the bucket said at some time can still be trusted.
func (t *nodeTable) fresh(at time.Time) bool { return time.Since(at) < t.opts.Refresh }

// observe records that the bucket had e at a place at some time. It returns the node that
// is there as a result, or ENOENT.
func (t *nodeTable) observe(p place, e entry, at time.Time) (*node, error) {
	old := p.child()
	if old != nil {
		if old.dirty() || old.checked.After(at) {
			return old, nil // we know better
		}
		if t.confirm(old, e, at) {
			return old, nil
		}
		t.detach(old, at)
	}
	if !e.exists() {
		if len(t.absent) >= maxAbsent {
			clear(t.absent)
		}
		t.absent[p] = at
		return nil, syscall.ENOENT
	}
	n, err := t.add(p, e)
	if err != nil {
		return nil, err
	}
	n.checked = at
	n.Unseen = old != nil && !n.Dir && (old.Opened || old.Unseen)
	if n.Unseen {
		t.retain(n)
	}
	return n, nil
}

// observeObject is observe that also gives the node its attributes.
func (t *nodeTable) observeObject(p place, o object, at time.Time) (*node, error) {
	n, err := t.observe(p, o.entry, at)
	if err == nil && n.checked.Equal(at) && n.Dir == o.Dir {
		n.Covered = o.covers
		t.log.nodeChanged(n)
		t.describe(n, o)
	}
	return n, err
}

// describes reports whether an entry that was listed at some time is all that a lookup needs to know of a place.
func (t *nodeTable) describes(p place, e entry, at time.Time) bool {
	if !e.describedFile() || !t.fresh(at) || p.node.changed.After(at) || len(t.locks) > 0 && t.locks.exclusiveOver(t.lockPath(p)) {
		return false
	}
	// A file that is open may follow its object, which takes the other headers too.
	n := p.child()
	return n == nil || !n.Dir && n.handles == 0
}

// confirm reports whether a node stays, given that the bucket had e in its place at some
// time. If so, it counts as checked at that time.
func (t *nodeTable) confirm(n *node, e entry, at time.Time) (stays bool) {
	switch {
	case n.Dir && e.Dir:
		stays = true
		if n.Emptied && at.After(n.changed) && !n.permanent { // it was not empty after all
			n.Emptied = false
			delete(t.local, n)
			t.log.nodeChanged(n)
		}
	case n.Dir:
		stays = t.needed(n)
	default:
		stays = !e.Dir && e.exists() && e.ETag == n.ETag && e.Link == n.Link
	}
	if stays {
		n.checked = at
	}
	return stays
}
