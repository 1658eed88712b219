package merge

// Each node has been decided on its own. So one may be in a directory that is gone, two may have the
// same place, and two directories may each be in the other. The last two are conflicts, which are
// settled by moving nodes to where the winner has them. That must end, since the winner is a tree.

func (p *Plan) arrange() {
	p.keepUnseen()
	for moved := true; moved && p.ok(nil); {
		moved = p.keepParents() || p.breakCycles() || p.separate()
	}
}

// keepUnseen keeps the directories in which INTO has something that the filter has hidden.
func (p *Plan) keepUnseen() {
	known := map[*node]uint64{}
	for _, n := range p.nodes {
		known[n.in[Into].dir]++
	}
	for _, n := range p.nodes {
		if old := n.in[Into]; n.isDir && n.out.file == nil && old.file != nil && old.Size > known[n] {
			n.out = old
		}
	}
}

// keepParents brings back the removed directories that still hold something.
func (p *Plan) keepParents() (moved bool) {
	for _, n := range p.nodes {
		for dir := n.out.dir; dir != nil && dir.out.file == nil; n, dir = dir, dir.out.dir {
			if dir.evicted {
				p.yield(n)
				moved = true
				break
			}
			if dir.out = dir.in[p.winner]; dir.out.file == nil {
				dir.out = dir.in[p.winner.other()]
			}
		}
	}
	return moved
}

// yield puts a node where the winner has it, which may be nowhere.
func (p *Plan) yield(n *node) {
	if n.out.place = n.in[p.winner].place; n.in[p.winner].file == nil {
		n.out, n.joined, n.evicted = version{}, false, true
	}
}

func (p *Plan) breakCycles() (moved bool) {
	reached := map[*node]*node{} // each directory, with the node from which it was first reached
	for _, n := range p.nodes {
		dir := n
		for ; n.isDir && dir != nil && reached[dir] == nil; dir = dir.out.dir {
			reached[dir] = n
		}
		if dir == nil || reached[dir] != n {
			continue
		}
		cycle := []*node{dir}
		for next := dir.out.dir; next != dir; next = next.out.dir {
			cycle = append(cycle, next)
		}
		for _, dir := range cycle {
			if won := dir.in[p.winner]; won.file != nil && won.place != dir.out.place {
				p.conflict(dir, dir.shownSide(), "the two sides' renames would put this directory inside itself")
				p.yield(dir)
			}
		}
		return true
	}
	return false
}

// separate finds the places that two nodes have. One of them has it from each side.
func (p *Plan) separate() (moved bool) {
	holders := map[place]*node{}
	for _, n := range p.nodes {
		at := n.out.place
		other := holders[at]
		if holders[at] = n; at.dir == nil || other == nil {
			continue
		}
		var of [3]*node
		if of[From], of[Into] = n, other; n.in[Into].place == at && other.in[From].place == at {
			of[From], of[Into] = other, n
		}
		switch moved = true; {
		case !n.isDir && !other.isDir && !n.joined && !other.joined && !p.edited(n.out.file, other.out.file):
			of[From].out = version{}
			continue
		case n.isDir != other.isDir:
			p.conflict(of[Into], Into, "it is a directory on one side only")
		default:
			p.conflict(of[Into], Into, "each side gave this name to something else")
		}
		p.yield(of[p.winner.other()])
	}
	return moved
}
