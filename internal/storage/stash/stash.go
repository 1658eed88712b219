// Package stash keeps uploads in the store for a few hours, so that any daemon can use what one has taken in.
//
// An upload is a series of parts, and an index that is written last. Nothing but age removes them.
package stash

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
)

const (
	// Life is how long an upload can be read, counted from its beginning.
	Life = 6 * time.Hour
	// fresh is the age up to which Has reports an upload, so that its caller has time to use it.
	fresh = time.Hour

	// MaxBytes bounds one upload.
	MaxBytes = 4 << 30
	// maxTotal bounds those of a namespace. Uploads that begin below it are finished.
	maxTotal = 32 << 30

	partBytes = 8 << 20
	folder    = "stash/"
)

// index is a stored format.
type index struct {
	Format int          `json:"format"`
	ID     volume.Token `json:"id"`
	Parts  int          `json:"parts"`
	Began  time.Time    `json:"began"`
}

func (i index) partKey(s *volume.Store, part int) string {
	return s.Key(fmt.Sprintf("%s%s.%d", folder, i.ID, part))
}

// Put stores src under a name, which has no slash or dot, unless check refuses it. check reads it as it arrives.
func Put(ctx context.Context, s *volume.Store, name string, src io.Reader, check func(io.Reader) error) error {
	if kept, err := Expire(ctx, s); err != nil {
		return err
	} else if kept >= maxTotal {
		return errcode.Errorf(errcode.Limit, "this namespace has uploaded %d GiB for builds within %v; try again later", maxTotal>>30, Life)
	}
	checked, toCheck := io.Pipe()
	var checking errgroup.Group
	checking.Go(func() error {
		err := check(checked)
		if err == nil {
			_, err = io.Copy(io.Discard, checked)
		}
		checked.CloseWithError(err) // which ends the upload with it
		return err
	})
	i := index{Format: 1, ID: volume.NewToken(), Began: time.Now().UTC()}
	err := i.putParts(ctx, s, io.TeeReader(src, toCheck))
	toCheck.CloseWithError(err)
	if refusal := checking.Wait(); err == nil {
		err = refusal
	}
	if err != nil {
		for part := range i.Parts {
			_ = s.Objects().Delete(context.WithoutCancel(ctx), i.partKey(s, part)) // or else it expires
		}
		return err
	}
	text, err := json.Marshal(i)
	if err == nil {
		_, err = s.Objects().Put(ctx, s.Key(folder+name), text, objstore.Condition{})
	}
	return err
}

func (i *index) putParts(ctx context.Context, s *volume.Store, src io.Reader) error {
	var part bytes.Buffer
	for ; ; i.Parts++ {
		part.Reset()
		if n, err := part.ReadFrom(io.LimitReader(src, partBytes)); err != nil || n == 0 {
			return err
		} else if i.Parts == MaxBytes/partBytes {
			return errcode.Errorf(errcode.Invalid, "an upload may have %d GiB", MaxBytes>>30)
		}
		if _, err := s.Objects().Put(ctx, i.partKey(s, i.Parts), part.Bytes(), objstore.Condition{}); err != nil {
			return err
		}
	}
}

var errGone = errcode.Errorf(errcode.NotFound, "its files were not uploaded within the last %v", Life)

func get(ctx context.Context, s *volume.Store, key string) ([]byte, error) {
	data, _, err := s.Objects().Get(ctx, key, objstore.Range{})
	if errors.Is(err, objstore.ErrNotFound) {
		err = errGone
	}
	return data, err
}

func readIndex(ctx context.Context, s *volume.Store, name string) (i index, err error) {
	text, err := get(ctx, s, s.Key(folder+name))
	if err == nil {
		err = volume.DecodeVersioned(text, &i)
	}
	return i, err
}

// Has reports whether an upload exists, and will last for hours yet.
func Has(ctx context.Context, s *volume.Store, name string) (bool, error) {
	i, err := readIndex(ctx, s, name)
	if errors.Is(err, errGone) {
		return false, nil
	}
	return err == nil && time.Since(i.Began) < fresh, err
}

// Open returns an upload's bytes.
func Open(ctx context.Context, s *volume.Store, name string) (io.Reader, error) {
	i, err := readIndex(ctx, s, name)
	return &reader{ctx: ctx, store: s, index: i}, err
}

type reader struct {
	ctx   context.Context
	store *volume.Store
	index index
	next  int
	rest  []byte
}

func (r *reader) Read(b []byte) (n int, err error) {
	if len(r.rest) == 0 {
		if r.next >= r.index.Parts {
			return 0, io.EOF
		} else if r.rest, err = get(r.ctx, r.store, r.index.partKey(r.store, r.next)); err != nil {
			return 0, err
		}
		r.next++
	}
	n = copy(b, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}

// Expire deletes what is older than Life, and returns the size of the rest.
func Expire(ctx context.Context, s *volume.Store) (kept int64, err error) {
	objects, err := s.Objects().List(ctx, s.Key(folder))
	for _, object := range objects {
		if time.Since(object.Modified) <= Life {
			kept += object.Size
		} else if err == nil {
			err = s.Objects().Delete(ctx, object.Key)
		}
	}
	return kept, err
}
