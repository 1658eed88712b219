package s3io

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/objstore"
)

// download reads one version of an object, and resumes after a broken connection. Its
// errors never match io.ErrUnexpectedEOF, so that a broken connection is not mistaken for
// a truncated archive.
type download struct {
	object
	ctx    context.Context
	body   io.ReadCloser // nil between connections
	etag   string
	size   int64
	offset int64
	err    error // once set, every Read returns it
}

func openObject(ctx context.Context, o object) (io.ReadCloser, int64, error) {
	d := &download{object: o, ctx: ctx}
	err := o.retry(ctx, o.opening, func() error {
		body, info, _, err := o.client.GetObject(ctx, o.bucket, o.key, minio.GetObjectOptions{})
		d.body, d.etag, d.size = body, info.ETag, info.Size
		return err
	})
	if errors.Is(err, objstore.ErrNotFound) {
		err = fs.ErrNotExist
	}
	if err != nil {
		return nil, 0, &fs.PathError{Op: "open", Path: o.name, Err: err}
	}
	return d, d.size, nil
}

func (d *download) Read(p []byte) (n int, err error) {
	if d.err != nil || len(p) == 0 {
		return 0, d.err
	}
	// Do returns as soon as any bytes arrive, so each broken connection gets the full
	// time for retries.
	err = d.backoff.Do(d.ctx, func() (err error) {
		n, err = d.read(p)
		return err
	})
	if errors.Is(err, io.EOF) {
		d.err = io.EOF
	} else if err != nil {
		d.err = fmt.Errorf("read %s at byte %d: %w", d.name, d.offset, err)
	}
	return n, d.err
}

// read makes one attempt, and returns bytes or an error but not both.
func (d *download) read(p []byte) (int, error) {
	if d.offset == d.size {
		return 0, io.EOF
	}
	if d.body == nil {
		if err := d.resume(); err != nil {
			return 0, err
		}
	}
	n, err := d.body.Read(p)
	d.offset += int64(n)
	if err == nil {
		return n, nil
	}
	d.disconnect()
	if errors.Is(err, io.EOF) && d.size < 0 {
		d.size = d.offset
	}
	switch {
	case n > 0:
		return n, nil
	case d.offset == d.size:
		return 0, io.EOF
	}
	return 0, d.client.Explain(d.ctx, d.bucket, err)
}

func (d *download) resume() error {
	var opts minio.GetObjectOptions
	if err := opts.SetMatchETag(d.etag); err != nil {
		return fmt.Errorf("the connection broke, and cannot be resumed: %w", err)
	}
	opts.Set("Range", fmt.Sprintf("bytes=%d-", d.offset))
	body, info, header, err := d.client.GetObject(d.ctx, d.bucket, d.key, opts)
	err = d.client.Explain(d.ctx, d.bucket, err)
	if errors.Is(err, objstore.ErrConflict) || errors.Is(err, objstore.ErrNotFound) {
		return ErrChanged
	} else if err != nil {
		return err
	}

	// The server may have ignored either header.
	if info.ETag != d.etag {
		return errors.Join(ErrChanged, body.Close())
	}
	first, size, err := objstore.ParseContentRange(header.Get("Content-Range"))
	if err != nil || first != d.offset {
		return errors.Join(errors.New("the connection broke, and the server cannot resume a download"), body.Close())
	}
	d.body, d.size = body, size
	return nil
}

func (d *download) disconnect() {
	if d.body != nil {
		_ = d.body.Close() // the bytes that were read are good either way
		d.body = nil
	}
}

func (d *download) Close() error {
	d.disconnect()
	d.err = fs.ErrClosed
	return nil
}
