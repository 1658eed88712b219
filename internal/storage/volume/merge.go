package volume

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/pack"
)

// maxMergeReads bounds the chunks whose stored bytes a merge waits for at a time.
const maxMergeReads = 8

var chunkBuffers = sync.Pool{New: func() any { return new([ChunkSize]byte) }}

// merge returns base with the frozen layer l applied. New blobs go to out. Only
// a layer with patches needs a detector.
func (s *Store) merge(ctx context.Context, out *pack.Writer, base Root, l *layer, detector *lossDetector, pageable Pageable) (Root, error) {
	type patched struct {
		cell   *cell
		change int
	}
	changes := make([]btree.Change, 0, l.cells.Len())
	var chunks []patched
	partial := 0 // chunks that probably need their stored bytes
	l.cells.Scan(func(key string, c *cell) bool {
		if len(c.patches) > 0 {
			chunks = append(chunks, patched{c, len(changes)})
			if c.patches[0].start > 0 {
				partial++
			}
		}
		changes = append(changes, btree.Change{Key: key, Value: c.value, Delete: c.kind == cellDeleted})
		return true
	})

	m := &merger{store: s, out: out, detector: detector, pageable: pageable, damaged: sync.OnceValue(s.DamagedPacks)}
	m.before, m.after = &s.AtRoot(base).overlay, &overlay{store: s, base: base, active: l}

	// Taking chunks in key order keeps a file, and its neighbours, together.
	var next atomic.Int64
	group, groupCtx := errgroup.WithContext(ctx)
	for range min(max(runtime.NumCPU(), min(partial/2, maxMergeReads)), len(chunks)) {
		group.Go(func() error {
			for i := next.Add(1) - 1; i < int64(len(chunks)); i = next.Add(1) - 1 {
				if err := m.mergeChunk(groupCtx, chunks[i].cell, &changes[chunks[i].change]); err != nil {
					next.Store(int64(len(chunks)))
					return err
				}
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return Root{}, err
	}
	ref, err := s.nodes.Apply(ctx, out, base.Ref, changes)
	return Root{Ref: ref, Usage: l.usage, Paged: base.Paged || l.paged || m.paged.Load()}, err
}

// Pageable reports whether changes to the chunk at key are worth storing by the page. A commit
// asks it of the states before and after the changes, and both must agree.
type Pageable func(tx *Tx, key string) bool

// merger stores the patched chunks of one layer. It is safe for concurrent use.
type merger struct {
	store         *Store
	out           *pack.Writer
	before, after *overlay
	detector      *lossDetector
	pageable      Pageable // or nil
	damaged       func() map[pack.ID]bool
	paged         atomic.Bool // it has made a paged chunk
}

// mergeChunk stores a patched chunk, and makes change point to it.
func (m *merger) mergeChunk(ctx context.Context, c *cell, change *btree.Change) (err error) {
	value := c.value
	if c.kind == cellInherit {
		if value, _, err = btree.Get(ctx, m.store.nodes, m.before.base.Ref, change.Key); err != nil {
			return err
		}
	}
	old, err := DecodeStored(value)
	if err != nil {
		return err
	}
	chunk := Chunk{Stored: old, end: max(old.length(), c.patches[len(c.patches)-1].end), patches: c.patches}
	buf := chunkBuffers.Get().(*[ChunkSize]byte)
	defer chunkBuffers.Put(buf)
	plain := buf[:chunk.end]
	blobs := &blobMemo{store: m.store}
	defer blobs.release()
	err = m.detector.read(ctx, blobs, chunk, plain)
	if failed, ok := errors.AsType[damagedBlob](err); ok {
		// The write is given up, since the chunk can neither be completed with made-up
		// bytes nor block all other changes for ever.
		change.Value = unreadable(chunk, failed.ref).encode()
		m.detector.giveUp(change.Key, err)
		return nil
	} else if err != nil {
		return err
	}
	// What was not read may be damaged, and so may what a cache has supplied.
	if chunk.covered() || old.Needs(m.damaged()) {
		old = Stored{}
	}
	var now Stored
	if !old.IsZero() && m.mayPage(ctx, m.before, change.Key) && m.mayPage(ctx, m.after, change.Key) {
		now, err = storePages(ctx, blobs, m.out, plain, old)
	} else {
		now, err = storeChunk(m.out, plain, old)
	}
	if now.Paged() {
		m.paged.Store(true)
	}
	change.Value = now.encode()
	return err
}

// blobMemo reads each blob of one chunk only once, although a merge first completes the chunk with
// them and then compares it with them.
type blobMemo struct {
	store *Store
	refs  []pack.Ref
	plain []*[ChunkSize]byte // for each of refs
}

func (m *blobMemo) readPadded(ctx context.Context, ref pack.Ref, offset int, dst []byte) error {
	if offset >= int(ref.Size) {
		clear(dst)
		return nil
	}
	i := slices.Index(m.refs, ref)
	if i < 0 {
		buf := chunkBuffers.Get().(*[ChunkSize]byte)
		if err := m.store.readPadded(ctx, ref, 0, buf[:ref.Size]); err != nil {
			chunkBuffers.Put(buf)
			return err
		}
		i, m.refs, m.plain = len(m.refs), append(m.refs, ref), append(m.plain, buf)
	}
	clear(dst[copy(dst, m.plain[i][offset:ref.Size]):])
	return nil
}

func (m *blobMemo) release() {
	for _, buf := range m.plain {
		chunkBuffers.Put(buf)
	}
}

func (m *merger) mayPage(ctx context.Context, state *overlay, key string) (may bool) {
	return m.pageable != nil && state.View(ctx, func(tx *Tx) error { // failing only costs an upload
		may = m.pageable(tx, key)
		return nil
	}) == nil && may
}

// unreadable returns the value for a chunk whose patches are lost, because its blob failed cannot
// be read. That blob stands for all of the chunk's data, under a random hash. So old bytes never
// pass for current ones, even if the pack comes back.
func unreadable(chunk Chunk, failed pack.Ref) Stored {
	failed.Hash, failed.Size = pack.Sum([]byte(NewToken().String())), uint32(chunk.Stored.length())
	for _, p := range chunk.patches {
		if p.src != nil {
			failed.Size = max(failed.Size, uint32(p.end))
		}
	}
	return Stored{base: failed}
}
