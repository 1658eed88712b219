package s3io

import (
	"context"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"path"
	"strings"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/objstore"
)

// UploadMemory is the most that Prefix.Put buffers of an object of up to 78 GiB.
const UploadMemory = sendBudget + minPartSize

// MaxObjectSize is the most that Prefix.Put can write.
const MaxObjectSize = 3 << 40

// Prefix is the ordinary objects beneath s3://BUCKET/PREFIX. Its methods take keys
// relative to that, and retry transient failures. It is safe for concurrent use.
type Prefix struct {
	root object // its key is empty, or ends in a slash
}

// OpenPrefix returns the Prefix at cfg.URL. It sends no request.
func OpenPrefix(cfg objstore.Config, notes Notes) (*Prefix, error) {
	bucket, key, err := objstore.ParseS3URL(cfg.URL)
	if err != nil {
		return nil, err
	}
	if key != "" {
		key += "/"
	}
	client, err := objstore.NewClient(cfg)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", cfg.URL, err)
	}
	backoff := objstore.Backoff{For: cfg.RetryFor}
	return &Prefix{object{"s3://" + bucket + "/" + key, bucket, key, client, backoff, backoff, notes.For(cfg)}}, nil
}

// Key returns the prefix that goes before every relative key.
func (p *Prefix) Key() string { return p.root.key }

func (p *Prefix) object(key string) object {
	o := p.root
	o.name, o.key = o.name+key, o.key+key
	return o
}

// StoreBeneath returns the relative key, ending in a slash, under which the
// store that cfg names would lie beneath the S3 URL name.
func StoreBeneath(name string, cfg objstore.Config) (key string, beneath bool) {
	if !cfg.IsS3() || !objstore.IsS3URL(name) || canonical(name) == "" {
		return "", false
	}
	return strings.CutPrefix(canonical(cfg.URL), canonical(name))
}

// Read returns up to length bytes from offset, and the version of the object that they are
// from.
//
// If known has an ETag, any other version gives ErrChanged. If it has none, offset must be
// 0, known.Size may be a guess, and a missing object gives objstore.ErrNotFound.
func (p *Prefix) Read(ctx context.Context, known objstore.Info, offset, length int64) (data []byte, info objstore.Info, err error) {
	o, ranged := p.object(known.Key), known.Size > length
	err = o.retry(ctx, o.backoff, func() error {
		var opts minio.GetObjectOptions
		if known.ETag != "" {
			opts.Set("If-Match", `"`+known.ETag+`"`)
		}
		if ranged {
			opts.Set("Range", fmt.Sprintf("bytes=%d-%d", offset, offset+length-1))
		}
		body, got, header, err := o.client.GetObject(ctx, o.bucket, o.key, opts)
		if minio.ToErrorResponse(err).StatusCode == http.StatusRequestedRangeNotSatisfiable {
			// It has been replaced by a shorter one, which an attempt without a range finds.
			body, got, header, err = o.client.GetObject(ctx, o.bucket, o.key, minio.GetObjectOptions{})
		}
		if err != nil {
			return err
		}
		defer body.Close()
		first := int64(0)
		info, data = objstore.Info{Key: known.Key, Size: got.Size, ETag: got.ETag, Modified: got.LastModified}, nil
		if text := header.Get("Content-Range"); text != "" {
			if first, info.Size, err = objstore.ParseContentRange(text); err != nil {
				return err
			}
		}
		if first != offset || info.Size < offset {
			return nil // data stays nil, and the switch below finds the cause
		}
		data = make([]byte, min(length, info.Size-offset))
		_, err = io.ReadFull(body, data)
		return err
	})
	switch {
	case known.ETag != "" && (errors.Is(err, objstore.ErrConflict) || errors.Is(err, objstore.ErrNotFound) || err == nil && info.ETag != known.ETag):
		err = ErrChanged
	case err == nil && data == nil:
		err = errors.New("the server does not give sizes or ranges of objects")
	}
	if err != nil {
		return nil, info, fmt.Errorf("read %q: %w", o.name, err)
	}
	return data, info, nil
}

// expect returns objstore.ErrConflict unless the object has that ETag.
func (o object) expect(ctx context.Context, etag string) (info minio.ObjectInfo, err error) {
	err = o.retry(ctx, o.backoff, func() (err error) {
		info, err = o.client.StatObject(ctx, o.bucket, o.key, minio.StatObjectOptions{})
		return err
	})
	if err == nil && info.ETag != etag {
		err = objstore.ErrConflict
	}
	return info, err
}

// Written is the result of Put.
type Written struct {
	ETag string
	// Dropped names the headers of the replaced object that described its bytes, and
	// were left out.
	// The new object has all the others, and its tags.
	Dropped []string
}

// Put makes an object of the size bytes that fill writes. It replaces only the version
// with the ETag old. If old is empty, there must be no object. Otherwise it gives
// objstore.ErrConflict, which can also be the result of a lost reply.
//
// It calls fill again if the server wants the upload begun anew.
func (p *Prefix) Put(ctx context.Context, key, old string, size int64, fill func(io.Writer) error) (written Written, err error) {
	err = repeatVoid(func() (err error) {
		written, err = p.put(ctx, key, old, size, fill)
		return err
	})
	return written, err
}

func (p *Prefix) put(ctx context.Context, key, old string, size int64, fill func(io.Writer) error) (_ Written, err error) {
	o := p.object(key)
	u := newUpload(ctx, o)
	u.equalParts = int(max(minPartSize, (size+MaxParts-1)/MaxParts))
	u.only, u.buf = objstore.Condition{Absent: old == "", ETag: old}, make([]byte, 0, min(size, minPartSize))
	u.description.header = map[string]string{"Content-Type": mime.TypeByExtension(path.Ext(key))}
	if old != "" {
		// Some servers let a condition pass where the object has been deleted.
		var replaced minio.ObjectInfo
		if replaced, err = o.expect(ctx, old); err == nil {
			u.description, err = o.inherit(ctx, replaced)
		}
		if err != nil {
			err = fmt.Errorf("write %q: %w", o.name, err)
		}
	}
	if err == nil {
		err = fill(u)
	}
	if err == nil {
		err = u.Commit()
	} else {
		err = errors.Join(err, u.Abort())
	}
	if errors.Is(err, objstore.ErrNotFound) && old != "" {
		err = fmt.Errorf("write %q: %w", o.name, objstore.ErrConflict)
	}
	return Written{u.etag, u.dropped}, err
}

// Remove deletes the version of an object that has an ETag. A missing object is no error.
// Another version gives objstore.ErrConflict, unless it arrives in the instant between the
// check and the deletion, which S3 libraries cannot make conditional.
func (p *Prefix) Remove(ctx context.Context, key, etag string) error {
	o := p.object(key)
	once := o
	once.backoff = objstore.Backoff{For: -1}
	// Every attempt checks the version again.
	err := o.backoff.Do(ctx, func() error {
		if _, err := once.expect(ctx, etag); err != nil {
			return err
		}
		return o.client.Explain(ctx, o.bucket, o.client.RemoveObject(ctx, o.bucket, o.key, minio.RemoveObjectOptions{}))
	})
	if err != nil && !errors.Is(err, objstore.ErrNotFound) {
		return fmt.Errorf("delete %q: %w", o.name, err)
	}
	return nil
}
