package pack

import (
	"context"
	"fmt"
	"sync"
	"time"

	"wsfs/internal/storage/objstore"
)

const (
	targetSize = 8 << 20 // a pack is closed once it is this large
	maxUploads = 6       // packs of one Writer in flight
	// maxRemembered bounds the blobs that a Writer knows it has stored.
	maxRemembered = 1 << 16
)

// Caching says which of its packs a Writer puts into the disk cache.
type Caching int

// The kinds of Caching.
const (
	CacheAll Caching = iota
	// CacheUnlessFast leaves out a long stream to a store that is about as fast as a disk. Caching
	// that would slow the upload by more than it could save a reader.
	CacheUnlessFast
	CacheNothing
)

// A stream is long after longStream bytes, and fast at fastStore bytes a second.
const (
	longStream = 48 << 20
	fastStore  = 50 << 20
)

var packBuffers = sync.Pool{New: func() any { return new([]byte) }}

// Writer gathers blobs into packs and uploads them while more arrive. It is
// safe for concurrent use. Once an upload has failed, every later call fails.
type Writer struct {
	// Caching may be set before the first Add.
	Caching Caching

	packs  *Packs
	ctx    context.Context
	cancel context.CancelCauseFunc
	nextID func() ID
	stored func()
	slots  chan struct{}
	began  time.Time

	mu      sync.Mutex
	id      ID
	buf     *[]byte // the open pack, or nil
	refs    []Ref
	written map[Hash]Ref
	sent    int64 // bytes of the packs that have had a slot
}

// NewWriter returns a Writer that names its packs by calling nextID, and calls
// stored after each upload. The caller must Close it.
func (p *Packs) NewWriter(ctx context.Context, nextID func() ID, stored func()) *Writer {
	w := &Writer{packs: p, nextID: nextID, stored: stored, slots: make(chan struct{}, maxUploads), began: time.Now(), written: map[Hash]Ref{}}
	w.ctx, w.cancel = context.WithCancelCause(ctx)
	return w
}

// Add stores a blob, whose Sum is hash. The Ref can be read, and may be
// published, only after Flush. Add keeps no reference to plain.
func (w *Writer) Add(hash Hash, plain []byte) (Ref, error) {
	if len(plain) == 0 || len(plain) > MaxBlob {
		return Ref{}, fmt.Errorf("a blob must have 1 to %d bytes, not %d", MaxBlob, len(plain))
	}
	w.mu.Lock()
	ref, ok := w.written[hash]
	w.mu.Unlock()
	if ok {
		return ref, nil
	}
	buf := scratch.Get().(*[]byte)
	defer scratch.Put(buf)
	stored, codec := encode(plain, buf)

	w.mu.Lock()
	defer w.mu.Unlock()
	if ref, ok := w.written[hash]; ok {
		return ref, nil
	}
	if w.buf == nil {
		w.id, w.buf = w.nextID(), packBuffers.Get().(*[]byte)
		*w.buf = (*w.buf)[:0]
	}
	ref = Ref{Pack: w.id, Offset: uint32(len(*w.buf)), Stored: uint32(len(stored)), Size: uint32(len(plain)), Codec: codec, Hash: hash}
	if len(*w.buf)+len(stored) > max(cap(*w.buf), targetSize/32) {
		// It is not a small commit, so grow once instead of many times.
		*w.buf = append(make([]byte, 0, targetSize+targetSize/16), *w.buf...)
	}
	*w.buf = append(*w.buf, stored...)
	w.refs = append(w.refs, ref)
	w.written[hash] = ref
	if len(*w.buf)+len(w.refs)*entrySize >= targetSize {
		w.upload()
	}
	return ref, context.Cause(w.ctx)
}

// upload closes the open pack, and PUTs it in a goroutine that Flush and Close wait for. It
// waits for a free slot while holding w.mu, which slows producers to the speed of the store.
func (w *Writer) upload() {
	id, buf, blobBytes := w.id, w.buf, len(*w.buf)
	*buf = appendIndex(*buf, w.refs)
	w.buf, w.refs = nil, w.refs[:0]
	if len(w.written) > maxRemembered {
		clear(w.written)
	}
	w.slots <- struct{}{}
	w.sent += int64(len(*buf))
	cache := w.shouldCache()
	go func() {
		defer func() { <-w.slots }()
		if _, err := w.packs.objects.Put(w.ctx, w.packs.key(id), *buf, objstore.Condition{}); err != nil {
			w.cancel(fmt.Errorf("upload pack %s: %w", id, err))
			return
		}
		w.stored()
		if cache {
			w.packs.blocks.keep(id, (*buf)[:blobBytes])
		}
		packBuffers.Put(buf)
	}()
}

// shouldCache applies w.Caching to the pack that has just got a slot. The caller holds w.mu.
func (w *Writer) shouldCache() bool {
	if w.Caching != CacheUnlessFast {
		return w.Caching == CacheAll
	}
	arrived := w.sent - maxUploads*targetSize // at least
	return w.sent < longStream || float64(arrived) < fastStore*time.Since(w.began).Seconds()
}

// Send starts to upload the open pack, unless that is too small to be worth a
// request of its own. The store then works while the caller makes the last blobs.
func (w *Writer) Send() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.buf != nil && len(*w.buf) >= targetSize/8 {
		w.upload()
	}
}

// Flush returns once every blob added so far is in the store.
func (w *Writer) Flush() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.buf != nil {
		w.upload()
	}
	w.wait()
	return context.Cause(w.ctx)
}

// Close abandons what was not flushed, and waits for uploads to end.
func (w *Writer) Close() {
	w.cancel(nil)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.wait()
}

func (w *Writer) wait() {
	for range maxUploads {
		w.slots <- struct{}{}
	}
	for range maxUploads {
		<-w.slots
	}
}
