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
	if !IsNoWait(ctx) {
		p.learn(ctx, ref)
	}
	table, at := p.Forwarding(), p.locate(ref)
	err := p.blocks.read(ctx, at.layout, at.offset, stored)
	if err == nil {
		err = decode(ref, stored, dst)
	}
	if !errors.Is(err, ErrDamaged) {
		return err
	}
	if IsNoWait(ctx) {
		return ErrWouldWait
	}
	p.blocks.forget(at.layout, at.offset, len(stored))

	var moved bool
	var tableErr error
	if errors.Is(err, ErrMissing) {
		moved, tableErr = p.HasMoved(ctx, ref.Pack, table)
	}
	if !moved && tableErr == nil {
		if err = p.readAfresh(ctx, table.Holders(ref.Pack), ref, stored, dst); !errors.Is(err, ErrDamaged) {
			return err
		}
		moved, tableErr = p.HasMoved(ctx, ref.Pack, table) // it may have done so just now
	}
	if moved {
		return p.read(ctx, ref, stored, dst)
	}
	return cmp.Or(tableErr, err)
}

// readAfresh bypasses the caches. If no holder has the blob intact, it returns the first one's error.
func (p *Packs) readAfresh(ctx context.Context, holders []ID, ref Ref, stored, dst []byte) (first error) {
	for _, id := range holders {
		err := p.readByIndex(ctx, id, ref, stored, dst)
		if !errors.Is(err, ErrDamaged) {
			return err
		}
		first = cmp.Or(first, err)
	}
	return first
}

// readByIndex finds a blob through the current index of a pack.
func (p *Packs) readByIndex(ctx context.Context, id ID, ref Ref, stored, dst []byte) error {
	for {
		index, err := p.Index(ctx, id)
		if errors.Is(err, ErrDamaged) && !errors.Is(err, ErrMissing) && id == ref.Pack {
			// The blob may be whole even if the index is not.
			index = &Index{Blobs: map[Hash]Ref{ref.Hash: ref}}
		} else if err != nil {
			return err
		}
		now, ok := index.Blobs[ref.Hash]
		if !ok || now.Stored != ref.Stored {
			return fmt.Errorf("pack %s lacks blob %x: %w", id, ref.Hash[:8], ErrDamaged)
		}
		data, info, err := p.get(ctx, id, objstore.Range{Offset: int64(now.Offset), Length: int64(now.Stored)})
		if err != nil {
			return err
		}
		if index.ETag != "" && info.ETag != index.ETag {
			continue // compacted between the two requests
		}
		if id != ref.Pack || now.Offset != ref.Offset {
			p.remember(id, index)
		}
		if copy(stored, data) < len(stored) {
			err = ErrDamaged
		} else {
			err = decode(ref, stored, dst)
		}
		if err != nil {
			return fmt.Errorf("blob %x in pack %s: %w", ref.Hash[:8], id, err)
		}
		return nil
	}
}

// Prefetch starts to fetch blobs that will be read soon, and does not wait.
// It is a hint: past the bound on read-ahead, it does nothing.
func (p *Packs) Prefetch(refs []Ref) { p.hint(refs, p.blocks.prefetch) }

// Stream is Prefetch for a long read in order, which goes on past these blobs if more is set. What it
// fetches displaces little else from the caches, unless it is read a second time.
func (p *Packs) Stream(refs []Ref, more bool) {
	p.hint(refs, func(wanted []block) { p.blocks.stream(wanted, more) })
}

// hint calls fetch with the blocks of blobs. For those whose place has yet to be learned, it does so
// in the background.
func (p *Packs) hint(refs []Ref, fetch func([]block)) {
	if slices.ContainsFunc(refs, p.needsIndex) {
		// The task must not learn anything while the blobs are divided, or one request would become two.
		all := slices.Clone(refs)
		refs = slices.DeleteFunc(slices.Clone(refs), p.needsIndex)
		p.Background(func(ctx context.Context) {
			p.learn(ctx, all...)
			fetch(p.blocksOf(all))
		})
	}
	fetch(p.blocksOf(refs))
}

// Background starts a task that reads ahead, and whose context ends at Close. If several are
// running, it reports false instead.
func (p *Packs) Background(task func(context.Context)) bool { return p.blocks.background(task) }

// Ahead is Background for a task that finds the blobs for Stream. What it reads counts as a part of
// the stream.
func (p *Packs) Ahead(task func(context.Context)) {
	p.Background(func(ctx context.Context) { task(context.WithValue(ctx, streamKey{}, true)) })
}

// Uncached returns how many bytes Cache would have to fetch for blobs.
func (p *Packs) Uncached(refs []Ref) int64 {
	return blockSize * int64(len(slices.DeleteFunc(p.blocksOf(refs), p.blocks.disk.holds)))
}

// Cache puts blobs into the disk cache, with at most so many requests at a time.
func (p *Packs) Cache(ctx context.Context, refs []Ref, requests int) error {
	requests = max(1, requests)
	p.learn(ctx, refs...)
	wanted := p.blocksOf(refs)
	err := p.blocks.cache(ctx, slices.Clone(wanted), requests)
	if errors.Is(err, ErrMissing) {
		if _, err := p.LoadForwarding(ctx); err != nil {
			return err
		}
		if p.learn(ctx, refs...); !slices.Equal(p.blocksOf(refs), wanted) {
			return p.Cache(ctx, refs, requests)
		}
	}
	if err != nil {
		return err
	}
	// A compaction keeps the order of blobs. So if any has moved, the last one has, and reading
	// that finds the new places of all.
	last, offsets := map[ID]Ref{}, map[ID]int64{}
	for _, ref := range refs {
		if at := p.locate(ref); !ref.IsZero() && at.offset >= offsets[at.pack] {
			last[at.pack], offsets[at.pack] = ref, at.offset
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
		at := p.locate(ref)
		for n := at.offset / blockSize; n*blockSize < at.offset+int64(ref.Stored); n++ {
			if b := (block{at.layout, n}); len(wanted) == 0 || wanted[len(wanted)-1] != b {
				wanted = append(wanted, b)
			}
		}
	}
	// Parallel workers fill a pack, so a file's blobs are only roughly in order.
	slices.SortStableFunc(wanted, func(a, b block) int {
		return cmp.Or(a.pack.Compare(b.pack), cmp.Compare(a.n, b.n))
	})
	return slices.Compact(wanted)
}
