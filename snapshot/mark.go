package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"wsfs/fs"
	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// marking is all that is in use in the packs of a survey.
type marking struct {
	*survey
	sizes map[pack.ID]int64 // of the packs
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

	memory     int64 // about what all this takes
	needMemory func(int64) error
}

// About what a collection has in memory for each of these, in bytes.
const (
	packMemory    = 400
	headMemory    = 800
	forwardMemory = 200
	nodeMemory    = 160
	blobMemory    = 56
	offsetMemory  = 6
)

// chunkRank puts chunks after all nodes, so that listing a tree fetches no data.
const chunkRank = 1 << 31

// maxMarkings bounds the tries of one call of mark.
const maxMarkings = 10

// mark starts again if something is missing: a collector that has stalled past its lease may have
// freed what a head has since let go of. Only real damage is met twice.
func (c *collector) mark(ctx context.Context) (*marking, error) {
	for tries, last := 1, ""; ; tries++ {
		m, err := c.markOnce(ctx)
		if !errors.Is(err, pack.ErrDamaged) || err.Error() == last || tries == maxMarkings {
			return m, err
		}
		last = err.Error()
	}
}

func (c *collector) markOnce(ctx context.Context) (*marking, error) {
	v, err := c.tidySurvey(ctx)
	if err != nil {
		return nil, err
	}
	m := &marking{
		survey: v, sizes: map[pack.ID]int64{}, live: map[pack.ID]*liveSet{}, walked: map[pack.Ref]bool{}, unpublished: map[uint64]uint32{},
		memory: v.memory(), needMemory: c.needMemory,
	}
	for _, p := range v.packs {
		m.sizes[p.ID] = p.Size
	}
	for _, h := range v.heads {
		switch err := m.head(ctx, h); {
		case errors.Is(err, errTooLarge):
			return nil, err
		case h.State == volume.Pending && errors.Is(err, pack.ErrDamaged):
			// A fork that stalled may refer to what is gone, and has yet to find that
			// out. Real damage looks the same from here, so nothing is freed on a guess.
			return nil, fmt.Errorf("workspace %s is %w by a fork that has not finished, so nothing was collected: try again later", h.Name, fs.ErrInUse)
		case err != nil:
			return nil, fmt.Errorf("workspace %s cannot be read, so nothing was collected (`wsfs fsck` tells more): %w", h.Name, err)
		}
	}
	for _, pin := range v.pins {
		if err := m.pin(ctx, pin); err != nil {
			return nil, fmt.Errorf("the tree of %s cannot be read, so nothing was collected: %w", pin.Key, err)
		}
	}
	m.followForwarding()
	return m, c.needMemory(m.memory)
}

// followForwarding works out what is live in the gathered packs.
func (m *marking) followForwarding() {
	for from, to := range m.forwarding.All() {
		source := m.live[from]
		if source == nil {
			continue
		}
		target := m.setOf(to)
		if target.bytes == 0 || source.first < target.first {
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
	m.owner, m.format1 = nil, h.OpenToFormat1()
	for _, ref := range h.LogBlobs {
		m.keep(ref, chunkRank)
	}
	m.owner = h
	// The log's records need no marking: they only copy references that these trees have.
	roots := append([]pack.Ref{h.Root.Ref}, volume.TreesOf(h.Ancestors)...)
	if h.Lease != nil {
		// Of two versions of a head, the earlier one leaves more packs alone.
		if _, known := m.unpublished[uint64(h.Epoch)]; !known {
			m.unpublished[uint64(h.Epoch)] = h.Lease.Packs
		}
		roots = append(roots, h.Lease.Pinned...)
	}
	err := btree.Walk(ctx, m.store.Nodes(), h.Snapshots, m.enter, func(name, value string) error {
		s, err := volume.DecodeSnapshot(name, value)
		roots = append(append(roots, s.Root.Ref), volume.TreesOf(s.Ancestors)...)
		return err
	})
	for i := 0; err == nil && i < len(roots); i++ {
		err = m.tree(ctx, roots[i])
	}
	return err
}

func (m *marking) pin(ctx context.Context, pin volume.Pin) error {
	if !m.keeps(pin) {
		return nil
	}
	m.owner, m.format1 = nil, pin.Format == volume.FormatVersion
	if pin.Watch != 0 {
		return m.tree(ctx, pin.Root) // workspaces may depend on all of it
	}
	// A reader that stalled, or has yet to check its source, may pin what is
	// partly gone. A walk that broke off must not pass for a finished one.
	walked := m.walked
	m.walked = map[pack.Ref]bool{}
	defer func() { m.walked, m.memory = walked, m.memory-int64(len(m.walked)*nodeMemory) }()
	enter := func(ref pack.Ref) bool { return !m.isIn(walked, ref) && m.enter(ref) }
	if err := btree.Walk(ctx, m.store.Nodes(), pin.Root, enter, m.leaf); !errors.Is(err, pack.ErrDamaged) {
		return err
	}
	return nil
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
	m.walked[node], m.memory = m.format1, m.memory+nodeMemory
	m.keep(node, 0)
	return true
}

func (m *marking) leaf(key, value string) error {
	_, chunk, err := vfs.ChunkOf(key, value)
	for ref := range chunk.Blobs {
		m.keep(ref, chunkRank)
	}
	return cmp.Or(err, m.needMemory(m.memory))
}

// keep marks a blob. Among those of its base rank, the order of the walk is the reading order.
func (m *marking) keep(ref pack.Ref, baseRank uint32) {
	set := m.setOf(ref.Pack)
	if m.met++; set.bytes == 0 {
		set.first, set.owner = m.met, m.owner
	}
	set.format1 = set.format1 || m.format1
	before := set.memory()
	set.add(shortHash(ref.Hash), liveBlob{baseRank | m.met, ref.Offset, uint32(ref.Footprint())})
	_, forwarded := m.forwarding.Target(ref.Pack)
	if !set.isSettled() && !forwarded && !ref.Pack.Gathered() {
		// A pack that was not listed has size zero, and is not collected either.
		if p := (smallPack{pack.Listed{ID: ref.Pack, Size: m.sizes[ref.Pack]}, set}); !p.isSmall() && !isSparse(p.Listed, set) {
			set.settle()
		}
	}
	if m.memory += set.memory() - before; forwarded {
		m.memory += set.memory() - before // for its target's set
	}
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
