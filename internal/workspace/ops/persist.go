package ops

import (
	"context"
	"fmt"
	"io"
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
// is usually a volume.Reader's. One goroutine walks the tree and reads ahead, while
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
	p := &persister{source: src, out: out, progress: opts.Progress, total: tree.Usage().Bytes}
	batches, reusable := make(chan *batch, 2), make(chan *batch, 4)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		defer close(batches)
		return (&walker{source: src, ctx: ctx, out: out, maxName: max(opts.Limits.NameLength, longestPath), full: batches, reusable: reusable}).walk()
	})
	group.Go(func() error {
		for b := range batches {
			for i := range b.members {
				if err := p.add(ctx, &b.members[i]); err != nil {
					return err
				}
			}
			select {
			case reusable <- b:
			default:
			}
		}
		return nil
	})
	if err := group.Wait(); err != nil {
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
	buf         []byte
}

var entryTypes = map[uint32]tarutil.Type{
	syscall.S_IFREG: tarutil.File, syscall.S_IFDIR: tarutil.Dir, syscall.S_IFLNK: tarutil.Symlink, syscall.S_IFIFO: tarutil.FIFO,
	syscall.S_IFSOCK: tarutil.Socket, syscall.S_IFCHR: tarutil.Device, syscall.S_IFBLK: tarutil.Device,
}

func (p *persister) add(ctx context.Context, m *member) error {
	name, n := m.name, m.inode
	e := &tarutil.Entry{Path: name, Type: entryTypes[n.Type()], Mode: n.Mode &^ syscall.S_IFMT, UID: n.UID, GID: n.GID, ModTime: n.Mtime.Time(), Link: n.Target}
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

func (p *persister) copyData(ctx context.Context, w *tarutil.DataWriter, m *member) error {
	if !m.loaded {
		return p.tree.EachExtent(ctx, m.inode.Ino, func(x vfs.Extent) error {
			p.buf = p.buf[:0]
			piece, err := p.load(ctx, &p.buf, m, x)
			if err != nil {
				return err
			}
			return p.write(w, piece)
		})
	}
	for _, piece := range m.pieces {
		if err := p.write(w, piece); err != nil {
			return err
		}
	}
	return nil
}

func (p *persister) write(w *tarutil.DataWriter, piece piece) (err error) {
	p.done += int64(piece.length)
	if p.progress != nil {
		p.progress(min(p.done, p.total), p.total)
	}
	if piece.frame {
		return w.WriteFrameAt(piece.data, piece.offset, piece.length)
	}
	_, err = w.WriteAt(piece.data, piece.offset)
	return err
}
