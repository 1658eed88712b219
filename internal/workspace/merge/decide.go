package merge

import (
	"bytes"
	"fmt"
	"maps"
	"slices"

	"wsfs/internal/base/acl"
	"wsfs/internal/workspace/vfs"
)

func (p *Plan) decideRest() {
	for _, n := range p.nodes {
		switch from, into := n.in[From].file, n.in[Into].file; {
		case n.decided || from == nil && into == nil:
		case n.onTheWay:
			n.take(Into)
		case n.in[Base].file == nil:
			p.decideAdded(n)
		case from == nil:
			p.decideRemoved(n, From)
		case into == nil:
			p.decideRemoved(n, Into)
		default:
			n.out = version{p.mergePlace(n), p.mergeFile(n)}
		}
	}
}

func (p *Plan) decideAdded(n *node) {
	switch from, into := n.in[From].file, n.in[Into].file; {
	case into == nil:
		n.take(From)
	case from == nil || !p.edited(from, into):
		n.take(Into)
	default:
		p.conflict(n, Into, "both sides added it, and differently")
		n.take(p.winner)
	}
}

// decideRemoved is for a node that one side has removed. arrange brings back a directory that is
// still needed.
func (p *Plan) decideRemoved(n *node, by Side) {
	keeper := by.other()
	old, now := n.in[Base], n.in[keeper]
	switch {
	case n.isDir:
		return
	case p.edited(old.file, now.file):
		p.conflict(n, keeper, fmt.Sprintf("%s removed it, and %s changed it", by, keeper))
	case old.place != now.place || now.Size > 0 && n.isInContestedDir(keeper):
		p.conflict(n, keeper, fmt.Sprintf("%s removed it, and %s renamed it", by, keeper))
	default:
		return
	}
	n.take(p.winner)
}

// isInContestedDir reports whether a side has the node in a directory that it has renamed, and that
// the other side has removed.
func (n *node) isInContestedDir(side Side) bool {
	for dir := n.in[side].dir; dir != nil; dir = dir.in[side].dir {
		if dir.in[side.other()].file == nil && dir.in[Base].file != nil && dir.in[side].place != dir.in[Base].place {
			return true
		}
	}
	return false
}

// choose returns the value that a side has changed. If both have, and differently, it returns that
// of the winner, and false.
func choose[T comparable](base, from, into T, winner Side) (_ T, agreed bool) {
	switch {
	case from == base || from == into:
		return into, true
	case into == base:
		return from, true
	}
	return [...]T{From: from, Into: into}[winner], false
}

func (p *Plan) mergePlace(n *node) place {
	at, agreed := choose(n.in[Base].place, n.in[From].place, n.in[Into].place, p.winner)
	if !agreed {
		p.conflict(n, Base, fmt.Sprintf("FROM renamed it to %q, and INTO to %q", n.path(From), n.path(Into)))
	}
	return at
}

// mergeFile merges the content and the attributes of a node that all three trees have.
func (p *Plan) mergeFile(n *node) *file {
	base, from, into := n.in[Base].file, n.in[From].file, n.in[Into].file
	switch {
	case n == p.root && !p.rules.Restore: // whose owner stands for a sandbox's user
	case p.sameFile(base, from) || p.sameFile(from, into):
		return into
	case p.sameFile(base, into):
		return from
	case base.Type() != from.Type() || base.Type() != into.Type():
		return p.mergeTypes(n)
	}
	out := *p.mergeContent(n)
	out.Mode = base.Mode ^ ((base.Mode ^ from.Mode) | (base.Mode ^ into.Mode))
	out.xattrs = p.mergeXattrs(n, out.Mode)
	owner, agreed := choose(base.Owner, from.Owner, into.Owner, p.winner)
	if out.Owner = owner; n == p.root {
		out.Owner = into.Owner
	} else if !agreed {
		p.conflict(n, Into, "both sides changed its owner")
	}
	return &out
}

// mergeTypes is for a node that both sides have changed, and one into another type of file.
func (p *Plan) mergeTypes(n *node) *file {
	for _, side := range changingSides {
		if !p.edited(n.in[Base].file, n.in[side].file) {
			return n.in[side.other()].file
		}
	}
	if !p.edited(n.in[From].file, n.in[Into].file) {
		return n.in[Into].file
	}
	p.conflict(n, Into, "both sides changed it, and one made it another type of file")
	return n.in[p.winner].file
}

// mergeContent returns the version whose content the node gets, unless it marks the node as joined.
func (p *Plan) mergeContent(n *node) *file {
	base, from, into := n.in[Base].file, n.in[From].file, n.in[Into].file
	switch {
	case p.sameContent(base, from) || p.sameContent(from, into):
		return into
	case p.sameContent(base, into):
		return from
	}
	texts, whyNot := p.texts(n)
	if whyNot != "" {
		p.conflict(n, Into, "both sides changed this "+whyNot)
		return n.in[p.winner].file
	}
	joined, clash := joinLines(texts, p.winner)
	if clash > 0 {
		p.conflict(n, Into, fmt.Sprintf("both sides changed the same lines, at line %d", clash))
	}
	if joined == texts[From] {
		return from
	}
	n.joined = joined != texts[Into]
	return into
}

// joinedText returns the content of a node that is joined. A Plan does not keep it, since there may be many.
func (p *Plan) joinedText(n *node) string {
	texts, _ := p.texts(n)
	joined, _ := joinLines(texts, p.winner)
	return joined
}

// texts reads the three versions of a node, or says what it is instead of a text.
func (p *Plan) texts(n *node) (texts [3]string, whyNot string) {
	for side, v := range n.in {
		switch {
		case v.Target != "":
			return texts, "symbolic link"
		case !v.IsRegular():
			return texts, "special file"
		case v.Size > maxText:
			return texts, "file, which is too large to merge by lines"
		}
		data := p.read(v.file, maxText)
		if bytes.IndexByte(data, 0) >= 0 {
			return texts, "binary file"
		} else if bytes.Count(data, []byte{'\n'}) > maxLines {
			return texts, "file, which is too large to merge by lines"
		}
		texts[side] = string(data)
	}
	return texts, ""
}

// mergeXattrs merges each extended attribute on its own. What an ACL shares with the mode has been
// merged there.
func (p *Plan) mergeXattrs(n *node, mode uint32) (merged []vfs.Xattr) {
	byName := map[string]*[3]vfs.Xattr{}
	for side, v := range n.in {
		for _, x := range v.xattrs {
			if x.Name == acl.Access {
				if list, err := acl.Parse(x.Value); err == nil {
					x.Value = list.Chmod(mode).Encode()
				}
			}
			if byName[x.Name] == nil {
				byName[x.Name] = new([3]vfs.Xattr)
			}
			byName[x.Name][side] = x
		}
	}
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		x, agreed := choose(byName[name][Base], byName[name][From], byName[name][Into], p.winner)
		if !agreed {
			p.conflict(n, Into, fmt.Sprintf("both sides changed its attribute %q", name))
		}
		if x.Name != "" {
			merged = append(merged, x)
		}
	}
	return merged
}
