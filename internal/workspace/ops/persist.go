package ops

import (
	"context"
	"fmt"
	"io"
	"runtime"
	"syscall"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// PersistOptions has the fields of snapshot.PersistOptions.
type PersistOptions struct {
	tarutil.WriteOptions
	Progress func(done, total int64)
}

// Persist writes a tree to dst as an archive. The tree must not change meanwhile, so it
// is usually a volume.Reader's. One goroutine walks the tree, several read ahead, and
// another writes the archive.
func Persist(ctx context.Context, tree *vfs.FS, dst io.Writer, opts PersistOptions) (tarutil.Summary, error) {
	return PersistPart(ctx, tree, tree.Each, dst, opts)
}

// Lister is vfs.FS.Each, or one that leaves some entries out.
type Lister func(ctx context.Context, dir uint64, fn func(vfs.Listed) error) error

// PersistPart is Persist for the entries that list gives.
func PersistPart(ctx context.Context, tree *vfs.FS, list Lister, dst io.Writer, opts PersistOptions) (tarutil.Summary, error) {
	out, err := tarutil.NewWriter(dst, opts.WriteOptions)
	if err != nil {
		return tarutil.Summary{}, fmt.Errorf("%w: %w", volume.ErrInvalid, err)
	}
	src := source{tree: tree, list: list, passFrames: opts.Compression == tarutil.Zstd || opts.Compression == "" && !opts.Portable}
	depth := min(runtime.GOMAXPROCS(0), maxBatches)
	batches, reusable := make(chan *batch, depth), make(chan *batch, depth+2)
	p := &persister{source: src, out: out, progress: opts.Progress, total: tree.Usage().Bytes, batches: batches, reusable: reusable}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		defer close(batches)
		return (&walker{source: src, ctx: ctx, out: out, maxName: max(opts.Limits.NameLength, longestPath), full: batches, reusable: reusable}).walk()
	})
	group.Go(func() error { return p.addAll(ctx) })
	err = group.Wait()
	for b := range batches {
		b.loaded.Wait()
	}
	if err != nil {
		return tarutil.Summary{}, err
	}
	return out.Close()
}

// persister adds members to the archive.
type persister struct {
	source
	out         *tarutil.Writer
	progress    func(done, total int64)
	done, total int64
	buf         []byte // for a piece that was not read ahead

	batches  <-chan *batch
	reusable chan<- *batch
	batch    *batch
	rest     []item // of batch
}

// peek returns the next item, or nil after the last. It is valid until the next call.
func (p *persister) peek() *item {
	for len(p.rest) == 0 {
		if p.batch != nil {
			select {
			case p.reusable <- p.batch:
			default:
			}
		}
		if p.batch = <-p.batches; p.batch == nil {
			return nil
		}
		p.batch.loaded.Wait()
		p.rest = p.batch.items
	}
	return &p.rest[0]
}

func (p *persister) addAll(ctx context.Context) error {
	for next := p.peek(); next != nil; next = p.peek() {
		if p.rest = p.rest[1:]; next.isPiece {
			continue // the archive has left its file out
		}
		if err := p.add(ctx, next.member); err != nil {
			return err
		}
	}
	return nil
}

var entryTypes = map[uint32]tarutil.Type{
	syscall.S_IFREG: tarutil.File, syscall.S_IFDIR: tarutil.Dir, syscall.S_IFLNK: tarutil.Symlink, syscall.S_IFIFO: tarutil.FIFO,
	syscall.S_IFSOCK: tarutil.Socket, syscall.S_IFCHR: tarutil.Device, syscall.S_IFBLK: tarutil.Device,
}

// EntryType returns the type that a file has in an archive, or zero if its mode has no known type.
func EntryType(n *vfs.Inode) tarutil.Type {
	if n.IsWhiteout() {
		return tarutil.Whiteout
	}
	return entryTypes[n.Type()]
}

func (p *persister) add(ctx context.Context, m member) error {
	name, n := m.name, m.inode
	e := &tarutil.Entry{Path: name, Type: EntryType(&n), Mode: n.Mode &^ syscall.S_IFMT, UID: n.UID, GID: n.GID, ModTime: n.Mtime.Time(), Link: n.Target}
	if n.HasXattrs() {
		xattrs, err := p.tree.Xattrs(ctx, n.Ino)
		if err != nil {
			return fmt.Errorf("read %q: %w", name, err)
		}
		e.Xattrs = make(map[string]string, len(xattrs))
		for _, x := range xattrs {
			e.Xattrs[x.Name] = x.Value
		}
	}
	var content tarutil.Content
	if n.Nlink > 1 && !n.IsDir() {
		content.ID = tarutil.FileID{Inode: n.Ino}
	}
	if n.IsRegular() {
		e.Size = int64(n.Size)
		content.Copy = func(w *tarutil.DataWriter) error { return p.copyData(ctx, w, m) }
		if n.HasHoles() {
			content.Extents = func() ([]tarutil.Extent, error) { return p.dataRanges(ctx, n) }
		}
	}
	return p.out.Add(e, content)
}

func lengthOf(n vfs.Inode, x vfs.Extent) int64 { return int64(min(n.Size-x.Offset, volume.ChunkSize)) }

func (p *persister) dataRanges(ctx context.Context, n vfs.Inode) (ranges []tarutil.Extent, err error) {
	err = p.tree.EachExtent(ctx, n.Ino, func(x vfs.Extent) error {
		if last := len(ranges) - 1; last >= 0 && ranges[last].Offset+ranges[last].Length == int64(x.Offset) {
			ranges[last].Length += lengthOf(n, x)
		} else {
			ranges = append(ranges, tarutil.Extent{Offset: int64(x.Offset), Length: lengthOf(n, x)})
		}
		return nil
	})
	return ranges, err
}

func (p *persister) copyData(ctx context.Context, w *tarutil.DataWriter, m member) error {
	if !m.ahead {
		if p.buf == nil {
			p.buf = make([]byte, volume.ChunkSize)
		}
		return p.tree.ReadExtents(ctx, m.inode, func(x vfs.Extent) error {
			piece := p.pieceOf(m.inode, x)
			p.load(ctx, &piece, p.buf)
			return p.write(w, m.name, &piece)
		})
	}
	for next := p.peek(); next != nil && next.isPiece; next = p.peek() {
		p.rest = p.rest[1:]
		if err := p.write(w, m.name, &next.piece); err != nil {
			return err
		}
	}
	return context.Cause(ctx) // the walker may have stopped in the middle of the file
}

func (p *persister) write(w *tarutil.DataWriter, name string, piece *piece) (err error) {
	if piece.err != nil {
		return fmt.Errorf("read %q: %w", name, piece.err)
	}
	p.done += int64(piece.length)
	if p.progress != nil {
		p.progress(min(p.done, p.total), p.total)
	}
	if piece.frame {
		return w.WriteFrameAt(piece.data, int64(piece.Offset), piece.length)
	}
	_, err = w.WriteAt(piece.data, int64(piece.Offset))
	return err
}
