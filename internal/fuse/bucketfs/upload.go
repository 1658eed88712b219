package bucketfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/workspace/vfs"
)

const (
	retryAfter    = 10 * time.Second
	maxUnsure     = 16
	objectsAtOnce = 16
	conflictMark  = ".conflict-"
)

// uploadError is a failure that Status has been told of.
type uploadError struct{ error }

func (e uploadError) Unwrap() error { return e.error }

// look returns the object at a file's key. If an upload that seemed to fail made
// it, the file now starts from that version. The caller has an exclusive claim.
func (c *Conn) look(ctx context.Context, n *node, key string) (object, error) {
	o, err := c.bucket.stat(ctx, key)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil && n != nil && n.draft != nil && slices.Contains(n.draft.Unsure, o.token()) {
		n.ETag = o.ETag
		c.touch(n)
	}
	return o, err
}

// send uploads a dirty draft as w says, in the manner of the object like. The
// caller has an exclusive claim.
func (c *Conn) send(ctx context.Context, n *node, w *write, like object) (etag string, err error) {
	c.mu.Lock()
	d, size, mtime := n.draft, n.Size, n.Mtime
	c.mu.Unlock()
	if err := w.describeNewContent(ctx, like, mtime); err != nil {
		return "", err
	}
	return w.upload(ctx, d.file, size)
}

// put makes a dirty draft the object at a key, unless an earlier upload has. It
// replaces only the version base, or one of the draft's own. The caller has an
// exclusive claim.
func (c *Conn) put(ctx context.Context, n *node, key, base string) (string, error) {
	c.mu.Lock()
	token, ours := c.token(n), n.draft.Unsure
	c.mu.Unlock()
	// An upload of earlier content may land between the look and the write.
	for again := len(ours) > 1; ; again = false {
		o, err := c.look(ctx, n, key)
		if err != nil || o.token() == token {
			return o.ETag, err
		} else if o.ETag != base && !slices.Contains(ours, o.token()) {
			return "", objstore.ErrConflict
		}
		if etag, err := c.send(ctx, n, c.bucket.newWrite(key, o.ETag, token), o); !again || !errors.Is(err, objstore.ErrConflict) {
			return etag, err
		}
	}
}

// publish uploads a file if it is dirty. The caller has an exclusive claim.
func (c *Conn) publish(ctx context.Context, n *node) error { return c.publishAs(ctx, n, false) }

// publishAs is publish that, if the writer has asked for the upload, replaces the
// object of an interrupted file too.
func (c *Conn) publishAs(ctx context.Context, n *node, asked bool) error {
	c.mu.Lock()
	dirty, partial := n.dirty(), n.Interrupted && !asked
	key, err := c.key(place{node: n})
	c.mu.Unlock()
	if !dirty {
		return nil
	} else if pack.IsNoWait(ctx) {
		return pack.ErrWouldWait
	} else if err != nil {
		return err
	} else if partial {
		return c.publishPartial(ctx, n, key)
	}
	etag, err := c.put(ctx, n, key, n.ETag)
	var aside string
	if errors.Is(err, objstore.ErrConflict) {
		c.mu.Lock()
		n.draft.Aside = cmp.Or(n.draft.Aside, n.draft.Token)
		aside = nameBeside(n.Name, conflictMark, n.draft.Aside, len(key)-len(n.Name))
		c.touch(n)
		c.mu.Unlock()
		etag, err = c.put(ctx, n, strings.TrimSuffix(key, n.Name)+aside, "")
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	if errors.Is(err, objstore.ErrConflict) { // that name is taken too, so the next try gets another
		n.draft.Token, n.draft.Aside = "", ""
		c.touch(n)
	}
	if err != nil {
		return c.uploadFailed(n, key, err)
	}
	n.ETag, n.checked = etag, time.Now()
	if c.clean(n); aside != "" {
		if c.rescuing.Load() {
			c.noteCopy(Kept{c.bucket.url(key), c.bucket.url(strings.TrimSuffix(key, n.Name) + aside)})
		}
		c.divert(n, aside)
		err = fmt.Errorf("%q: %w; what was written here is beside it, as %q", c.bucket.url(key), objstore.ErrConflict, aside)
		c.report(aside, "%v", err)
	}
	c.tidy(n)
	return err
}

func (c *Conn) uploadFailed(n *node, key string, err error) error {
	c.report(n.draft.File, "%q is not uploaded, and waits in %s: %v", c.bucket.url(key), n.draft.file.Name(), err)
	c.retryLater()
	return uploadError{fmt.Errorf("upload %q: %w", c.bucket.url(key), err)}
}

// nameBeside returns the name for a copy of a file, in a directory whose key is so long.
func nameBeside(name, mark, token string, dirLength int) string {
	suffix := mark + strings.ToLower(token[:8])
	room := max(min(vfs.MaxName, maxKey-dirLength)-len(suffix), 0)
	return strings.ToValidUTF8(name[:min(len(name), room)], "") + suffix
}

// divert makes a file its own conflict copy or partial copy. Its writers hear of that
// at every close, since the first to hear may be a shell that does not listen.
func (c *Conn) divert(n *node, name string) {
	dir := n.parent
	c.dropName(place{dir, n.Name})
	c.unhook(n, time.Now())
	if other := dir.children[name]; other != nil {
		c.detach(other, time.Now())
	}
	c.attach(n, place{dir, name})
	n.Misnamed = true
	for _, h := range c.handles {
		if h.node == n {
			h.Diverted = true
			c.touchHandle(h)
		}
	}
}

// flush serves a close, or with sync an fsync.
func (c *Conn) flush(ctx context.Context, h *handle, sync bool) error {
	c.mu.Lock()
	due := h.node.dirty() && (sync || h.Write && h.node.draft.Written)
	c.mu.Unlock()
	if due {
		if err := c.claimed(ctx, exclusive, place{node: h.node}, func() error { return c.publishAs(ctx, h.node, sync) }); err != nil {
			return err
		}
	}
	return c.locked(func() error {
		if h.Diverted && (sync || h.Write) {
			return syscall.ESTALE
		}
		return nil
	})
}

// publishSoon uploads a dirty file in the background, if nobody is writing it.
func (c *Conn) publishSoon(n *node) {
	due := func() bool { return n.dirty() && n.writers == 0 }
	if !due() || c.uploads[n] != nil {
		return
	}
	done := make(chan struct{})
	if c.spawn(func() {
		err := c.claimed(c.ctx, exclusive, place{node: n}, func() error {
			c.mu.Lock()
			still := due()
			c.mu.Unlock()
			if !still {
				return nil
			}
			return c.publish(c.ctx, n) // which reports a failure
		})
		c.mu.Lock()
		defer c.mu.Unlock()
		if delete(c.uploads, n); err == nil {
			c.publishSoon(n) // it may have been written and closed again
		}
		close(done)
	}) {
		c.uploads[n] = done
	}
}

// retryLater arranges another try of the dirty files that nobody has open.
func (c *Conn) retryLater() {
	if c.retry != nil || c.ctx.Err() != nil {
		return
	}
	c.retry = time.AfterFunc(c.retryAfter, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.retry = nil; c.drained.Load() {
			c.retryLater()
			return
		}
		for n := range c.drafts {
			c.publishSoon(n)
		}
	})
}

// Sync uploads every dirty file, open or not. A file that someone else has
// changed is stored as a conflict copy, and gives objstore.ErrConflict.
func (c *Conn) Sync(ctx context.Context) error { return c.sync(ctx, true) }

// SyncClosed is Sync for the files that nobody has open for writing.
func (c *Conn) SyncClosed(ctx context.Context) error { return c.sync(ctx, false) }

func (c *Conn) sync(ctx context.Context, open bool) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(c.ctx, func() { cancel(nil) })()
	var dirty []*node
	c.mu.Lock()
	for n := range c.drafts {
		if n.dirty() && (open || n.writers == 0) {
			dirty = append(dirty, n)
		}
	}
	c.mu.Unlock()

	var group errgroup.Group
	var mu sync.Mutex
	var failures []error
	group.SetLimit(objectsAtOnce)
	for _, n := range dirty {
		group.Go(func() error {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			err := c.claimed(ctx, exclusive, place{node: n}, func() error { return c.publish(ctx, n) })
			mu.Lock()
			defer mu.Unlock()
			if err != nil && ctx.Err() == nil && len(failures) < maxProblems {
				failures = append(failures, err)
			}
			if objstore.Transient(err) {
				cancel(err) // the rest would each wait as long
			}
			return err
		})
	}
	if err := group.Wait(); len(failures) == 0 {
		return err
	}
	return errors.Join(failures...)
}

// Publish is Sync for when the kernel is gone for good. It empties Options.Dir
// unless a file cannot be uploaded, and may be repeated. Its error also says where
// the partial copies are.
func (c *Conn) Publish(ctx context.Context) error {
	err := c.drainRequests(ctx)
	if err != nil {
		return err
	}
	err = c.publishAll(ctx)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, k := range c.copies {
		err = errors.Join(err, errors.New(k.String()))
	}
	return err
}

// publishAll closes every handle and uploads every file, once the requests are drained.
func (c *Conn) publishAll(ctx context.Context) error {
	c.mu.Lock()
	for id, h := range c.handles {
		// Data that no close has uploaded may be half a file. A handle without any may
		// only have missed its release, which the kernel does not wait for.
		if n := h.node; h.Write && n.dirty() && n.draft.Written {
			n.Interrupted = true
			c.touch(n)
		}
		c.closeHandle(id)
	}
	c.mu.Unlock()
	err := c.Sync(ctx)
	if c.Status().PendingFiles == 0 {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.removeTrail()
	}
	return err
}
