package ops

import (
	"context"
	"fmt"
	"path"
	"slices"

	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

const (
	// minPassedFrame is the least plain size at which a stored frame goes into an
	// archive as it is. Smaller files compress better beside their neighbours.
	minPassedFrame = 6 << 10

	// Files up to batchBytes are read ahead of the archive, about that much at a time.
	batchBytes   = 1 << 20
	batchMembers = 512

	// longestPath stops the walk of a very deep tree before it exhausts the stack. The
	// archive's own limits would not, if the tree is excluded.
	longestPath = 16 << 10
)

// source reads the pieces of files.
type source struct {
	tree       *vfs.FS
	list       Lister
	passFrames bool
	scratch    []byte
}

// piece is one extent of a file: its bytes, or a zstd frame of them.
type piece struct {
	data   []byte
	offset int64
	length int
	frame  bool
}

// load appends a piece's data to *buf.
func (s *source) load(ctx context.Context, buf *[]byte, m *member, x vfs.Extent) (p piece, err error) {
	p = piece{offset: int64(x.Offset), length: int(lengthOf(m.inode, x))}
	size, ref := p.length, x.Stored.Plain()
	if s.passFrames && x.Clean() && ref.Codec == pack.Zstd && int(ref.Size) == p.length && p.length >= minPassedFrame && ref.Stored < ref.Size {
		p.frame, size = true, int(ref.Stored)
	}
	start := len(*buf)
	*buf = slices.Grow(*buf, size)[:start+size]
	p.data = (*buf)[start:]
	if err := ctx.Err(); err != nil {
		return p, err
	}
	if p.frame {
		// Reading checks the hash, so a damaged frame never gets into an archive.
		s.scratch = slices.Grow(s.scratch[:0], volume.ChunkSize)[:p.length]
		err = s.tree.Store().Packs().ReadBoth(ctx, ref, p.data, s.scratch)
	} else {
		err = x.Prefix(p.length).Read(ctx, s.tree.Store(), p.data)
	}
	if err != nil {
		return p, fmt.Errorf("read %q: %w", m.name, err)
	}
	return p, nil
}

// member is a file on its way into the archive.
type member struct {
	name   string
	inode  vfs.Inode
	loaded bool // pieces has all its data
	pieces []piece
}

// batch is a run of members, with the buffer that their pieces point into.
type batch struct {
	members []member
	data    []byte
}

// walker lists a tree in the archive's order and reads its small files, on a
// goroutine of its own.
type walker struct {
	source
	ctx      context.Context
	out      *tarutil.Writer
	maxName  int
	full     chan<- *batch
	reusable <-chan *batch
	batch    *batch
}

func (w *walker) walk() error {
	root, err := w.tree.Stat(w.ctx, vfs.RootIno)
	w.batch = new(batch)
	if err == nil {
		err = w.visit(".", root)
	}
	if err != nil {
		return err
	}
	return w.send()
}

func (w *walker) visit(name string, n vfs.Inode) error {
	// A file with several names may go into the archive as a link, without data.
	m := member{name: name, inode: n, loaded: n.IsRegular() && n.Size <= batchBytes && n.Nlink == 1 && !w.out.Excludes(name, false)}
	if m.loaded && n.Size > 0 {
		err := w.tree.EachExtent(w.ctx, n.Ino, func(x vfs.Extent) error {
			p, err := w.load(w.ctx, &w.batch.data, &m, x)
			m.pieces = append(m.pieces, p)
			return err
		})
		// An error does not count yet, since the archive may leave the file out. If it
		// does not, the persister reads the file again and reports the error.
		m.loaded = err == nil
	}
	w.batch.members = append(w.batch.members, m)
	if tooDeep := len(name) > w.maxName; tooDeep || len(w.batch.data) >= batchBytes || len(w.batch.members) == batchMembers {
		if err := w.send(); err != nil {
			return err
		} else if tooDeep {
			return &tarutil.Error{Member: name, Reason: fmt.Sprintf("has a path of more than %d bytes; remove it, or raise --max-name-length", w.maxName)}
		}
	}
	if !n.IsDir() {
		return nil
	}
	return w.list(w.ctx, n.Ino, func(l vfs.Listed) error { return w.visit(path.Join(name, l.Name), l.Inode) })
}

func (w *walker) send() error {
	select {
	case w.full <- w.batch:
	case <-w.ctx.Done():
		return context.Cause(w.ctx)
	}
	select {
	case w.batch = <-w.reusable:
		w.batch.members, w.batch.data = w.batch.members[:0], w.batch.data[:0]
	default:
		w.batch = new(batch)
	}
	return nil
}
