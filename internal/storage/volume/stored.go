package volume

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"

	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/wire"
)

const (
	// PageSize is the grain at which changes to a chunk are stored.
	PageSize   = 4 << 10
	chunkPages = ChunkSize / PageSize

	// minBase is the least stored size of a base that is worth keeping. A smaller one costs less
	// to upload again than a second blob costs to name and to fetch.
	minBase = 512
)

// Stored is the value of a chunk's key. A plain chunk is one blob. A paged chunk, which needs
// format 2, has a second blob with every page that differs from the first. So no read needs more
// than two. The zero Stored is a chunk of zeros.
type Stored struct {
	base pack.Ref

	// All below is zero in a plain chunk.
	pageMap uint32   // bit N is set if page N comes from pages
	pages   pack.Ref // those pages in order, without trailing zeros
	resent  uint8    // how many pages were uploaded again unchanged, since base was
	size    uint32
	hash    pack.Hash
}

// Paged reports whether the chunk has pages over its base.
func (v Stored) Paged() bool { return v.pageMap != 0 }

// IsZero reports whether the chunk is all zeros.
func (v Stored) IsZero() bool { return v.base.IsZero() }

// Plain returns the one blob that has the chunk, or else the zero Ref.
func (v Stored) Plain() pack.Ref {
	if v.Paged() {
		return pack.Ref{}
	}
	return v.base
}

// Hash names the chunk's bytes without their trailing zeros, however they are stored. It is
// zero for a chunk of zeros.
func (v Stored) Hash() pack.Hash {
	if v.Paged() {
		return v.hash
	}
	return v.base.Hash
}

// length returns the offset from which the chunk is zeros.
func (v Stored) length() int32 {
	if v.Paged() {
		return int32(v.size)
	}
	return int32(v.base.Size)
}

// Blobs yields the blobs that the chunk needs. It is an iter.Seq.
func (v Stored) Blobs(yield func(pack.Ref) bool) {
	if !v.base.IsZero() && yield(v.base) && !v.pages.IsZero() {
		yield(v.pages)
	}
}

// Needs reports whether the chunk has a blob in any of these packs.
func (v Stored) Needs(packs map[pack.ID]bool) bool {
	for ref := range v.Blobs {
		if packs[ref.Pack] {
			return true
		}
	}
	return false
}

func (v Stored) encode() string {
	if !v.Paged() {
		return v.base.Encode()
	}
	b := binary.BigEndian.AppendUint32([]byte(v.base.Encode()), v.pageMap)
	b = binary.BigEndian.AppendUint32(append(b, v.resent), v.size)
	return string(append(b, v.hash[:]...)) + v.pages.Encode()
}

var errBadChunk = fmt.Errorf("the value of a chunk: %w", wire.ErrMalformed)

// DecodeStored reads the value of a chunk's key.
func DecodeStored(value string) (v Stored, err error) {
	in := wire.NewReader(value)
	v.base, err = pack.DecodeRef(in.Take(uint64(min(in.Len(), pack.RefSize))))
	if err != nil || v.base.Size > ChunkSize {
		return Stored{}, errBadChunk
	}
	if in.Len() == 0 {
		return v, nil
	}
	v.pageMap, v.resent, v.size = uint32(in.Fixed(4)), uint8(in.Fixed(1)), uint32(in.Fixed(4))
	copy(v.hash[:], in.Take(uint64(len(v.hash))))
	v.pages, err = pack.DecodeRef(in.Rest())
	if err != nil || in.Err() != nil || v.pageMap == 0 || v.size == 0 || v.size > ChunkSize || v.hash == (pack.Hash{}) ||
		int(v.pages.Size) > bits.OnesCount32(v.pageMap)*PageSize {
		return Stored{}, errBadChunk
	}
	return v, nil
}

// read fills dst from an offset of the chunk. It reads only the blobs that the range lies in.
func (v Stored) read(ctx context.Context, s blobReader, offset int, dst []byte) error {
	end := offset + len(dst)
	wanted := uint32(uint64(1)<<((end+PageSize-1)/PageSize) - uint64(1)<<(offset/PageSize))
	if wanted&^v.pageMap != 0 {
		if err := s.readPadded(ctx, v.base, offset, dst); err != nil {
			return err
		}
	}
	for left := wanted & v.pageMap; left != 0; left &= left - 1 {
		n := bits.TrailingZeros32(left)
		from, to := max(offset, n*PageSize), min(end, (n+1)*PageSize)
		if err := s.readPadded(ctx, v.pages, v.placeOf(n)+from%PageSize, dst[from-offset:to-offset]); err != nil {
			return err
		}
	}
	return nil
}

// placeOf returns the offset of page n in v.pages.
func (v Stored) placeOf(n int) int { return bits.OnesCount32(v.pageMap&(1<<n-1)) * PageSize }

// damagedBlob is a pack.ErrDamaged that says which of a chunk's blobs has failed.
type damagedBlob struct {
	error
	ref pack.Ref
}

func (e damagedBlob) Unwrap() error { return e.error }

// blobReader is a Store, or a blobMemo in front of one.
type blobReader interface {
	readPadded(ctx context.Context, ref pack.Ref, offset int, dst []byte) error
}

// readPadded is readPart for a blob that zeros follow.
func (s *Store) readPadded(ctx context.Context, ref pack.Ref, offset int, dst []byte) error {
	n := min(len(dst), max(0, int(ref.Size)-offset))
	clear(dst[n:])
	if n == 0 {
		return nil
	}
	err := s.readPart(ctx, ref, offset, dst[:n])
	if errors.Is(err, pack.ErrDamaged) {
		s.NoteDamage(ref.Pack)
		return damagedBlob{err, ref}
	}
	return err
}

// readPart reads part of a blob. It caches a blob that is not read whole, since a read of
// the rest is likely to follow.
func (s *Store) readPart(ctx context.Context, ref pack.Ref, offset int, dst []byte) error {
	plain, ok := s.chunks.Get(ref.Hash)
	if !ok {
		if len(dst) == int(ref.Size) {
			return s.packs.Read(ctx, ref, dst)
		}
		plain = make([]byte, ref.Size)
		if err := s.packs.Read(ctx, ref, plain); err != nil {
			return err
		}
		s.chunks.Add(ref.Hash, plain, int64(len(plain)))
	}
	if offset+len(dst) > len(plain) {
		return pack.ErrDamaged
	}
	copy(dst, plain[offset:])
	return nil
}
