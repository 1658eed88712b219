// Package persist writes a stored tree as an archive. Unlike package snapshot,
// it takes internal workspaces too.
package persist

import (
	"context"
	"fmt"
	"io"
	"path"
	"syscall"

	"wsfs/internal/owner"
	"wsfs/internal/pack"
	"wsfs/internal/vfs"
	"wsfs/internal/volume"
	"wsfs/tarutil"
)

// Options has the fields of snapshot.PersistOptions.
type Options struct {
	tarutil.WriteOptions
	Progress func(done, total int64)
}

// Write keeps the contract of snapshot.Persist.
func Write(ctx context.Context, s *volume.Store, spec volume.Spec, dst io.Writer, opts Options) (tarutil.Summary, error) {
	out, err := tarutil.NewWriter(dst, opts.WriteOptions)
	if err != nil {
		return tarutil.Summary{}, fmt.Errorf("%w: %w", volume.ErrInvalid, err)
	}
	r, err := owner.Read(ctx, s, spec)
	if err != nil {
		return tarutil.Summary{}, err
	}
	defer r.Close()
	p := &persister{ctx: ctx, tree: vfs.New(r), out: out, progress: opts.Progress, total: r.Point().Root.Bytes}
	p.passFrames = opts.Compression == tarutil.Zstd || opts.Compression == "" && !opts.Portable
	root, err := p.tree.Stat(ctx, vfs.RootIno)
	if err == nil {
		err = p.add(".", root)
	}
	if err != nil {
		return tarutil.Summary{}, err
	}
	return out.Close()
}

// minPassedFrame is the least plain size at which a stored frame goes into an
// archive as it is. Smaller files compress better beside their neighbours.
const minPassedFrame = 6 << 10

type persister struct {
	ctx         context.Context
	tree        *vfs.FS
	out         *tarutil.Writer
	passFrames  bool
	progress    func(done, total int64)
	done, total int64

	plain, stored [volume.ChunkSize]byte
}

var entryTypes = map[uint32]tarutil.Type{
	syscall.S_IFREG: tarutil.File, syscall.S_IFDIR: tarutil.Dir, syscall.S_IFLNK: tarutil.Symlink, syscall.S_IFIFO: tarutil.FIFO,
	syscall.S_IFSOCK: tarutil.Socket, syscall.S_IFCHR: tarutil.Device, syscall.S_IFBLK: tarutil.Device,
}

func (p *persister) add(name string, n vfs.Inode) error {
	e := &tarutil.Entry{Path: name, Type: entryTypes[n.Type()], Mode: n.Mode &^ syscall.S_IFMT, UID: n.UID, GID: n.GID, ModTime: n.Mtime.Time(), Link: n.Target}
	if n.HasXattrs() {
		xattrs, err := p.tree.Xattrs(p.ctx, n.Ino)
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
		content.Copy = func(w *tarutil.DataWriter) error {
			if err := p.tree.EachExtent(p.ctx, n.Ino, func(x vfs.Extent) error { return p.copyExtent(w, n, x) }); err != nil {
				return fmt.Errorf("read %q: %w", name, err)
			}
			return nil
		}
		if n.HasHoles() {
			content.Extents = func() ([]tarutil.Extent, error) { return p.dataRanges(n) }
		}
	}
	if err := p.out.Add(e, content); err != nil || !n.IsDir() {
		return err
	}
	return p.tree.Each(p.ctx, n.Ino, func(l vfs.Listed) error { return p.add(path.Join(name, l.Name), l.Inode) })
}

func lengthOf(n vfs.Inode, x vfs.Extent) int64 { return int64(min(n.Size-x.Offset, volume.ChunkSize)) }

func (p *persister) dataRanges(n vfs.Inode) (ranges []tarutil.Extent, err error) {
	err = p.tree.EachExtent(p.ctx, n.Ino, func(x vfs.Extent) error {
		if last := len(ranges) - 1; last >= 0 && ranges[last].Offset+ranges[last].Length == int64(x.Offset) {
			ranges[last].Length += lengthOf(n, x)
		} else {
			ranges = append(ranges, tarutil.Extent{Offset: int64(x.Offset), Length: lengthOf(n, x)})
		}
		return nil
	})
	return ranges, err
}

func (p *persister) copyExtent(w *tarutil.DataWriter, n vfs.Inode, x vfs.Extent) error {
	if err := p.ctx.Err(); err != nil {
		return err
	}
	offset, length, ref := int64(x.Offset), lengthOf(n, x), x.Ref
	if p.done += length; p.progress != nil {
		p.progress(min(p.done, p.total), p.total)
	}
	if p.passFrames && x.Clean() && ref.Codec == pack.Zstd && int64(ref.Size) == length && length >= minPassedFrame && ref.Stored < ref.Size {
		// Reading checks the hash, so a damaged frame never gets into an archive.
		if err := p.tree.Store().Packs().ReadBoth(p.ctx, ref, p.stored[:ref.Stored], p.plain[:length]); err != nil {
			return err
		}
		return w.WriteFrameAt(p.stored[:ref.Stored], offset, int(length))
	}
	if err := x.Prefix(int(length)).Read(p.ctx, p.tree.Store(), p.plain[:length]); err != nil {
		return err
	}
	_, err := w.WriteAt(p.plain[:length], offset)
	return err
}
