package volume

import (
	"context"
	"fmt"
)

// ChunkSize is the length of the pieces that files are cut into. A stored chunk
// omits its trailing zeros.
const ChunkSize = 128 << 10

// Chunk is a range of a chunk as one transaction saw it. It stays readable
// after the transaction, until a commit trims the journal: then Read fails with
// os.ErrClosed, and the caller asks for the Chunk again.
type Chunk struct {
	Stored     Stored // the bytes beneath the patches
	start, end int32
	patches    []patch
}

// Clean reports whether the range is just as Stored has it.
func (c Chunk) Clean() bool { return len(c.patches) == 0 }

// CanShare reports whether c.Stored may be put under another key instead of copying the
// range. It may not if a pack of it is unpublished, because a journal can outlive such a
// pack.
func (tx *Tx) CanShare(c Chunk) bool {
	first := tx.o.unpublished
	for ref := range c.Stored.Blobs {
		if ref.Pack.Epoch == first.Epoch && ref.Pack.Seq >= first.Seq {
			return false
		}
	}
	return c.Clean()
}

// Prefix returns the first length bytes of the range.
func (c Chunk) Prefix(length int) Chunk {
	prefix := Chunk{Stored: c.Stored, start: c.start, end: c.start + int32(length)}
	prefix.layOver(&cell{patches: c.patches})
	return prefix
}

// Chunk returns length bytes from offset of the chunk at key. One that does not
// exist reads as zeros.
func (tx *Tx) Chunk(key string, offset, length int) Chunk {
	chunk := Chunk{start: int32(offset), end: int32(offset + length)}
	var cells [2]*cell // the newest first
	value, settled := "", false
	for i, l := range tx.layers() {
		if l != nil && !settled {
			cells[i], _ = l.cells.Get(key)
			if cells[i] != nil {
				value, settled = cells[i].value, cells[i].kind != cellInherit
			}
		}
	}
	chunk.layOver(cells[1])
	chunk.layOver(cells[0])
	if !settled && !chunk.covered() {
		value, _ = tx.stored(key)
	}
	var err error
	if chunk.Stored, err = DecodeStored(value); err != nil {
		tx.Fail(err)
	}
	return chunk
}

func (c *Chunk) layOver(top *cell) {
	if top == nil {
		return
	}
	from, to := overlapping(top.patches, c.start, c.end)
	for _, p := range top.patches[from:to] {
		c.patches = overwrite(c.patches, p.clip(c.start, c.end))
	}
}

// covered reports whether the patches hide all of the range that is stored.
func (c Chunk) covered() bool { return c.coveredUpTo() >= c.end }

func (c Chunk) coveredUpTo() int32 {
	at := c.start
	for _, p := range c.patches {
		if p.start > at {
			break
		}
		at = p.end
	}
	return at
}

// Read fills dst, which has the length of the range. It honours pack.NoWait.
func (c Chunk) Read(ctx context.Context, s *Store, dst []byte) error { return c.read(ctx, s, dst) }

func (c Chunk) read(ctx context.Context, s blobReader, dst []byte) error {
	filled := c.coveredUpTo()
	if stored := min(c.end, c.Stored.length()); filled < stored {
		if err := c.Stored.read(ctx, s, int(filled), dst[filled-c.start:stored-c.start]); err != nil {
			return err
		}
		filled = stored
	}
	clear(dst[filled-c.start:])
	for _, p := range c.patches {
		part := dst[p.start-c.start : p.end-c.start]
		if p.src == nil {
			clear(part)
		} else if _, err := p.src.ReadAt(part, p.pos); err != nil {
			return fmt.Errorf("read from the journal: %w", err)
		}
	}
	return nil
}
