package pack

import (
	"cmp"
	"context"
	"fmt"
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

	memoryBlocks   = 112 // fetched blocks kept in memory
	maxRun         = 17  // adjacent blocks that one request fetches
	maxAheadBlocks = 72  // blocks in flight, past which hints are ignored
	maxFetches     = 32  // requests in flight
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

// fetch is the download of one block. Its results are set before done is closed.
type fetch struct {
	done chan struct{}
	kept chan struct{} // closed after done, once the block is on the disk or will not get there
	data []byte
	err  error
}

type getter func(context.Context, ID, objstore.Range) ([]byte, objstore.Info, error)

// blocks reads ranges of packs through memory and disk. It verifies nothing: its caller
// checks hashes.
type blocks struct {
	get    getter
	memory *lru.Cache[block, []byte]
	disk   *diskCache

	// Fetches outlive the call that began them, since others may wait on them.
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
	slots   chan struct{}
	events  objstore.Relay // fetches share one network link, so any fetch's progress counts for every reader
	caching atomic.Int64   // fetched blocks on their way to the disk

	mu       sync.Mutex
	inFlight map[block]*fetch
}

func newBlocks(get getter, disk *diskCache) *blocks {
	b := &blocks{
		get: get, disk: disk, memory: lru.New[block, []byte](memoryBlocks*blockSize, nil),
		slots: make(chan struct{}, maxFetches), inFlight: map[block]*fetch{},
	}
	b.ctx, b.cancel = context.WithCancel(b.events.From(context.Background()))
	return b
}

func (b *blocks) close() {
	b.mu.Lock()
	b.cancel()
	b.mu.Unlock()
	b.running.Wait()
	b.disk.close()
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
	data, ok := b.memory.Get(k)
	if ok {
		metrics.MemoryCache.Hits.Add(1)
	} else {
		if b.disk.read(k, offset, dst) {
			metrics.MemoryCache.Misses.Add(1)
			metrics.DiskCache.Hits.Add(1)
			return nil
		}
		if IsNoWait(ctx) {
			return ErrWouldWait // counted when the caller comes again
		}
		metrics.MemoryCache.Misses.Add(1)
		metrics.DiskCache.Misses.Add(1)
		defer b.events.To(ctx)()
		f := b.demand(k)
		select {
		case <-f.done:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if f.err != nil {
			return f.err
		}
		data = f.data
	}
	if offset+int64(len(dst)) > int64(len(data)) {
		return ErrDamaged
	}
	copy(dst, data[offset:])
	return nil
}

// demand returns the fetch of k. If the previous block is in memory, the reader is
// probably sequential, so the following blocks are fetched too.
func (b *blocks) demand(k block) *fetch {
	b.mu.Lock()
	if b.inFlight[k] == nil {
		b.start([]block{k})
	}
	f := b.inFlight[k]
	b.mu.Unlock()
	if _, ok := b.memory.Get(block{k.layout, k.n - 1}); ok {
		var ahead []block
		for n := k.n + 1; n <= k.n+maxRun/2 && n < targetSize/blockSize; n++ {
			ahead = append(ahead, block{k.layout, n})
		}
		b.prefetch(ahead)
	}
	return f
}

func (b *blocks) prefetch(wanted []block) {
	b.mu.Lock()
	defer b.mu.Unlock()
	var run []block
	for _, k := range wanted {
		if len(b.inFlight)+len(run) >= maxAheadBlocks {
			break
		}
		if n := len(run); n == maxRun || n > 0 && k != (block{run[0].layout, run[n-1].n + 1}) {
			b.start(run)
			run = nil
		}
		if _, ok := b.memory.Get(k); !ok && b.inFlight[k] == nil && !b.disk.has(k) {
			run = append(run, k)
		}
	}
	if len(run) > 0 {
		b.start(run)
	}
}

// cache is prefetch that skips nothing, and returns once the disk has every block.
func (b *blocks) cache(ctx context.Context, wanted []block, requests int) error {
	wanted = slices.DeleteFunc(wanted, b.disk.has)
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(requests)
	for len(wanted) > 0 && groupCtx.Err() == nil {
		n := 1
		for n < min(len(wanted), maxRun) && wanted[n] == (block{wanted[0].layout, wanted[n-1].n + 1}) {
			n++
		}
		run := wanted[:n]
		wanted = wanted[n:]
		group.Go(func() error { return b.cacheRun(groupCtx, run) })
	}
	return cmp.Or(group.Wait(), context.Cause(ctx))
}

func (b *blocks) cacheRun(ctx context.Context, run []block) error {
	b.mu.Lock()
	// Another caller may have fetched some of them by now, or may be at it.
	run = slices.DeleteFunc(run, b.disk.has)
	fetches := make([]*fetch, len(run))
	for from := 0; from < len(run); {
		to := from
		for to < len(run) && b.inFlight[run[to]] == nil && run[to].n-run[from].n == int64(to-from) {
			to++
		}
		if to > from {
			b.start(run[from:to])
		}
		for to = max(to, from+1); from < to; from++ {
			fetches[from] = b.inFlight[run[from]]
		}
	}
	b.mu.Unlock()
	for i, f := range fetches {
		select {
		case <-f.kept:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if f.err != nil {
			return f.err
		}
		if len(f.data) > 0 && !b.disk.has(run[i]) { // the fetch has found the disk too busy
			b.disk.add(run[i], f.data)
		}
	}
	return nil
}

// start fetches adjacent blocks with one request. The caller holds b.mu.
func (b *blocks) start(run []block) {
	fetches, kept := make([]*fetch, len(run)), make(chan struct{})
	for i, k := range run {
		fetches[i] = &fetch{done: make(chan struct{}), kept: kept}
		b.inFlight[k] = fetches[i]
	}
	if b.ctx.Err() != nil {
		for _, f := range fetches {
			f.err = b.ctx.Err()
			close(f.done)
		}
		close(kept)
		return
	}
	b.running.Go(func() {
		defer close(kept)
		b.slots <- struct{}{}
		defer func() { <-b.slots }()
		data, _, err := b.get(b.ctx, run[0].pack, objstore.Range{Offset: run[0].n * blockSize, Length: int64(len(run)) * blockSize})
		b.mu.Lock()
		for i, f := range fetches {
			n := min(len(data), blockSize)
			f.data, f.err, data = data[:n], err, data[n:]
			if err == nil {
				b.memory.Add(run[i], f.data, blockSize)
			}
			delete(b.inFlight, run[i])
			close(f.done)
		}
		b.mu.Unlock()
		if err != nil {
			return
		}
		// If the disk cannot keep up, skip caching these blocks instead of queueing them.
		defer b.caching.Add(-int64(len(run)))
		if b.caching.Add(int64(len(run))) > maxAheadBlocks {
			return
		}
		for i, f := range fetches {
			if len(f.data) > 0 {
				b.disk.add(run[i], f.data)
			}
		}
	})
}

// keep caches a pack that this process has uploaded.
func (b *blocks) keep(id ID, data []byte) {
	for n := int64(0); len(data) > 0; n++ {
		size := min(len(data), blockSize)
		b.disk.add(block{layout{pack: id}, n}, data[:size])
		data = data[size:]
	}
}

// forget drops the blocks that a range touches.
func (b *blocks) forget(at layout, offset int64, length int) {
	for n := offset / blockSize; n*blockSize < offset+int64(length); n++ {
		b.memory.Remove(block{at, n})
		b.disk.remove(block{at, n})
	}
}
