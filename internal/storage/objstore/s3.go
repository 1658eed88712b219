package objstore

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/minio/minio-go/v7"
)

// maxPrealloc bounds the memory that a reply's header alone can claim.
const maxPrealloc = 128 << 20

// s3Store keeps objects under a prefix of a bucket.
//
// MinIO before September 2025 lets a Put with an ETag succeed on a missing key,
// so an object that is changed conditionally must never be deleted.
type s3Store struct {
	client *Client
	bucket string
	prefix string // empty, or ends in a slash

	hasWritten atomic.Bool
}

func newS3(cfg Config) (*s3Store, error) {
	bucket, prefix, err := ParseS3URL(cfg.URL)
	if err != nil {
		return nil, err
	}
	if prefix != "" {
		prefix += "/"
	}
	client, err := NewClient(cfg)
	if err != nil {
		return nil, err
	}
	return &s3Store{client: client, bucket: bucket, prefix: prefix}, nil
}

func (s *s3Store) Get(ctx context.Context, key string, r Range) ([]byte, Info, error) {
	if err := checkGet(key, r); err != nil {
		return nil, Info{}, opError("get", key, err)
	}
	data, info, err := s.get(ctx, key, r)
	if statusOf(err) == http.StatusRequestedRangeNotSatisfiable {
		info, err = s.statPastEnd(ctx, key, r)
	}
	if err != nil {
		return nil, Info{}, opError("get", key, s.client.Explain(ctx, s.bucket, err))
	}
	return data, info, nil
}

func (s *s3Store) get(ctx context.Context, key string, r Range) ([]byte, Info, error) {
	var opts minio.GetObjectOptions
	switch {
	case r.Offset < 0:
		opts.Set("Range", fmt.Sprintf("bytes=%d", max(r.Offset, -math.MaxInt64)))
	case r.Length > 0 && r.Length <= math.MaxInt64-r.Offset:
		opts.Set("Range", fmt.Sprintf("bytes=%d-%d", r.Offset, r.Offset+r.Length-1))
	case r.Offset > 0:
		opts.Set("Range", fmt.Sprintf("bytes=%d-", r.Offset))
	}
	body, object, header, err := s.client.GetObject(ctx, s.bucket, s.prefix+key, opts)
	if err != nil {
		return nil, Info{}, err
	}
	defer body.Close()
	data, err := readBody(r, body, object.Size)
	if err != nil {
		return nil, Info{}, err
	}

	// Without Content-Range the server sent the whole object.
	first, size := int64(0), int64(len(data))
	if text := header.Get("Content-Range"); text != "" {
		if first, size, err = ParseContentRange(text); err != nil {
			return nil, Info{}, err
		}
	}
	start, end := r.Bounds(size)
	if start < first || end-first > int64(len(data)) {
		return nil, Info{}, fmt.Errorf("got %d bytes at %d, not the %d at %d", len(data), first, end-start, start)
	}
	return data[start-first : end-first], Info{key, size, object.ETag, object.LastModified}, nil
}

// readBody reads a body of the given length, or of any if that is negative.
func readBody(r Range, body io.Reader, length int64) ([]byte, error) {
	if length < 0 || length > maxPrealloc {
		return io.ReadAll(body) // net/http reports a cut as an error
	}
	data := r.buffer(length)
	_, err := io.ReadFull(body, data)
	return data, err
}

// statPastEnd fetches the Info that the refusal of an empty range leaves out.
func (s *s3Store) statPastEnd(ctx context.Context, key string, r Range) (Info, error) {
	object, err := s.client.StatObject(ctx, s.bucket, s.prefix+key, minio.StatObjectOptions{})
	if err != nil {
		return Info{}, err
	}
	if start, end := r.Bounds(object.Size); start != end {
		return Info{}, errors.New("the object grew while it was read")
	}
	return Info{key, object.Size, object.ETag, object.LastModified}, nil
}

// ParseContentRange returns the offset of a partial reply and the size of the
// whole object, from a header of the form "bytes FIRST-LAST/SIZE".
func ParseContentRange(header string) (first, size int64, err error) {
	rest, ok := strings.CutPrefix(header, "bytes ")
	span, total, _ := strings.Cut(rest, "/")
	from, _, _ := strings.Cut(span, "-")
	first, errFirst := strconv.ParseInt(from, 10, 64)
	size, errSize := strconv.ParseInt(total, 10, 64)
	if !ok || errFirst != nil || errSize != nil || first > size {
		return 0, 0, fmt.Errorf("malformed Content-Range %q", header)
	}
	return first, size, nil
}

func (s *s3Store) Put(ctx context.Context, key string, data []byte, c Condition) (string, error) {
	if err := checkPut(key, c); err != nil {
		return "", opError("put", key, err)
	}
	var upload minio.UploadInfo
	put := func() (err error) {
		upload, err = s.client.Put(ctx, s.bucket, s.prefix+key, BodyOf(data), c.Apply(minio.PutObjectOptions{}))
		return err
	}
	var err error
	if s.hasWritten.Load() { // keys that only read are denied at once
		err = RepeatDenied(put)
	} else {
		err = put()
	}
	if err == nil {
		s.hasWritten.Store(true)
		return upload.ETag, nil
	}

	status := statusOf(err)
	err = s.client.Explain(ctx, s.bucket, err)
	if c != (Condition{}) && status == http.StatusNotImplemented && !errors.Is(err, ErrEncryption) {
		err = noConditions("it answers 501 Not Implemented to them")
	} else if c.ETag != "" && errors.Is(err, ErrNotFound) {
		err = ErrConflict
	}
	return "", opError("put", key, err)
}

func (s *s3Store) List(ctx context.Context, prefix string) ([]Info, error) {
	return collect(ctx, s, prefix)
}

type beforeKey struct{}

// Before lets a List under ctx leave out the keys from end on, so that it costs
// no more however many those are. A store may return them all the same.
func Before(ctx context.Context, end string) context.Context {
	return context.WithValue(ctx, beforeKey{}, end)
}

func (s *s3Store) walk(ctx context.Context, prefix string, visit func(Info) error) error {
	const shortPage = 100
	opts := minio.ListObjectsOptions{Prefix: s.prefix + prefix, Recursive: true}
	end, bounded := ctx.Value(beforeKey{}).(string)
	if bounded {
		opts.MaxKeys = shortPage
	}
	for object := range s.client.ListObjectsIter(ctx, s.bucket, opts) {
		if object.Err != nil {
			return s.client.Explain(ctx, s.bucket, object.Err)
		}
		if bounded && object.Key >= s.prefix+end {
			break
		}
		if strings.HasSuffix(object.Key, "/") && object.Size == 0 {
			continue // a "folder" made by a console
		}
		if err := visit(Info{strings.TrimPrefix(object.Key, s.prefix), object.Size, object.ETag, object.LastModified}); err != nil {
			return err
		}
	}
	return ctx.Err() // the iterator ends silently when it is cancelled
}

func (s *s3Store) Delete(ctx context.Context, key string) error {
	if err := CheckKey(key); err != nil {
		return opError("delete", key, err)
	}
	err := s.client.Explain(ctx, s.bucket, s.client.RemoveObject(ctx, s.bucket, s.prefix+key, minio.RemoveObjectOptions{}))
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	return opError("delete", key, err)
}

// statusOf returns the HTTP status behind an error of minio-go, or zero.
func statusOf(err error) int {
	var reply minio.ErrorResponse
	if errors.As(err, &reply) {
		return reply.StatusCode
	}
	return 0
}
