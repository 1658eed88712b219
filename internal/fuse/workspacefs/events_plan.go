package workspacefs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"syscall"
	"time"

	"wsfs/internal/base/inotify"
	"wsfs/internal/workspace/vfs"
)

var errTooManyChanges = fmt.Errorf("over %d watched files have changed", maxChanges)

// change is what has become of a name. A zero Mode stands for no file.
type change struct {
	vfs.Link
	was, is vfs.Inode
	written bool // it is the same file, with other content
}

// step is a step of the helper's, with what the helper is to find on its way.
type step struct {
	inotify.Step
	pretences []pretence
}

// pretence is the answer to the helper's lookup of a name.
type pretence struct {
	vfs.Link        // Dir is an inode, or a ghost
	truth    uint64 // the inode that the name leads to, or 0; once that differs, the step is out of date
	node     uint64 // a ghost, the node of a file that is gone, or 0 for no file
}

// place is a directory as the helper gets to it. Its ino is 0 if it cannot.
type place struct {
	path string
	ino  uint64     // as in pretence.Dir
	way  []pretence // for the directories on the path that are gone
}

// eventPlan turns changes into steps.
type eventPlan struct {
	*Conn
	ctx     context.Context
	watches inotify.Watches // sorted
	err     error           // the first reason to leave a change out

	// These are set if the tree was replaced.
	earlier  *vfs.FS
	oldNodes map[uint64]uint64 // by inode of the earlier tree, for those that are gone or replaced

	changes []change
	places  map[uint64]place // by directory
	looks   []step           // for the names on their ways
}

// watched returns the node that the kernel had for an inode before the change, if that is watched.
func (p *eventPlan) watched(ino uint64) (id uint64, ok bool) {
	if _, listed := slices.BinarySearch(p.watches.Inodes, ino); !listed && !p.watches.All {
		return 0, false
	}
	if id, ok = p.oldNodes[ino]; ok {
		return id, p.nodes.lookups(id) > 0
	}
	return p.nodes.find(ino)
}

func (p *eventPlan) isWatched(ino uint64) bool {
	_, ok := p.watched(ino)
	return ok
}

// ok reports whether err is nil, and keeps it unless it only says that a file is missing.
func (p *eventPlan) ok(err error) bool {
	if _, missing := err.(syscall.Errno); !missing { //nolint:errorlint // a wrapped one is a failure
		p.err = cmp.Or(p.err, err)
	}
	return err == nil
}

// at returns what a tree has under a name.
func (p *eventPlan) at(tree *vfs.FS, link vfs.Link) vfs.Inode {
	if n, err := tree.Lookup(p.ctx, link.Dir, link.Name); p.ok(err) {
		return n
	}
	return vfs.Inode{}
}

// addReplacement adds the changes between two trees that a watch would have seen.
func (p *eventPlan) addReplacement(r *replacement) error {
	p.earlier, p.oldNodes = vfs.New(r.before), r.oldNodes
	later := vfs.New(r.after)
	index := map[vfs.Link]int{}
	var names, files int
	add := func(link vfs.Link, count *int) *change {
		if _, known := index[link]; !known {
			if *count++; *count > maxChanges {
				p.err = errTooManyChanges
				return new(change)
			}
			ch := change{Link: link, was: p.at(p.earlier, link)}
			if _, gone := p.oldNodes[link.Dir]; !gone {
				ch.is = p.at(later, link)
			}
			index[link], p.changes = len(p.changes), append(p.changes, ch)
		}
		return &p.changes[index[link]]
	}
	// The search gets only a part of the time, so that what it has found can be raised.
	deadline, _ := p.ctx.Deadline()
	ctx, cancel := context.WithTimeoutCause(p.ctx, time.Until(deadline)/2, errEventTime)
	defer cancel()
	return vfs.CompareReaders(ctx, r.before, r.after, func(name vfs.Relink) error {
		if p.isWatched(name.Dir) || name.Before != 0 && p.isWatched(name.Before) {
			add(name.Link, &names)
		}
		return context.Cause(ctx)
	}, func(d vfs.Delta) error {
		if d.Before.Mode == 0 || d.After.Mode == 0 || files > maxChanges {
			return context.Cause(ctx) // a file that comes or goes has only its names to tell of
		}
		trees, watched := []*vfs.FS{later}, p.isWatched(d.Ino)
		if !d.Before.Is(&d.After) {
			trees = append(trees, p.earlier)
		} else if !isNews(&d, watched) {
			return nil
		}
		for _, tree := range trees {
			links, err := tree.Links(ctx, d.Ino)
			if err != nil {
				return err
			}
			for _, link := range links {
				if watched || p.isWatched(link.Dir) {
					add(link, &files).written = d.Content && d.After.IsRegular()
				}
			}
		}
		return context.Cause(ctx)
	})
}

// isNews reports whether a change to a file is more than what comes with a change of names.
func isNews(d *vfs.Delta, watched bool) bool {
	return d.Xattrs || d.Before.Mode != d.After.Mode || d.Before.Owner != d.After.Owner ||
		!d.After.IsDir() && (watched || d.Content || d.Before.Mtime != d.After.Mtime)
}

// steps returns the steps for the changes.
func (p *eventPlan) steps() []step {
	p.places = map[uint64]place{}
	// What was in a directory goes before the directory does.
	slices.SortStableFunc(p.changes, func(a, b change) int { return len(p.pathOf(b.Link)) - len(p.pathOf(a.Link)) })
	p.changes = slices.DeleteFunc(p.changes, func(ch change) bool { return p.pathOf(ch.Link) == "" })
	moves := p.takeMoves()
	var writes, removals, creations []step
	for _, ch := range p.changes {
		switch same := ch.was.Is(&ch.is); {
		case same && !ch.written:
			writes = append(writes, p.stepAt(inotify.Touch, &ch))
		case ch.was.IsRegular() && ch.is.IsRegular():
			writes = append(writes, p.write(&ch)...)
		default:
			removals, creations = append(removals, p.removal(&ch)...), append(creations, p.creation(&ch)...)
		}
	}
	return slices.Concat(moves, writes, removals, p.looks, creations)
}

// takeMoves returns the steps for each file that has lost one name and gained another. It drops those
// changes, or leaves them as writes.
func (p *eventPlan) takeMoves() (steps []step) {
	lost := map[uint64]*change{}
	for i := range p.changes {
		if ch := &p.changes[i]; ch.is.Mode == 0 {
			lost[ch.was.Ino] = ch
		}
	}
	for i := range p.changes {
		to := &p.changes[i]
		from := lost[to.is.Ino]
		if to.was.Mode != 0 || from == nil || !from.was.Is(&to.is) {
			continue
		}
		move, target := p.pretending(inotify.Move, from, p.newGhost(&from.was)), p.pretending(inotify.Move, to, 0)
		move.To, move.pretences = target.Path, append(move.pretences, target.pretences...)
		steps = append(steps, move, p.look(to))
		if to.was, from.was = from.was, (vfs.Inode{}); !to.written && (to.is.IsDir() || !p.isWatched(to.is.Ino)) {
			to.was, to.is = vfs.Inode{}, vfs.Inode{}
		}
	}
	return steps
}

func (p *eventPlan) write(ch *change) []step {
	if id, ok := p.oldNode(&ch.was); ok {
		return []step{p.pretending(inotify.Write, ch, id), p.look(ch)}
	}
	// A ghost would cut an open file off from its name. But a program cannot start while it is open for writing.
	if _, known := p.nodes.find(ch.is.Ino); known && ch.is.Mode&0o111 == 0 {
		return []step{p.stepAt(inotify.Write, ch)}
	}
	return []step{p.pretending(inotify.Write, ch, p.newGhost(&ch.is))}
}

func (p *eventPlan) removal(ch *change) []step {
	switch {
	case ch.was.Mode == 0:
		return nil
	case ch.was.IsDir():
		return []step{p.pretending(inotify.RemoveDir, ch, p.standIn(&ch.was))}
	}
	return []step{p.pretending(inotify.RemoveFile, ch, p.standIn(&ch.was))}
}

func (p *eventPlan) creation(ch *change) []step {
	switch {
	case ch.is.Mode == 0:
		return nil
	case ch.is.IsDir():
		return []step{p.pretending(inotify.CreateDir, ch, 0), p.look(ch)}
	case ch.is.IsRegular():
		return []step{p.pretending(inotify.CreateFile, ch, 0), p.pretending(inotify.Write, ch, p.newGhost(&ch.is))}
	}
	return []step{p.pretending(inotify.CreateFile, ch, 0)}
}

// oldNode returns the node of a file that has lost its last name, if that is watched.
func (p *eventPlan) oldNode(was *vfs.Inode) (id uint64, ok bool) {
	id, ok = p.watched(was.Ino)
	return id, ok && p.nodes.exception(id).unlinked
}

// standIn returns the node that the helper is to find in place of a file.
func (p *eventPlan) standIn(was *vfs.Inode) uint64 {
	if id, ok := p.oldNode(was); ok {
		return id
	}
	return p.newGhost(was)
}

func (p *eventPlan) look(ch *change) step { return p.stepAt(inotify.Look, ch) }

func (p *eventPlan) stepAt(action inotify.Action, ch *change) step {
	return step{inotify.Step{Action: action, Path: p.pathOf(ch.Link)}, slices.Clip(p.place(ch.Dir).way)}
}

// pretending returns a step for which a name leads to a node.
func (p *eventPlan) pretending(action inotify.Action, ch *change, node uint64) step {
	s := p.stepAt(action, ch)
	s.pretences = append(s.pretences, pretence{vfs.Link{Dir: p.place(ch.Dir).ino, Name: ch.Name}, ch.is.Ino, node})
	return s
}

// pathOf returns "" for a name that the helper cannot get to.
func (p *eventPlan) pathOf(link vfs.Link) string {
	dir := p.place(link.Dir)
	if at := path.Join(dir.path, link.Name); dir.ino != 0 && len(at) <= inotify.MaxPath {
		return at
	}
	return ""
}

func (p *eventPlan) place(dir uint64) place {
	found, ok := p.places[dir]
	if !ok {
		p.places[dir] = place{} // which ends a circle in a damaged tree
		found = p.findPlace(dir)
		p.places[dir] = found
	}
	return found
}

func (p *eventPlan) findPlace(dir uint64) place {
	is, err := p.fs.Stat(p.ctx, dir)
	if !p.ok(err) && !errors.Is(err, syscall.ESTALE) {
		return place{}
	}
	if p.earlier != nil {
		if was, err := p.earlier.Stat(p.ctx, dir); p.ok(err) && (!was.Is(&is) || is.Nlink == 0) {
			return p.findOldPlace(&was)
		}
	}
	if paths, err := p.fs.Paths(p.ctx, dir); p.ok(err) && len(paths) == 1 {
		return place{path: paths[0], ino: dir}
	}
	return place{}
}

// findOldPlace leads the helper to a directory that is gone, by the name that it had.
func (p *eventPlan) findOldPlace(was *vfs.Inode) place {
	links, err := p.earlier.Links(p.ctx, was.Ino)
	if !p.ok(err) || len(links) != 1 || p.pathOf(links[0]) == "" {
		return place{}
	}
	ch, node := change{Link: links[0]}, p.standIn(was)
	if p.place(ch.Dir).way == nil {
		ch.is = p.at(p.fs, ch.Link)
		p.looks = append(p.looks, p.look(&ch))
	}
	ino, err := p.inoOrGhost(node)
	if err != nil {
		return place{} // its watch has just ended
	}
	s := p.pretending(inotify.Look, &ch, node)
	return place{s.Path, ino, s.pretences}
}
