package vfs

import (
	"context"

	"wsfs/internal/storage/pack"
)

// maxFreed bounds the chunks that one transaction frees, to 4 GiB of data. That bounds
// the size of its record, and the nodes that it keeps in memory.
const maxFreed = 32 << 10

// freeInSteps prepares to free [from, to) of a file. It frees the end of that range in
// steps, shrinking the file if asked to, until one transaction can free the rest.
func (f *FS) freeInSteps(ctx context.Context, ino, from, to uint64, shrink bool) error {
	for {
		var cut uint64
		err := f.update(ctx, func(t *txn) error {
			n, err := t.inode(ino)
			cut = from
			if err != nil || n.chunks <= maxFreed {
				return err
			}
			end := min(to, n.Size)
			cut = t.lastStep(ino, from, end)
			if cut == from {
				return nil
			}
			if pack.IsNoWait(ctx) {
				return pack.ErrWouldWait
			}
			if shrink {
				return t.resize(n, cut)
			}
			t.punch(n, cut, end)
			n.touch(t.now)
			return nil
		})
		if err != nil || cut == from {
			return err
		}
		if !shrink {
			to = cut
		}
	}
}

// lastStep returns from if [from, to) has at most maxFreed chunks, and else a
// later offset from which it has.
func (t *txn) lastStep(ino, from, to uint64) uint64 {
	for from < to {
		count := 0
		t.Scan(chunkKey(ino, from/chunkSize), chunkKey(ino, (to-1)/chunkSize+1), func(_, _ string) bool {
			count++
			return count <= maxFreed
		})
		if count <= maxFreed {
			break
		}
		from = (from + (to-from)/2) / chunkSize * chunkSize
	}
	return from
}
