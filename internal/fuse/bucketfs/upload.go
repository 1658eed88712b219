package bucketfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/workspace/vfs"
)

const (
	retryAfter    = 10 * time.Second
	objectsAtOnce = 16

	// The name of a copy is the file's name, one of these, and the start of a token.
	conflictMark = ".conflict-"
	partialMark  = ".partial-"
)

// uploadError is a failure that Status already shows.
type uploadError struct{ error }

func (e uploadError) Unwrap() error { return e.error }

// uploader turns dirty spool files into objects.
type uploader struct {
	*state
	retryAfter    time.Duration
	retriesPaused atomic.Bool // from a drain until the next request
	listConflicts atomic.Bool // conflict copies are added to what Rescue returns

	// Guarded by state.mu.
	running map[*node]chan struct{} // uploads in the background; each channel is closed at the end
	retry   *time.Timer             // set while a failed upload waits for its next try
}

// stat returns the object at a file's key. If one of the file's unconfirmed uploads made
// that object, it becomes the version that the file is based on. n may be nil. The caller
// holds an exclusive path lock.
func (u *uploader) stat(ctx context.Context, n *node, key string) (object, error) {
	o, err := u.bucket.stat(ctx, key)
	u.update(func() {
		if err == nil && n != nil && n.spool != nil && slices.Contains(n.spool.Unconfirmed, o.token()) {
			n.ETag = o.ETag
			u.log.nodeChanged(n)
		}
	})
	return o, err
}

// send uploads a dirty file through w, with the headers and tags of the object like. The
// caller holds an exclusive path lock.
func (u *uploader) send(ctx context.Context, n *node, w *objectWrite, like object) (etag string, err error) {
	u.mu.Lock()
	f, size, mtime := n.spool, n.Size, n.Mtime
	u.mu.Unlock()
	if err := w.describeNewContent(ctx, like, mtime); err != nil {
		return "", err
	}
	return w.upload(ctx, f.file, size)
}

// put makes a dirty file the object at a key, unless an earlier upload has done so. It
// replaces only the version with the ETag base, or an earlier upload of the same file. The
// caller holds an exclusive path lock.
func (u *uploader) put(ctx context.Context, n *node, key, base string) (etag string, err error) {
	var token string
	var ours []string
	u.update(func() {
		token = u.nodes.uploadToken(n)
		ours = n.spool.Unconfirmed
	})
	// An upload of earlier content may arrive between the stat and the write. If there
	// is such an upload, a conflict is worth one more try.
	for tryAgain := len(ours) > 1; ; tryAgain = false {
		o, err := u.stat(ctx, n, key)
		if err != nil || o.token() == token {
			return o.ETag, err
		}
		if o.ETag != base && !slices.Contains(ours, o.token()) {
			return "", objstore.ErrConflict
		}
		etag, err = u.send(ctx, n, u.bucket.newWrite(key, o.ETag, token), o)
		if !tryAgain || !errors.Is(err, objstore.ErrConflict) {
			return etag, err
		}
	}
}

// upload stores a file if it is dirty. An interrupted file becomes a partial copy, unless
// its writer has asked for the upload by fsync. The caller holds an exclusive path lock.
func (u *uploader) upload(ctx context.Context, n *node, fsync bool) error {
	u.mu.Lock()
	dirty, partial := n.dirty(), n.Interrupted && !fsync
	key, err := u.nodes.keyOf(n)
	u.mu.Unlock()
	switch {
	case !dirty:
		return nil
	case pack.IsNoWait(ctx):
		return pack.ErrWouldWait
	case err != nil:
		return err
	case partial:
		return u.uploadPartial(ctx, n, key)
	}
	etag, err := u.put(ctx, n, key, n.ETag)
	var copyName, copyKey string
	if errors.Is(err, objstore.ErrConflict) {
		u.update(func() {
			n.spool.ConflictToken = cmp.Or(n.spool.ConflictToken, n.spool.Token)
			u.log.nodeChanged(n)
			dir := strings.TrimSuffix(key, n.Name)
			copyName = nameOfCopy(n.Name, conflictMark, n.spool.ConflictToken, len(dir))
			copyKey = dir + copyName
		})
		etag, err = u.put(ctx, n, copyKey, "")
	}
	return u.tryUpdate(func() error {
		if errors.Is(err, objstore.ErrConflict) { // that name is taken too, so the next try gets another
			n.spool.Token, n.spool.ConflictToken = "", ""
			u.log.nodeChanged(n)
		}
		if err != nil {
			return u.failed(n, key, err)
		}
		n.ETag, n.checked = etag, time.Now()
		u.nodes.markClean(n)
		if copyName != "" {
			if u.listConflicts.Load() {
				u.reports.copyMade(Kept{u.bucket.url(key), u.bucket.url(copyKey)})
			}
			u.renameToCopy(n, copyName)
			err = fmt.Errorf("%q: %w; what was written here is beside it, as %q", u.bucket.url(key), objstore.ErrConflict, copyName)
			u.reports.problem(copyName, "%v", err)
		}
		u.nodes.freeUnused(n)
		return err
	})
}

// uploadPartial is upload for an interrupted file, whose node becomes the partial copy.
func (u *uploader) uploadPartial(ctx context.Context, n *node, key string) error {
	var f *spoolFile
	var size int64
	var mtime vfs.Time
	var written bool
	u.update(func() {
		f, size, mtime, written = n.spool, n.Size, n.Mtime, n.spool.Written
		if !written && n.writers == 0 { // it was only opened, so let the name show the object again
			p := place{n.parent, n.Name}
			u.nodes.markClean(n)
			u.invalidations.dropName(p)
			u.nodes.expire(p)
			u.nodes.detach(n, time.Now())
		}
	})
	if !written {
		return nil
	}
	copied, err := u.bucket.putPartial(ctx, key, f.file, size, mtime)
	return u.tryUpdate(func() error {
		if err != nil {
			return u.failed(n, key, err)
		}
		n.ETag, n.checked, n.Interrupted = copied.ETag, time.Now(), false
		u.nodes.markClean(n)
		u.renameToCopy(n, path.Base(copied.Key))
		kept := Kept{u.bucket.url(key), u.bucket.url(copied.Key)}
		u.reports.copyMade(kept)
		u.reports.problem(keyTopic(copied.Key), "%v", kept)
		u.nodes.freeUnused(n)
		return nil
	})
}

// uploadInterrupted stores what a killed writer has left of a file. It is called before
// anybody opens the file again, so that the name leads to the object and not to half a file.
func (u *uploader) uploadInterrupted(ctx context.Context, n *node) error {
	u.mu.Lock()
	abandoned := n.Interrupted && n.writers == 0
	u.mu.Unlock()
	if !abandoned {
		return nil
	}
	return u.lockAndUpload(ctx, n, false)
}

func (u *uploader) lockAndUpload(ctx context.Context, n *node, fsync bool) error {
	return u.withPathLock(ctx, exclusive, place{node: n}, func() error { return u.upload(ctx, n, fsync) })
}

// failed reports an upload that failed, and arranges another try. Call it inside update.
func (u *uploader) failed(n *node, key string, err error) error {
	u.reports.problem(n.spool.File, "%q is not uploaded, and waits in %s: %v", u.bucket.url(key), n.spool.file.Name(), err)
	u.retryLater()
	return uploadError{fmt.Errorf("upload %q: %w", u.bucket.url(key), err)}
}

// nameOfCopy returns the name for a copy of a file. It shortens the file's name if the
// result would be too long for a directory whose key has dirLength bytes.
func nameOfCopy(name, mark, token string, dirLength int) string {
	suffix := mark + strings.ToLower(token[:8])
	room := max(min(vfs.MaxName, maxKey-dirLength)-len(suffix), 0)
	return strings.ToValidUTF8(name[:min(len(name), room)], "") + suffix
}

// renameToCopy gives a node the name of the copy that it was stored as. Its writers get an
// error at every close from then on, since the first to close may be a shell that ignores
// errors. Call it inside update.
func (u *uploader) renameToCopy(n *node, name string) {
	dir := n.parent
	u.invalidations.dropName(place{dir, n.Name})
	u.nodes.unlink(n, time.Now())
	if other := dir.children[name]; other != nil {
		u.nodes.detach(other, time.Now())
	}
	u.nodes.link(n, place{dir, name})
	n.Misnamed = true
	u.handles.markDiverted(n)
}

// flush serves a close or an fsync.
func (u *uploader) flush(ctx context.Context, h *handle, fsync bool) error {
	u.mu.Lock()
	due := h.node.dirty() && (fsync || h.Write && h.node.spool.Written)
	u.mu.Unlock()
	if due {
		if err := u.lockAndUpload(ctx, h.node, fsync); err != nil {
			return err
		}
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if h.Diverted && (fsync || h.Write) {
		return syscall.ESTALE
	}
	return nil
}

// uploadSoon uploads a dirty file in the background, if nobody has it open for writing.
// The caller holds state.mu.
func (u *uploader) uploadSoon(n *node) {
	due := func() bool { return n.dirty() && n.writers == 0 }
	if !due() || u.running[n] != nil {
		return
	}
	done := make(chan struct{})
	task := func() {
		err := u.withPathLock(u.tasks.ctx, exclusive, place{node: n}, func() error {
			u.mu.Lock()
			stillDue := due()
			u.mu.Unlock()
			if !stillDue {
				return nil
			}
			return u.upload(u.tasks.ctx, n, false) // it reports its own failure
		})
		u.mu.Lock()
		defer u.mu.Unlock()
		delete(u.running, n)
		if err == nil {
			u.uploadSoon(n) // it may have been written and closed again
		}
		close(done)
	}
	if u.tasks.start(task) {
		u.running[n] = done
	}
}

// awaitRunning returns once no upload is running in the background.
func (u *uploader) awaitRunning(ctx context.Context) error {
	for {
		var done chan struct{}
		u.mu.Lock()
		for _, done = range u.running {
			break
		}
		u.mu.Unlock()
		if done == nil {
			return nil
		}
		if err := await(ctx, done); err != nil {
			return err
		}
	}
}

// retryLater arranges another try of the dirty files that nobody is writing. The caller
// holds state.mu.
func (u *uploader) retryLater() {
	if u.retry != nil || u.tasks.cancelled() {
		return
	}
	u.retry = time.AfterFunc(u.retryAfter, func() {
		u.mu.Lock()
		defer u.mu.Unlock()
		u.retry = nil
		if u.retriesPaused.Load() {
			u.retryLater()
			return
		}
		for n := range u.spool.nodes {
			u.uploadSoon(n)
		}
	})
}

// stopRetrying cancels retryLater. The caller holds state.mu.
func (u *uploader) stopRetrying() {
	if u.retry != nil {
		u.retry.Stop()
	}
}

// uploadAll uploads the dirty files. Unless includeOpen is set, it leaves out those that
// are open for writing.
func (u *uploader) uploadAll(ctx context.Context, includeOpen bool) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(u.tasks.ctx, func() { cancel(nil) })()
	var dirty []*node
	u.mu.Lock()
	for n := range u.spool.nodes {
		if n.dirty() && (includeOpen || n.writers == 0) {
			dirty = append(dirty, n)
		}
	}
	u.mu.Unlock()

	var group errgroup.Group
	var mu sync.Mutex // guards failures
	var failures []error
	group.SetLimit(objectsAtOnce)
	for _, n := range dirty {
		group.Go(func() error {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			err := u.lockAndUpload(ctx, n, false)
			mu.Lock()
			defer mu.Unlock()
			if err != nil && ctx.Err() == nil && len(failures) < maxProblems {
				failures = append(failures, err)
			}
			if objstore.Transient(err) {
				cancel(err) // each of the rest would retry for as long
			}
			return err
		})
	}
	if err := group.Wait(); len(failures) == 0 {
		return err
	}
	return errors.Join(failures...)
}
