package merge

import (
	"crypto/sha256"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// A rival is a common ancestor with changes that the base lacks. If a side has taken one of those
// back, the base makes it seem that the other side has made it. So the merge is also worked out from
// each rival, and a file that fares differently is a conflict.

// sidePath names a file of FROM or INTO in the same way in every Plan.
type sidePath struct {
	side Side
	path string
}

// fate is what a merge leaves in the place of a file. It is zero if that is nothing.
type fate struct {
	mode   uint32
	target string
	digest vfs.Digest
	joined [sha256.Size]byte
}

func (p *Plan) fateOf(n *node, side Side) (f fate) {
	if n.out.file == nil || n.out.place != n.in[side].place {
		return f
	}
	if f.mode, f.target = n.out.Mode, n.out.Target; n.joined {
		f.joined = sha256.Sum256([]byte(p.joinedText(n)))
	} else {
		f.digest = p.digest(n.out.file)
	}
	return f
}

// eachContested calls fn for the files in which FROM and INTO differ, unless they conflict.
func (p *Plan) eachContested(fn func(*node, sidePath)) {
	for _, n := range p.nodes {
		for _, side := range changingSides {
			if p.ok(nil) && !n.conflicted && !n.onTheWay && n.in[side].file != nil && !p.sameVersion(n.in[From], n.in[Into]) {
				fn(n, sidePath{side, n.path(side)})
			}
		}
	}
}

func (p *Plan) consultRival(base, from, into *volume.Reader) {
	const reason = "the two have several common ancestors, which disagree on the side that changed it; name one with --base"
	rival, fates := decide(p.ctx, base, from, into, p.rules), map[[sha256.Size]byte]fate{}
	rival.eachContested(func(n *node, at sidePath) { fates[at.key()] = rival.fateOf(n, at.side) })
	p.ok(rival.err)
	p.eachContested(func(n *node, at sidePath) {
		if other, found := fates[at.key()]; !found || other == p.fateOf(n, at.side) {
			return
		}
		if p.conflict(n, at.side, reason); n.unit != nil {
			n.unit.settle(p.winner)
		} else {
			n.take(p.winner)
		}
	})
}

// key stands for a path, which may be long.
func (at sidePath) key() [sha256.Size]byte {
	return sha256.Sum256(append([]byte(at.path), byte(at.side)))
}
