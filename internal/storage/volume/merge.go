package volume

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/pack"
)

var chunkBuffers = sync.Pool{New: func() any { return new([ChunkSize]byte) }}

// merge returns base with the frozen layer l applied. New blobs go to out. Only
// a layer with patches needs a detector.
func (s *Store) merge(ctx context.Context, out *pack.Writer, base Root, l *layer, detector *lossDetector) (Root, error) {
	type patched struct {
		cell   *cell
		change int
	}
	changes := make([]btree.Change, 0, l.cells.Len())
	var chunks []patched
	l.cells.Scan(func(key string, c *cell) bool {
		if len(c.patches) > 0 {
			chunks = append(chunks, patched{c, len(changes)})
		}
		changes = append(changes, btree.Change{Key: key, Value: c.value, Delete: c.kind == cellDeleted})
		return true
	})

	// Taking chunks in key order keeps a file, and its neighbours, together.
	var next atomic.Int64
	group, groupCtx := errgroup.WithContext(ctx)
	for range min(runtime.NumCPU(), len(chunks)) {
		group.Go(func() error {
			for i := next.Add(1) - 1; i < int64(len(chunks)); i = next.Add(1) - 1 {
				if err := s.mergeChunk(groupCtx, out, base.Ref, chunks[i].cell, &changes[chunks[i].change], detector); err != nil {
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
	return Root{ref, l.usage}, err
}

// mergeChunk stores a patched chunk, and makes change point to it.
func (s *Store) mergeChunk(ctx context.Context, out *pack.Writer, base pack.Ref, c *cell, change *btree.Change, detector *lossDetector) (err error) {
	value := c.value
	if c.kind == cellInherit {
		if value, _, err = btree.Get(ctx, s.nodes, base, change.Key); err != nil {
			return err
		}
	}
	old, err := pack.DecodeRef(value)
	if err != nil {
		return err
	}
	chunk := Chunk{Ref: old, end: max(int32(old.Size), c.patches[len(c.patches)-1].end), patches: c.patches}
	buf := chunkBuffers.Get().(*[ChunkSize]byte)
	defer chunkBuffers.Put(buf)
	if chunk.end > ChunkSize {
		return pack.ErrDamaged
	}
	err = detector.read(ctx, chunk, buf[:chunk.end])
	if errors.Is(err, pack.ErrDamaged) {
		// The write is given up, since the chunk can neither be completed with made-up
		// bytes nor block all other changes for ever. A random hash keeps the chunk
		// unreadable. So its old bytes never pass for current ones, even if the pack
		// comes back.
		old.Hash = pack.Sum([]byte(NewToken().String()))
		change.Value = old.Encode()
		detector.giveUp(change.Key, err)
		return nil
	} else if err != nil {
		return err
	}
	if chunk.covered() {
		old = pack.Ref{} // do not reuse it: it was not read, and may be damaged
	}
	ref, err := storeChunk(out, buf[:chunk.end], old)
	change.Value = ref.Encode()
	return err
}
