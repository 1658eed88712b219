package pack

import (
	"context"
	"errors"
	"slices"
)

// place is where a blob's stored bytes start.
type place struct {
	layout
	offset int64
}

// locate says where a blob is expected, as far as this process knows. A forwarded pack that this
// host has cached goes on serving, so that a collection makes no cache cold.
func (p *Packs) locate(ref Ref) place {
	at, _ := p.search(ref)
	return at
}

// search is locate that also reports whether the index of a gathered pack would give a better answer.
func (p *Packs) search(ref Ref) (at place, needsIndex bool) {
	own, listed, _ := p.placeIn(ref.Pack, ref)
	if !listed {
		own = place{layout{pack: ref.Pack}, int64(ref.Offset)}
	}
	to, forwarded := p.Forwarding().Target(ref.Pack)
	if !forwarded {
		return own, false
	}
	there, listed, known := p.placeIn(to, ref)
	switch {
	case listed && p.blocks.hasRange(there, ref.Stored):
		return there, false
	case p.blocks.hasRange(own, ref.Stored):
		return own, false
	case listed:
		return there, false
	}
	return own, !known
}

// placeIn looks for a blob in the index of a pack, if that is known.
func (p *Packs) placeIn(id ID, ref Ref) (at place, listed, known bool) {
	index, known := p.indexes.Get(id)
	if !known {
		return at, false, false
	}
	now, listed := index.Blobs[ref.Hash]
	return place{layout{id, index.ETag}, int64(now.Offset)}, listed, true
}

func (p *Packs) remember(id ID, index *Index) { p.indexes.Add(id, index, int64(len(index.Blobs))+1) }

func (p *Packs) isCached(ref Ref) bool { return p.blocks.hasRange(p.locate(ref), ref.Stored) }

func (p *Packs) needsIndex(ref Ref) bool {
	if p.Forwarding().Len() == 0 {
		return false
	}
	_, needs := p.search(ref)
	return needs
}

// learn fetches what locate lacks to find blobs in gathered packs. It leaves any failure for the
// reader of the blob to meet.
func (p *Packs) learn(ctx context.Context, refs ...Ref) {
	if p.known.isDue() && slices.ContainsFunc(refs, func(ref Ref) bool { return !p.isCached(ref) }) {
		_ = p.loadForwardingIf(ctx, p.known.isDue)
	}
	for _, ref := range refs {
		if p.needsIndex(ref) && p.learnIndex(ctx, ref) != nil {
			return
		}
	}
}

func (p *Packs) learnIndex(ctx context.Context, ref Ref) error {
	to, _ := p.Forwarding().Target(ref.Pack)
	unlock, err := p.indexing.Lock(ctx, to.String())
	if err != nil {
		return err
	}
	defer unlock()
	if _, known := p.indexes.Get(to); known {
		return nil
	}
	index, err := p.Index(ctx, to)
	if errors.Is(err, ErrDamaged) {
		index, err = &Index{}, nil // the forwarded pack may still be there
	}
	if err == nil {
		p.remember(to, index)
	}
	return err
}
