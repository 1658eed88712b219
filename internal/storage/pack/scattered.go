package pack

import (
	"context"
	"maps"
	"slices"
	"time"

	"wsfs/internal/storage/objstore"
)

const (
	// Bounds of one call of FetchScattered: its requests in flight, and its blocks other than the
	// first of a pack. Those are full, and may have little else that is wanted.
	scatteredRequests = 12
	maxInnerBlocks    = 16

	// A small pack counts twice from lateSeq on, since its writer has made many.
	lateSeq = 16

	// coldFor is how long after a fetch the caches count as cold.
	coldFor = 2 * time.Second
)

// getBlocks is get that notes what a reader's fetches say about the packs.
func (p *Packs) getBlocks(ctx context.Context, id ID, r objstore.Range) ([]byte, objstore.Info, error) {
	data, info, err := p.get(ctx, id, r)
	if err == nil && info.Size < blockSize {
		p.known.smallPacks.Add(1)
		if id.Seq >= lateSeq && !id.Gathered() {
			p.known.smallPacks.Add(1)
		}
	}
	p.fetched.Store(time.Now().UnixNano())
	return data, info, err
}

// Cold reports whether something had to be fetched a moment ago. If not, reading ahead is
// probably a waste.
func (p *Packs) Cold() bool { return time.Since(time.Unix(0, p.fetched.Load())) < coldFor }

// FetchScattered fetches, side by side, those blobs that would each cost their reader a request,
// and waits for them. It is a hint. It does nothing for blobs that lie together, or in few packs.
func (p *Packs) FetchScattered(ctx context.Context, refs []Ref) {
	wanted := map[ID]int64{}
	refs = slices.DeleteFunc(slices.Clone(refs), p.isCached)
	for _, ref := range refs {
		wanted[ref.Pack] += int64(ref.Stored)
	}
	maps.DeleteFunc(wanted, func(_ ID, bytes int64) bool { return bytes >= blockSize/2 })
	if len(wanted) < minScattered {
		return
	}
	refs = slices.DeleteFunc(refs, func(ref Ref) bool { return wanted[ref.Pack] == 0 })
	p.known.smallPacks.Add(minScattered)
	p.learn(ctx, refs...)
	var blocks []block
	inner := 0
	for _, k := range p.withFollowing(p.blocksOf(refs)) {
		if k.n > 0 {
			inner++
		}
		if k.n == 0 || inner <= maxInnerBlocks {
			blocks = append(blocks, k)
		}
	}
	_ = p.blocks.cache(ctx, blocks, scatteredRequests)
}

// withFollowing adds to sorted blocks the next few of each gathered pack. That is in reading order,
// so they will be wanted soon, and one request brings them all.
func (p *Packs) withFollowing(wanted []block) (all []block) {
	for i, k := range wanted {
		all = append(all, k)
		if index, known := p.indexes.Get(k.pack); known && k.pack.Gathered() && (i+1 == len(wanted) || wanted[i+1].layout != k.layout) {
			following := run{block{k.layout, k.n + 1}, min(maxRun/2, (index.Size-1)/blockSize-k.n)}
			all = slices.AppendSeq(all, following.blocks)
		}
	}
	return all
}
