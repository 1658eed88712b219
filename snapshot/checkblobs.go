package snapshot

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"sync"

	"golang.org/x/sync/semaphore"

	"wsfs/internal/base/keylock"
	"wsfs/internal/base/lru"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
)

const (
	maxCheckedBlobs = 500_000 // in the indexes that a check keeps
	maxWholePacks   = 8       // that a check of the data reads at a time

	maxReusedPack    = 512 << 10
	reusedPackMemory = 32 << 20
)

// blobChecker finds out whether the store has blobs. It is safe for concurrent use.
type blobChecker struct {
	packs   *pack.Packs
	data    bool
	indexes *lru.Cache[pack.ID, *pack.Index]
	loading keylock.Locks
	damaged sync.Map // has the ID of each pack that lacks a blob and has not moved
	whole   *semaphore.Weighted
}

func newBlobChecker(packs *pack.Packs, data bool) *blobChecker {
	return &blobChecker{packs: packs, data: data, indexes: lru.New[pack.ID, *pack.Index](maxCheckedBlobs, nil), whole: semaphore.NewWeighted(maxWholePacks)}
}

// intact reports whether a blob is in its pack, or in the one that that is forwarded to.
func (b *blobChecker) intact(ctx context.Context, ref pack.Ref) (bool, error) {
	table := b.packs.Forwarding()
	for _, id := range table.Holders(ref.Pack) {
		index, err := b.index(ctx, id)
		if err != nil {
			return false, err
		}
		if _, ok := index.Blobs[ref.Hash]; ok {
			return true, nil
		}
	}
	if _, known := b.damaged.Load(ref.Pack); known {
		return false, nil
	}
	if moved, err := b.packs.HasMoved(ctx, ref.Pack, table); !moved {
		if err == nil {
			b.damaged.Store(ref.Pack, nil)
		}
		return false, err
	}
	return b.intact(ctx, ref)
}

// index returns the blobs of a pack that are intact.
func (b *blobChecker) index(ctx context.Context, id pack.ID) (*pack.Index, error) {
	if index, ok := b.indexes.Get(id); ok {
		return index, nil
	}
	unlock, err := b.loading.Lock(ctx, id.String())
	if err != nil {
		return nil, err
	}
	defer unlock()
	if index, ok := b.indexes.Get(id); ok {
		return index, nil
	}
	index, err := b.read(ctx, id)
	if errors.Is(err, pack.ErrDamaged) {
		index, err = &pack.Index{}, nil
	}
	if err == nil {
		b.indexes.Add(id, index, int64(len(index.Blobs))+1)
	}
	return index, err
}

func (b *blobChecker) read(ctx context.Context, id pack.ID) (*pack.Index, error) {
	if !b.data {
		return b.packs.Index(ctx, id)
	}
	if err := b.whole.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer b.whole.Release(1)
	return b.packs.Verify(ctx, id)
}

// packReuse is a store that answers two requests for a small pack with one. A check wants both a pack's
// nodes and its index, and the reply to either has the whole pack. A third request goes to the store
// again, so a reader that retries a bad copy gets a new one.
type packReuse struct {
	objstore.Store
	prefix string
	spare  *lru.Cache[string, wholeObject]
}

type wholeObject struct {
	data []byte
	info objstore.Info
}

func newPackReuse(s *volume.Store) packReuse {
	return packReuse{s.Objects(), s.Key(packsFolder + "/"), lru.New[string, wholeObject](reusedPackMemory, nil)}
}

func (s packReuse) Get(ctx context.Context, key string, r objstore.Range) ([]byte, objstore.Info, error) {
	if o, ok := s.spare.Get(key); ok {
		s.spare.Remove(key)
		start, end := r.Bounds(o.info.Size)
		return bytes.Clone(o.data[start:end]), o.info, nil
	}
	data, info, err := s.Store.Get(ctx, key, r)
	if _, isPack := pack.ParseID(strings.TrimPrefix(key, s.prefix)); isPack && err == nil && int64(len(data)) == info.Size && info.Size <= maxReusedPack {
		s.spare.Add(key, wholeObject{bytes.Clone(data), info}, info.Size)
	}
	return data, info, err
}
