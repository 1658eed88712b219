package vfs

import (
	"context"
	"errors"
	"runtime"
	"sync"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/volume"
)

const (
	batchBytes  = 1 << 20
	batchChunks = 128
)

// chunkPipeline cuts a Builder's files into chunks, and hashes and compresses
// them on all cores. Small files travel in batches.
type chunkPipeline struct {
	b       *Builder
	ctx     context.Context
	workers *errgroup.Group
	queue   chan *batch
	finish  func() error

	file    Inode  // the one being written; Ino is zero between files
	former  uint64 // the old tree's file at its path, or zero
	written uint64 // offset after the last write to it
	batch   *batch
}

type batch struct {
	data   []byte
	chunks []pendingChunk // the last may still grow
}

type pendingChunk struct {
	ino, former, index uint64
	start              int // in batch.data; it ends where the next starts
	stored             volume.Stored
}

var batches = sync.Pool{New: func() any { return &batch{data: make([]byte, 0, batchBytes+chunkSize)} }}

func newChunkPipeline(b *Builder) *chunkPipeline {
	p := &chunkPipeline{b: b, queue: make(chan *batch, 2), batch: batches.Get().(*batch)}
	p.workers, p.ctx = errgroup.WithContext(b.ctx)
	for range runtime.NumCPU() {
		p.workers.Go(func() error {
			for next := range p.queue {
				if err := p.store(next); err != nil {
					return err
				}
				next.data, next.chunks = next.data[:0], next.chunks[:0]
				batches.Put(next)
			}
			return nil
		})
	}
	p.finish = sync.OnceValue(func() error {
		err := p.send()
		close(p.queue)
		if err == nil { // send has taken a new batch, which nothing will fill
			batches.Put(p.batch)
			p.batch = &batch{}
		}
		if failed := p.workers.Wait(); failed != nil {
			return failed
		}
		return err
	})
	return p
}

func (p *chunkPipeline) startFile(n Inode, former uint64) { p.file, p.former, p.written = n, former, 0 }

func (p *chunkPipeline) endFile() error {
	p.file = Inode{}
	return context.Cause(p.ctx)
}

func (p *chunkPipeline) write(offset uint64, data []byte) (err error) {
	end := offset + uint64(len(data))
	if offset < p.written || end > p.file.Size {
		return errors.New("file data out of order or past the end of the file")
	}
	p.written = end
	pieces(offset, end, func(part piece) {
		chunks := p.batch.chunks
		if n := len(chunks); n == 0 || chunks[n-1].ino != p.file.Ino || chunks[n-1].index != part.index {
			if err == nil && (len(p.batch.data) >= batchBytes || n == batchChunks) {
				err = p.send()
			}
			p.batch.chunks = append(p.batch.chunks, pendingChunk{ino: p.file.Ino, former: p.former, index: part.index, start: len(p.batch.data)})
		}
		b := p.batch
		gap := b.chunks[len(b.chunks)-1].start + part.offset - len(b.data)
		b.data = append(append(b.data, make([]byte, gap)...), data[:part.length]...)
		data = data[part.length:]
	})
	return err
}

func (p *chunkPipeline) send() error {
	select {
	case p.queue <- p.batch:
		p.batch = batches.Get().(*batch)
		return nil
	case <-p.ctx.Done():
		return context.Cause(p.ctx)
	}
}

func (p *chunkPipeline) store(b *batch) (err error) {
	for i := range b.chunks {
		c, end := &b.chunks[i], len(b.data)
		if i+1 < len(b.chunks) {
			end = b.chunks[i+1].start
		}
		var old volume.Stored
		if c.former != 0 {
			_ = p.b.old.vol.View(p.ctx, func(tx *volume.Tx) error { // failing only costs an upload
				old = tx.Chunk(chunkKey(c.former, c.index), 0, chunkSize).Stored
				return nil
			})
		}
		if old.Needs(p.b.damaged) {
			old = volume.Stored{}
		}
		if c.stored, err = p.b.draft.StoreChunk(b.data[c.start:end], old); err != nil {
			return err
		}
	}
	return p.b.staged.update(p.ctx, func(t *txn) error {
		for _, c := range b.chunks {
			n, err := t.inode(c.ino)
			if err != nil {
				return err
			}
			n.chunks++
			t.PutChunk(chunkKey(c.ino, c.index), c.stored)
		}
		return nil
	})
}
