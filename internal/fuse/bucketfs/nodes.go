package bucketfs

import (
	"strings"
	"sync/atomic"
	"syscall"
	"time"
	"unicode/utf8"

	"wsfs/internal/workspace/vfs"
)

const (
	maxKey = 1024 // S3's limit

	// Past pruneAbove nodes the kernel is asked to forget some. One that will not
	// gets ENFILE at maxNodes.
	pruneAbove = 200_000
	pruneBatch = 50_000
	maxNodes   = 400_000
	maxKept    = 100_000
	maxAbsent  = 4096

	filePerm = 0o644
	dirPerm  = 0o755
)

// facts is what a pause and the trail keep of a node.
type facts struct {
	ID      uint64   `json:"id"`
	Name    string   `json:"name,omitempty"`
	Lookups uint64   `json:"lookups,omitempty"`
	ETag    string   `json:"etag,omitempty"` // empty for a file that was never uploaded
	Size    int64    `json:"size,omitempty"` // of the draft, if there is one
	Perm    uint32   `json:"perm"`
	Dir     bool     `json:"dir,omitempty"`
	Mtime   vfs.Time `json:"mtime"`

	// Kept holds on to a node that the kernel forgets, for its mode, time or Unseen.
	Kept bool `json:"kept,omitempty"`
	// Emptied keeps a directory whose last object we may have removed.
	Emptied bool `json:"emptied,omitempty"`
	// Unlinked tells a node that lost its name through us from a stale one.
	Unlinked bool `json:"unlinked,omitempty"`
	Opened   bool `json:"opened,omitempty"`
	// Unseen marks someone else's replacement of a version that was opened here,
	// until it is opened too.
	Unseen bool `json:"unseen,omitempty"`
	// Misnamed marks a conflict copy that the kernel knows only by its old name.
	Misnamed bool `json:"misnamed,omitempty"`
	// Resizing marks a file whose upload is for a request under way to make.
	Resizing bool `json:"resizing,omitempty"`
	// Interrupted marks a file whose writer may have been killed, until it is closed
	// and has nothing more to upload.
	Interrupted bool `json:"interrupted,omitempty"`
	// Refused is the last request that was not allowed to rename over it.
	Refused uint64 `json:"refused,omitempty"`
	// Unremoved is the last request that renamed it and could not remove its old key.
	Unremoved uint64 `json:"unremoved,omitempty"`
}

type node struct {
	facts
	parent   *node // nil for the root, and once it has lost its name
	children map[string]*node
	draft    *draft
	content  uint64 // names its bytes in the Budget
	handles  int
	writers  int
	pinned   bool // a mount point, or an ancestor of one
	covered  bool // a mount point
	touched  bool // it is due in the next step of the trail

	checked time.Time // when it was last known to be what the bucket has
	expires time.Time // when the kernel will ask for its name again
	changed time.Time // of a directory: a listing from before may be wrong about names without a node
	whole   time.Time // of a directory: when it had no names but its children
	misses  int       // of a directory: lookups of expired children since the last sweep
}

var contents atomic.Uint64

func newNode(f facts) *node {
	n := &node{facts: f, content: contents.Add(1)}
	if f.Dir {
		n.children = map[string]*node{}
	}
	return n
}

func now() vfs.Time {
	t := time.Now()
	return vfs.Time{Sec: t.Unix(), Nsec: uint32(t.Nanosecond())}
}

func (n *node) dirty() bool { return n.draft != nil && n.draft.Dirty }

func (n *node) named() bool { return n.parent != nil || n.pinned }

func (n *node) within(dir *node) bool {
	for ; n != nil; n = n.parent {
		if n == dir {
			return true
		}
	}
	return false
}

// place is a name in a directory, or without a name the node itself.
type place struct {
	node *node
	name string
}

func (p place) child() *node { return p.node.children[p.name] }

// key has no slash at its end.
func (c *Conn) key(p place) (string, error) {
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
	return strings.TrimSuffix(c.bucket.prefix+key, "/"), nil
}

// dirKey returns the prefix of the keys in a directory.
func dirKey(key string) string {
	if key == "" {
		return ""
	}
	return key + "/"
}

// checkName refuses what cannot be both a file's name and a part of a key. Some
// servers take a backslash for a slash, and trim blanks, before they resolve "..".
func checkName(name string) error {
	switch {
	case len(name) > vfs.MaxName:
		return syscall.ENAMETOOLONG
	case !utf8.ValidString(name):
		return syscall.EILSEQ
	case name == "" || strings.ContainsAny(name, "/\x00"):
		return syscall.EINVAL
	}
	for part := range strings.SplitSeq(name, `\`) {
		if part = strings.TrimSpace(part); part == "." || part == ".." {
			return syscall.EINVAL
		}
	}
	return nil
}

// checkPlace checks a name that came from the kernel.
func (c *Conn) checkPlace(p place) error {
	if !p.node.Dir {
		return syscall.ENOTDIR
	} else if err := checkName(p.name); err != nil {
		return err
	}
	key, err := c.key(p)
	if err != nil {
		return syscall.ENOENT // as in any directory that was removed
	} else if len(key) > maxKey {
		return syscall.ENAMETOOLONG
	}
	return nil
}

// add makes a node, which the caller hands to the kernel or tidies.
func (c *Conn) add(p place, e entry) (*node, error) {
	if len(c.nodes) > pruneAbove {
		c.prune()
	}
	if len(c.nodes) >= maxNodes {
		return nil, syscall.ENFILE
	}
	c.lastID++
	n := newNode(facts{ID: c.lastID, Dir: e.Dir, ETag: e.ETag, Size: e.Size, Perm: filePerm, Mtime: vfs.Time{Sec: e.Modified}})
	if e.Dir {
		n.Perm, n.Mtime = dirPerm, c.root.Mtime
	}
	c.nodes[n.ID] = n
	c.attach(n, p)
	return n, nil
}

func (c *Conn) attach(n *node, p place) {
	n.parent, n.Name = p.node, strings.Clone(p.name)
	p.node.children[n.Name], c.nodes[n.ID] = n, n
	delete(c.absent, p)
	c.touch(n)
}

// unhook takes a node out of its directory, as known at some time.
func (c *Conn) unhook(n *node, at time.Time) {
	c.touch(n)
	if dir := n.parent; dir != nil {
		delete(dir.children, n.Name)
		if n.parent, dir.whole = nil, (time.Time{}); at.After(dir.changed) {
			dir.changed = at
		}
	}
}

// detach takes their names from a node and all beneath it.
func (c *Conn) detach(n *node, at time.Time) {
	for _, child := range n.children {
		c.detach(child, at)
	}
	c.unhook(n, at)
	if n.Kept {
		n.Kept = false
		c.kept--
	}
	n.Emptied = false
	delete(c.local, n)
	c.tidy(n)
}

// outdate acts on finding that someone else has replaced or removed a file.
func (c *Conn) outdate(n *node) {
	if n.parent != nil && !n.dirty() {
		n.checked = time.Time{}
		n.parent.changed = time.Now()
		c.dropName(place{n.parent, n.Name})
	}
}

// tidy frees what is no longer needed of a node, and of its ancestors.
func (c *Conn) tidy(n *node) {
	if n != nil && n.Interrupted && n.writers == 0 && !n.dirty() {
		n.Interrupted = false
		c.touch(n)
	}
	for n != nil && n.handles == 0 {
		if n.draft != nil && (!n.draft.Dirty || n.Unlinked) {
			c.dropDraft(n)
		}
		if n.Lookups > 0 || n.pinned || n.Kept || c.local[n] || len(n.children) > 0 {
			return
		}
		dir := n.parent
		c.unhook(n, n.checked)
		delete(c.nodes, n.ID)
		n = dir
	}
}

func (c *Conn) keep(n *node) {
	if !n.Kept && n.parent != nil && c.kept < maxKept {
		n.Kept = true
		c.kept++
		c.touch(n)
	}
}

// prune asks the kernel to forget idle files, and if those are few, directories
// without children. With memory to spare it would never do so by itself.
func (c *Conn) prune() {
	if c.notifying || time.Since(c.pruned) < time.Second {
		return
	}
	c.pruned = time.Now()
	count := 0
	for _, dirs := range []bool{false, true} {
		for _, n := range c.nodes {
			if count < pruneBatch && n.Dir == dirs && n.parent != nil && n.handles == 0 && len(n.children) == 0 && !n.Kept && !c.local[n] {
				c.dropName(place{n.parent, n.Name})
				count++
			}
		}
	}
}

// localChildren returns the children of dir that exist whatever the bucket says.
func (c *Conn) localChildren(dir *node) map[*node]bool {
	children := map[*node]bool{}
	for n := range c.local {
		for n != nil && n.parent != dir {
			n = n.parent
		}
		if n != nil {
			children[n] = true
		}
	}
	return children
}

// needed reports whether a directory must stay though the bucket has none.
func (c *Conn) needed(dir *node) bool {
	path := c.claimPaths([]place{{node: dir}})[0]
	for other := range c.claims {
		if other.exclusive && (&claim{paths: []string{path}, exclusive: true}).excludes(other) {
			return true
		}
	}
	return c.local[dir] || len(c.localChildren(dir)) > 0
}

func (c *Conn) fresh(at time.Time) bool { return time.Since(at) < c.opts.Refresh }

// observe takes in what the bucket had at a place at some time, and returns the
// node that is there now, or ENOENT.
func (c *Conn) observe(p place, e entry, at time.Time) (*node, error) {
	old := p.child()
	switch {
	case old == nil:
	case old.dirty() || old.checked.After(at):
		return old, nil
	case old.Dir && e.Dir:
		if old.Emptied && at.After(old.changed) && !old.pinned {
			old.Emptied = false
			delete(c.local, old)
			c.touch(old)
		}
		fallthrough
	case !old.Dir && !e.Dir && e.exists() && e.ETag == old.ETag, old.Dir && c.needed(old):
		old.checked = at
		return old, nil
	default:
		c.detach(old, at)
	}
	if !e.exists() {
		if len(c.absent) >= maxAbsent {
			clear(c.absent)
		}
		c.absent[p] = at
		return nil, syscall.ENOENT
	}
	n, err := c.add(p, e)
	if err == nil {
		n.checked, n.Unseen = at, old != nil && !n.Dir && (old.Opened || old.Unseen)
		if n.Unseen {
			c.keep(n)
		}
	}
	return n, err
}
