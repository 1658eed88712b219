package tracker

import (
	"fmt"
	"hash/maphash"
	"io"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/changes"
)

// index is the tree as the host has it, or will have it once it applies the last Send. Its size is
// bounded by the disk's: about 250 bytes for each file, and 24 for each chunk of a large one.
type index struct {
	root  *node
	nodes map[uint64]*node // by inode number
	epoch uint32           // grows whenever marks may be missing

	undo  []func() // takes back the changes since the last commit, if it is run from the end
	loose []*node  // those that have lost a name since then
}

// node is a file of any type.
type node struct {
	// ino and birth tell it from the other files that the disk has had. ino is zero until a file
	// of the host's listing has been paired with one on the disk.
	ino   uint64
	birth int64
	kind  uint32 // the S_IFMT bits

	content
	links []link
	dir   *directory // nil for other types
}

// content is what a node remembers of its attributes and data.
type content struct {
	// stamp is its change time when it was last read, if any later write is sure to alter that.
	stamp int64

	attrs attrsHash
	size  uint64
	sums  []sum // of the chunks that are not all zeros, in order; never changed in place
}

const noStamp = 0

type link struct {
	dir  *node
	name string
}

type directory struct {
	entries map[string]*node
	marked  map[string]struct{} // the names that need a look, with those that lead to such names
	listed  uint32              // the epoch in which all its names last had a look
}

type sum struct {
	index uint64
	hash  changes.Hash
}

// unhashed stands for the sums of a file of one chunk, which is cheaper to send than to hash.
var unhashed = []sum{{}}

// attrsHash stands for a file's attributes: those that stat gives, and the others.
type attrsHash struct{ stat, rest uint64 }

var seed = maphash.MakeSeed()

func hashAttrs(a *changes.Attrs) (h attrsHash) {
	h.stat = maphash.Comparable(seed, [...]uint64{uint64(a.Mode), uint64(a.UID), uint64(a.GID), a.Size, uint64(a.Sec), uint64(a.Nsec)})
	if a.Target != "" {
		h.rest = maphash.String(seed, a.Target)
	}
	for _, x := range a.Xattrs {
		h.rest += maphash.Comparable(seed, x)
	}
	return h
}

func newNode(a *changes.Attrs) *node {
	n := &node{kind: a.Mode & unix.S_IFMT, content: content{attrs: hashAttrs(a), size: a.Size}}
	if n.kind == unix.S_IFDIR {
		n.dir = &directory{entries: map[string]*node{}}
	}
	return n
}

func readIndex(listing io.Reader) (index, error) {
	files := []*node{newNode(&changes.Attrs{Mode: unix.S_IFDIR})}
	err := changes.NewReader(listing).Each(func(r *changes.Record) error {
		if max(r.File, r.Dir) >= uint64(len(files)) || files[r.Dir].dir == nil {
			return fmt.Errorf("%w: it names an unknown file", changes.ErrMalformed)
		}
		switch n := files[r.File]; {
		case r.Op == changes.Make:
			n = newNode(&r.Attrs)
			files = append(files, n)
			files[r.Dir].addEntry(r.Name, n)
		case r.Op == changes.Link && n.dir == nil:
			files[r.Dir].addEntry(r.Name, n)
		case r.Op == changes.Set:
			n.attrs = hashAttrs(&r.Attrs)
		case r.Op == changes.Sum && len(r.Data) == len(changes.Hash{}):
			n.sums = append(n.sums, sum{r.Index, changes.Hash(r.Data)})
		default:
			return fmt.Errorf("%w: a listing has a record of kind %d", changes.ErrMalformed, r.Op)
		}
		return nil
	})
	if err != nil {
		return index{}, err
	}
	return index{root: files[changes.Root], nodes: make(map[uint64]*node, len(files)), epoch: 1}, nil
}

func (n *node) is(st *stat) bool {
	return n.ino == st.Ino && n.birth == nanoseconds(st.Btime) && n.kind == st.kind()
}

func (n *node) hasStamp(st *stat) bool {
	return n.stamp != noStamp && n.stamp == nanoseconds(st.Ctime) && n.size == st.size()
}

// pair records that n is a file on the disk.
func (x *index) pair(n *node, st *stat) {
	n.ino, n.birth = st.Ino, nanoseconds(st.Btime)
	x.nodes[n.ino] = n
}

// identify returns the node of a file on the disk, or nil if the file is new. named is the node that
// has the file's name, if any. If that is from the listing, the two are paired.
func (x *index) identify(named *node, st *stat) (n *node, paired bool) {
	if n := x.nodes[st.Ino]; n != nil && n.is(st) {
		return n, false
	} else if named == nil || named.ino != 0 || named.kind != st.kind() {
		return nil, false
	}
	x.pair(named, st)
	return named, true
}

// mark asks for a look at n.
func (n *node) mark() {
	if n.dir != nil {
		n.markName(".")
		return
	}
	for _, l := range n.links {
		l.dir.markName(l.name)
	}
}

// markName asks for a look at a name in the directory n. The name "." leads only to n itself.
func (n *node) markName(name string) {
	for {
		if n.dir.marked == nil {
			n.dir.marked = map[string]struct{}{}
		}
		n.dir.marked[name] = struct{}{}
		if len(n.links) == 0 {
			return
		}
		n, name = n.links[0].dir, n.links[0].name
	}
}

// holds reports whether the directory d is n, or lies beneath it.
func (n *node) holds(d *node) bool {
	for d != n && len(d.links) > 0 {
		d = d.links[0].dir
	}
	return d == n
}

func (n *node) path() string {
	var names []string
	for ; len(n.links) > 0; n = n.links[0].dir {
		names = append(names, n.links[0].name)
	}
	slices.Reverse(names)
	return strings.Join(names, "/")
}

func (n *node) pathOf(name string) string { return strings.TrimPrefix(n.path()+"/"+name, "/") }

// resolve returns the directory and the name of a path, or nil if the index lacks it.
func (x *index) resolve(path string) (d *node, name string) {
	n := x.root
	for name = range strings.SplitSeq(path, "/") {
		if d = n; d.dir == nil {
			return nil, ""
		} else if n = d.dir.entries[name]; n == nil {
			return nil, ""
		}
	}
	return d, name
}

func (n *node) addEntry(name string, child *node) {
	n.dir.entries[name], child.links = child, append(child.links, link{n, name})
}

func (n *node) dropEntry(name string) {
	child := n.dir.entries[name]
	delete(n.dir.entries, name)
	child.links = slices.DeleteFunc(child.links, func(l link) bool { return l == link{n, name} })
}

// The changes below can be taken back until the next commit.

func (x *index) attach(d *node, name string, n *node) {
	d.addEntry(name, n)
	x.undo = append(x.undo, func() { d.dropEntry(name) })
}

func (x *index) detach(d *node, name string) {
	n := d.dir.entries[name]
	d.dropEntry(name)
	x.undo, x.loose = append(x.undo, func() { d.addEntry(name, n) }), append(x.loose, n)
}

// add puts a new file into a directory.
func (x *index) add(d *node, name string, n *node, st *stat) {
	d.addEntry(name, n)
	x.pair(n, st)
	x.undo = append(x.undo, func() {
		d.dropEntry(name)
		x.drop(n)
	})
}

// keep comes before a change to n's content.
func (x *index) keep(n *node) {
	before := n.content
	x.undo = append(x.undo, func() { n.content = before })
}

// rollBack returns to the last commit. The marks since then are used up, so all needs a look.
func (x *index) rollBack() {
	for _, undo := range slices.Backward(x.undo) {
		undo()
	}
	x.undo, x.loose = nil, nil
	x.epoch++
}

// commit forgets how to take the changes back, and the files that have no name.
func (x *index) commit() {
	for len(x.loose) > 0 {
		last := len(x.loose) - 1
		n := x.loose[last]
		if x.loose = x.loose[:last]; len(n.links) > 0 {
			continue
		}
		x.drop(n)
		if n.dir == nil {
			continue
		}
		for name, child := range n.dir.entries {
			n.dropEntry(name)
			x.loose = append(x.loose, child)
		}
	}
	x.undo, x.loose = nil, nil
}

func (x *index) drop(n *node) {
	if x.nodes[n.ino] == n {
		delete(x.nodes, n.ino)
	}
}
