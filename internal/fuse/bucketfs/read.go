package bucketfs

import (
	"context"
	"errors"
	"io"
	"math"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
)

const (
	// In blocks: how much one request fetches, and how far a stream reads ahead.
	maxRun   = 8
	maxAhead = 64
	// disorder is how far the kernel's reads of one stream overtake each other.
	disorder = 4 * blockSize
)

var errRewritten = errors.New("the file was written meanwhile")

// stream follows the reads of one handle.
type stream struct {
	end   int64 // of the furthest read of this streak
	bytes int64 // read in this streak
	next  int64 // the first block that has not been asked for
}

// readAhead fetches further ahead the longer a streak lasts, in runs that go in parallel.
func (c *Conn) readAhead(h *handle, offset, length int64) {
	s, n := &h.stream, h.node
	if offset < s.end-disorder || offset > s.end+disorder {
		*s = stream{}
	}
	window := min(4*s.bytes/blockSize, maxAhead, c.opts.Budget.limit/blockSize/2)
	s.end, s.bytes = max(s.end, offset+length), s.bytes+length
	current := (s.end + blockSize - 1) / blockSize
	s.next = max(s.next, current)
	run, last := min(max(window/4, 1), maxRun), (n.Size+blockSize-1)/blockSize
	for s.next < last && s.next+run <= current+window {
		var blocks []*block
		full := false
		for end := min(s.next+run, last); s.next < end; s.next++ {
			k, isNew := c.holdBlock(n, s.next, true)
			if full = k == nil; full {
				break
			} else if !isNew {
				c.opts.Budget.release(k, 0)
				s.next++
				break
			}
			blocks = append(blocks, k)
		}
		if c.fetch(n, blocks); full {
			return
		}
	}
}

func (c *Conn) holdBlock(n *node, index int64, ahead bool) (*block, bool) {
	return c.opts.Budget.hold(blockID{n.content, index}, int(min(blockSize, n.Size-index*blockSize)), ahead)
}

// needBlock returns a block that is filled or will be, or nil. The caller releases it.
func (c *Conn) needBlock(n *node, index int64) (k *block, isNew bool) {
	if k, isNew = c.holdBlock(n, index, false); isNew {
		c.opts.Budget.share(k)
		c.fetch(n, []*block{k})
	}
	return k, isNew
}

// fetch fills and releases adjacent blocks in the background. It tries once:
// whoever needs a block that failed asks for itself.
func (c *Conn) fetch(n *node, blocks []*block) {
	if len(blocks) == 0 {
		return
	}
	first, length := blocks[0].id, int64(len(blocks)-1)*blockSize+int64(len(blocks[len(blocks)-1].data))
	finish := func(count int, err error) {
		for _, k := range blocks[:count] {
			k.err = err
			close(k.ready)
			c.opts.Budget.release(k, 0)
		}
		blocks = blocks[count:]
	}
	fill := func(r io.Reader) error {
		for len(blocks) > 0 {
			if _, err := io.ReadFull(r, blocks[0].data); err != nil {
				return err
			}
			finish(1, nil)
		}
		return nil
	}
	if !c.spawn(func() {
		err := c.claimed(c.ctx, shared, place{node: n}, func() error {
			c.mu.Lock()
			key, err := c.key(place{node: n})
			etag, content := n.ETag, n.content
			c.mu.Unlock()
			if err != nil || content != first.content {
				return errRewritten
			}
			ctx, end := c.bucket.pending.Begin(c.ctx)
			defer end()
			return c.bucket.get(ctx, key, etag, first.index*blockSize, length, fill)
		})
		finish(len(blocks), err)
	}) {
		finish(len(blocks), context.Canceled)
	}
}

// read fills as much of buf as the file has.
func (c *Conn) read(ctx context.Context, h *handle, position uint64, buf []byte) (int, error) {
	n, offset := h.node, int64(min(position, math.MaxInt64))
	var blocks []*block
	c.mu.Lock()
	d := n.draft
	buf = buf[:min(int64(len(buf)), max(n.Size-offset, 0))]
	if d == nil && len(buf) > 0 {
		for index := offset / blockSize; index*blockSize < offset+int64(len(buf)); index++ {
			k, _ := c.needBlock(n, index)
			blocks = append(blocks, k)
		}
	}
	// A request that has to wait comes again, and counts then.
	if len(blocks) > 0 && (!pack.IsNoWait(ctx) || allReady(ctx, blocks) == nil) {
		c.readAhead(h, offset, int64(len(buf)))
	}
	c.mu.Unlock()
	if len(buf) == 0 {
		return 0, nil
	} else if d != nil {
		return d.readAt(buf, offset)
	}

	err, done := allReady(ctx, blocks), 0
	for _, k := range blocks {
		served := 0
		if err == nil {
			served = copy(buf[done:], k.data[(offset+int64(done))%blockSize:])
		}
		if done += served; k != nil {
			c.opts.Budget.release(k, served)
		}
	}
	if err == nil || ctx.Err() != nil {
		return done, err
	} else if pack.IsNoWait(ctx) {
		return 0, pack.ErrWouldWait
	}
	return c.readDirectly(ctx, n, offset, buf)
}

func allReady(ctx context.Context, blocks []*block) error {
	for _, k := range blocks {
		if k == nil {
			return errors.New("no room for a block")
		} else if err := await(ctx, k.ready); err != nil {
			return err
		} else if k.err != nil {
			return k.err
		}
	}
	return nil
}

func (d *draft) readAt(buf []byte, offset int64) (int, error) {
	count, err := d.file.ReadAt(buf, offset)
	if errors.Is(err, io.EOF) {
		err = nil // it was truncated meanwhile
	}
	return count, err
}

func (c *Conn) readDirectly(ctx context.Context, n *node, offset int64, buf []byte) (count int, err error) {
	err = c.claimed(ctx, shared, place{node: n}, func() error {
		c.mu.Lock()
		key, err := c.key(place{node: n})
		d, etag := n.draft, n.ETag
		count = int(min(int64(len(buf)), max(n.Size-offset, 0)))
		c.mu.Unlock()
		if d != nil {
			count, err = d.readAt(buf[:count], offset)
		} else if err == nil && count > 0 {
			err = c.bucket.read(ctx, key, etag, offset, buf[:count])
		}
		if errors.Is(err, objstore.ErrConflict) {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.outdate(n)
		}
		return err
	})
	return count, err
}
