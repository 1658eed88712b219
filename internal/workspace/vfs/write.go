package vfs

import (
	"context"
	"syscall"

	"golang.org/x/sys/unix"

	"wsfs/internal/storage/volume"
)

// MaxWrite bounds the data of one Write.
const MaxWrite = 1 << 20

// WriteMode is a set of options for Write.
type WriteMode uint

// The options of Write.
const (
	// Append writes at the end of the file, whatever the offset.
	Append WriteMode = 1 << iota
	// Unprivileged clears the set-id bits.
	Unprivileged
)

// Write writes all of data to a regular file, and returns the offset at which it did. The
// data is then in the journal, and reaches the store later: see package volume.
func (f *FS) Write(ctx context.Context, ino, offset uint64, data []byte, mode WriteMode) (uint64, error) {
	if len(data) > MaxWrite {
		return 0, syscall.EINVAL
	}
	err := f.update(ctx, func(t *txn) error {
		n, err := t.file(ino)
		if err != nil || len(data) == 0 {
			return err
		}
		if mode&Append != 0 {
			offset = n.Size
		}
		end, err := endOfRange(offset, uint64(len(data)))
		if err != nil {
			return err
		}
		t.Attach(data)
		pieces(offset, end, func(p piece) {
			t.allocate(n, p.index)
			t.Patch(chunkKey(ino, p.index), p.offset, p.length)
		})
		if mode&Unprivileged != 0 {
			n.dropSetID()
		}
		t.written(n, end)
		return nil
	})
	return offset, err
}

// minPagedFile is the least size of a file whose changes are stored by the page.
const minPagedFile = 1 << 20

// pageable is the volume.Pageable of a workspace. It leaves out small files and the end of a file,
// where appends go. So a workspace whose large files are not changed in place stays in format 1.
func pageable(tx *volume.Tx, key string) bool {
	t := begin(tx)
	defer t.end()
	ino, _, _ := splitKey(key)
	index, _ := splitNumber(key)
	n, err := t.peek(ino)
	return err == nil && isPageable(n.Size, index)
}

func isPageable(size, index uint64) bool { return size >= minPagedFile && index < size/chunkSize }

func endOfRange(offset, length uint64) (uint64, error) {
	if offset > MaxFileSize || length > MaxFileSize-offset {
		return 0, syscall.EFBIG
	}
	return offset + length, nil
}

// written updates the size, times and capabilities after a change to content that reaches
// up to end.
func (t *txn) written(n *Inode, end uint64) {
	n.Size = max(n.Size, end)
	n.touch(t.now)
	t.dropCapabilities(n)
}

// hasChunk reports whether a chunk exists. It relies on there being none past the end of
// a file.
func (t *txn) hasChunk(n *Inode, index uint64) bool {
	if index*chunkSize >= n.Size {
		return false
	}
	_, ok := t.Get(chunkKey(n.Ino, index))
	return ok
}

// allocate counts a chunk that is about to be written.
func (t *txn) allocate(n *Inode, index uint64) {
	if !t.hasChunk(n, index) {
		n.chunks++
	}
}

// resize keeps what lies past the end of a file zero, so that growing it is
// only a change of size.
func (t *txn) resize(n *Inode, size uint64) error {
	if size > MaxFileSize {
		return syscall.EFBIG
	}
	t.punch(n, size, n.Size)
	n.Size = size
	n.touch(t.now)
	return nil
}

// punch makes [from, to) read as zeros, and frees the chunks within it.
func (t *txn) punch(n *Inode, from, to uint64) {
	if from >= min(to, n.Size) {
		return
	}
	if to >= n.Size {
		to = (n.Size + chunkSize - 1) / chunkSize * chunkSize
	}
	t.Scan(chunkKey(n.Ino, from/chunkSize), chunkKey(n.Ino, (to-1)/chunkSize+1), func(key, _ string) bool {
		index, _ := splitNumber(key)
		start, end := max(from, index*chunkSize), min(to, (index+1)*chunkSize)
		if end-start == chunkSize {
			t.Delete(key)
			n.chunks--
		} else {
			t.Zero(key, int(start%chunkSize), int(end-start))
		}
		return true
	})
}

// growthIfWritten returns what a write of [from, to) would add to the usage.
func (t *txn) growthIfWritten(n *Inode, from, to uint64) int64 {
	first, end := from/chunkSize, (to+chunkSize-1)/chunkSize
	after := *n
	after.Size, after.chunks = max(n.Size, to), n.chunks+end-first
	t.Scan(chunkKey(n.Ino, first), chunkKey(n.Ino, end), func(_, _ string) bool {
		after.chunks--
		return true
	})
	return after.Allocated() - n.Allocated()
}

// Fallocate is fallocate. It checks that the quota has room for the range, but
// reserves nothing: a bucket has no blocks to set aside.
func (f *FS) Fallocate(ctx context.Context, ino, offset, length uint64, mode uint32) error {
	keepSize := mode&unix.FALLOC_FL_KEEP_SIZE != 0
	action := mode &^ unix.FALLOC_FL_KEEP_SIZE
	if action != 0 && action != unix.FALLOC_FL_ZERO_RANGE && (action != unix.FALLOC_FL_PUNCH_HOLE || !keepSize) {
		return syscall.EOPNOTSUPP
	}
	end, err := endOfRange(offset, length)
	if err == nil && action != 0 {
		err = f.freeInSteps(ctx, ino, offset, end, false)
	}
	if err != nil {
		return err
	}
	return f.update(ctx, func(t *txn) error {
		n, err := t.file(ino)
		if err != nil {
			return err
		}
		if action != unix.FALLOC_FL_PUNCH_HOLE && f.quota > 0 {
			if growth := t.growthIfWritten(n, offset, end); growth > 0 && t.Usage.Bytes+growth > f.quota {
				return errOverQuota
			}
		}
		if action != 0 {
			t.punch(n, offset, end)
		}
		if keepSize {
			t.written(n, 0)
		} else {
			t.written(n, end)
		}
		return nil
	})
}
