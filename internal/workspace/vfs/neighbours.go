package vfs

import (
	"context"
	"slices"
	"sync"

	"wsfs/internal/storage/pack"
)

// Files that were made together have neighbouring inode numbers, and tend to be read together. Once
// many commits have scattered their data, each would cost a request. So a reader who opens several
// files of a region of numbers gets the rest fetched side by side, and that of the next regions.
const (
	regionInodes = 256
	sweepFiles   = 4 // read in one region, before anything is fetched
	regionsAhead = 3 // for a reader who has come through the region before; otherwise one
	keptRegions  = 32

	// Bounds on what is looked at and fetched for a region.
	maxRegionKeys  = 8192
	maxRegionBytes = 4 << 20
	maxFileChunks  = 4
)

// sweeps remembers the regions in which files were last read.
type sweeps struct {
	mu      sync.Mutex
	regions [keptRegions]region // each at its number modulo keptRegions
}

type region struct {
	number  uint64
	lastIno uint64
	files   int
	fetched bool
}

// at returns a region, in place of any other that had its slot. The caller holds s.mu.
func (s *sweeps) at(number uint64) *region {
	r := &s.regions[number%keptRegions]
	if r.number != number {
		*r = region{number: number}
	}
	return r
}

// fetchNeighbours notes that the start of a file has been read, and may start to fetch its
// neighbours. It does not wait.
func (f *FS) fetchNeighbours(ino uint64) {
	s, packs, number := f.sweeps, f.Store().Packs(), ino/regionInodes
	if s == nil || !packs.Cold() {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.at(number)
	if r.lastIno != ino {
		r.lastIno, r.files = ino, r.files+1
	}
	if r.files < sweepFiles {
		return
	}
	last := number + 1
	if number > 0 && s.at(number-1).files >= sweepFiles {
		last = number + regionsAhead
	}
	for n := number; n <= last; n++ {
		if r := s.at(n); !r.fetched {
			r.fetched = packs.Background(func(ctx context.Context) { packs.FetchScattered(ctx, f.regionBlobs(ctx, n)) })
		}
	}
}

// regionBlobs returns the first blobs of the files in a region, or some of them.
func (f *FS) regionBlobs(ctx context.Context, number uint64) (refs []pack.Ref) {
	_ = f.view(ctx, func(t *txn) error {
		refs = refs[:0]
		keys, bytes := 0, 0
		t.Scan(inodeKey(number*regionInodes), inodeKey((number+1)*regionInodes), func(key, value string) bool {
			if _, chunk, err := ChunkOf(key, value); err == nil && !chunk.IsZero() {
				if index, _ := splitNumber(key); index < maxFileChunks {
					refs = slices.AppendSeq(refs, chunk.Blobs)
					for ref := range chunk.Blobs {
						bytes += int(ref.Stored)
					}
				}
			}
			keys++
			return keys < maxRegionKeys && bytes < maxRegionBytes
		})
		return nil
	})
	return refs
}
