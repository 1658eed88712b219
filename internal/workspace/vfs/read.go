package vfs

import (
	"cmp"
	"context"
	"errors"
	"os"
	"runtime"
	"slices"
	"syscall"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
)

// Reads start a prefetch at certain offsets of a file, called milestones. These are
// firstAhead apart near the start and aheadStep apart later, so that the requests get
// large. The further into the file a read is, the more it prefetches, up to maxAhead.
// What it prefetches past streamStart counts as a stream: see pack.Packs.Stream.
const (
	firstAhead  = 2 << 20
	aheadStep   = 8 << 20
	maxAhead    = 32 << 20
	streamStart = 8 << 20
)

func passesMilestone(from, to uint64) bool {
	step := uint64(aheadStep)
	if from < aheadStep {
		step = firstAhead
	}
	return from == 0 || from/step != to/step
}

// piece is the part of a byte range that lies in one chunk.
type piece struct {
	index          uint64
	offset, length int
}

// pieces calls fn for the pieces of [from, to), in order.
func pieces(from, to uint64, fn func(piece)) {
	for from < to {
		p := piece{index: from / chunkSize, offset: int(from % chunkSize)}
		p.length = int(min(to-from, uint64(chunkSize-p.offset)))
		fn(p)
		from += uint64(p.length)
	}
}

// Read reads from a regular file. It returns fewer bytes than asked for only at
// the end of the file.
func (f *FS) Read(ctx context.Context, ino, offset uint64, dst []byte) (int, error) {
	return f.read(ctx, ino, offset, dst, true)
}

// ReadScattered is Read for a file that is not read in order. It does not prefetch the rest of the file.
func (f *FS) ReadScattered(ctx context.Context, ino, offset uint64, dst []byte) (int, error) {
	return f.read(ctx, ino, offset, dst, false)
}

func (f *FS) read(ctx context.Context, ino, offset uint64, dst []byte, ahead bool) (int, error) {
	f, ino = f.holding(ino)
	for {
		var size uint64
		done := 0
		parts := make([]readPart, 0, 2)
		err := f.view(ctx, func(t *txn) error {
			n, err := t.file(ino)
			if err != nil || offset >= n.Size {
				return err
			}
			size, parts, done = n.Size, parts[:0], 0
			pieces(offset, min(size, offset+uint64(len(dst))), func(p piece) {
				parts = append(parts, readPart{t.Chunk(chunkKey(ino, p.index), p.offset, p.length), dst[done:][:p.length]})
				done += p.length
			})
			return nil
		})
		if err == nil && ahead && size > firstAhead/2 && passesMilestone(offset, offset+uint64(len(dst))) {
			f.prefetch(ino, size, offset, min(firstAhead+3*offset, maxAhead))
		}
		if err == nil {
			err = readParts(ctx, f.Store(), parts)
		}
		if err == nil {
			if ahead && offset == 0 {
				f.fetchNeighbours(ino)
			}
			return done, nil
		}
		// A commit took the bytes from the journal to the store meanwhile.
		if !errors.Is(err, os.ErrClosed) || f.writer == nil {
			return 0, err
		}
		if f.writer.Closed() {
			return 0, volume.ErrClosed
		}
	}
}

// readPart is a range of a chunk, and the place for its bytes.
type readPart struct {
	chunk volume.Chunk
	dst   []byte
}

// readParts shares a large read among the cores, since most of it is decompressing and hashing.
func readParts(ctx context.Context, s *volume.Store, parts []readPart) error {
	const minShare = 2
	shares := min(runtime.NumCPU(), len(parts)/minShare)
	if shares <= 1 || pack.IsNoWait(ctx) {
		return readInOrder(ctx, s, parts)
	}
	var group errgroup.Group
	for ; shares > 1; shares-- {
		share := slices.Clone(parts[:len(parts)/shares]) // or else a small read's parts would be on the heap too
		parts = parts[len(share):]
		group.Go(func() error { return readInOrder(ctx, s, share) })
	}
	err := readInOrder(ctx, s, parts)
	return cmp.Or(group.Wait(), err)
}

func readInOrder(ctx context.Context, s *volume.Store, parts []readPart) error {
	for _, p := range parts {
		if err := p.chunk.Read(ctx, s, p.dst); err != nil {
			return err
		}
	}
	return nil
}

// prefetch starts to fetch a range of a file of that size, and does not wait.
func (f *FS) prefetch(ino, size, from, length uint64) {
	to := min(size, from+length)
	split := min(max(from, streamStart), to)
	packs := f.Store().Packs()
	if from < split {
		refs, _ := f.Blobs(pack.NoWait, ino, Range{from, split - from}) // a prefetch may be incomplete
		packs.Prefetch(refs)
	}
	stream := func(ctx context.Context) error {
		refs, err := f.Blobs(ctx, ino, Range{split, to - split})
		packs.Stream(refs, to < size)
		return err
	}
	// The read itself must not wait for a part of the tree that only the stream needs.
	if split < to && errors.Is(stream(pack.NoWait), pack.ErrWouldWait) {
		packs.Ahead(func(ctx context.Context) { _ = stream(ctx) })
	}
}

// Blobs returns the stored blobs that reading a range of a file needs.
func (f *FS) Blobs(ctx context.Context, ino uint64, r Range) (refs []pack.Ref, err error) {
	err = f.view(ctx, func(t *txn) error {
		refs = refs[:0]
		t.Scan(chunkKey(ino, r.Offset/chunkSize), chunkKey(ino, (r.End()+chunkSize-1)/chunkSize), func(_, value string) bool {
			chunk, err := volume.DecodeStored(value)
			if err != nil {
				t.Fail(err)
			}
			refs = slices.AppendSeq(refs, chunk.Blobs)
			return err == nil
		})
		return nil
	})
	return refs, err
}

// Seek is lseek with SEEK_HOLE if hole is set, and else with SEEK_DATA.
func (f *FS) Seek(ctx context.Context, ino, offset uint64, hole bool) (found uint64, err error) {
	f, ino = f.holding(ino)
	err = f.view(ctx, func(t *txn) error {
		n, err := t.file(ino)
		if err != nil {
			return err
		}
		if offset >= n.Size {
			return syscall.ENXIO
		}
		if !n.HasHoles() {
			found = offset
			if hole {
				found = n.Size
			}
			return nil
		}
		index, data := offset/chunkSize, false
		t.Scan(chunkKey(ino, index), endOf(ino, kindChunk), func(key, _ string) bool {
			next, _ := splitNumber(key)
			if !hole {
				index, data = next, true
			} else if next == index {
				index++
				return true
			}
			return false
		})
		if !hole && !data {
			return syscall.ENXIO
		}
		found = min(max(offset, index*chunkSize), n.Size)
		return nil
	})
	return found, err
}

// Extent is a chunk of a file that is not a hole.
type Extent struct {
	Offset uint64
	volume.Chunk
}

// Extents returns up to limit extents that start at or after offset. Each
// reads as volume.ChunkSize bytes, with zeros past the end of the file.
func (f *FS) Extents(ctx context.Context, ino, offset uint64, limit int) (page []Extent, err error) {
	err = f.view(ctx, func(t *txn) error {
		page = page[:0]
		t.Scan(chunkKey(ino, (offset+chunkSize-1)/chunkSize), endOf(ino, kindChunk), func(key, _ string) bool {
			index, _ := splitNumber(key)
			page = append(page, Extent{index * chunkSize, t.Chunk(key, 0, chunkSize)})
			return len(page) < limit
		})
		return nil
	})
	return page, err
}

// EachExtent calls fn for the extents of a file in a tree that does not change.
func (f *FS) EachExtent(ctx context.Context, ino uint64, fn func(Extent) error) error {
	for offset := uint64(0); ; {
		page, err := f.Extents(ctx, ino, offset, pageSize)
		for i := 0; err == nil && i < len(page); i++ {
			err = fn(page[i])
		}
		if err != nil || len(page) < pageSize {
			return err
		}
		offset = page[len(page)-1].Offset + 1
	}
}

// ReadExtents is EachExtent for a caller who reads all of the file. It prefetches ahead of fn.
func (f *FS) ReadExtents(ctx context.Context, n Inode, fn func(Extent) error) error {
	milestone := uint64(0)
	return f.EachExtent(ctx, n.Ino, func(e Extent) error {
		if e.Offset >= milestone && n.Size > firstAhead/2 {
			f.prefetch(n.Ino, n.Size, e.Offset, maxAhead)
			milestone = e.Offset + aheadStep
		}
		return fn(e)
	})
}
