package volume

import (
	"bytes"
	"context"
	"math/bits"

	"wsfs/internal/base/zeros"
	"wsfs/internal/storage/pack"
)

// storeChunk stores a chunk's bytes as one blob, unless old has them already or they are all zeros.
func storeChunk(out *pack.Writer, plain []byte, old Stored) (Stored, error) {
	plain = zeros.Trim(plain)
	if len(plain) == 0 {
		return Stored{}, nil
	}
	hash := pack.Sum(plain)
	if hash == old.Hash() {
		return old, nil
	}
	ref, err := out.Add(hash, plain)
	return Stored{base: ref}, err
}

// storePages is storeChunk that stores only the pages which differ from old's base, if that pays.
// It reads old under ctx. If that fails it stores the whole chunk, which needs nothing of old.
func storePages(ctx context.Context, s blobReader, out *pack.Writer, plain []byte, old Stored) (Stored, error) {
	plain = zeros.Trim(plain)
	if len(plain) == 0 || old.base.Stored < minBase {
		return storeChunk(out, plain, old)
	}
	hash := pack.Sum(plain)
	if hash == old.Hash() {
		return old, nil
	} else if hash == old.base.Hash {
		return Stored{base: old.base}, nil
	}
	buf := chunkBuffers.Get().(*[ChunkSize]byte)
	defer chunkBuffers.Put(buf)
	v, pays := comparePages(ctx, s, plain, old, buf)
	if !pays {
		ref, err := out.Add(hash, plain)
		return Stored{base: ref}, err
	}
	v.size, v.hash = uint32(len(plain)), hash
	pages := buf[:bits.OnesCount32(v.pageMap)*PageSize]
	clear(pages)
	for left := v.pageMap; left != 0; left &= left - 1 {
		n := bits.TrailingZeros32(left)
		copy(pages[v.placeOf(n):], pageAt(plain, n*PageSize))
	}
	var err error
	if pages = zeros.Trim(pages); len(pages) > 0 {
		v.pages, err = out.Add(pack.Sum(pages), pages)
	}
	return v, err
}

// comparePages finds the pages of plain that differ from old's base, and reports whether it pays
// to store those alone. It does not if they outnumber the pages that the base still supplies.
//
// Nor does it in the end if many have stopped changing, since each new blob of pages repeats them.
// The chunk is stored whole once those repeats have cost as much as that will.
func comparePages(ctx context.Context, s blobReader, plain []byte, old Stored, buf *[ChunkSize]byte) (v Stored, pays bool) {
	base := buf[:old.base.Size]
	if s.readPadded(ctx, old.base, 0, base) != nil {
		return v, false
	}
	if !old.Paged() && bytes.HasPrefix(plain, base) {
		return v, false // it is being filled for the first time, and may never change again
	}
	supplied := 0
	for n := range chunkPages {
		if page := pageAt(plain, n*PageSize); !bytes.Equal(page, pageAt(base, n*PageSize)) {
			v.pageMap |= 1 << n
		} else if len(page) > 0 {
			supplied++
		}
	}
	pages := buf[:old.pages.Size]
	if bits.OnesCount32(v.pageMap) > supplied || s.readPadded(ctx, old.pages, 0, pages) != nil {
		return v, false
	}
	resent := int(old.resent)
	for left := v.pageMap & old.pageMap; left != 0; left &= left - 1 {
		n := bits.TrailingZeros32(left)
		if page := pageAt(plain, n*PageSize); len(page) > 0 && bytes.Equal(page, pageAt(pages, old.placeOf(n))) {
			resent++
		}
	}
	v.base, v.resent = old.base, uint8(resent)
	return v, resent < supplied
}

// pageAt returns the page at an offset of b, without its trailing zeros.
func pageAt(b []byte, offset int) []byte {
	return zeros.Trim(b[min(len(b), offset):min(len(b), offset+PageSize)])
}
