package merge

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// applier carries out a Plan.
type applier struct {
	*Plan
	to      *vfs.Revision
	now     time.Time
	dirs    map[*node]uint64 // the directories that are in their places, with their numbers
	touched map[*node]bool   // those whose entries have changed
	linked  map[linkKey]uint64
}

// linkKey is the same for the nodes that are to be hard links of each other.
type linkKey struct {
	from, into uint64 // the inode in FROM, and in INTO if the content depends on that
	attributes string
}

// Apply makes the changes in a Revision of INTO. It copies references to FROM's chunks, and stores
// only the texts that have lines of both sides.
//
// A file with new content gets a new time, so that make and reloaders notice it. Those times are in
// the order that the files had in FROM, so what was out of date there still is.
func (p *Plan) Apply(to *vfs.Revision) error {
	a := &applier{Plan: p, to: to, now: time.Now(), dirs: map[*node]uint64{}, touched: map[*node]bool{}, linked: map[linkKey]uint64{}}
	var files []*node
	for _, n := range p.nodes {
		old := n.in[Into]
		if old.file != nil && (n.out.place != old.place || !n.isDir && !a.keepsInode(n)) && p.ok(nil) {
			a.touched[old.dir] = true
			p.ok(to.Unlink(old.dir.in[Into].Ino, old.name))
		}
		switch {
		case n.isDir || n.out.file == nil:
		case a.isAltered(n):
			files = append(files, n)
		default:
			a.noteLink(n, old.Ino)
			if n.out.place != old.place {
				files = append(files, n)
			}
		}
	}
	slices.SortStableFunc(files, oldestFirst)
	for i := 0; i < len(files) && p.ok(nil); i++ {
		if i > 0 && oldestFirst(files[i-1], files[i]) != 0 {
			a.now = a.now.Add(time.Nanosecond)
		}
		a.putFile(files[i])
	}
	a.finishDirs()
	return p.err
}

// oldestFirst puts the joined texts last, since nothing has been built from those yet.
func oldestFirst(a, b *node) int {
	switch {
	case a.joined == b.joined:
		return cmp.Or(cmp.Compare(a.out.Mtime.Sec, b.out.Mtime.Sec), cmp.Compare(a.out.Mtime.Nsec, b.out.Mtime.Nsec))
	case a.joined:
		return 1
	}
	return -1
}

func (a *applier) hasNewContent(n *node) bool {
	return n.joined || n.in[Into].file == nil || !a.sameContent(n.in[Into].file, n.out.file)
}

func (a *applier) isAltered(n *node) bool {
	return n.joined || !a.sameFile(n.in[Into].file, n.out.file)
}

// keepsInode reports whether a file stays the inode that it is in INTO. One with other names cannot
// be changed in place, since those may not be meant to change.
func (a *applier) keepsInode(n *node) bool {
	old := n.in[Into].file
	if old == nil || n.out.file == nil {
		return false
	}
	_, isLinked := a.linkKeyOf(n)
	return !a.isAltered(n) || old.Nlink == 1 && !isLinked && (old.IsRegular() && n.out.IsRegular() || !a.hasNewContent(n))
}

func (a *applier) linkKeyOf(n *node) (key linkKey, isLinked bool) {
	from := n.in[From].file
	if from == nil || from.Nlink < 2 {
		return key, false
	}
	key = linkKey{from: from.Ino, attributes: fmt.Sprintf("%o %v %q", n.out.Mode, n.out.Owner, n.out.xattrs)}
	if n.joined || !a.sameContent(from, n.out.file) {
		key.into = n.in[Into].Ino
	}
	return key, true
}

func (a *applier) noteLink(n *node, ino uint64) {
	if key, isLinked := a.linkKeyOf(n); isLinked {
		a.linked[key] = ino
	}
}

// putFile gives a file its place, content and attributes.
func (a *applier) putFile(n *node) {
	dir, old, spec := a.putDir(n.out.dir), n.in[Into], n.out.Inode
	var text string
	if n.joined {
		text = a.joinedText(n)
		spec.Size = uint64(len(text))
	}
	spec.Mtime = a.mtimeFor(n, spec.Size)
	key, isLinked := a.linkKeyOf(n)
	var ino uint64
	var err error
	switch keeps := a.keepsInode(n); {
	case keeps && n.out.place == old.place:
		ino = old.Ino
	case keeps:
		a.touched[n.out.dir] = true
		ino, err = old.Ino, a.to.Link(dir, n.out.name, old.Ino)
	case isLinked && a.linked[key] != 0:
		a.touched[n.out.dir] = true
		a.ok(a.to.Link(dir, n.out.name, a.linked[key]))
		return
	default:
		a.touched[n.out.dir] = true
		ino, err = a.to.Make(dir, n.out.name, spec, n.out.xattrs)
	}
	if !a.ok(err) {
		return
	}
	a.noteLink(n, ino)
	if !n.joined && spec.IsRegular() && (a.hasNewContent(n) || ino != old.Ino) {
		a.ok(a.to.Share(ino, n.out.tree, n.out.Inode))
	}
	a.ok(a.to.Set(ino, spec, n.out.xattrs))
	for at := 0; at < len(text) && a.ok(nil); at += volume.ChunkSize {
		a.ok(a.to.PutChunk(ino, uint64(at/volume.ChunkSize), []byte(text[at:min(len(text), at+volume.ChunkSize)])))
	}
}

func (a *applier) mtimeFor(n *node, size uint64) vfs.Time {
	old, now := n.in[Into], vfs.TimeOf(a.now)
	switch {
	case old.file == nil:
		return now
	case !a.hasNewContent(n) && (old.place == n.out.place || old.Nlink > 1):
		return old.Mtime
	case old.Mtime.Sec == now.Sec && old.Size == size && a.hasNewContent(n):
		return vfs.Time{Sec: now.Sec + 1} // Python and rsync compare only seconds and sizes
	}
	return now
}

// putDir gives a directory its place, after those above it, and returns its number.
func (a *applier) putDir(n *node) (ino uint64) {
	if n == a.root {
		return vfs.RootIno
	} else if ino = a.dirs[n]; ino != 0 || !a.ok(nil) {
		return ino
	}
	var err error
	switch dir, old := a.putDir(n.out.dir), n.in[Into]; {
	case old.file == nil:
		a.touched[n], a.touched[n.out.dir] = true, true
		ino, err = a.to.Make(dir, n.out.name, n.out.Inode, n.out.xattrs)
	case old.place != n.out.place:
		a.touched[n.out.dir] = true
		ino, err = old.Ino, a.to.Link(dir, n.out.name, old.Ino)
	default:
		ino = old.Ino
	}
	a.ok(err)
	a.dirs[n] = ino
	return ino
}

func (a *applier) finishDirs() {
	dirs := slices.DeleteFunc(slices.Clone(a.nodes), func(n *node) bool { return !n.isDir || n.out.file == nil })
	for _, n := range dirs {
		a.putDir(n)
	}
	for _, n := range dirs {
		spec := n.out.Inode
		if a.touched[n] {
			spec.Mtime = vfs.TimeOf(a.now)
		} else if a.ok(nil) && a.isAltered(n) {
			spec.Mtime = n.in[Into].Mtime
		} else {
			continue
		}
		a.ok(a.to.Set(a.putDir(n), spec, n.out.xattrs))
	}
}
