package vfs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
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
}

// NewContent is the change that makes a file equal to size bytes of source.
func NewContent(name string, source io.ReaderAt, size uint64) FileChange {
	return FileChange{Name: name, Size: size, Written: []Range{{0, size}}, Source: source}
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
// meanwhile. The workspace keeps those writes, and the snapshot does not have them.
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
}

func (e *filesEditor) apply(ctx context.Context, edit FilesEdit) error {
	wanted := slices.Clone(edit.Unchanged)
	for _, change := range edit.Changes {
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
	return e.write(ctx, file.Ino, c)
}

func (e *filesEditor) zero(ctx context.Context, ino uint64, r Range) error {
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
	if err == nil && parts[0].length < len(buf) {
		err = old.Read(ctx, e.tree.Store(), buf)
	}
	if err != nil {
		return err
	}
	for _, p := range parts {
		if _, err := c.Source.ReadAt(buf[p.offset:][:p.length], int64(start)+int64(p.offset)); err != nil {
			return err
		}
	}
	reusable := old.Ref
	if e.damaged[reusable.Pack] {
		reusable = pack.Ref{}
	}
	ref, err := e.draft.StoreChunk(buf, reusable)
	if err != nil || ref == old.Ref {
		return err
	}
	return e.tree.update(ctx, func(t *txn) error {
		n, err := t.file(ino)
		if err == nil && ref.IsZero() {
			t.punch(n, start, start+chunkSize)
		} else if err == nil {
			t.setChunk(n, index, ref)
		}
		return err
	})
}
