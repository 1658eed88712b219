package bucketfs

import (
	"context"
	"crypto/rand"
	"errors"
	"syscall"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/wire"
)

// nameChanger serves mkdir, symlink, unlink, rmdir, rename and changes of attributes, each through an intent.
type nameChanger struct {
	*state
	editor   *editor
	uploader *uploader
	// outcomes has the intents of an earlier process, by request. The map does not change
	// after Adopt has returned.
	outcomes map[uint64]*outcome
}

// outcome is the result of an inherited intent. err is set before done is closed.
type outcome struct {
	done chan struct{}
	err  error
}

// change carries out an intent on its places. If an earlier process began to serve the same
// request, it returns the result of that instead.
func (c *nameChanger) change(ctx context.Context, in *intent, places ...place) error {
	if pack.IsNoWait(ctx) {
		return pack.ErrWouldWait
	}
	if earlier := c.outcomes[in.Request]; earlier != nil {
		if err := await(ctx, earlier.done); err != nil {
			return err
		}
		return earlier.err
	}
	if c.doneEarlier(in.Request) {
		c.mu.Lock()
		defer c.mu.Unlock()
		if n := places[len(places)-1].child(); n != nil && n.Unremoved == in.Request {
			return syscall.EIO // Status has the cause
		}
		return nil
	}
	unlock, err := c.lockPaths(ctx, exclusive, places...)
	if err != nil {
		return err
	}
	defer unlock()
	in.Token = rand.Text()
	if err := c.tryUpdate(func() error {
		for _, p := range places {
			if err := c.checkIntent(in, p); err != nil {
				return err
			}
			in.Names = append(in.Names, savedPlace{p.node.ID, p.name})
		}
		c.intents.record(in)
		return nil
	}); err != nil {
		return err
	}
	return c.carryOut(ctx, in, places)
}

// checkIntent checks a place of an intent. The caller holds state.mu.
func (c *nameChanger) checkIntent(in *intent, p place) error {
	switch {
	case in.Kind != doSetAttrs:
		return c.nodes.checkChange(p)
	case c.opts.ReadOnly:
		return syscall.EROFS
	case p != ownObject(p.node):
		return syscall.EINVAL
	}
	return nil
}

// inherit takes the path lock of an earlier process's intent, and returns a task that
// finishes the intent. Nothing else is running yet.
func (c *nameChanger) inherit(in *intent) (finish func(), err error) {
	count := map[string]int{doMkdir: 1, doUnlink: 1, doRmdir: 1, doRename: 2, doSymlink: 1, doSetAttrs: 1}[in.Kind]
	if count == 0 || len(in.Names) != count || !randomText.MatchString(in.Token) {
		return nil, wire.ErrMalformed
	}
	var places []place
	for _, saved := range in.Names {
		p := place{c.nodes.byID[saved.Dir], saved.Name}
		if p.node == nil || c.checkIntent(in, p) != nil {
			return nil, wire.ErrMalformed
		}
		places = append(places, p)
	}
	unlock, err := c.lockPaths(pack.NoWait, exclusive, places...)
	if err != nil {
		return nil, wire.ErrMalformed // the logged intents all held their locks at one time
	}
	o := &outcome{done: make(chan struct{})}
	in.inherited = true
	if in.Kind == doMkdir && in.Attrs.Perm == nil {
		in.Attrs = attrChange{Perm: &in.Mode, Mtime: new(now())}
	}
	c.intents.byRequest[in.Request], c.outcomes[in.Request] = in, o
	return func() {
		defer close(o.done)
		defer unlock()
		o.err = c.carryOut(c.tasks.ctx, in, places)
	}, nil
}

// awaitInherited returns once the intents of an earlier process have ended.
func (c *nameChanger) awaitInherited(ctx context.Context) error {
	for _, o := range c.outcomes {
		if err := await(ctx, o.done); err != nil {
			return err
		}
	}
	return nil
}

// carryOut does the work of an intent. The caller holds an exclusive lock on its places.
func (c *nameChanger) carryOut(ctx context.Context, in *intent, places []place) error {
	defer c.update(func() {
		if !c.tasks.cancelled() { // a successor finishes what Close has cut short
			c.intents.end(in)
		}
	})
	p := places[0]
	c.mu.Lock()
	key, err := c.nodes.key(p)
	n := p.child()
	c.mu.Unlock()
	switch {
	case in.Kind == doSetAttrs:
		return c.storeAttrs(ctx, in, p.node)
	case err != nil:
		return syscall.ENOENT
	case in.Kind == doMkdir || in.Kind == doSymlink:
		return c.make(ctx, in, p, key, n)
	case n == nil:
		return syscall.ESTALE // the kernel then looks the name up again
	case in.Kind == doUnlink:
		return c.unlink(ctx, in, p, key, n)
	case in.Kind == doRmdir:
		return c.rmdir(ctx, in, p, key, n)
	}
	return (&move{nameChanger: c, in: in, from: p, to: places[1]}).run()
}

// succeed ends an intent, and marks its request as done. Call it inside the update that
// makes the change visible.
func (c *nameChanger) succeed(in *intent) {
	c.markDone(in.Request)
	c.intents.end(in)
}

// make writes a directory's marker, or a symlink as s3fs does: an object with the target.
func (c *nameChanger) make(ctx context.Context, in *intent, p place, key string, existing *node) error {
	if existing != nil {
		return syscall.EEXIST
	}
	e, fileType := entry{Link: true, Size: int64(len(in.Target))}, uint32(syscall.S_IFLNK)
	if in.Kind == doMkdir {
		e, fileType, key = entry{Dir: true}, syscall.S_IFDIR, key+"/"
	}
	if len(key) > maxKey {
		return syscall.ENAMETOOLONG
	}
	etag, err := c.bucket.newWrite(key, "", in.Token).putSmall(ctx, c.nodes.changed(attrs{}, in.Attrs).metadata(fileType), in.Target)
	if e.Link {
		e.ETag = etag
	}
	if errors.Is(err, objstore.ErrConflict) {
		err = syscall.EEXIST
	}
	return c.tryUpdate(func() error {
		if err != nil {
			c.nodes.expire(p)
			return err
		}
		emptyAt, ok := c.nodes.absent[p] // when it was last known to have no keys
		if !ok {
			emptyAt = p.node.complete
		}
		n, err := c.nodes.observe(p, e, time.Now())
		if err != nil {
			return err
		}
		n.complete = emptyAt
		c.nodes.setCreated(n, in.Attrs)
		c.nodes.stored(n, etag)
		c.succeed(in)
		return nil
	})
}

func (c *nameChanger) unlink(ctx context.Context, in *intent, p place, key string, n *node) (err error) {
	if n.Dir {
		return syscall.EISDIR
	}
	c.editor.preserve(ctx, n)
	c.mu.Lock()
	dirty := n.dirty()
	c.mu.Unlock()
	switch {
	case dirty:
		err = c.removeBase(ctx, n, key)
	case in.inherited: // it may have been removed already, and another version stored since
		err = c.removeVersion(ctx, key, n.ETag)
	default:
		err = c.bucket.remove(ctx, key)
	}
	c.update(func() {
		c.nodes.expire(p)
		if err != nil {
			return
		}
		c.nodes.markEmptied(p.node)
		c.nodes.detachRemoved(n)
		if listed := p.child(); listed != nil && !listed.Dir { // a listing found it meanwhile
			c.nodes.detach(listed, time.Now())
		}
		c.succeed(in)
	})
	return err
}

// removeBase removes the version that a dirty file is based on. Any other version was never
// shown here, so it stays.
func (c *nameChanger) removeBase(ctx context.Context, n *node, key string) error {
	if len(n.spool.Unconfirmed) > 0 {
		if _, err := c.uploader.stat(ctx, n, key); err != nil {
			return err
		}
	}
	if n.ETag == "" {
		return nil
	}
	return c.removeVersion(ctx, key, n.ETag)
}

// removeVersion removes one version of an object. If it finds another version, it leaves
// that, reports a problem, and succeeds.
func (c *nameChanger) removeVersion(ctx context.Context, key, etag string) error {
	err := c.bucket.removeVersion(ctx, key, etag)
	if !errors.Is(err, objstore.ErrConflict) {
		return err
	}
	c.update(func() {
		c.reports.problem(keyTopic(key), "%q was changed by someone else while it was being moved or removed here, so their version stays", c.bucket.url(key))
	})
	return nil
}

// checkEmpty fails unless a directory can be removed or replaced. dir may be nil. It
// returns the ETag of the directory's marker, if it has one.
func (c *nameChanger) checkEmpty(ctx context.Context, key string, dir *node) (marker string, err error) {
	c.mu.Lock()
	permanent := dir != nil && dir.permanent
	hasLocalChildren := dir != nil && len(c.nodes.localChildren(dir)) > 0
	c.mu.Unlock()
	if permanent {
		return "", syscall.EBUSY
	}
	if hasLocalChildren {
		return "", syscall.ENOTEMPTY
	}
	p, err := c.bucket.list(ctx, query{prefix: key + "/", limit: 2})
	for _, e := range p.entries {
		if e.Key != "" || e.Size > 0 {
			return "", syscall.ENOTEMPTY
		}
		marker = e.ETag
	}
	return marker, err
}

func (c *nameChanger) rmdir(ctx context.Context, in *intent, p place, key string, n *node) error {
	if !n.Dir {
		return syscall.ENOTDIR
	}
	_, err := c.checkEmpty(ctx, key, n)
	if err == nil {
		err = c.modernize(ctx, n, key)
	}
	if err == nil {
		err = c.bucket.remove(ctx, key+"/")
	}
	c.update(func() {
		c.nodes.expire(p)
		if err == nil {
			c.nodes.markEmptied(p.node)
			c.nodes.detachRemoved(n)
			c.succeed(in)
		}
	})
	return err
}
