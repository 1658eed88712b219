package bucketfs

import (
	"context"
	"crypto/md5"
	"encoding/hex"
	"errors"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"wsfs/internal/base/fusemsg"
)

const (
	// extendsHeader has an object's size, and then the ETags of the latest earlier versions
	// with whose bytes it starts. The size voids it if another tool carries it over.
	extendsHeader = "X-Amz-Meta-Wsfs-Extends"
	maxExtended   = 8

	// maxCompared is the largest file that is downloaded again to see whether a new version
	// starts with it.
	maxCompared = 16 << 20

	// growthLimit bounds the wait for the kernel to drop a file's pages.
	growthLimit = 2 * time.Second
)

// follower moves an open file on to a new version of its object, if that starts with all
// the bytes of the old one. So tail -f works, and no reader sees a mix.
type follower struct{ *state }

// extended returns the ETags that an object's extendsHeader has.
func (o object) extended() []string {
	fields := strings.Fields(o.header.Get(extendsHeader))
	if len(fields) == 0 || fields[0] != strconv.FormatInt(o.Size, 10) {
		return nil
	}
	return fields[1:min(len(fields), 1+maxExtended)]
}

// markExtends records that the new object starts with the bytes of old, and has added
// bytes more.
func (w *objectWrite) markExtends(old object, added int64) {
	etags := slices.Compact(append([]string{old.ETag}, old.extended()...))
	w.Header[extendsHeader] = strconv.FormatInt(old.Size+added, 10) + " " + strings.Join(etags[:min(len(etags), maxExtended)], " ")
}

// follow moves a node on to the object that is at its key now, if it can. It gives
// objstore.ErrConflict if that object is gone too. The caller holds a path lock.
func (f *follower) follow(ctx context.Context, n *node, o object) error {
	f.mu.Lock()
	etag, size := n.ETag, n.Size
	possible := func() bool { return n.watched() && n.named() && n.ETag == etag }
	wanted := possible() && o.ETag != "" && o.ETag != etag && !o.Link && o.Size >= size && f.opts.Notify != nil
	f.mu.Unlock()
	if !wanted {
		return nil
	}
	if starts, err := f.startsWith(ctx, o, etag, size); err != nil || !starts {
		return err
	}
	f.update(func() {
		if !possible() {
			return
		}
		if n.spool != nil {
			f.spool.detach(n)
		}
		n.ETag, n.Size, n.Grown, n.content = o.ETag, o.Size, n.Grown+o.Size-size, lastContentID.Add(1)
		n.Followed, n.Unseen = f.nodes.newID(), true
		f.nodes.retain(n)
		f.log.nodeChanged(n)
	})
	return f.showGrowth(ctx, n)
}

// startsWith reports whether an object is known to start with the version that had an ETag
// and a size.
func (f *follower) startsWith(ctx context.Context, o object, etag string, size int64) (bool, error) {
	if size == 0 || slices.Contains(o.extended(), etag) {
		return true, nil
	}
	// The ETag of a plain upload is its MD5, and that of a single part is the MD5 of that.
	digits, onePart := strings.CutSuffix(etag, "-1")
	if len(digits) != 2*md5.Size || size > maxCompared {
		return false, nil
	}
	hash := md5.New()
	err := f.bucket.retry(ctx, func(ctx context.Context) error {
		hash.Reset()
		return f.bucket.get(ctx, o.Key, o.ETag, 0, size, func(r io.Reader) error {
			_, err := io.CopyN(hash, r, size)
			return err
		})
	})
	sum := [md5.Size]byte(hash.Sum(nil))
	if onePart {
		sum = md5.Sum(sum[:])
	}
	return hex.EncodeToString(sum[:]) == digits, err
}

// showGrowth has the kernel drop a file's pages, and only then lets it learn the new size.
// It would otherwise show the zeros with which it filled up the last page. If that takes
// long, as during a pause, the old size is shown for now.
func (f *follower) showGrowth(ctx context.Context, n *node) error {
	f.mu.Lock()
	if grown, done := n.Grown, make(chan struct{}); grown > 0 && n.showing == nil && f.opts.Notify != nil && f.tasks.start(func() {
		defer close(done)
		err := f.opts.Notify(f.tasks.ctx, [][]byte{fusemsg.InvalidateInode(n.ID, true)})
		f.update(func() {
			if n.showing = nil; err == nil {
				n.Grown -= grown
				f.log.nodeChanged(n)
			}
		})
	}) {
		n.showing = done
	}
	done := n.showing
	f.mu.Unlock()
	if done == nil {
		return nil
	}
	limited, cancel := context.WithTimeout(ctx, growthLimit)
	defer cancel()
	if err := await(limited, done); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return nil
}
