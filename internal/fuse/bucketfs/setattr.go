package bucketfs

import (
	"context"
	"errors"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/s3io"
)

// maxResent is the largest object whose metadata is changed by sending its bytes again.
// That takes fewer requests than a copy on the server, and its ETag stays its MD5.
const maxResent = 256 << 10

// ownObject returns the place whose lock covers a node's object, and nothing beneath it.
func ownObject(n *node) place {
	if n.Dir {
		return place{n, "."}
	}
	return place{node: n}
}

// setAttrs serves chmod, chown and utimes. Unless the file is dirty, the change is in the
// bucket on return.
func (c *nameChanger) setAttrs(ctx context.Context, request uint64, n *node, change attrChange) error {
	done := false
	err := c.withPathLock(ctx, exclusive, ownObject(n), func() error {
		c.update(func() { done = c.setAttrsHere(n, change) })
		return nil
	})
	if err != nil || done {
		return err
	}
	return c.change(ctx, &intent{Request: request, Kind: doSetAttrs, Attrs: change}, ownObject(n))
}

// setAttrsHere makes a change that needs no request, and reports whether it did. Call it
// inside update.
func (c *nameChanger) setAttrsHere(n *node, change attrChange) bool {
	key, _ := c.nodes.keyOf(n)
	hasObject := key != "" && !n.mountPoint && (!n.Dir || len(key) < maxKey)
	if hasObject && !n.dirty() && c.nodes.changed(n.attrs, change) != n.attrs {
		return false
	}
	c.nodes.setAttrs(n, change)
	return true
}

// storeAttrs carries out doSetAttrs.
func (c *nameChanger) storeAttrs(ctx context.Context, in *intent, n *node) (err error) {
	var key string
	done := false
	c.update(func() {
		key, _ = c.nodes.keyOf(n)
		done = c.setAttrsHere(n, in.Attrs)
	})
	if done {
		return nil
	}
	if n.Dir {
		if err := c.modernize(ctx, n, key); err != nil {
			return err
		}
		key += "/"
	}
	o, err := c.bucket.stat(ctx, key)
	if err != nil {
		return err
	}
	etag := o.ETag
	switch {
	case o.token() == in.Token: // an earlier process got that far
	case !n.Dir && o.ETag != n.ETag:
		err = objstore.ErrConflict
	default:
		var wanted s3io.Attributes
		c.update(func() {
			c.nodes.describe(n, o) // someone else may have changed another attribute
			wanted = c.nodes.changed(n.attrs, in.Attrs).metadata(n.fileType())
		})
		etag, err = c.rewrite(ctx, c.bucket.newWrite(key, o.ETag, in.Token), o, wanted)
	}
	return c.tryUpdate(func() error {
		if errors.Is(err, objstore.ErrConflict) || errors.Is(err, s3io.ErrChanged) {
			c.nodes.markStale(n)
			return objstore.ErrConflict // the kernel tries again, with the new version
		} else if err != nil {
			return err
		}
		c.nodes.setAttrs(n, in.Attrs)
		c.nodes.stored(n, etag)
		c.succeed(in)
		return nil
	})
}

// rewrite replaces an object by one that differs only in its attributes. The zero object
// stands for a directory without a marker.
func (c *nameChanger) rewrite(ctx context.Context, w *objectWrite, o object, wanted s3io.Attributes) (etag string, err error) {
	if !o.exists() {
		return w.putSmall(ctx, wanted, nil)
	}
	if err := w.inherit(ctx, o); err != nil {
		return "", err
	}
	wanted.AddTo(w.Header)
	w.markExtends(o, 0)
	if o.Size <= maxResent {
		return w.resend(ctx, o)
	}
	if etag, err = w.copyWhole(ctx, o); !errors.Is(err, errNoCopy) {
		return etag, err
	}
	var f *spoolFile
	if err := c.tryUpdate(func() (err error) {
		f, err = c.spool.create(0, o.Size)
		return err
	}); err != nil {
		return "", err
	}
	defer c.update(func() { c.spool.discard(f) })
	if err := c.bucket.download(ctx, o.Key, o.ETag, f.file, o.Size); err != nil {
		return "", err
	}
	return w.upload(ctx, f.file, o.Size)
}
