package vfs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"sync/atomic"
	"syscall"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
)

// Range is a part of a file.
type Range struct{ Offset, Length uint64 }

// End returns the offset that follows r.
func (r Range) End() uint64 { return r.Offset + r.Length }

// FileChange gives a file of the root directory new content, or makes it. Bytes outside the
// ranges stay as they are. Each list is in order, and its ranges do not overlap.
type FileChange struct {
	Name string
	Size uint64

	Zeroed  []Range     // become holes; each begins and ends with a chunk, or at Size
	Written []Range     // then get the bytes that Source has at the same offsets
	Source  io.ReaderAt // must not change meanwhile

	shared    *FS // see SharedWith
	sharedIno uint64
}

func (c FileChange) check() error {
	if c.Size > MaxFileSize {
		return syscall.EFBIG
	}
	for _, list := range [][]Range{c.Zeroed, c.Written} {
		var end uint64
		for _, r := range list {
			if r.Offset < end || r.Offset > c.Size || r.Length > c.Size-r.Offset {
				return fmt.Errorf("%w: the range of %d bytes at %d is out of order, or past the file's %d bytes", volume.ErrInvalid, r.Length, r.Offset, c.Size)
			}
			end = r.End()
		}
	}
	for _, r := range c.Zeroed {
		if r.Length > 0 && (r.Offset%chunkSize != 0 || r.End()%chunkSize != 0 && r.End() != c.Size) {
			return fmt.Errorf("%w: the hole of %d bytes at %d is not made of whole chunks", volume.ErrInvalid, r.Length, r.Offset)
		}
	}
	return nil
}

// NewContent is the change that makes a file equal to size bytes of source.
func NewContent(name string, source io.ReaderAt, size uint64) FileChange {
	return FileChange{Name: name, Size: size, Written: []Range{{0, size}}, Source: source}
}

// SharedWith is the change that makes a file equal to one of another tree, whose chunks it shares.
// The workspace must have borrowed that tree.
func SharedWith(tree *FS, name string, file Inode) FileChange {
	return FileChange{Name: name, Size: file.Size, Zeroed: []Range{{0, file.Size}}, shared: tree, sharedIno: file.Ino}
}

// CopyOf is NewContent for a local file, whose holes it does not read.
func CopyOf(name string, file *os.File) (FileChange, error) {
	info, err := file.Stat()
	if err != nil {
		return FileChange{}, err
	}
	c := FileChange{Name: name, Size: uint64(info.Size()), Source: file}
	for at := uint64(0); at < c.Size; {
		data, err := file.Seek(int64(at), unix.SEEK_DATA)
		if errors.Is(err, syscall.ENXIO) {
			c.Zeroed = append(c.Zeroed, Range{at, c.Size - at})
			break
		} else if err != nil {
			return c, err
		}
		hole, err := file.Seek(data, unix.SEEK_HOLE)
		if err != nil {
			return c, err
		}
		from, to := uint64(data)/chunkSize*chunkSize, min(c.Size, (uint64(hole)+chunkSize-1)/chunkSize*chunkSize)
		c.Zeroed, c.Written, at = append(c.Zeroed, Range{at, from - at}), append(c.Written, Range{from, to - from}), to
	}
	return c, nil
}

// FilesEdit changes the files of a root directory together.
type FilesEdit struct {
	Changes []FileChange
	// Unchanged names the files that stay as they are, at no cost. All others are removed.
	Unchanged []string
	// Snapshot, if set, names a snapshot that keeps the result.
	Snapshot string
}

// EditFiles applies an edit to base, which is a tree of this workspace that the caller has
// pinned. The workspace gets the same changes, in one step that is in the store on return.
//
// Since base was its tree, others may have written to the Unchanged files, and they may go on
// meanwhile. The workspace keeps those writes, and the snapshot does not have them. If they have
// changed what the edit changes too, it fails with volume.ErrInUse.
//
// The data skips the journal. What a file already has at the same offset is not uploaded again.
func (f *FS) EditFiles(ctx context.Context, base volume.Root, edit FilesEdit) error {
	if f.writer == nil {
		return volume.ErrReadOnly
	}
	draft := f.writer.NewDraft(ctx, base)
	defer draft.Close()
	e := &filesEditor{draft: draft, tree: New(draft), damaged: f.Store().DamagedPacks()}
	if err := e.apply(ctx, edit); err != nil {
		return err
	}
	edited, err := draft.Root()
	if err != nil {
		return err
	}
	var keep *volume.Snapshot
	if edit.Snapshot != "" {
		keep = &volume.Snapshot{Name: edit.Snapshot, Root: edited}
	}
	var merged *volume.Draft
	defer func() {
		if merged != nil {
			merged.Close()
		}
	}()
	return f.Replace(ctx, keep, func(now volume.Root) (volume.Root, error) {
		if now == base {
			return edited, nil
		}
		merged = f.writer.NewDraft(ctx, now)
		if err := merged.Repeat(base, edited); err != nil {
			return now, err
		}
		return merged.Root()
	})
}

// filesEditor makes an edit in a draft.
type filesEditor struct {
	draft   *volume.Draft
	tree    *FS
	damaged map[pack.ID]bool // packs whose chunks are not reused
	misses  atomic.Int64     // chunks in a row that were written whole, and differed too much for pages
}

func (e *filesEditor) apply(ctx context.Context, edit FilesEdit) error {
	wanted := slices.Clone(edit.Unchanged)
	for _, change := range edit.Changes {
		if slices.Contains(wanted, change.Name) {
			return fmt.Errorf("%w: the edit names %s twice", volume.ErrInvalid, change.Name)
		}
		wanted = append(wanted, change.Name)
		if err := e.change(ctx, change); err != nil {
			return fmt.Errorf("save %s: %w", change.Name, err)
		}
	}
	var unwanted []string
	err := e.tree.Each(ctx, RootIno, func(entry Listed) error {
		if !slices.Contains(wanted, entry.Name) {
			unwanted = append(unwanted, entry.Name)
		}
		return nil
	})
	for i := 0; err == nil && i < len(unwanted); i++ {
		_, err = e.tree.Remove(ctx, RootIno, unwanted[i], false)
	}
	if err != nil {
		return err
	}
	return e.tree.Sweep(ctx)
}

func (e *filesEditor) change(ctx context.Context, c FileChange) error {
	if err := c.check(); err != nil {
		return err
	}
	file, err := e.tree.Lookup(ctx, RootIno, c.Name)
	if errors.Is(err, syscall.ENOENT) {
		file, err = e.tree.Create(ctx, RootIno, c.Name, Inode{Mode: syscall.S_IFREG | 0o600})
	}
	if err != nil {
		return err
	}
	// A draft takes no patches, so the size is set once the chunks past it are gone.
	if file.Size > c.Size {
		c.Zeroed = append(slices.Clone(c.Zeroed), Range{(c.Size + chunkSize - 1) / chunkSize * chunkSize, file.Size})
	}
	for _, r := range c.Zeroed {
		if err := e.zero(ctx, file.Ino, r); err != nil {
			return err
		}
	}
	err = e.tree.update(ctx, func(t *txn) error {
		n, err := t.file(file.Ino)
		if err == nil {
			n.Size = c.Size
			n.touch(t.now)
		}
		return err
	})
	if err != nil {
		return err
	}
	if c.shared != nil {
		return e.share(ctx, file.Ino, c)
	}
	last := c.Size / chunkSize
	writesLast := slices.ContainsFunc(c.Written, func(r Range) bool { return r.Length > 0 && r.End() > last*chunkSize })
	if file.Size > c.Size && c.Size%chunkSize != 0 && !writesLast {
		// The chunk that the file now ends in must lose its tail.
		if err := e.writeChunk(ctx, file.Ino, c, []piece{{index: last}}, make([]byte, chunkSize)); err != nil {
			return err
		}
	}
	return e.write(ctx, file.Ino, c)
}

func (e *filesEditor) zero(ctx context.Context, ino uint64, r Range) error {
	if r.Length == 0 {
		return nil
	}
	end := (r.End() + chunkSize - 1) / chunkSize * chunkSize
	if err := e.tree.freeInSteps(ctx, ino, r.Offset, end, false); err != nil {
		return err
	}
	return e.tree.update(ctx, func(t *txn) error {
		n, err := t.file(ino)
		if err == nil {
			t.punch(n, r.Offset, end)
		}
		return err
	})
}

func (e *filesEditor) share(ctx context.Context, ino uint64, c FileChange) error {
	return c.shared.EachExtent(ctx, c.sharedIno, func(extent Extent) error {
		if !extent.Clean() {
			return errors.New("the file to share has changes that are not committed")
		}
		return e.tree.update(ctx, func(t *txn) error {
			n, err := t.file(ino)
			if err == nil {
				t.setChunk(n, extent.Offset/chunkSize, extent.Stored)
			}
			return err
		})
	})
}

// write stores the chunks that have written ranges, on all cores.
func (e *filesEditor) write(ctx context.Context, ino uint64, c FileChange) error {
	group, groupCtx := errgroup.WithContext(ctx)
	queue := make(chan []piece)
	for range min(2*runtime.NumCPU(), int(c.Size/chunkSize)+1) { // some wait for the chunk's old bytes
		group.Go(func() error {
			buf := make([]byte, chunkSize)
			for parts := range queue {
				if err := e.writeChunk(groupCtx, ino, c, parts, buf); err != nil {
					return err
				}
			}
			return nil
		})
	}
	var parts []piece // of one chunk
	send := func() {
		select {
		case queue <- parts:
		case <-groupCtx.Done():
		}
		parts = nil
	}
	for _, r := range c.Written {
		pieces(r.Offset, r.End(), func(p piece) {
			if len(parts) > 0 && parts[0].index != p.index {
				send()
			}
			parts = append(parts, p)
		})
	}
	if len(parts) > 0 {
		send()
	}
	close(queue)
	return errors.Join(group.Wait(), context.Cause(ctx))
}

func (e *filesEditor) writeChunk(ctx context.Context, ino uint64, c FileChange, parts []piece, buf []byte) error {
	index := parts[0].index
	key, start := chunkKey(ino, index), index*chunkSize
	buf = buf[:min(chunkSize, c.Size-start)]
	var old volume.Chunk
	err := e.tree.view(ctx, func(t *txn) error {
		old = t.Chunk(key, 0, len(buf))
		return nil
	})
	whole := parts[0].length == len(buf)
	if err == nil && !whole {
		err = old.Read(ctx, e.tree.Store(), buf)
	}
	if err != nil {
		return err
	}
	for _, p := range parts {
		if p.length == 0 {
			continue
		}
		if n, err := c.Source.ReadAt(buf[p.offset:][:p.length], int64(start)+int64(p.offset)); n < p.length {
			return fmt.Errorf("read its new bytes at %d: %w", start+uint64(p.offset), err)
		}
	}
	now, err := e.store(ctx, buf, old.Stored, index, isPageable(c.Size, index), whole)
	if err != nil || now == old.Stored {
		return err
	}
	return e.tree.update(ctx, func(t *txn) error {
		n, err := t.file(ino)
		if err == nil && now.IsZero() {
			t.punch(n, start, start+chunkSize)
		} else if err == nil {
			t.setChunk(n, index, now)
		}
		return err
	})
}

// After maxMisses, only one chunk in so many is compared with its old bytes, until one is like them.
const maxMisses = 8

// store stores a chunk's new bytes. If they were given whole, the old ones have not been read. Then
// it compares the two only if this host has them, and not for long in a file that is all new.
func (e *filesEditor) store(ctx context.Context, plain []byte, old volume.Stored, index uint64, pageable, whole bool) (volume.Stored, error) {
	if old.Needs(e.damaged) {
		old = volume.Stored{}
	}
	switch {
	case !pageable || old.IsZero() || whole && e.misses.Load() >= maxMisses && index%maxMisses != 0:
		return e.draft.StoreChunk(plain, old)
	case !whole:
		return e.draft.StorePages(ctx, plain, old)
	}
	now, err := e.draft.StorePages(pack.NoWait, plain, old)
	if now == old || now.Paged() {
		e.misses.Store(0)
	} else {
		e.misses.Add(1)
	}
	return now, err
}
