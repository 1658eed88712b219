package bucketfs

import (
	"context"
	"crypto/rand"
	"errors"
	"path"
	"syscall"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/s3io"
	"wsfs/internal/workspace/vfs"
)

// A directory's marker is the empty object NAME/. Other tools leave old markers: an empty
// NAME_$folder$, or an empty NAME whose type or mode is that of a directory.

const folderSuffix = "_$folder$"

// marksDirectory reports whether the object NAME is an old marker.
func (e entry) marksDirectory() bool {
	return e.attributes != nil && e.Size == 0 && e.attributes.Type == syscall.S_IFDIR
}

// asDirectory returns the directory that a marker describes. The marker may be missing.
func (o object) asDirectory() object {
	return object{entry: entry{Dir: true, Modified: o.Modified, attributes: o.attributes}}
}

// statMarker is stat for the marker of the directory at a key.
func (b *bucket) statMarker(ctx context.Context, key string) (object, error) {
	if len(key) >= maxKey {
		return object{}, nil
	}
	return b.stat(ctx, key+"/")
}

// statFolder is stat for the old marker KEY_$folder$.
func (b *bucket) statFolder(ctx context.Context, key string) (object, error) {
	if key += folderSuffix; len(key) > maxKey || len(path.Base(key)) > vfs.MaxName {
		return object{}, nil
	}
	o, err := b.stat(ctx, key)
	if o.Size > 0 {
		return object{}, nil
	}
	return o, err
}

// oldMarkers returns those of the directory at a key.
func (b *bucket) oldMarkers(ctx context.Context, key string) (markers []object, err error) {
	var plain, folder object
	var group errgroup.Group
	group.Go(func() (err error) {
		plain, err = b.stat(ctx, key)
		return err
	})
	group.Go(func() (err error) {
		folder, err = b.statFolder(ctx, key)
		return err
	})
	if err := group.Wait(); err != nil {
		return nil, err
	}
	if plain.marksDirectory() {
		markers = append(markers, plain)
	}
	if folder.exists() {
		markers = append(markers, folder)
	}
	return markers, nil
}

// uncover comes before a name is made in a directory. MinIO does not list the keys beneath
// that of an object, so an old marker there must go.
func (c *nameChanger) uncover(ctx context.Context, dir *node) error {
	c.mu.Lock()
	covered := dir.Covered
	c.mu.Unlock()
	if !covered || c.opts.ReadOnly {
		return nil
	}
	if pack.IsNoWait(ctx) {
		return pack.ErrWouldWait
	}
	return c.withPathLock(ctx, exclusive, place{node: dir}, func() error {
		c.mu.Lock()
		key, err := c.nodes.keyOf(dir)
		c.mu.Unlock()
		if err == nil {
			err = c.modernize(ctx, dir, key)
		}
		c.update(func() {
			dir.Covered = err != nil
			c.log.nodeChanged(dir)
		})
		return err
	})
}

// modernize replaces the old markers of a directory by a marker, which is all that the
// rest of the mount has to change, move or remove. It may be repeated.
func (c *nameChanger) modernize(ctx context.Context, dir *node, key string) error {
	if dir == c.nodes.root {
		return nil // its old markers would lie outside the prefix
	}
	markers, err := c.bucket.oldMarkers(ctx, key)
	if err != nil || len(markers) == 0 {
		return err
	}
	w := c.bucket.newWrite(key+"/", "", rand.Text())
	if err := w.inherit(ctx, markers[0]); err != nil {
		return err
	}
	w.Header["Content-Type"] = s3io.DirectoryType
	if _, err := w.resend(ctx, markers[0]); err != nil && !errors.Is(err, objstore.ErrConflict) {
		return err
	}
	for _, o := range markers {
		if err := c.removeVersion(ctx, o.Key, o.ETag); err != nil {
			return err
		}
	}
	return nil
}
