package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
)

// Repacking copies the live blobs of many small packs into a gathered pack, in reading order, and
// forwards those packs to it. It changes no tree, so it needs no lease and looks like no change.
//
// A collector may stall or die at any step, and another may overtake it, because:
//
//   - A gathered pack is stored before the table leads to it, and has all that is live in its sources.
//     What was dead stays dead, and a target never gains a source.
//   - The table is replaced only on the condition that it is still the one that the marking read.
//   - A forwarded pack is deleted only after a table that leads elsewhere was read. Its row stays for
//     as long as it has a live blob.
//   - A gathered pack that the table lacks is deleted only when no later table can introduce it.

const (
	// A gathered pack is full with so many bytes, or with as many blobs as one request for its index brings.
	gatheredBytes = 8 << 20
	gatheredBlobs = 5000
	// A pack is small if what is live in it would fill less than this part of a gathered pack.
	smallPart = 8
	// minSmallPacks is how many small packs a workspace must have before they are gathered. That leaves
	// it with one or two, so a store that is left alone is not repacked again.
	minSmallPacks = 16

	// gatherMemory bounds the packs that are being downloaded, to be gathered or compacted. One to be
	// gathered counts as at least a request's share.
	gatherMemory   = 32 << 20
	gatherRequests = 32
	// groupsPerTable is how many gathered packs are stored before the table is, and so how much work a
	// collector that is stopped can lose.
	groupsPerTable = 16
)

// smallPack is a pack that is worth gathering.
type smallPack struct {
	pack.Listed
	live *liveSet
}

// copied returns the bytes that gathering takes from the pack. A gathered pack brings its garbage
// along, since no reader could find that in it afterwards, and its grace period is not over.
func (p smallPack) copied() int64 {
	if p.ID.Gathered() {
		return p.Size
	}
	return p.live.bytes
}

func (p smallPack) isSmall() bool {
	return p.copied() < gatheredBytes/smallPart && p.live.len() < gatheredBlobs/smallPart
}

// smallPacks returns the groups of packs that should each become one. No group mixes workspaces, so
// that removing one frees whole packs.
func (m *marking) smallPacks() (groups [][]smallPack) {
	byOwner := map[*volume.Head][]smallPack{}
	room := pack.MaxForwarded - m.forwarding.Len()
	for _, listed := range m.packs {
		p := smallPack{listed, m.live[listed.ID]}
		_, forwarded := m.forwarding.Target(p.ID)
		switch {
		case p.live == nil || p.live.owner == nil || forwarded || m.mayBePublished(p.ID):
		case !p.isSmall():
		case p.ID.Gathered() && isSparse(listed, p.live): // it is compacted first
		case room > 0:
			room--
			byOwner[p.live.owner] = append(byOwner[p.live.owner], p)
		}
	}
	for _, h := range m.heads {
		small := byOwner[h]
		if len(small) < minSmallPacks {
			continue
		}
		slices.SortFunc(small, func(a, b smallPack) int { return cmp.Compare(a.live.first, b.live.first) })
		for len(small) > 1 {
			n, bytes, blobs := 0, int64(0), 0
			for ; n < len(small) && bytes+small[n].copied() <= gatheredBytes && blobs+small[n].live.len() <= gatheredBlobs; n++ {
				bytes, blobs = bytes+small[n].copied(), blobs+small[n].live.len()
			}
			groups, small = append(groups, small[:n]), small[n:]
		}
	}
	return groups
}

// repack gathers the small packs of a marking. It reports whether it has changed the store, and so
// outdated the marking.
func (c *collector) repack(ctx context.Context, m *marking) (changed bool, err error) {
	groups, table := m.smallPacks(), m.forwarding
	if c.opts.DryRun {
		for _, group := range groups {
			c.result.Repacked += len(group)
		}
		return false, nil
	}
	if len(groups) > 0 && !table.Stored() {
		if table, err = c.replaceForwarding(ctx, table, nil); err != nil {
			return false, err
		}
	}
	for batch := range slices.Chunk(groups, groupsPerTable) {
		targets := map[pack.ID]pack.ID{}
		for _, group := range batch {
			if err := c.gather(ctx, group, table.NewID(), targets); err != nil {
				return false, err
			}
		}
		if len(targets) == 0 {
			continue
		}
		if table, err = c.replaceForwarding(ctx, table, forwardedFurther(table, targets)); err != nil {
			return false, err
		}
		c.result.Repacked += len(targets)
	}
	raised, err := c.raiseFormats(ctx, m, table)
	return raised || table != m.forwarding, err
}

// forwardedFurther returns the rows of a table once more packs have targets. No row leads to another.
func forwardedFurther(table *pack.Forwarding, targets map[pack.ID]pack.ID) map[pack.ID]pack.ID {
	rows := maps.Clone(targets)
	maps.DeleteFunc(rows, func(from, _ pack.ID) bool { return from.Gathered() })
	for from, to := range table.All() {
		rows[from] = cmp.Or(targets[to], to)
	}
	return rows
}

func (c *collector) replaceForwarding(ctx context.Context, old *pack.Forwarding, rows map[pack.ID]pack.ID) (*pack.Forwarding, error) {
	table, err := c.store.Packs().ReplaceForwarding(ctx, old, rows)
	if errors.Is(err, objstore.ErrConflict) {
		err = errOvertaken
	}
	return table, err
}

// gather stores the blobs of a group as one pack, and notes that as the target of those that it has taken.
func (c *collector) gather(ctx context.Context, group []smallPack, to pack.ID, targets map[pack.ID]pack.ID) error {
	contents, err := c.readSmallPacks(ctx, group)
	if err != nil {
		return err
	}
	type ranked struct {
		pack.Blob
		rank uint32
	}
	var taken []pack.ID
	byHash := map[pack.Hash]ranked{}
	// References say how their blob is stored, and a pack has room for only one way.
	clashes := func(b pack.Blob) bool {
		other, ok := byHash[b.Hash]
		return ok && (other.Stored != b.Stored || other.Codec != b.Codec)
	}
	for i, p := range group {
		if len(contents[i]) == 0 || slices.ContainsFunc(contents[i], clashes) {
			continue
		}
		taken = append(taken, p.ID)
		for _, b := range contents[i] {
			if other, ok := byHash[b.Hash]; !ok || p.live.rankOf(b.Hash) < other.rank {
				byHash[b.Hash] = ranked{b, p.live.rankOf(b.Hash)}
			}
		}
	}
	if len(taken) < 2 {
		return nil
	}
	var blobs []pack.Blob
	for _, b := range slices.SortedFunc(maps.Values(byHash), func(a, b ranked) int { return cmp.Compare(a.rank, b.rank) }) {
		blobs = append(blobs, b.Blob)
	}
	size, err := c.store.Packs().Put(ctx, to, blobs)
	if err != nil {
		return err
	}
	c.gathered += size
	// No reader goes back to a gathered pack once the table leads elsewhere, so its copy is read back now.
	if slices.ContainsFunc(taken, pack.ID.Gathered) {
		index, err := c.store.Packs().Verify(ctx, to)
		if errors.Is(err, pack.ErrDamaged) || err == nil && len(index.Blobs) < len(blobs) {
			c.store.Log().Warn("packs were left as they are, because their copy is damaged", "copy", to.String())
			return nil
		} else if err != nil {
			return err
		}
	}
	for _, id := range taken {
		targets[id] = to
	}
	return nil
}

// readSmallPacks returns the blobs to copy from each pack, and none for a pack that is damaged.
func (c *collector) readSmallPacks(ctx context.Context, group []smallPack) ([][]pack.Blob, error) {
	contents := make([][]pack.Blob, len(group))
	memory := semaphore.NewWeighted(gatherMemory)
	reads, readCtx := errgroup.WithContext(ctx)
	for i, p := range group {
		weight := min(max(p.Size, gatherMemory/gatherRequests), gatherMemory)
		if memory.Acquire(readCtx, weight) != nil {
			break
		}
		reads.Go(func() error {
			defer memory.Release(weight)
			blobs, err := c.store.Packs().Blobs(readCtx, p.ID, func(h pack.Hash) bool { return p.ID.Gathered() || p.live.has(h) })
			if err == nil && !p.live.isAmong(blobs) {
				err = fmt.Errorf("it lacks a blob that is in use: %w", pack.ErrDamaged)
			}
			if errors.Is(err, pack.ErrDamaged) {
				c.store.Log().Warn("a pack was left as it is", "pack", p.ID.String(), "error", err)
				return nil
			}
			contents[i] = blobs
			return err
		})
	}
	return contents, cmp.Or(reads.Wait(), ctx.Err())
}

// dropForwards removes the rows of packs that have had nothing live for the grace period. If a
// collector has left a gathered pack that no table leads to, it writes the table in any case: that
// collector can then never introduce the pack, which becomes garbage.
func (c *collector) dropForwards(ctx context.Context, m *marking, started time.Time) error {
	earlier, rows := c.garbage.Forwards, maps.Collect(m.forwarding.All())
	c.garbage.Forwards = map[string]time.Time{}
	for from := range rows {
		if m.live[from] != nil {
			continue
		}
		if since := cmp.Or(earlier[from.String()], time.Now().UTC()); c.hasWaited(since, started) {
			delete(rows, from)
		} else {
			c.garbage.Forwards[from.String()] = since
		}
	}
	abandoned := slices.ContainsFunc(m.packs, func(p pack.Listed) bool { return m.forwarding.MayIntroduce(p.ID) })
	if c.opts.DryRun || len(rows) == m.forwarding.Len() && !abandoned {
		return nil
	}
	table, err := c.replaceForwarding(ctx, m.forwarding, rows)
	if err == nil {
		m.forwarding = table
	}
	return err
}

// confirmCopies returns the forwarded packs whose target has, intact, all that is live in them. It
// reads the targets back, since they are about to be the only copy.
func (c *collector) confirmCopies(ctx context.Context, m *marking, forwarded []pack.Listed) (confirmed []pack.Listed, err error) {
	byTarget := map[pack.ID][]pack.Listed{}
	for _, p := range forwarded {
		to, _ := m.forwarding.Target(p.ID)
		byTarget[to] = append(byTarget[to], p)
	}
	for to, sources := range byTarget {
		intact := map[uint64]bool{}
		index, err := c.store.Packs().Verify(ctx, to)
		if err == nil {
			for h := range index.Blobs {
				intact[shortHash(h)] = true
			}
		} else if !errors.Is(err, pack.ErrDamaged) {
			return nil, err
		}
		for _, p := range sources {
			if m.live[p.ID].isWithin(intact) {
				confirmed = append(confirmed, p)
			} else {
				c.store.Log().Warn("a pack was kept, because its copy is damaged", "pack", p.ID.String(), "copy", to.String())
			}
		}
	}
	return confirmed, nil
}
