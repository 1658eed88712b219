package vfs

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"hash"

	"wsfs/internal/base/zeros"
	"wsfs/internal/storage/pack"
)

// Digest identifies the bytes of a regular file, however they are stored. It is made of
// the hashes of chunks, so a tree gives it without reading any data.
type Digest [16]byte

// Digest returns the Digest of a regular file in a tree that does not change.
func (f *FS) Digest(ctx context.Context, n Inode) (Digest, error) {
	d := NewDigester()
	d.size = n.Size
	err := f.EachHash(ctx, n, func(index uint64, hash pack.Hash) { d.chunk(index*chunkSize, hash) })
	return d.Sum(), err
}

// EachHash calls fn for the chunks of a regular file that are not all zeros, in a tree that does not
// change. It reads no data that is committed.
func (f *FS) EachHash(ctx context.Context, n Inode, fn func(index uint64, hash pack.Hash)) error {
	for chunks := (storedChunks{f: f, ino: n.Ino, last: n.chunks == 0}); ; {
		c, err := chunks.next(ctx)
		if err != nil || c == (hashedChunk{}) {
			return err
		}
		fn(c.offset/chunkSize, c.hash)
	}
}

// Digester computes the Digest of bytes that are in no tree.
type Digester struct {
	hash hash.Hash
	size uint64
}

// NewDigester returns the Digester of an empty file.
func NewDigester() *Digester { return &Digester{hash: sha256.New()} }

// Add takes the next bytes. All but the last must be whole chunks.
func (d *Digester) Add(data []byte) {
	for len(data) > 0 {
		n := min(len(data), chunkSize)
		if plain := zeros.Trim(data[:n]); len(plain) > 0 {
			d.chunk(d.size, pack.Sum(plain))
		}
		d.size, data = d.size+uint64(n), data[n:]
	}
}

func (d *Digester) chunk(offset uint64, sum pack.Hash) {
	d.hash.Write(binary.BigEndian.AppendUint64(sum[:], offset))
}

// Sum returns the Digest. The Digester cannot be used afterwards.
func (d *Digester) Sum() Digest {
	d.hash.Write(binary.BigEndian.AppendUint64(nil, d.size))
	return Digest(d.hash.Sum(nil))
}

// sameContent compares two files of one size by their hashes, from the chunk at an offset on.
func sameContent(ctx context.Context, a *FS, inoA uint64, b *FS, inoB uint64, from uint64) (bool, error) {
	x, y := storedChunks{f: a, ino: inoA, offset: from}, storedChunks{f: b, ino: inoB, offset: from}
	for {
		p, err := x.next(ctx)
		if err != nil {
			return false, err
		}
		q, err := y.next(ctx)
		if err != nil || p != q {
			return false, err
		}
		if p == (hashedChunk{}) {
			return true, nil
		}
	}
}

// hashedChunk stands for the bytes of a chunk, uncommitted writes included.
type hashedChunk struct {
	offset uint64
	hash   pack.Hash
}

// storedChunks yields the chunks of a file that are not all zeros, then the zero hashedChunk.
type storedChunks struct {
	f      *FS
	ino    uint64
	offset uint64
	page   []Extent
	last   bool // there is no page after this one
}

func (s *storedChunks) next(ctx context.Context) (c hashedChunk, err error) {
	for c.hash == (pack.Hash{}) {
		if len(s.page) == 0 && !s.last {
			s.page, err = s.f.Extents(ctx, s.ino, s.offset, pageSize)
			s.last = len(s.page) < pageSize
		}
		if err != nil || len(s.page) == 0 {
			return hashedChunk{}, err
		}
		e := s.page[0]
		s.page, s.offset, c.offset = s.page[1:], e.Offset+1, e.Offset
		if e.Clean() {
			c.hash = e.Stored.Hash()
			continue
		}
		plain := make([]byte, chunkSize)
		if err := e.Read(ctx, s.f.Store(), plain); err != nil {
			return hashedChunk{}, err
		}
		if plain = zeros.Trim(plain); len(plain) > 0 {
			c.hash = pack.Sum(plain)
		}
	}
	return c, nil
}
