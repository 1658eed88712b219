package pack

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"wsfs/internal/base/keylock"
	"wsfs/internal/base/lru"
	"wsfs/internal/storage/objstore"
)

// ErrMissing is the ErrDamaged of a pack that the store says it does not have.
var ErrMissing = fmt.Errorf("missing: %w", ErrDamaged)

// Packs is the set of packs under one key prefix, with the local caches in
// front of it. It is safe for concurrent use.
type Packs struct {
	objects  objstore.Store
	prefix   string
	blocks   *blocks
	indexes  *lru.Cache[ID, *Index] // of gathered packs, and of those found to be compacted
	indexing keylock.Locks          // by pack, held while its index is fetched
	known    *knownForwarding
	fetched  atomic.Int64 // when blocks last were, in nanoseconds since 1970
}

// Open returns the packs under prefix. Parts of them are cached in cacheDir,
// up to cacheBytes; processes may share that directory.
func Open(objects objstore.Store, prefix, cacheDir string, cacheBytes int64) *Packs {
	const indexedBlobs = 100_000
	p := &Packs{objects: objects, prefix: prefix, indexes: lru.New[ID, *Index](indexedBlobs, nil), known: &knownForwarding{}}
	p.known.newest.Store(&Forwarding{})
	p.blocks = newBlocks(p.getBlocks, newDiskCache(cacheDir, cacheBytes), memoryBlocks)
	return p
}

// Close ends all read-ahead and closes the cache's files.
func (p *Packs) Close() {
	p.blocks.close()
	p.blocks.disk.close()
}

// ForScan returns the same packs and disk cache, with a small cache in memory of their own. The
// caller must call done instead of Close.
func (p *Packs) ForScan() (scan *Packs, done func()) {
	scan = &Packs{objects: p.objects, prefix: p.prefix, indexes: p.indexes, known: p.known}
	scan.blocks = newBlocks(scan.getBlocks, p.blocks.disk, scanBlocks)
	return scan, scan.blocks.close
}

// ShedCache empties the disk cache, to make room for what cannot be fetched again.
func (p *Packs) ShedCache() { p.blocks.disk.shed() }

func (p *Packs) key(id ID) string { return p.prefix + id.String() }

func (p *Packs) get(ctx context.Context, id ID, r objstore.Range) ([]byte, objstore.Info, error) {
	data, info, err := p.objects.Get(ctx, p.key(id), r)
	if errors.Is(err, objstore.ErrNotFound) {
		err = fmt.Errorf("pack %s is %w", id, ErrMissing)
	}
	return data, info, err
}

// Listed is a pack as a listing shows it.
type Listed struct {
	ID       ID
	Size     int64
	Modified time.Time
}

// List returns every pack.
func (p *Packs) List(ctx context.Context) ([]Listed, error) {
	infos, err := p.objects.List(ctx, p.prefix)
	if err != nil {
		return nil, err
	}
	var packs []Listed
	for _, info := range infos {
		if id, ok := ParseID(strings.TrimPrefix(info.Key, p.prefix)); ok {
			packs = append(packs, Listed{id, info.Size, info.Modified})
		}
	}
	return packs, nil
}

// Delete removes a pack.
func (p *Packs) Delete(ctx context.Context, id ID) error {
	return p.objects.Delete(ctx, p.key(id))
}

// Compact replaces a pack, in one conditional PUT, by one that holds only the
// blobs that keep accepts. It returns the bytes freed.
func (p *Packs) Compact(ctx context.Context, id ID, keep func(Hash) bool) (int64, error) {
	index, old, err := p.readTail(ctx, id, objstore.Range{})
	if err != nil {
		return 0, err
	}
	blobs, err := intactBlobs(index, old, keep)
	if err != nil {
		return 0, err
	}
	data := assemble(blobs)
	if _, err := p.objects.Put(ctx, p.key(id), data, objstore.Condition{ETag: index.ETag}); err != nil {
		return 0, err
	}
	return int64(len(old) - len(data)), nil
}

// Blob is a blob as a pack holds it.
type Blob struct {
	Ref
	stored []byte
}

// Blobs reads a whole pack from the store, and returns the blobs that keep accepts. It fails with
// ErrDamaged if one of them does not match its hash.
func (p *Packs) Blobs(ctx context.Context, id ID, keep func(Hash) bool) ([]Blob, error) {
	index, data, err := p.readTail(ctx, id, objstore.Range{})
	if err != nil {
		return nil, err
	}
	return intactBlobs(index, data, keep)
}

// Put stores blobs as a new pack, in their order, and returns its size.
func (p *Packs) Put(ctx context.Context, id ID, blobs []Blob) (int64, error) {
	data := assemble(blobs)
	if _, err := p.objects.Put(ctx, p.key(id), data, objstore.Condition{}); err != nil {
		return 0, fmt.Errorf("upload pack %s: %w", id, err)
	}
	return int64(len(data)), nil
}

// intactBlobs copies blobs out of a pack's bytes.
func intactBlobs(index *Index, data []byte, keep func(Hash) bool) (blobs []Blob, _ error) {
	for _, ref := range index.inOrder() {
		if !keep(ref.Hash) {
			continue
		}
		// Bytes that were damaged on their way here must not replace good ones.
		stored := data[ref.Offset:][:ref.Stored]
		if err := decode(ref, stored, nil); err != nil {
			return nil, fmt.Errorf("pack %s: %w", ref.Pack, err)
		}
		blobs = append(blobs, Blob{ref, bytes.Clone(stored)})
	}
	return blobs, nil
}

func assemble(blobs []Blob) []byte {
	size := int64(footerSize)
	for _, b := range blobs {
		size += b.Footprint()
	}
	data, refs := make([]byte, 0, size), make([]Ref, len(blobs))
	for i, b := range blobs {
		b.Offset = uint32(len(data))
		data, refs[i] = append(data, b.stored...), b.Ref
	}
	return appendIndex(data, refs)
}

// Verify reads a whole pack from the store, past every cache, and returns its
// index without the blobs that do not match their hash.
func (p *Packs) Verify(ctx context.Context, id ID) (*Index, error) {
	index, data, err := p.readTail(ctx, id, objstore.Range{})
	if err != nil {
		return nil, err
	}
	maps.DeleteFunc(index.Blobs, func(_ Hash, ref Ref) bool {
		return decode(ref, data[ref.Offset:][:ref.Stored], nil) != nil
	})
	return index, nil
}

func (x *Index) inOrder() []Ref {
	return slices.SortedFunc(maps.Values(x.Blobs), func(a, b Ref) int { return int(a.Offset) - int(b.Offset) })
}
