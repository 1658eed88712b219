package pack

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"wsfs/internal/storage/objstore"
)

// Read puts the plain bytes of a blob in dst, which must be ref.Size long. It
// never returns bytes that do not match the hash: a bad copy is dropped and
// read again, and only then reported as ErrDamaged.
func (p *Packs) Read(ctx context.Context, ref Ref, dst []byte) error {
	if ref.Codec == Plain && ref.Stored == ref.Size {
		return p.read(ctx, ref, dst, dst)
	}
	buf := scratch.Get().(*[]byte)
	defer scratch.Put(buf)
	return p.read(ctx, ref, sized(buf, int(ref.Stored)), dst)
}

// ReadStored is Read for the blob as the pack holds it, which is ref.Stored long.
func (p *Packs) ReadStored(ctx context.Context, ref Ref, stored []byte) error {
	return p.read(ctx, ref, stored, nil)
}

func (p *Packs) read(ctx context.Context, ref Ref, stored, dst []byte) error {
	at, offset := p.locate(ref)
	err := p.blocks.read(ctx, at, offset, stored)
	if err == nil {
		err = decode(ref, stored, dst)
	}
	if !errors.Is(err, ErrDamaged) {
		return err
	}
	if IsNoWait(ctx) {
		return ErrWouldWait
	}
	p.blocks.forget(at, offset, len(stored))
	return p.readAfresh(ctx, ref, stored, dst)
}

// locate says where a blob is expected, as far as this process knows.
func (p *Packs) locate(ref Ref) (layout, int64) {
	if index, ok := p.moved.Get(ref.Pack); ok {
		if now, ok := index.Blobs[ref.Hash]; ok {
			return layout{ref.Pack, index.ETag}, int64(now.Offset)
		}
	}
	return layout{pack: ref.Pack}, int64(ref.Offset)
}

// readAfresh bypasses the caches, and finds the blob through the pack's current index.
func (p *Packs) readAfresh(ctx context.Context, ref Ref, stored, dst []byte) error {
	for {
		index, err := p.Index(ctx, ref.Pack)
		if errors.Is(err, ErrDamaged) && !errors.Is(err, ErrMissing) {
			// The blob may be whole even if the index is not.
			index = &Index{Blobs: map[Hash]Ref{ref.Hash: ref}}
		} else if err != nil {
			return err
		}
		now, ok := index.Blobs[ref.Hash]
		if !ok || now.Stored != ref.Stored {
			return fmt.Errorf("pack %s lacks blob %x: %w", ref.Pack, ref.Hash[:8], ErrDamaged)
		}
		data, info, err := p.get(ctx, ref.Pack, objstore.Range{Offset: int64(now.Offset), Length: int64(now.Stored)})
		if err != nil {
			return err
		}
		if index.ETag != "" && info.ETag != index.ETag {
			continue // compacted between the two requests
		}
		if now.Offset != ref.Offset {
			p.moved.Add(ref.Pack, index, int64(len(index.Blobs)))
		}
		if copy(stored, data) < len(stored) {
			err = ErrDamaged
		} else {
			err = decode(ref, stored, dst)
		}
		if err != nil {
			return fmt.Errorf("blob %x in pack %s: %w", ref.Hash[:8], ref.Pack, err)
		}
		return nil
	}
}

// Prefetch starts to fetch blobs that will be read soon, and does not wait.
// It is a hint: past the bound on read-ahead, it does nothing.
func (p *Packs) Prefetch(refs []Ref) { p.blocks.prefetch(p.blocksOf(refs)) }

// Stream is Prefetch for a long read in order, which goes on past these blobs if more is set. What it
// fetches displaces little else from the caches, unless it is read a second time.
func (p *Packs) Stream(refs []Ref, more bool) { p.blocks.stream(p.blocksOf(refs), more) }

// Ahead runs task in the background, to find the blobs for Stream. What it reads counts as a part of
// the stream, and its context ends at Close. It is a hint too: if several are running, it does nothing.
func (p *Packs) Ahead(task func(context.Context)) { p.blocks.ahead(task) }

// Uncached returns how many bytes Cache would have to fetch for blobs.
func (p *Packs) Uncached(refs []Ref) int64 {
	return blockSize * int64(len(slices.DeleteFunc(p.blocksOf(refs), p.blocks.disk.holds)))
}

// Cache puts blobs into the disk cache, with at most so many requests at a time.
func (p *Packs) Cache(ctx context.Context, refs []Ref, requests int) error {
	requests = max(1, requests)
	wanted := p.blocksOf(refs)
	if err := p.blocks.cache(ctx, slices.Clone(wanted), requests); err != nil {
		return err
	}
	// A compaction keeps the order of blobs. So if any has moved, the last one has, and reading
	// that finds the new places of all.
	last := map[ID]Ref{}
	for _, ref := range refs {
		if !ref.IsZero() && ref.Offset >= last[ref.Pack].Offset {
			last[ref.Pack] = ref
		}
	}
	var buf []byte
	for _, ref := range last {
		if err := p.Read(ctx, ref, sized(&buf, int(ref.Size))); err != nil && !errors.Is(err, ErrDamaged) {
			return err // damage is for the blob's reader to report
		}
	}
	if now := p.blocksOf(refs); !slices.Equal(now, wanted) {
		return p.blocks.cache(ctx, now, requests)
	}
	return nil
}

// blocksOf returns the blocks that have blobs, in the order of their packs.
func (p *Packs) blocksOf(refs []Ref) (wanted []block) {
	for _, ref := range refs {
		if ref.IsZero() {
			continue
		}
		at, offset := p.locate(ref)
		for n := offset / blockSize; n*blockSize < offset+int64(ref.Stored); n++ {
			if b := (block{at, n}); len(wanted) == 0 || wanted[len(wanted)-1] != b {
				wanted = append(wanted, b)
			}
		}
	}
	// Parallel workers fill a pack, so a file's blobs are only roughly in order.
	slices.SortStableFunc(wanted, func(a, b block) int {
		return cmp.Or(cmp.Compare(a.pack.Epoch, b.pack.Epoch), cmp.Compare(a.pack.Seq, b.pack.Seq), cmp.Compare(a.n, b.n))
	})
	return slices.Compact(wanted)
}
