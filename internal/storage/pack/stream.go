package pack

import (
	"context"
	"slices"
	"time"
)

// A stream is a long read in order, whose data may never be wanted again. Its blocks stay out of
// the memory cache, and wait for their reader in blocks.streamed. On the disk they are the first to
// go, until they are read a second time.

const (
	// streamBytes bounds the memory of all streams, requests in flight included.
	streamBytes = 7 * maxRun * blockSize
	// streamLinger is how long a stream's blocks stay in memory once the disk has them.
	streamLinger = 5 * time.Second
	// maxPasses bounds the packs that are known to have a stream in them.
	maxPasses = 512
	// maxHintTasks bounds the calls of Packs.Background that run at once.
	maxHintTasks = 8
)

// pass is what streams have done in one pack.
type pass struct {
	hinted uint32 // bit N is set if a stream has wanted block N
	unread int64  // what may be read before the bytes that streams have fetched count as read twice
}

func (p *pass) fetched(bytes int) {
	const repeated = blockSize / 2 // a call that had to wait reads its first blobs again
	p.unread = max(p.unread, repeated) + int64(bytes)
}

// passOf returns the pass of a pack, which may be new. The caller holds b.mu.
func (b *blocks) passOf(at layout) *pass {
	p, ok := b.passes.Get(at)
	if !ok {
		p = new(pass)
		b.passes.Add(at, p, 1)
	}
	return p
}

type streamKey struct{}

// isStreamed reports whether a read of k under ctx is a part of a stream. The caller holds b.mu.
func (b *blocks) isStreamed(ctx context.Context, k block) bool {
	p, ok := b.passes.Get(k.layout)
	return ok && p.hinted&(1<<k.n) != 0 || ctx.Value(streamKey{}) != nil
}

// noteRead protects a block on the disk, unless this read is the first pass of a stream.
func (b *blocks) noteRead(k block, bytes int) {
	b.mu.Lock()
	p, first := b.passes.Get(k.layout)
	if first {
		p.unread -= int64(bytes)
		first = p.unread >= 0
	}
	b.mu.Unlock()
	if !first {
		b.disk.protect(k)
	}
}

// stream is prefetch for a stream, which goes on past the wanted blocks if more is set. It fetches
// a pack whole, with one request and into one file, if the stream wants half of it. It expects the
// same of the next few packs, into which the wanted blocks only begin to reach.
func (b *blocks) stream(wanted []block, more bool) {
	const nextFew = 3
	b.mu.Lock()
	defer b.mu.Unlock()
	var expected ID // the last of those packs
	for len(wanted) > 0 {
		at, n := wanted[0].layout, 0
		for p := b.passOf(at); n < len(wanted) && wanted[n].layout == at; n++ {
			p.hinted |= 1 << wanted[n].n
		}
		missing := slices.DeleteFunc(wanted[:n], b.has)
		wanted = wanted[n:]
		dense := n >= maxRun/2
		if dense && more {
			expected = ID{at.pack.Epoch, at.pack.Seq + nextFew}
		}
		likely := dense || at.pack.Epoch == expected.Epoch && at.pack.Seq <= expected.Seq
		if !likely || len(missing) < n-n/8 {
			b.startAhead(missing, true)
		} else if b.inFlight+maxRun <= maxAheadBlocks {
			b.start(run{block{at, 0}, maxRun}, true)
		}
	}
}

// background starts task, unless too many are running.
func (b *blocks) background(task func(context.Context)) (started bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ctx.Err() != nil {
		return false
	}
	select {
	case b.hintTasks <- struct{}{}:
		b.running.Go(func() {
			task(b.ctx)
			<-b.hintTasks
		})
		return true
	default:
		return false
	}
}

// trimStreamed drops the oldest fetches of streams until they are within their bound. The caller
// holds b.mu.
func (b *blocks) trimStreamed() {
	var total int64
	for i := len(b.streamed) - 1; i >= 0; i-- {
		f := b.streamed[i]
		if f.arrived && f.buffer == nil {
			total += int64(len(f.data))
		} else {
			total += f.count * blockSize
		}
		if total > streamBytes && f.arrived {
			b.drop(f)
		}
	}
}

// dropLater frees a stream's fetch that no later one pushes out. The timer holds only the name of
// the fetch, and not its memory.
func (b *blocks) dropLater(f *fetch) {
	done := f.done
	time.AfterFunc(streamLinger, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		if i := slices.IndexFunc(b.streamed, func(f *fetch) bool { return f.done == done }); i >= 0 {
			b.drop(b.streamed[i])
		}
	})
}
