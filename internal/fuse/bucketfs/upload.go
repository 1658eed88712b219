package bucketfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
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
	"wsfs/internal/storage/s3io"
	"wsfs/internal/workspace/vfs"
)

const (
	// retryAfter is how soon a failed upload is tried again, and an open log is uploaded.
	retryAfter    = 10 * time.Second
	objectsAtOnce = 16
	// logsLimit bounds how long UploadLogs waits for the bucket.
	logsLimit = 5 * time.Second

	// The name of a copy is the file's name, one of these, and the start of a token.
	conflictMark = ".conflict-"
	partialMark  = ".partial-"
	// A copy that lacks the first bytes of its file then has this, and their number.
	fromMark = "-from-"
)

// uploadError is a failure that Status already shows.
type uploadError struct{ error }

func (e uploadError) Unwrap() error { return e.error }

// uploader turns dirty spool files into objects.
type uploader struct {
	*state
	editor        *editor
	retryAfter    time.Duration
	retriesPaused atomic.Bool // from a drain until the next request
	listConflicts atomic.Bool // conflict copies are added to what Rescue returns

	// Guarded by state.mu.
	running map[*node]chan struct{} // uploads in the background; each channel is closed at the end
	retry   *time.Timer             // set while a failed upload or a log waits
}

// stat returns the object at a file's key. If one of the file's unconfirmed uploads made
// that object, it becomes the version that the file is based on. n may be nil. The caller
// holds a path lock.
func (s *state) stat(ctx context.Context, n *node, key string) (object, error) {
	o, err := s.bucket.stat(ctx, key)
	s.update(func() {
		if err == nil && n != nil && n.spool != nil && slices.Contains(n.spool.Unconfirmed, o.token()) {
			n.ETag = o.ETag
			s.log.nodeChanged(n)
		}
	})
	return o, err
}

// send uploads a dirty file through w, with the headers and tags of the object like. If
// that is the file's version, the server copies the bytes that have not changed. It gives
// s3io.ErrChanged if it needs bytes of a version that is gone. The caller holds an exclusive
// path lock.
func (u *uploader) send(ctx context.Context, n *node, w *objectWrite, like object) (etag string, err error) {
	u.mu.Lock()
	f, size, stored, a := n.spool, n.Size, n.spool.Stored, n.metadata(syscall.S_IFREG)
	isBase := like.exists() && like.ETag == n.ETag
	u.mu.Unlock()
	if err := w.describeNewContent(ctx, like, a); err != nil {
		return "", err
	}
	if isBase && stored == like.Size {
		w.markExtends(like, size-stored)
	}
	if isBase {
		etag, err = w.copyAndAdd(ctx, like, stored, f, size)
		if movedAway := like.Key != w.Key && errors.Is(err, s3io.ErrChanged); !movedAway && !errors.Is(err, errNoCopy) {
			return etag, err
		}
	}
	if err := u.editor.ensureSpoolFile(ctx, n, everything, func() { f = n.spool }); errors.Is(err, objstore.ErrConflict) {
		return "", s3io.ErrChanged
	} else if err != nil {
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
		if errors.Is(err, s3io.ErrChanged) {
			err = objstore.ErrConflict
		}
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
	if errors.Is(err, objstore.ErrConflict) && n.spool.Base > 0 {
		return u.uploadAddition(ctx, n, key)
	}
	var copyName, copyKey string
	if errors.Is(err, objstore.ErrConflict) {
		u.update(func() {
			n.spool.ConflictToken = cmp.Or(n.spool.ConflictToken, n.spool.Token)
			u.log.nodeChanged(n)
			dir := strings.TrimSuffix(key, n.Name)
			copyName = nameOfCopy(n.Name, conflictMark, n.spool.ConflictToken, 0, len(dir))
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
		u.nodes.stored(n, etag)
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

// uploadAddition is upload for a file that someone else has changed, when the spool file has
// only what was added here. That is all that the conflict copy can have.
func (u *uploader) uploadAddition(ctx context.Context, n *node, key string) error {
	kept, err := u.uploadBeside(ctx, n, key, conflictMark)
	if err != nil {
		return err
	}
	return fmt.Errorf("%w: %v", objstore.ErrConflict, kept)
}

// uploadPartial is upload for an interrupted file.
func (u *uploader) uploadPartial(ctx context.Context, n *node, key string) (err error) {
	var written bool
	u.update(func() {
		if written = n.spool.Written; !written && n.writers == 0 { // it was only opened, so let the name show the object again
			u.nodes.markClean(n)
			u.nodes.giveUp(n)
		}
	})
	if written {
		_, err = u.uploadBeside(ctx, n, key, partialMark)
	}
	return err
}

// uploadBeside stores a spool file as a copy beside its object. The node becomes that copy,
// unless the copy lacks its first bytes. Then it is stale, and takes no more writes.
func (u *uploader) uploadBeside(ctx context.Context, n *node, key, mark string) (Kept, error) {
	u.mu.Lock()
	f, size, a := n.spool, n.Size, n.metadata(syscall.S_IFREG)
	u.mu.Unlock()
	copied, err := u.bucket.putBeside(ctx, key, mark, io.NewSectionReader(f.file, 0, size-f.Base), f.Base, a)
	kept := Kept{u.bucket.url(key), u.bucket.url(copied.Key)}
	return kept, u.tryUpdate(func() error {
		if err != nil {
			return u.failed(n, key, err)
		}
		n.Interrupted = false
		u.nodes.markClean(n)
		if f.Base == 0 {
			u.nodes.stored(n, copied.ETag)
			u.renameToCopy(n, path.Base(copied.Key))
		} else {
			u.handles.markDiverted(n)
			u.nodes.expire(place{n.parent, path.Base(copied.Key)})
			u.nodes.giveUp(n)
		}
		if mark == partialMark || u.listConflicts.Load() {
			u.reports.copyMade(kept)
		}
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

// nameOfCopy returns the name for a copy of a file from base on. It shortens the file's name
// if the result would be too long for a directory whose key has dirLength bytes.
func nameOfCopy(name, mark, token string, base int64, dirLength int) string {
	suffix := mark + strings.ToLower(token[:8])
	if base > 0 {
		suffix += fmt.Sprint(fromMark, base)
	}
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

// flush serves an fsync, or a close by a process, which is 0 if it is not known. A close by
// another than the opener uploads nothing, since each child that has inherited a descriptor
// closes it. The opener's close or the release does that.
func (u *uploader) flush(ctx context.Context, h *handle, fsync bool, closer uint32) error {
	u.mu.Lock()
	byOpener := closer == 0 || h.Opener == 0 || closer == h.Opener
	due := h.node.dirty() && (fsync || h.Write && h.node.spool.Written && byOpener)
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
func (u *uploader) uploadSoon(n *node) { u.uploadSoonIf(n, isClosed) }

func isClosed(n *node) bool { return n.writers == 0 }

// isLog reports whether a dirty file has only been added to, and by O_APPEND. It can be
// uploaded while it is open, since that takes nothing from its object.
func isLog(n *node) bool { return n.spool.Appended && !n.spool.Rewritten && !n.Interrupted }

// noteAppend arranges the upload of a file that was written through a handle with O_APPEND.
func (u *uploader) noteAppend(n *node) {
	u.update(func() {
		if !n.dirty() {
			return
		}
		if !n.spool.Appended {
			n.spool.Appended = true
			u.log.nodeChanged(n)
		}
		u.retryLater()
	})
}

// noteRelease arranges the upload of a file whose handle has just been closed. Call it inside
// update.
//
// Once only appenders are left, what others did to the file is complete. So a log that
// ": > log" has emptied is still a log.
func (u *uploader) noteRelease(h *handle) {
	n := h.node
	if n.dirty() && n.spool.Rewritten && h.Write && !h.Append && !h.Killed && n.writers == n.appenders {
		n.spool.Rewritten = false
		u.log.nodeChanged(n)
		if isLog(n) {
			u.retryLater()
		}
	}
	u.uploadSoon(n)
}

// uploadSoonIf is uploadSoon with another condition.
func (u *uploader) uploadSoonIf(n *node, wanted func(*node) bool) {
	due := func() bool { return n.dirty() && wanted(n) }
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
		if n.dirty() && isLog(n) {
			u.retryLater()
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

// retryLater arranges an upload of the logs, and of the dirty files that nobody is writing.
// The caller holds state.mu.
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
			u.uploadSoonIf(n, func(n *node) bool { return isClosed(n) || isLog(n) })
		}
	})
}

// stopRetrying cancels retryLater. The caller holds state.mu.
func (u *uploader) stopRetrying() {
	if u.retry != nil {
		u.retry.Stop()
	}
}

// uploadAll uploads the dirty files that are wanted.
func (u *uploader) uploadAll(ctx context.Context, wanted func(*node) bool) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(u.tasks.ctx, func() { cancel(nil) })()
	var dirty []*node
	u.mu.Lock()
	for n := range u.spool.nodes {
		if n.dirty() && wanted(n) {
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
