// Package s3io reads and writes the places where an archive can be: a file, "-" for
// standard input or output, or s3://BUCKET/KEY. Prefix reaches the ordinary objects
// beneath a prefix, and Write is how any ordinary object is written.
//
// The functions that take a name use an objstore.Config only to reach S3, and ignore its
// URL.
package s3io

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"wsfs/internal/storage/objstore"
)

// Stdio is the name of standard input and standard output.
const Stdio = "-"

// ErrChanged reports that an object was replaced or removed while it was read.
var ErrChanged = errors.New("the object changed while it was being read")

var errFinished = errors.New("already committed or aborted")

// Writer takes the bytes of a new archive. Until Commit, the name keeps what it
// held before; only pipes, devices and inherited descriptors are written straight
// through. A Writer is not safe for concurrent use.
type Writer interface {
	io.Writer

	// Commit makes the bytes durable under the name, all at once. After a failed
	// Write it fails too. It cleans up after its own failure, which leaves under
	// the name either the old content or, if only the reply was lost, all the new.
	Commit() error

	// Abort discards the bytes, even if the context has ended. After Commit it
	// does nothing, so it can be deferred.
	Abort() error
}

// Open returns the bytes at name and their number, or -1 if that is unknown. A
// missing file or object matches fs.ErrNotExist. An S3 download lasts no longer
// than ctx, and resumes after a broken connection.
func Open(ctx context.Context, name string, cfg objstore.Config) (io.ReadCloser, int64, error) {
	switch {
	case name == Stdio:
		return io.NopCloser(os.Stdin), -1, nil
	case isURL(name):
		o, err := newObject(name, cfg)
		if err != nil {
			return nil, 0, err
		}
		return openObject(ctx, o)
	}
	return openFile(name)
}

// Create returns a Writer that replaces name. Once ctx has ended, Write and
// Commit fail.
func Create(ctx context.Context, name string, cfg objstore.Config, notes Notes) (Writer, error) {
	if !isURL(name) {
		return createFile(ctx, name)
	}
	o, err := newObject(name, cfg)
	if err != nil {
		return nil, err
	}
	o.notes = notes.For(cfg)
	return newUpload(ctx, o), nil
}

// InsideStore reports whether name, an S3 URL or a path, is the location of the
// store that cfg names or lies beneath it, where nothing else may be written.
func InsideStore(name string, cfg objstore.Config) bool {
	if name == Stdio || objstore.IsS3URL(name) != cfg.IsS3() {
		return false
	}
	inner, outer := canonical(name), canonical(cfg.URL)
	return inner != "" && outer != "" && strings.HasPrefix(inner, outer)
}

// canonical returns the one spelling of name that ends in a slash, or "" if name is
// invalid.
func canonical(name string) string {
	if objstore.IsS3URL(name) {
		bucket, key, err := objstore.ParseS3URL(name)
		if err != nil {
			return ""
		}
		return strings.TrimSuffix(bucket+"/"+key, "/") + "/"
	}
	if id := (objstore.Config{URL: name}).ID(); id != "" {
		return strings.TrimSuffix(id, "/") + "/"
	}
	return ""
}

func isURL(name string) bool {
	scheme, _, ok := strings.Cut(name, "://")
	return ok && !strings.Contains(scheme, "/")
}

// object is a key in a bucket, with the means to reach it.
type object struct {
	name, bucket, key string
	client            *objstore.Client
	backoff           objstore.Backoff
	opening           objstore.Backoff // for the first request
	notes             *Notebook        // nil if it is only read
}

// Check returns an error if name does not have the form of a file, - or an object. It does
// not look for what name stands for.
func Check(name string) (err error) {
	if name == "" {
		return errors.New("the name is empty: an archive is a file, - or s3://BUCKET/KEY")
	}
	if isURL(name) {
		_, _, err = parseObject(name)
	}
	return err
}

func parseObject(name string) (bucket, key string, err error) {
	if !objstore.IsS3URL(name) {
		scheme, _, _ := strings.Cut(name, "://")
		return "", "", fmt.Errorf("unknown scheme %q: an archive is a file, - or s3://BUCKET/KEY", scheme)
	}
	bucket, key, err = objstore.ParseS3URL(name)
	if err == nil && (key == "" || strings.HasSuffix(name, "/")) {
		err = fmt.Errorf("%s names no object: write s3://BUCKET/KEY", name)
	}
	return bucket, key, err
}

func newObject(name string, cfg objstore.Config) (object, error) {
	bucket, key, err := parseObject(name)
	if err != nil {
		return object{}, err
	}
	client, err := objstore.NewClient(cfg)
	if err != nil {
		return object{}, fmt.Errorf("%s: %w", name, err)
	}
	backoff := objstore.Backoff{For: cfg.RetryFor}
	return object{name, bucket, key, client, backoff, backoff.FirstContact(), nil}, nil
}

// retry repeats a call of minio-go, and explains its error.
func (o object) retry(ctx context.Context, b objstore.Backoff, call func() error) error {
	return b.Do(ctx, func() error {
		err := call()
		if errors.Is(err, objstore.ErrConflict) {
			return err // Write has worked that out, and Explain knows only minio-go's errors
		}
		if hasCode(err, "XMinioInvalidObjectName") || hasCode(err, "XMinioInvalidResourceName") || hasCode(err, "KeyTooLongError") {
			return fmt.Errorf("%w: %w", objstore.ErrInvalidKey, err)
		}
		return o.client.Explain(ctx, o.bucket, err)
	})
}

// retrier returns retry with a backoff, as Write.Retry.
func (o object) retrier(b objstore.Backoff) func(context.Context, func(context.Context) error) error {
	return func(ctx context.Context, call func(context.Context) error) error {
		return o.retry(ctx, b, func() error { return call(ctx) })
	}
}
