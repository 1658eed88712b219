package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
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
	store *volume.Store
	packs []pack.Listed
	// forwarding was read after the packs were listed, and before any head.
	forwarding *pack.Forwarding
	heads      []*volume.Head
	// live has what references name in each pack, and for a gathered pack all that of its sources.
	live map[pack.ID]*liveSet
	// unpublished gives, for each running epoch, the first pack that may be published
	// yet.
	unpublished map[uint64]uint32

	// These describe the walk. walked has each node, and whether format1 was set when it was met.
	walked  map[pack.Ref]bool
	owner   *volume.Head
	format1 bool
	met     uint32 // counts blobs
}

// chunkRank puts chunks after all nodes, so that listing a tree fetches no data.
const chunkRank = 1 << 31

const maxListings = 100

// maxMarkings bounds the tries of one call of mark.
const maxMarkings = 10

// mark starts again if something is missing: a collector that has stalled past its lease may have
// freed what a head has since let go of. Only real damage is met twice.
func mark(ctx context.Context, s *volume.Store) (*marking, error) {
	for tries, last := 1, ""; ; tries++ {
		m, err := markOnce(ctx, s)
		if !errors.Is(err, pack.ErrDamaged) || err.Error() == last || tries == maxMarkings {
			return m, err
		}
		last = err.Error()
	}
}

func markOnce(ctx context.Context, s *volume.Store) (m *marking, err error) {
	m = &marking{store: s, live: map[pack.ID]*liveSet{}, walked: map[pack.Ref]bool{}, unpublished: map[uint64]uint32{}}
	if m.packs, err = s.Packs().List(ctx); err != nil {
		return nil, err
	}
	if m.forwarding, err = s.Packs().LoadForwarding(ctx); err != nil {
		return nil, err
	}
	if slices.ContainsFunc(m.packs, func(p pack.Listed) bool { return !m.forwarding.Explains(p.ID) }) {
		return nil, fmt.Errorf("%s is missing or older than the packs beside it, so nothing was collected: %w", s.Key("packs/"+pack.ForwardingName), pack.ErrDamaged)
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
	m.heads = found
	if err := m.pins(ctx); err != nil {
		return nil, err
	}
	m.followForwarding()
	return m, nil
}

// followForwarding works out what is live in the gathered packs.
func (m *marking) followForwarding() {
	for from, to := range m.forwarding.All() {
		source := m.live[from]
		if source == nil {
			continue
		}
		target := m.setOf(to)
		if len(target.blobs) == 0 || source.first < target.first {
			target.first, target.owner = source.first, source.owner
		}
		for short, b := range source.blobs {
			target.add(short, b)
		}
	}
}

// needed returns the blobs that a pack must keep. A forwarded pack must keep none, unless a program
// that cannot follow it to its target may read it.
func (m *marking) needed(id pack.ID) *liveSet {
	live := m.live[id]
	if _, forwarded := m.forwarding.Target(id); live == nil || forwarded && !live.format1 {
		return &liveSet{}
	}
	return live
}

func (m *marking) head(ctx context.Context, h *volume.Head) error {
	if h.State == volume.Deleted {
		return nil
	}
	m.owner, m.format1 = nil, h.OpenToFormat1()
	for _, ref := range h.LogBlobs {
		m.keep(ref, chunkRank)
	}
	m.owner = h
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
		m.owner, m.format1 = nil, pin.Format == volume.FormatVersion
		enter := func(ref pack.Ref) bool { return !m.isIn(walked, ref) && m.enter(ref) }
		pinErr := btree.Walk(ctx, m.store.Nodes(), pin.Root, enter, m.leaf)
		m.walked = walked
		if !errors.Is(pinErr, pack.ErrDamaged) {
			err = errors.Join(err, pinErr)
		}
	}
	return err
}

func (m *marking) tree(ctx context.Context, root pack.Ref) error {
	// Nodes that are cached are read whether or not ctx has ended.
	return btree.Walk(ctx, m.store.Nodes(), root, m.enter, func(key, value string) error { return cmp.Or(ctx.Err(), m.leaf(key, value)) })
}

// isIn reports whether walking a node again would add nothing.
func (m *marking) isIn(walked map[pack.Ref]bool, node pack.Ref) bool {
	format1, met := walked[node]
	return met && (format1 || !m.format1)
}

func (m *marking) enter(node pack.Ref) bool {
	if m.isIn(m.walked, node) {
		return false
	}
	m.walked[node] = m.format1
	m.keep(node, 0)
	return true
}

func (m *marking) leaf(key, value string) error {
	_, chunk, err := vfs.ChunkOf(key, value)
	for ref := range chunk.Blobs {
		m.keep(ref, chunkRank)
	}
	return err
}

// keep marks a blob. Among those of its base rank, the order of the walk is the reading order.
func (m *marking) keep(ref pack.Ref, baseRank uint32) {
	set := m.setOf(ref.Pack)
	if m.met++; len(set.blobs) == 0 {
		set.first, set.owner = m.met, m.owner
	}
	set.format1 = set.format1 || m.format1
	set.add(shortHash(ref.Hash), liveBlob{baseRank | m.met, uint32(ref.Footprint())})
}

func (m *marking) setOf(id pack.ID) *liveSet {
	if m.live[id] == nil {
		m.live[id] = &liveSet{blobs: map[uint64]liveBlob{}}
	}
	return m.live[id]
}

func (m *marking) mayBePublished(id pack.ID) bool {
	if id.Gathered() {
		return m.forwarding.MayIntroduce(id)
	}
	first, running := m.unpublished[id.Epoch]
	return running && id.Seq >= first
}
