package vfs

import (
	"context"
	"syscall"

	"wsfs/internal/storage/volume"
)

// maxShare bounds the bytes that one CopyRange shares, and so its record.
const maxShare = 1 << 30

// CopyRange is copy_file_range: it may copy less than asked for, and returns
// zero only at the end of the source. Where both offsets are multiples of the
// chunk size, committed chunks are shared, and no data moves.
func (f *FS) CopyRange(ctx context.Context, src, from, dst, to, length uint64) (uint64, error) {
	if _, err := endOfRange(to, 1); err != nil {
		return 0, err
	}
	if from%chunkSize == 0 && to%chunkSize == 0 {
		if shared, err := f.share(ctx, src, from, dst, to, min(length, maxShare, MaxFileSize-to)); shared > 0 || err != nil {
			return shared, err
		}
	}
	// Ending at a chunk's edge lets the next call share again.
	source, err := f.Stat(ctx, src)
	if err != nil || from >= source.Size {
		return 0, err
	}
	buf := make([]byte, min(length, source.Size-from, MaxWrite-from%chunkSize))
	n, err := f.Read(ctx, src, from, buf)
	if err == nil {
		_, err = f.Write(ctx, dst, to, buf[:n], 0)
	}
	return uint64(n), err
}

// share copies references, up to the first chunk that is not whole or not clean.
func (f *FS) share(ctx context.Context, srcIno, from, dstIno, to, length uint64) (shared uint64, err error) {
	err = f.update(ctx, func(t *txn) error {
		shared = 0
		source, err := t.peek(srcIno) // which may be read-only
		src := &source
		if err == nil {
			err = checkRegular(src)
		}
		if err != nil {
			return err
		}
		dst, err := t.file(dstIno)
		if err != nil || from >= src.Size {
			return err
		}
		length := min(length, src.Size-from)
		if srcIno == dstIno && from < to+length && to < from+length {
			return syscall.EINVAL
		}
		// A last part can be shared if nothing follows it in either file.
		if from+length < src.Size || to+length < dst.Size {
			length -= length % chunkSize
		}
		for ; shared < length; shared = min(length, shared+chunkSize) {
			srcIndex, dstIndex := (from+shared)/chunkSize, (to+shared)/chunkSize
			if !t.hasChunk(src, srcIndex) {
				if t.hasChunk(dst, dstIndex) {
					t.Delete(chunkKey(dstIno, dstIndex))
					dst.chunks--
				}
				continue
			}
			chunk := t.Chunk(chunkKey(srcIno, srcIndex), 0, chunkSize)
			if !t.CanShare(chunk) {
				break
			}
			t.setChunk(dst, dstIndex, chunk.Stored)
		}
		if shared > 0 {
			t.written(dst, to+shared)
		}
		return nil
	})
	return shared, err
}

func (t *txn) setChunk(n *Inode, index uint64, chunk volume.Stored) {
	t.allocate(n, index)
	t.PutChunk(chunkKey(n.Ino, index), chunk)
}

// copyInode adds a copy of an inode of another tree, with its content and
// attributes but no name, under the number ino. The source must be committed.
// In a workspace the copy goes in steps; if those are cut short, it is swept.
func (f *FS) copyInode(ctx context.Context, src *FS, n Inode, ino uint64) error {
	type pair struct{ key, value string }
	from, end := keyOf(n.Ino, kindChunk, ""), endOf(n.Ino, kindXattr)
	for first := true; ; first = false {
		var page []pair
		if n.chunks > 0 || n.HasXattrs() {
			err := src.view(ctx, func(t *txn) error {
				page = page[:0]
				t.Scan(from, end, func(key, value string) bool {
					page = append(page, pair{key, value})
					return len(page) < batchSize
				})
				return nil
			})
			if err != nil {
				return err
			}
		}
		err := f.updateWithin(ctx, 0, func(t *txn) error {
			if first {
				copied := n
				copied.Ino, copied.Nlink = ino, 0
				if n.IsDir() {
					copied.Size = 0
				}
				t.add(copied)
			}
			for _, p := range page {
				_, k, suffix := splitKey(p.key)
				if k != kindChunk {
					t.Put(keyOf(ino, k, suffix), p.value)
					continue
				}
				chunk, err := volume.DecodeStored(p.value)
				if err != nil {
					return err
				}
				t.PutChunk(keyOf(ino, k, suffix), chunk)
			}
			return nil
		})
		if err != nil || len(page) < batchSize {
			return err
		}
		from = page[len(page)-1].key + "\x00"
	}
}
