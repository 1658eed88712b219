package snapshot

import (
	"encoding/binary"
	"math"
	"slices"

	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
)

// liveSet has a pack's live blobs, by the start of their hash. A collision is harmless:
// it only keeps a dead blob.
type liveSet struct {
	blobs map[uint64]liveBlob
	// offsets, in order, takes the place of blobs once the set is settled.
	offsets []uint32
	bytes   int64
	// first says when the marking first came to the pack, and owner in the trees of which workspace.
	// A pack that only logs and pins use has no owner.
	first uint32
	owner *volume.Head
	// format1 is set if a program of format 1 may read the pack.
	format1 bool
}

type liveBlob struct {
	rank   uint32 // its place in reading order
	offset uint32 // as references give it
	bytes  uint32
}

func shortHash(h pack.Hash) uint64 { return binary.BigEndian.Uint64(h[:]) }

func (s *liveSet) add(short uint64, b liveBlob) {
	if s.isSettled() {
		if at, known := slices.BinarySearch(s.offsets, b.offset); !known {
			s.offsets, s.bytes = slices.Insert(s.offsets, at, b.offset), s.bytes+int64(b.bytes)
		}
	} else if _, known := s.blobs[short]; !known {
		s.blobs[short], s.bytes = b, s.bytes+int64(b.bytes)
	}
}

// settle is for a pack with so much in use that it will stay as it is. The set then only counts
// its bytes, in a tenth of the memory, and takes every blob for live.
func (s *liveSet) settle() {
	for _, b := range s.blobs {
		s.offsets = append(s.offsets, b.offset)
	}
	slices.Sort(s.offsets)
	s.blobs = nil
}

func (s *liveSet) isSettled() bool { return len(s.offsets) > 0 }

func (s *liveSet) len() int { return len(s.blobs) + len(s.offsets) }

func (s *liveSet) memory() int64 { return int64(len(s.blobs)*blobMemory + len(s.offsets)*offsetMemory) }

func (s *liveSet) has(h pack.Hash) bool {
	_, live := s.blobs[shortHash(h)]
	return live || s.isSettled()
}

// rankOf puts garbage last.
func (s *liveSet) rankOf(h pack.Hash) uint32 {
	if b, live := s.blobs[shortHash(h)]; live {
		return b.rank
	}
	return math.MaxUint32
}

// isWithin reports whether every live blob is one of these.
func (s *liveSet) isWithin(shortHashes map[uint64]bool) bool {
	for short := range s.blobs {
		if !shortHashes[short] {
			return false
		}
	}
	return !s.isSettled()
}

// isAmong is isWithin for blobs.
func (s *liveSet) isAmong(blobs []pack.Blob) bool {
	shortHashes := make(map[uint64]bool, len(blobs))
	for _, b := range blobs {
		shortHashes[shortHash(b.Hash)] = true
	}
	return s.isWithin(shortHashes)
}
