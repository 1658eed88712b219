package merge

import (
	"path"
	"slices"
	"strings"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// A Plan is in memory. These bound it.
const (
	maxNodes = 500_000
	// maxNames bounds the names that differ on one side, with those that the filter leaves out.
	maxNames = 2_000_000
	maxPath  = 16 << 10

	// maxSkipped is the size up to which a scan finds out that a file was replaced by an equal one.
	maxSkipped = 1 << 20
)

var (
	errTooManyNodes = errcode.Errorf(errcode.Limit, "more than %d files have changed: take them in parts, with --path or --exclude", maxNodes)
	errTooManyNames = errcode.Errorf(errcode.Limit, "more than %d files differ, which is too many to compare", maxNames)
	errLongPath     = errcode.Errorf(errcode.Limit, "a changed file has a path of more than %d bytes: leave it out with --exclude", maxPath)
)

// nodeKey finds a node by its place in the base, or for a new one by the place that it was added at.
// What both sides have added there is one node, unless only one is a directory.
type nodeKey struct {
	place
	isDir, isNew bool
}

func (p *Plan) nodeAt(key nodeKey) *node {
	n := p.byKey[key]
	if n == nil {
		n = &node{isDir: key.isDir}
		p.byKey[key], p.nodes = n, append(p.nodes, n)
		if len(p.nodes) > maxNodes {
			p.ok(errTooManyNodes)
		}
	}
	return n
}

// original returns the node of a file of the base.
func (p *Plan) original(at place, f *file) *node {
	n := p.nodeAt(nodeKey{place: at, isDir: f.IsDir()})
	if n.in[Base].file == nil {
		n.in[Base] = version{at, f}
	}
	return n
}

// scanner finds what one side has changed.
type scanner struct {
	*Plan
	side    Side
	changed map[uint64][]string // the names to compare, by the number of their directory
	missing []*node             // those that were not in their old places
	gained  []version           // what has yet to get a node
}

func (p *Plan) scan(side Side, before, after *volume.Reader) {
	s, names := &scanner{Plan: p, side: side, changed: map[uint64][]string{}}, 0
	p.ok(vfs.ChangedNames(p.ctx, before, after, func(link vfs.Link) error {
		s.changed[link.Dir] = append(s.changed[link.Dir], link.Name)
		if names++; names > maxNames {
			return errTooManyNames
		}
		return nil
	}))
	s.match(p.root, p.root.in[side], ".")
	for ; len(s.gained) > 0 && p.ok(nil); s.gained = s.gained[1:] {
		s.gain(s.gained[0])
	}
	for ; len(s.missing) > 0 && p.ok(nil); s.missing = s.missing[1:] {
		s.lose(s.missing[0])
	}
}

// match gives a node of the base its version on this side, and compares what a directory holds.
func (s *scanner) match(n *node, v version, at string) {
	n.in[s.side], n.scanned[s.side] = v, true
	if !n.isDir {
		return
	}
	s.filterDir(n, v.dir, at)
	names := s.changed[v.Ino]
	if old := n.in[Base].file; old.Ino != v.Ino {
		names = append(s.names(old), s.names(v.file)...)
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		s.compare(place{n, name}, path.Join(at, name))
	}
}

func (s *scanner) compare(at place, name string) {
	was, is := s.visible(Base, at, name), s.visible(s.side, at, name)
	if was != nil && is != nil && !is.IsDir() && is.Nlink == 1 && is.Size <= maxSkipped && s.sameFile(was, is) {
		return
	}
	if was != nil {
		switch n := s.original(at, was); {
		case n.scanned[s.side]: // it has moved
		case is != nil && is.IsDir() == n.isDir:
			s.match(n, version{at, is}, name)
			return
		default:
			s.missing = append(s.missing, n)
		}
	}
	s.noteGained(at, is)
}

func (s *scanner) noteGained(at place, f *file) {
	if f == nil {
		return
	}
	if s.gained = append(s.gained, version{at, f}); len(s.gained) > maxNodes {
		s.ok(errTooManyNodes)
	}
}

// gain finds the node for what is in a new place. Renamed files are left to findRenames.
func (s *scanner) gain(v version) {
	at := path.Join(v.dir.path(s.side), v.name)
	if moved := s.movedDir(v.file, at); moved != nil {
		s.match(moved, v, at)
		return
	}
	n := s.nodeAt(nodeKey{v.place, v.IsDir(), true})
	n.in[s.side], n.scanned[s.side] = v, true
	if n.isDir {
		s.filterDir(n, v.dir, at)
		for _, name := range s.names(v.file) {
			s.noteGained(place{n, name}, s.visible(s.side, place{n, name}, path.Join(at, name)))
		}
	}
}

// movedDir returns the node of the directory that was renamed to a path, or nil.
func (s *scanner) movedDir(f *file, at string) *node {
	if !f.IsDir() || !s.rules.Filter.Takes(at, true) {
		return nil
	}
	old, err := s.trees[Base].FindInode(s.ctx, f.Ino)
	if !s.ok(err) || !old.Is(&f.Inode) {
		return nil
	}
	paths, err := s.trees[Base].Paths(s.ctx, f.Ino)
	if !s.ok(err) || len(paths) == 0 || !s.rules.Filter.Takes(paths[0], true) {
		return nil
	}
	n := s.root
	for name := range strings.SplitSeq(paths[0], "/") {
		dir := s.lookup(Base, place{n, name})
		if dir == nil {
			return nil
		}
		n = s.original(place{n, name}, dir)
	}
	if n.scanned[s.side] { // another directory has its old name, and stands for it
		return nil
	}
	return n
}

// lose notes that this side lacks a node and what it holds, unless they have turned up elsewhere.
func (s *scanner) lose(n *node) {
	if n.scanned[s.side] {
		return
	}
	n.scanned[s.side], n.lost[s.side] = true, true
	if !n.isDir {
		return
	}
	at := n.path(Base)
	s.filterDir(n, n.in[Base].dir, at)
	for _, name := range s.names(n.in[Base].file) {
		if f := s.visible(Base, place{n, name}, path.Join(at, name)); f != nil {
			s.missing = append(s.missing, s.original(place{n, name}, f))
		}
	}
}

// filterDir notes how the filter applies to a directory. A pattern such as "*.log" must not take a
// part out of a database. One can out of a git repository, so that its hooks may be left behind.
func (s *scanner) filterDir(n, parent *node, at string) {
	taken := s.rules.Filter.Takes(at, true)
	if parent != nil && !n.unfiltered && !s.rules.Filter.TakesAll() {
		n.unfiltered = parent.unfiltered || taken && (s.isDatabaseDir(Base, n) || s.isDatabaseDir(s.side, n))
	}
	n.onTheWay = !taken && !n.unfiltered
}

// visible is lookup for what the filter lets through. A database's companions go with it.
func (s *scanner) visible(side Side, at place, name string) *file {
	f, filter := s.lookup(side, at), s.rules.Filter
	if f != nil && !filter.TakesAll() && !at.dir.unfiltered {
		if database, ok := s.databaseOf(at); ok && f.IsRegular() {
			name = path.Join(path.Dir(name), database.name)
		}
		if !filter.Takes(name, f.IsDir()) && (!f.IsDir() || !filter.Enters(name)) {
			return nil
		}
	}
	if f != nil && len(name) > maxPath {
		s.ok(errLongPath)
	}
	return f
}

func (s *scanner) names(dir *file) (all []string) {
	const page = 1024
	for after := ""; s.ok(nil); after = all[len(all)-1] {
		names, err := dir.tree.Names(s.ctx, dir.Ino, after, page)
		if all = append(all, names...); len(all) > maxNames {
			err = errTooManyNames
		}
		if s.ok(err); len(names) < page {
			break
		}
	}
	return all
}

// fillIn gives the nodes their versions on the sides that have left them alone.
func (p *Plan) fillIn() {
	for _, n := range p.nodes {
		for _, side := range changingSides {
			old := n.in[Base]
			if n.scanned[side] || old.file == nil {
				continue
			}
			if f := p.lookup(side, old.place); f != nil && f.Inode == old.Inode {
				n.in[side] = old // which spares comparing them
			} else if f != nil && f.IsDir() == n.isDir {
				n.in[side] = version{old.place, f}
			}
		}
	}
	if !p.rules.Filter.TakesAll() {
		p.addObstacles()
	}
}

// addObstacles makes nodes for what the filter has hidden in INTO, where FROM has something else.
func (p *Plan) addObstacles() {
	known := map[place]bool{}
	for _, n := range p.nodes {
		known[n.in[Into].place] = true
	}
	for _, n := range p.nodes {
		if at := n.in[From].place; !known[at] {
			if f := p.lookup(Into, at); f != nil {
				known[at] = true
				p.nodeAt(nodeKey{at, f.IsDir(), true}).in[Into] = version{at, f}
			}
		}
	}
}
