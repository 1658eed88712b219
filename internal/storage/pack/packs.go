package pack

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"wsfs/internal/base/lru"
	"wsfs/internal/storage/objstore"
)

// ErrMissing is the ErrDamaged of a pack that the store says it does not have.
var ErrMissing = fmt.Errorf("missing: %w", ErrDamaged)

// Packs is the set of packs under one key prefix, with the local caches in
// front of it. It is safe for concurrent use.
type Packs struct {
	objects objstore.Store
	prefix  string
	blocks  *blocks
	moved   *lru.Cache[ID, *Index] // of packs found to be compacted
}

// Open returns the packs under prefix. Parts of them are cached in cacheDir,
// up to cacheBytes; processes may share that directory.
func Open(objects objstore.Store, prefix, cacheDir string, cacheBytes int64) *Packs {
	const movedBlobs = 100_000
	p := &Packs{objects: objects, prefix: prefix, moved: lru.New[ID, *Index](movedBlobs, nil)}
	p.blocks = newBlocks(p.get, newDiskCache(cacheDir, cacheBytes))
	return p
}

// Close ends all read-ahead and closes the cache's files.
func (p *Packs) Close() { p.blocks.close() }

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
	var data []byte
	var kept []Ref
	for _, ref := range index.inOrder() {
		if !keep(ref.Hash) {
			continue
		}
		// Bytes that were damaged on their way here must not replace good ones.
		stored := old[ref.Offset:][:ref.Stored]
		if err := decode(ref, stored, nil); err != nil {
			return 0, fmt.Errorf("pack %s: %w", id, err)
		}
		ref.Offset = uint32(len(data))
		data, kept = append(data, stored...), append(kept, ref)
	}
	data = appendIndex(data, kept)
	if _, err := p.objects.Put(ctx, p.key(id), data, objstore.Condition{ETag: index.ETag}); err != nil {
		return 0, err
	}
	return int64(len(old) - len(data)), nil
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
