package pack

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"wsfs/internal/storage/objstore"
)

// runBuffer takes the reply to a stream's large request. Fresh memory for each would cost as much
// as the transfer.
type runBuffer [maxRun * blockSize]byte

var runBuffers = sync.Pool{New: func() any {
	b := new(runBuffer)
	_ = unix.Madvise(b[:], unix.MADV_HUGEPAGE) // fewer faults, and fewer segments for the disk
	return b
}}

// fetch is the download of a run. Its results are set before done is closed.
type fetch struct {
	run
	streamed bool
	done     chan struct{}
	kept     chan struct{} // closed after done, once the run is on the disk or will not get there

	data  []byte
	whole bool // data is all of the pack
	err   error

	buffer *runBuffer   // has data, or is nil
	users  atomic.Int32 // the last one gives buffer back

	// blocks.mu guards these.
	arrived bool // it has succeeded
	dropped bool // it has left blocks.fetches
}

// retain keeps f.data valid until release. The caller has found f in blocks.fetches, and still
// holds the lock.
func (f *fetch) retain() *fetch {
	f.users.Add(1)
	return f
}

func (f *fetch) release() {
	if f.users.Add(-1) == 0 && f.buffer != nil {
		runBuffers.Put(f.buffer)
	}
}

// await waits for f.done or f.kept, and returns the fetch's error.
func (f *fetch) await(ctx context.Context, stage <-chan struct{}) error {
	select {
	case <-stage:
		return f.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// block returns the bytes of k, which are fewer than blockSize at the end of the pack.
func (f *fetch) block(k block) []byte {
	rest := f.data[min(int64(len(f.data)), (k.n-f.first.n)*blockSize):]
	return rest[:min(len(rest), blockSize)]
}

// start fetches a run with one request. The caller holds b.mu.
func (b *blocks) start(r run, streamed bool) {
	f := &fetch{run: r, streamed: streamed, done: make(chan struct{}), kept: make(chan struct{})}
	f.users.Store(2) // b.fetches, and the goroutine below
	for k := range r.blocks {
		b.fetches[k] = f
	}
	if f.err = b.ctx.Err(); f.err != nil {
		close(f.done)
		close(f.kept)
		return
	}
	b.inFlight += r.count
	if streamed {
		b.streamed = append(b.streamed, f)
		b.trimStreamed()
	}
	b.running.Go(func() {
		defer f.release()
		defer close(f.kept)
		b.download(f)
		b.publish(f)
		if f.err == nil && b.toDisk(f) && streamed {
			b.dropLater(f)
		}
	})
}

func (b *blocks) download(f *fetch) {
	b.slots <- struct{}{}
	defer func() { <-b.slots }()
	const wellFilled = len(runBuffer{}) / 4 * 3
	wanted := objstore.Range{Offset: f.first.n * blockSize, Length: f.count * blockSize}
	if f.streamed && wanted.Length >= int64(wellFilled) {
		f.buffer = runBuffers.Get().(*runBuffer)
		wanted.Into = f.buffer[:]
	}
	var info objstore.Info
	f.data, info, f.err = b.get(b.events.From(b.ctx), f.first.pack, wanted)
	f.whole = f.first.n == 0 && int64(len(f.data)) == info.Size
	if f.buffer != nil && len(f.data) < wellFilled {
		f.data = bytes.Clone(f.data)
		runBuffers.Put(f.buffer)
		f.buffer = nil
	}
}

// publish hands a download's result to those who wait for it, and to later readers.
func (b *blocks) publish(f *fetch) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.inFlight -= f.count
	f.arrived = f.err == nil
	if f.arrived && f.streamed {
		b.passOf(f.first.layout).fetched(len(f.data))
		b.trimStreamed()
	} else {
		b.drop(f)
	}
	if f.arrived && !f.streamed {
		for k := range f.blocks {
			b.memory.Add(k, f.block(k), int64(max(len(f.block(k)), minBlockCost)))
		}
	}
	close(f.done)
}

// toDisk caches a download. If the disk cannot keep up, it reports false instead of queueing.
func (b *blocks) toDisk(f *fetch) bool {
	defer b.caching.Add(-f.count)
	if b.caching.Add(f.count) > maxAheadBlocks {
		return false
	}
	if f.whole {
		b.disk.addPack(f.first.layout, f.data, f.streamed)
	} else {
		b.disk.add(f.first, f.data, f.streamed)
	}
	return true
}

// drop hides a finished fetch from later readers. The caller holds b.mu.
func (b *blocks) drop(f *fetch) {
	if f.dropped {
		return
	}
	f.dropped = true
	for k := range f.blocks {
		if b.fetches[k] == f {
			delete(b.fetches, k)
		}
	}
	b.streamed = slices.DeleteFunc(b.streamed, func(other *fetch) bool { return other == f })
	f.release()
}
