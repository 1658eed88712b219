package bucketfs

import (
	"context"
	"errors"
	"io"
	"math"
	"os"
	"syscall"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/workspace/vfs"
)

const (
	// maxRun is how many blocks one request fetches, and maxAhead is how many a stream
	// reads ahead.
	maxRun   = 8
	maxAhead = 64
	// reorderWindow is how far the kernel's reads of one stream may overtake each other.
	reorderWindow = 4 * blockSize
)

var errRewritten = errors.New("the file was written meanwhile")

// reader reads files: from the spool file if that has the bytes, and otherwise from the bucket,
// in blocks that the Budget pays for.
type reader struct {
	*state
	follower *follower
}

// stream follows the reads of one handle. A streak is a run of sequential reads.
type stream struct {
	end   int64 // of the furthest read of this streak
	bytes int64 // read in this streak
	next  int64 // the first block that has not been asked for
}

// readAhead fetches further ahead the longer a streak lasts, in runs of blocks that are
// fetched in parallel. The caller holds state.mu.
func (r *reader) readAhead(h *handle, offset, length int64) {
	s, n := &h.stream, h.node
	if offset < s.end-reorderWindow || offset > s.end+reorderWindow {
		*s = stream{}
	}
	window := min(4*s.bytes/blockSize, maxAhead, r.opts.Budget.limit/blockSize/2)
	s.end, s.bytes = max(s.end, offset+length), s.bytes+length
	current := (s.end + blockSize - 1) / blockSize
	s.next = max(s.next, current)
	run, last := min(max(window/4, 1), maxRun), (n.remoteSize()+blockSize-1)/blockSize
	for s.next < last && s.next+run <= current+window {
		var blocks []*block
		full := false
		for end := min(s.next+run, last); s.next < end; s.next++ {
			k, isNew := r.acquireBlock(n, s.next, true)
			if k == nil {
				full = true
				break
			}
			if !isNew {
				r.opts.Budget.release(k, 0)
				s.next++
				break
			}
			blocks = append(blocks, k)
		}
		r.fetch(n, blocks)
		if full {
			return
		}
	}
}

func (r *reader) acquireBlock(n *node, index int64, ahead bool) (*block, bool) {
	return r.opts.Budget.acquire(blockID{n.content, index}, int(min(blockSize, n.remoteSize()-index*blockSize)), ahead)
}

// needBlock returns a block that is filled or will be, or nil if the Budget has no room.
// The caller holds state.mu, and releases the block.
func (r *reader) needBlock(n *node, index int64) (k *block, isNew bool) {
	k, isNew = r.acquireBlock(n, index, false)
	if isNew {
		r.opts.Budget.share(k)
		r.fetch(n, []*block{k})
	}
	return k, isNew
}

// fetch fills and releases adjacent blocks in the background. It tries only once: a read
// that needs a block which failed calls readDirectly. The caller holds state.mu.
func (r *reader) fetch(n *node, blocks []*block) {
	if len(blocks) == 0 {
		return
	}
	first, length := blocks[0].id, int64(len(blocks)-1)*blockSize+int64(len(blocks[len(blocks)-1].data))
	finish := func(count int, err error) {
		for _, k := range blocks[:count] {
			k.err = err
			close(k.ready)
			r.opts.Budget.release(k, 0)
		}
		blocks = blocks[count:]
	}
	fill := func(body io.Reader) error {
		for len(blocks) > 0 {
			if _, err := io.ReadFull(body, blocks[0].data); err != nil {
				return err
			}
			finish(1, nil)
		}
		return nil
	}
	if !r.tasks.start(func() {
		err := r.withPathLock(r.tasks.ctx, shared, place{node: n}, func() error {
			r.mu.Lock()
			key, err := r.nodes.keyOf(n)
			etag, content := n.ETag, n.content
			r.mu.Unlock()
			if err != nil || content != first.content {
				return errRewritten
			}
			ctx, end := r.bucket.pending.Begin(r.tasks.ctx)
			defer end()
			return r.bucket.get(ctx, key, etag, first.index*blockSize, length, fill)
		})
		finish(len(blocks), err)
	}) {
		finish(len(blocks), context.Canceled)
	}
}

// read fills as much of buf as the file has.
func (r *reader) read(ctx context.Context, h *handle, position uint64, buf []byte) (int, error) {
	n, offset := h.node, int64(min(position, math.MaxInt64))
	var blocks []*block
	r.mu.Lock()
	spooled := n.spool
	buf = buf[:min(int64(len(buf)), max(n.Size-offset, 0))]
	if offset+int64(len(buf)) <= n.remoteSize() && len(buf) > 0 {
		for index := offset / blockSize; index*blockSize < offset+int64(len(buf)); index++ {
			k, _ := r.needBlock(n, index)
			blocks = append(blocks, k)
		}
	}
	// A request that has to wait is served again, and counts towards the streak then.
	if len(blocks) > 0 && (!pack.IsNoWait(ctx) || awaitBlocks(ctx, blocks) == nil) {
		r.readAhead(h, offset, int64(len(buf)))
	}
	r.mu.Unlock()
	if len(buf) == 0 {
		return 0, nil
	}
	if spooled != nil && offset >= spooled.Base {
		if count, err := spooled.readAt(buf, offset); !errors.Is(err, os.ErrClosed) { // it was replaced meanwhile
			return count, err
		}
	}
	if len(blocks) == 0 {
		return r.readDirectly(ctx, n, offset, buf)
	}

	err, done := awaitBlocks(ctx, blocks), 0
	for _, k := range blocks {
		served := 0
		if err == nil {
			served = copy(buf[done:], k.data[(offset+int64(done))%blockSize:])
		}
		done += served
		if k != nil {
			r.opts.Budget.release(k, served)
		}
	}
	if err == nil || ctx.Err() != nil {
		return done, err
	}
	if pack.IsNoWait(ctx) {
		return 0, pack.ErrWouldWait
	}
	return r.readDirectly(ctx, n, offset, buf)
}

// awaitBlocks waits until all the blocks are filled.
func awaitBlocks(ctx context.Context, blocks []*block) error {
	for _, k := range blocks {
		if k == nil {
			return errors.New("no room for a block")
		}
		if err := await(ctx, k.ready); err != nil {
			return err
		}
		if k.err != nil {
			return k.err
		}
	}
	return nil
}

// readDirectly is read without blocks, and with retries.
func (r *reader) readDirectly(ctx context.Context, n *node, offset int64, buf []byte) (count int, err error) {
	err = r.withPathLock(ctx, shared, place{node: n}, func() error {
		for try := 1; ; try++ {
			if count, err = r.readVersion(ctx, n, offset, buf); !errors.Is(err, objstore.ErrConflict) {
				return err
			}
			if try == followTries || !r.catchUp(ctx, n) {
				r.mu.Lock()
				defer r.mu.Unlock()
				r.nodes.markStale(n)
				return err
			}
		}
	})
	return count, err
}

// readVersion reads from a node's version and its spool file. The caller holds a path lock.
func (r *reader) readVersion(ctx context.Context, n *node, offset int64, buf []byte) (int, error) {
	r.mu.Lock()
	key, err := r.nodes.keyOf(n)
	spooled, etag := n.spool, n.ETag
	buf = buf[:min(int64(len(buf)), max(n.Size-offset, 0))]
	remote := int(min(int64(len(buf)), max(n.remoteSize()-offset, 0)))
	r.mu.Unlock()
	if remote > 0 {
		if err == nil {
			err = r.bucket.read(ctx, key, etag, offset, buf[:remote])
		}
		if err != nil {
			return 0, err
		}
	}
	if remote == len(buf) {
		return remote, nil
	}
	count, err := spooled.readAt(buf[remote:], offset+int64(remote))
	return remote + count, err
}

// catchUp is for a node whose version is gone. It reports whether the node has moved on to
// another that has the same bytes. The caller holds a path lock.
func (r *reader) catchUp(ctx context.Context, n *node) bool {
	r.mu.Lock()
	key, err := r.nodes.keyOf(n)
	etag := n.ETag
	r.mu.Unlock()
	if err != nil {
		return false
	}
	if o, err := r.stat(ctx, n, key); err == nil {
		_ = r.follower.follow(ctx, n, o) // the read fails anyway
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return n.ETag != etag
}

// readLink returns the target of a symlink.
func (r *reader) readLink(ctx context.Context, n *node) ([]byte, error) {
	if !n.Link {
		return nil, syscall.EINVAL
	}
	target := make([]byte, vfs.MaxTarget)
	count, err := r.readDirectly(ctx, n, 0, target)
	return target[:count], err
}
