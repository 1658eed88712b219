package ops

import (
	"context"
	"fmt"
	"path"
	"sync"

	"wsfs/internal/storage/pack"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

const (
	// minPassedFrame is the least plain size at which a stored frame goes into an
	// archive as it is. Smaller files compress better beside their neighbours.
	minPassedFrame = 6 << 10

	// Files are read ahead of the archive in batches, of which at most maxBatches wait their turn.
	batchBytes = 1 << 20
	batchItems = 512
	maxBatches = 16

	// longestPath stops the walk of a very deep tree before it exhausts the stack. The
	// archive's own limits would not, if the tree is excluded.
	longestPath = 16 << 10
)

// source reads the pieces of files. It is safe for concurrent use.
type source struct {
	tree       *vfs.FS
	list       Lister
	passFrames bool
}

// piece is one extent of a file. Once it is loaded, it has its bytes or a zstd frame of them, or
// else an error.
type piece struct {
	vfs.Extent
	length int
	frame  bool
	data   []byte
	err    error
}

func (s source) pieceOf(n vfs.Inode, x vfs.Extent) piece {
	length, ref := int(lengthOf(n, x)), x.Stored.Plain()
	frame := s.passFrames && x.Clean() && ref.Codec == pack.Zstd && int(ref.Size) == length && length >= minPassedFrame && ref.Stored < ref.Size
	return piece{Extent: x, length: length, frame: frame}
}

// size returns the length of the piece's data.
func (p *piece) size() int {
	if p.frame {
		return int(p.Stored.Plain().Stored)
	}
	return p.length
}

// load reads a piece into buf, which has room for it.
func (s source) load(ctx context.Context, p *piece, buf []byte) {
	p.data = buf[:p.size()]
	switch {
	case ctx.Err() != nil:
		p.err = ctx.Err()
	case p.frame:
		// Reading checks the hash, so a damaged frame never gets into an archive.
		p.err = s.tree.Store().Packs().ReadStored(ctx, p.Stored.Plain(), p.data)
	default:
		p.err = p.Prefix(p.length).Read(ctx, s.tree.Store(), p.data)
	}
}

// member is a file on its way into the archive.
type member struct {
	name  string
	inode vfs.Inode
	ahead bool // its pieces follow it
}

// item is a piece of the last member, or else the next member.
type item struct {
	isPiece bool
	piece   piece
	member  member
}

// batch is a run of items, with the buffer that their pieces are loaded into.
type batch struct {
	items  []item
	bytes  int // plain, of all pieces
	data   []byte
	loaded sync.WaitGroup
}

func (s source) loadBatch(ctx context.Context, b *batch) {
	if len(b.data) < b.bytes {
		b.data = make([]byte, min(2*b.bytes, batchBytes))
	}
	free := b.data
	for i := range b.items {
		if p := &b.items[i].piece; b.items[i].isPiece && p.err == nil {
			s.load(ctx, p, free)
			free = free[len(p.data):]
		}
	}
}

// walker lists a tree in the archive's order, on a goroutine of its own. It starts one more for
// each batch, so that all cores read and check the data.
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
	m := member{name: name, inode: n, ahead: n.IsRegular() && n.Size > 0 && n.Nlink == 1 && !w.out.Excludes(name, false)}
	if err := w.add(item{member: m}); err != nil {
		return err
	}
	if len(name) > w.maxName {
		if err := w.send(); err != nil {
			return err
		}
		return &tarutil.Error{Member: name, Reason: fmt.Sprintf("has a path of more than %d bytes; remove it, or raise --max-name-length", w.maxName)}
	}
	switch {
	case m.ahead:
		err := w.tree.ReadExtents(w.ctx, n, func(x vfs.Extent) error { return w.add(item{isPiece: true, piece: w.pieceOf(n, x)}) })
		if err == nil || w.ctx.Err() != nil {
			return err
		}
		// An error does not count yet, since the archive may leave the file out.
		return w.add(item{isPiece: true, piece: piece{err: err}})
	case n.IsDir():
		return w.list(w.ctx, n.Ino, func(l vfs.Listed) error { return w.visit(path.Join(name, l.Name), l.Inode) })
	}
	return nil
}

func (w *walker) add(next item) error {
	if w.batch.bytes+next.piece.length > batchBytes || len(w.batch.items) == batchItems {
		if err := w.send(); err != nil {
			return err
		}
	}
	w.batch.items, w.batch.bytes = append(w.batch.items, next), w.batch.bytes+next.piece.length
	return nil
}

func (w *walker) send() error {
	b := w.batch
	b.loaded.Go(func() { w.loadBatch(w.ctx, b) })
	select {
	case w.full <- b:
	case <-w.ctx.Done():
		b.loaded.Wait()
		return context.Cause(w.ctx)
	}
	select {
	case w.batch = <-w.reusable:
		w.batch.items, w.batch.bytes = w.batch.items[:0], 0
	default:
		w.batch = new(batch)
	}
	return nil
}
