package merge

import (
	"slices"
	"strings"
	"syscall"

	"wsfs/internal/workspace/vfs"
)

// node is one file or directory. Each name of a file with hard links is a node.
type node struct {
	isDir bool
	in    [3]version
	// scanned is set for a side whose scan has met the node, and lost if it was not in its old place.
	scanned, lost [3]bool
	// onTheWay marks a directory that the filter does not take, but may take something in.
	onTheWay bool
	// unfiltered marks a directory that is, or is in, that of a database which the filter takes.
	unfiltered bool
	unit       *unit // if it is in one

	// out is what INTO gets. If joined is set, its content is the merge of the three versions' lines.
	out             version
	decided, joined bool
	conflicted      bool
	evicted         bool // it has lost its place to another node, and is gone with all that it holds
}

// place is a name in a directory. That of the root is zero.
type place struct {
	dir  *node
	name string
}

// version is a node in one tree. It is zero if the tree lacks it.
type version struct {
	place
	*file
}

// file is an inode of a tree.
type file struct {
	vfs.Inode
	tree   *vfs.FS
	xattrs []vfs.Xattr
	digest vfs.Digest // zero until it is needed
}

func (f *file) isExecutable() bool { return f.IsRegular() && f.Mode&syscall.S_IXUSR != 0 }

func (n *node) path(side Side) string {
	return pathOf(n, func(n *node) place { return n.in[side].place })
}

func (n *node) outPath() string { return pathOf(n, func(n *node) place { return n.out.place }) }

func pathOf(n *node, placeOf func(*node) place) string {
	var names []string
	for at := placeOf(n); at.dir != nil; at = placeOf(at.dir) {
		names = append(names, at.name)
	}
	if slices.Reverse(names); len(names) == 0 {
		return "."
	}
	return strings.Join(names, "/")
}

// shownSide returns the side by whose path a conflict names the node.
func (n *node) shownSide() Side {
	for _, side := range [...]Side{Into, From} {
		if n.in[side].file != nil {
			return side
		}
	}
	return Base
}

// take decides that the node is as one side has it.
func (n *node) take(side Side) { n.out, n.decided, n.joined = n.in[side], true, false }

func (p *Plan) load(side Side, n vfs.Inode) *file {
	if f := p.linked[side][n.Ino]; f != nil {
		return f
	}
	f := &file{Inode: n, tree: p.trees[side]}
	if n.Nlink > 1 && !n.IsDir() {
		p.linked[side][n.Ino] = f
	}
	if n.HasXattrs() {
		var err error
		f.xattrs, err = f.tree.Xattrs(p.ctx, n.Ino)
		p.ok(err)
	}
	return f
}

// lookup returns the file that a side has at a place, or nil.
func (p *Plan) lookup(side Side, at place) *file {
	dir := at.dir.in[side].file
	if dir == nil || !p.ok(nil) {
		return nil
	}
	n, err := p.trees[side].Lookup(p.ctx, dir.Ino, at.name)
	if err == syscall.ENOENT || !p.ok(err) { //nolint:errorlint // a wrapped one is not the filesystem's
		return nil
	}
	return p.load(side, n)
}

// read returns the first bytes of a regular file.
func (p *Plan) read(f *file, limit uint64) []byte {
	data := make([]byte, min(f.Size, limit))
	if !p.ok(nil) {
		return nil
	}
	n, err := f.tree.ReadScattered(p.ctx, f.Ino, 0, data)
	p.ok(err)
	return data[:n]
}

func (p *Plan) digest(f *file) vfs.Digest {
	if f.digest == (vfs.Digest{}) && f.IsRegular() {
		var err error
		f.digest, err = f.tree.Digest(p.ctx, f.Inode)
		p.ok(err)
	}
	return f.digest
}

// sameContent compares the type of two files, and what they hold. All directories are alike.
func (p *Plan) sameContent(a, b *file) bool {
	return a == b || a.Type() == b.Type() &&
		(a.IsDir() || a.Size == b.Size && a.Target == b.Target && a.Rdev == b.Rdev && p.digest(a) == p.digest(b))
}

// sameFile compares all but the times and the links of two files, either of which may be nil.
func (p *Plan) sameFile(a, b *file) bool {
	if a == nil || b == nil {
		return a == b
	}
	return a.Mode == b.Mode && a.Owner == b.Owner && slices.Equal(a.xattrs, b.xattrs) && p.sameContent(a, b)
}

func (p *Plan) sameVersion(a, b version) bool {
	return a.place == b.place && p.sameFile(a.file, b.file)
}

// edited reports a change that would be a loss if the file were removed.
func (p *Plan) edited(before, after *file) bool {
	return before.isExecutable() != after.isExecutable() || !p.sameContent(before, after)
}
