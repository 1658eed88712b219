package snapshot

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"wsfs/fs"
	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// marking is all that was in use in the packs of one listing.
//
// What it finds dead stays dead, whatever happens meanwhile and however long it takes.
// There are three reasons. The packs are listed before any head is read, so each pack's
// epoch has ended or is in a head. A writer reuses only what its head refers to, pins or
// may still publish. And a reference gets into another workspace only by a fork or a
// borrowing, whose head is written while the source still has the reference. So the heads are
// listed again until none is new or has borrowed more, and then neither can have been missed.
type marking struct {
	store  *volume.Store
	packs  []pack.Listed
	live   map[pack.ID]*liveSet
	walked map[pack.Ref]bool
	// unpublished gives, for each running epoch, the first pack that may be published
	// yet.
	unpublished map[uint64]uint32
}

// liveSet has a pack's live blobs, by the start of their hash. A collision is harmless:
// it only keeps a dead blob.
type liveSet struct {
	blobs map[uint64]struct{}
	bytes int64
}

func shortHash(h pack.Hash) uint64 { return binary.BigEndian.Uint64(h[:]) }

const maxListings = 100

func mark(ctx context.Context, s *volume.Store) (m *marking, err error) {
	m = &marking{store: s, live: map[pack.ID]*liveSet{}, walked: map[pack.Ref]bool{}, unpublished: map[uint64]uint32{}}
	if m.packs, err = s.Packs().List(ctx); err != nil {
		return nil, err
	}
	var heads, found []*volume.Head
	type generation struct {
		workspace  volume.Token
		borrowings uint64
	}
	seen := map[generation]bool{}
	for listings, before := 0, -1; len(found) > before; listings++ {
		if listings == maxListings {
			return nil, errors.New("workspaces come and go too fast to get a full picture: try again later")
		}
		before = len(found)
		if heads, err = s.Heads(ctx, heads); err != nil {
			return nil, err
		}
		for _, h := range heads {
			// A new tombstone counts: its workspace may have been forked first.
			if g := (generation{h.ID, h.Borrowings}); !seen[g] {
				seen[g], found = true, append(found, h)
			}
		}
	}
	for _, h := range found {
		if err := m.head(ctx, h); h.State == volume.Pending && errors.Is(err, pack.ErrDamaged) {
			// A fork that stalled may refer to what is gone, and has yet to find that
			// out. Real damage looks the same from here, so nothing is freed on a guess.
			return nil, fmt.Errorf("workspace %s is %w by a fork that has not finished, so nothing was collected: try again later", h.Name, fs.ErrInUse)
		} else if err != nil {
			return nil, fmt.Errorf("workspace %s cannot be read, so nothing was collected (`wsfs fsck` tells more): %w", h.Name, err)
		}
	}
	return m, m.pins(ctx)
}

func (m *marking) head(ctx context.Context, h *volume.Head) error {
	if h.State == volume.Deleted {
		return nil
	}
	for _, ref := range h.LogBlobs {
		m.keep(ref)
	}
	// The log's records need no marking: they only copy references that these trees have.
	roots := []pack.Ref{h.Root.Ref}
	if h.Lease != nil {
		// Of two versions of a head, the earlier one leaves more packs alone.
		if _, known := m.unpublished[uint64(h.Epoch)]; !known {
			m.unpublished[uint64(h.Epoch)] = h.Lease.Packs
		}
		roots = append(roots, h.Lease.Pinned...)
	}
	err := btree.Walk(ctx, m.store.Nodes(), h.Snapshots, m.enter, func(name, value string) error {
		s, err := volume.DecodeSnapshot(name, value)
		roots = append(roots, s.Root.Ref)
		return err
	})
	for i := 0; err == nil && i < len(roots); i++ {
		err = m.tree(ctx, roots[i])
	}
	return err
}

func (m *marking) pins(ctx context.Context) error {
	pins, err := m.store.Pins(ctx)
	for _, pin := range pins {
		if time.Now().After(pin.Expires) {
			continue
		}
		// A reader that stalled, or has yet to check its source, may pin what is
		// partly gone. A walk that broke off must not pass for a finished one.
		walked := m.walked
		m.walked = map[pack.Ref]bool{}
		enter := func(ref pack.Ref) bool { return !walked[ref] && m.enter(ref) }
		pinErr := btree.Walk(ctx, m.store.Nodes(), pin.Root, enter, m.leaf)
		m.walked = walked
		if !errors.Is(pinErr, pack.ErrDamaged) {
			err = errors.Join(err, pinErr)
		}
	}
	return err
}

func (m *marking) tree(ctx context.Context, root pack.Ref) error {
	return btree.Walk(ctx, m.store.Nodes(), root, m.enter, m.leaf)
}

func (m *marking) enter(node pack.Ref) bool {
	if m.walked[node] {
		return false
	}
	m.walked[node] = true
	m.keep(node)
	return true
}

func (m *marking) leaf(key, value string) error {
	_, chunk, err := vfs.ChunkOf(key, value)
	for ref := range chunk.Blobs {
		m.keep(ref)
	}
	return err
}

func (m *marking) keep(ref pack.Ref) {
	set := m.live[ref.Pack]
	if set == nil {
		set = &liveSet{blobs: map[uint64]struct{}{}}
		m.live[ref.Pack] = set
	}
	if _, ok := set.blobs[shortHash(ref.Hash)]; !ok {
		set.blobs[shortHash(ref.Hash)] = struct{}{}
		set.bytes += ref.Footprint()
	}
}

func (m *marking) mayBePublished(id pack.ID) bool {
	first, running := m.unpublished[id.Epoch]
	return running && id.Seq >= first
}
