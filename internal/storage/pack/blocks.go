package pack

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/base/lru"
	"wsfs/internal/base/metrics"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/wire"
)

const (
	// blockSize is the unit of fetching and caching. Neighbours in a pack were
	// written together and tend to be read together.
	blockSize = 512 << 10

	memoryBlocks   = 112      // full blocks kept in memory, beside those of streams
	scanBlocks     = 24       // the same for a scan
	minBlockCost   = 16 << 10 // what a shorter block counts as, in memory
	maxRun         = 17       // adjacent blocks that one request fetches, enough for a whole pack
	maxAheadBlocks = 72       // blocks in flight, past which hints are ignored
	maxFetches     = 32       // requests in flight
)

// layout is one arrangement of a pack's blobs: the first, or the one that a
// compaction left under etag.
type layout struct {
	pack ID
	etag string
}

type block struct {
	layout
	n int64
}

func (b block) fileName() string {
	return fmt.Sprintf("%s.%x.%d", b.pack, wire.Checksum(0, []byte(b.etag)), b.n)
}

// run is adjacent blocks of a pack.
type run struct {
	first block
	count int64
}

// blocks yields the run's blocks. It is an iter.Seq.
func (r run) blocks(yield func(block) bool) {
	for k := r.first; k.n < r.first.n+r.count && yield(k); k.n++ {
	}
}

// runsOf groups sorted blocks into runs of at most maxRun.
func runsOf(wanted []block) iter.Seq[run] {
	return func(yield func(run) bool) {
		for len(wanted) > 0 {
			r := run{wanted[0], 1}
			for r.count < min(int64(len(wanted)), maxRun) && wanted[r.count] == (block{r.first.layout, r.first.n + r.count}) {
				r.count++
			}
			if wanted = wanted[r.count:]; !yield(r) {
				return
			}
		}
	}
}

type getter func(context.Context, ID, objstore.Range) ([]byte, objstore.Info, error)

// blocks reads ranges of packs through memory and disk. It verifies nothing: its caller
// checks hashes.
type blocks struct {
	get    getter
	memory *lru.Cache[block, []byte]
	disk   *diskCache

	// Fetches outlive the call that began them, since others may wait on them.
	ctx       context.Context
	cancel    context.CancelFunc
	running   sync.WaitGroup
	slots     chan struct{}
	hintTasks chan struct{}
	events    objstore.Relay // fetches share one network link, so any fetch's progress counts for every reader
	caching   atomic.Int64   // fetched blocks on their way to the disk

	mu       sync.Mutex       // guards the fields below
	fetches  map[block]*fetch // those in flight, and those in streamed
	inFlight int64            // blocks
	streamed []*fetch         // the oldest first
	passes   *lru.Cache[layout, *pass]
}

func newBlocks(get getter, disk *diskCache, inMemory int64) *blocks {
	b := &blocks{
		get: get, disk: disk, memory: lru.New[block, []byte](inMemory*blockSize, nil),
		slots: make(chan struct{}, maxFetches), hintTasks: make(chan struct{}, maxHintTasks),
		fetches: map[block]*fetch{}, passes: lru.New[layout, *pass](maxPasses, nil),
	}
	b.ctx, b.cancel = context.WithCancel(context.Background())
	return b
}

func (b *blocks) close() {
	b.mu.Lock()
	b.cancel()
	b.mu.Unlock()
	b.running.Wait()
}

func (b *blocks) read(ctx context.Context, at layout, offset int64, dst []byte) error {
	for len(dst) > 0 {
		within := offset % blockSize
		n := min(int64(len(dst)), blockSize-within)
		if err := b.readBlock(ctx, block{at, offset / blockSize}, within, dst[:n]); err != nil {
			return err
		}
		dst, offset = dst[n:], offset+n
	}
	return nil
}

func (b *blocks) readBlock(ctx context.Context, k block, offset int64, dst []byte) error {
	if data, ok := b.memory.Get(k); ok {
		metrics.MemoryCache.Hits.Add(1)
		return copyPart(dst, data, offset)
	}
	f := b.arrived(k)
	switch {
	case f != nil:
		metrics.MemoryCache.Hits.Add(1)
	case b.disk.read(k, offset, dst):
		metrics.MemoryCache.Misses.Add(1)
		metrics.DiskCache.Hits.Add(1)
		b.noteRead(k, len(dst))
		return nil
	case IsNoWait(ctx):
		return ErrWouldWait // counted when the caller comes again
	default:
		defer b.events.To(ctx)()
		if f = b.demand(ctx, k); f == nil {
			return b.readBlock(ctx, k, offset, dst)
		}
		metrics.MemoryCache.Misses.Add(1)
		metrics.DiskCache.Misses.Add(1)
	}
	defer f.release()
	if err := f.await(ctx, f.done); err != nil {
		return err
	}
	if f.streamed {
		b.noteRead(k, len(dst))
	}
	return copyPart(dst, f.block(k), offset)
}

func copyPart(dst, data []byte, offset int64) error {
	if offset+int64(len(dst)) > int64(len(data)) {
		return ErrDamaged
	}
	copy(dst, data[offset:])
	return nil
}

// arrived returns the finished fetch that has k, or nil. The caller must release it.
func (b *blocks) arrived(k block) *fetch {
	b.mu.Lock()
	defer b.mu.Unlock()
	if f := b.fetches[k]; f != nil && f.arrived {
		return f.retain()
	}
	return nil
}

// demand returns the fetch of k, which the caller must release, or nil if k has just got to memory.
// If the previous block is in memory, the reader is probably sequential, so the following blocks
// are fetched too.
func (b *blocks) demand(ctx context.Context, k block) *fetch {
	b.mu.Lock()
	defer b.mu.Unlock()
	if _, ok := b.memory.Get(k); ok {
		return nil
	}
	streamed := b.isStreamed(ctx, k)
	if b.fetches[k] == nil {
		b.start(run{k, 1}, streamed)
	}
	f := b.fetches[k].retain()
	previous := block{k.layout, k.n - 1}
	if _, ok := b.memory.Get(previous); ok || streamed && b.fetches[previous] != nil {
		ahead := run{block{k.layout, k.n + 1}, min(maxRun/2, targetSize/blockSize-k.n-1)}
		b.startAhead(slices.DeleteFunc(slices.Collect(ahead.blocks), b.has), streamed)
	}
	return f
}

func (b *blocks) prefetch(wanted []block) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.startAhead(slices.DeleteFunc(wanted, b.has), false)
}

// startAhead fetches blocks, up to the bound on hints. The caller holds b.mu.
func (b *blocks) startAhead(missing []block, streamed bool) {
	for r := range runsOf(missing) {
		if r.count = min(r.count, maxAheadBlocks-b.inFlight); r.count > 0 {
			b.start(r, streamed)
		}
	}
}

// has reports whether k is on this host or on its way. The caller holds b.mu.
func (b *blocks) has(k block) bool {
	_, ok := b.memory.Get(k)
	return ok || b.fetches[k] != nil || b.disk.has(k)
}

// hasRange reports whether the bytes from a place on are on this host or on their way.
func (b *blocks) hasRange(at place, length uint32) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	for n := at.offset / blockSize; n*blockSize < at.offset+int64(length); n++ {
		if !b.has(block{at.layout, n}) {
			return false
		}
	}
	return true
}

// cache is prefetch that skips nothing, and returns once the disk has every block. No stream
// displaces them then, even if a stream has brought them.
func (b *blocks) cache(ctx context.Context, wanted []block, requests int) error {
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(requests)
	for r := range runsOf(slices.DeleteFunc(wanted, b.disk.claim)) {
		if groupCtx.Err() != nil {
			break
		}
		group.Go(func() error { return b.cacheRun(groupCtx, r) })
	}
	return cmp.Or(group.Wait(), context.Cause(ctx))
}

func (b *blocks) cacheRun(ctx context.Context, r run) error {
	b.mu.Lock()
	// Another caller may have fetched some of them by now, or may be at it.
	wanted := slices.DeleteFunc(slices.Collect(r.blocks), b.disk.claim)
	for r := range runsOf(slices.DeleteFunc(slices.Clone(wanted), func(k block) bool { return b.fetches[k] != nil })) {
		b.start(r, false)
	}
	fetches := make([]*fetch, len(wanted))
	for i, k := range wanted {
		fetches[i] = b.fetches[k].retain()
		defer fetches[i].release()
	}
	b.mu.Unlock()
	for i, f := range fetches {
		if err := f.await(ctx, f.kept); err != nil {
			return err
		}
		if k := wanted[i]; !b.disk.claim(k) { // the fetch has found the disk too busy
			b.disk.add(k, f.block(k), false)
		}
	}
	return nil
}

// keep caches a pack that this process has uploaded.
func (b *blocks) keep(id ID, data []byte) { b.disk.addPack(layout{pack: id}, data, false) }

// forget drops the blocks that a range touches.
func (b *blocks) forget(at layout, offset int64, length int) {
	for n := offset / blockSize; n*blockSize < offset+int64(length); n++ {
		k := block{at, n}
		b.mu.Lock()
		if f := b.fetches[k]; f != nil && f.arrived {
			b.drop(f)
		}
		b.mu.Unlock()
		b.memory.Remove(k)
		b.disk.remove(k)
	}
}
