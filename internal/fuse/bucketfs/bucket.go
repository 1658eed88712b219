package bucketfs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/s3io"
	"wsfs/internal/workspace/vfs"
)

// bucket sends the S3 requests of a mount. The keys that it takes include the prefix.
type bucket struct {
	client   *objstore.Client
	name     string
	prefix   string // empty, or ends in a slash
	backoff  objstore.Backoff
	budget   *Budget
	copyPart int64 // the size of a part in a copy
	notes    *s3io.Notebook
	pending  objstore.Pending
	noCopies atomic.Bool // the server has refused to copy a part
}

func newBucket(cfg objstore.Config, budget *Budget, notes s3io.Notes) (*bucket, error) {
	name, prefix, err := objstore.ParseS3URL(cfg.URL)
	if err != nil {
		return nil, err
	}
	client, err := objstore.NewClient(cfg)
	if err != nil {
		return nil, err
	}
	return &bucket{client: client, name: name, prefix: dirKey(prefix), backoff: objstore.Backoff{For: cfg.RetryFor}, budget: budget, copyPart: copyPart, notes: notes.For(cfg)}, nil
}

func (b *bucket) url(key string) string { return "s3://" + b.name + "/" + key }

// explain turns an error of minio-go into an errno or an error of objstore.
func (b *bucket) explain(ctx context.Context, err error) error {
	if _, ok := errors.AsType[*objstore.Error](err); ok || errors.Is(err, objstore.ErrConflict) {
		return err
	}
	if reply, ok := errors.AsType[minio.ErrorResponse](err); ok {
		switch reply.Code {
		case "KeyTooLongError":
			return syscall.ENAMETOOLONG
		case "XMinioInvalidObjectName", "XMinioInvalidResourceName":
			return syscall.EINVAL
		}
	}
	return b.client.Explain(ctx, b.name, err)
}

// retry repeats a call of minio-go, and explains its error. It honours pack.NoWait.
func (b *bucket) retry(ctx context.Context, call func(context.Context) error) error {
	if pack.IsNoWait(ctx) {
		return pack.ErrWouldWait
	}
	return b.pending.Do(ctx, b.backoff, func(ctx context.Context) error { return b.explain(ctx, call(ctx)) })
}

// entry is an object or a common prefix. The zero entry stands for neither.
type entry struct {
	Key      string `json:"key"` // after the prefix that was listed; a directory's ends in a slash or folderSuffix
	Dir      bool   `json:"dir,omitempty"`
	ETag     string `json:"etag,omitempty"`
	Size     int64  `json:"size,omitempty"`
	Modified int64  `json:"modified,omitempty"` // in seconds, which is all that HEAD tells
	Link     bool   `json:"-"`

	// attributes and Link come from the metadata. Only some servers put that into a listing.
	attributes *s3io.Attributes
	twinned    bool // a listed directory has an empty object of its name, which may be an old marker
}

func (e entry) exists() bool { return e.Dir || e.ETag != "" }

func (e entry) name() string {
	name, isPrefix := strings.CutSuffix(e.Key, "/")
	if e.Dir && !isPrefix {
		return strings.TrimSuffix(name, folderSuffix)
	}
	return name
}

func byKey(a, b entry) int { return strings.Compare(a.Key, b.Key) }

// entryOf takes a nil header for an object whose metadata is not known.
func entryOf(key string, o minio.ObjectInfo, header http.Header) entry {
	e := entry{Key: key, ETag: strings.Trim(o.ETag, `"`), Size: max(o.Size, 0), Modified: o.LastModified.Unix()}
	if header != nil {
		e.attributes = new(s3io.ParseAttributes(header))
		e.Link = e.Size > 0 && e.Size <= vfs.MaxTarget && e.attributes.Type == syscall.S_IFLNK
	}
	return e
}

// listedHeader returns the metadata that a listing has for an object, or nil.
func listedHeader(o minio.ObjectInfo) http.Header {
	if len(o.UserMetadata) == 0 {
		return nil
	}
	header := make(http.Header, len(o.UserMetadata))
	for name, value := range o.UserMetadata {
		header.Set(name, value)
	}
	return header
}

// object is an entry with its headers.
type object struct {
	entry
	header http.Header
	tagged bool
	covers bool // of a directory: its attributes are those of the old marker NAME
}

func (o object) token() string { return o.header.Get(s3io.TokenHeader) }

// stat returns the zero object for a missing key.
func (b *bucket) stat(ctx context.Context, key string) (o object, err error) {
	err = b.retry(ctx, func(ctx context.Context) (err error) {
		o, err = b.statOnce(ctx, key)
		return err
	})
	return o, err
}

func (b *bucket) statOnce(ctx context.Context, key string) (object, error) {
	info, err := b.client.StatObject(ctx, b.name, key, minio.StatObjectOptions{})
	if reply, ok := errors.AsType[minio.ErrorResponse](err); ok && reply.Code == minio.NoSuchKey {
		return object{}, nil
	}
	if err != nil {
		return object{}, err
	}
	o := object{entry: entryOf(key, info, info.Metadata), header: info.Metadata, tagged: info.UserTagCount > 0}
	if !info.Expires.IsZero() {
		o.header.Set("Expires", info.Expires.UTC().Format(http.TimeFormat))
	}
	return o, nil
}

// query asks for a page of a listing.
type query struct {
	prefix    string
	after     string // relative to prefix
	token     string // from the page before; it spares the server a search for after
	limit     int
	recursive bool
	described bool // with the objects' attributes, if the server can
}

type page struct {
	entries []entry // by key; the object named by the prefix itself has an empty one
	token   string  // empty on the last page
}

// list returns one page, which is empty only at the end of the listing.
func (b *bucket) list(ctx context.Context, q query) (p page, err error) {
	for {
		var result minio.ListBucketV2Result
		if err := b.retry(ctx, func(ctx context.Context) (err error) {
			result, err = b.listOnce(ctx, q)
			return err
		}); err != nil {
			return page{}, err
		}
		add := func(e entry) {
			key, beneath := strings.CutPrefix(e.Key, q.prefix)
			if beneath && (q.after == "" || key > q.after) {
				e.Key = strings.Clone(key)
				p.entries = append(p.entries, e)
			}
		}
		for _, o := range result.Contents {
			e := entryOf(o.Key, o, listedHeader(o))
			e.Dir = !q.recursive && strings.HasSuffix(o.Key, "/")
			add(e)
		}
		for _, common := range result.CommonPrefixes {
			add(entry{Key: common.Prefix, Dir: true})
		}
		slices.SortFunc(p.entries, byKey)
		p.entries = slices.CompactFunc(p.entries, func(a, b entry) bool { return a.Key == b.Key })
		if !result.IsTruncated {
			return p, nil
		}
		if result.NextContinuationToken == q.token {
			return page{}, errors.New("the server's listing does not advance")
		}
		q.token = result.NextContinuationToken
		if len(p.entries) > 0 {
			p.token = q.token
			return p, nil
		}
	}
}

// listOnce requests one page. minio-go has no such call that takes a context, so a
// cancelled request runs on until the transport times it out. Budget.listers bounds how
// many do.
func (b *bucket) listOnce(ctx context.Context, q query) (minio.ListBucketV2Result, error) {
	delimiter, after := "/", ""
	if q.recursive {
		delimiter = ""
	}
	if q.token == "" && q.after != "" {
		after = q.prefix + q.after
	}
	list := b.client.ListObjectsV2
	if q.described {
		list = b.client.ListDescribed
	}
	var result minio.ListBucketV2Result
	var err error
	if err := b.budget.listers.Acquire(ctx, 1); err != nil {
		return result, err
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer b.budget.listers.Release(1)
		result, err = list(b.name, q.prefix, after, q.token, delimiter, q.limit)
	}()
	if err := await(ctx, done); err != nil {
		return minio.ListBucketV2Result{}, err
	}
	return result, err
}

// firstBeneath returns the first entry whose key starts with key and a slash.
func (b *bucket) firstBeneath(ctx context.Context, key string) (first entry, found bool, err error) {
	if len(key) >= maxKey {
		return entry{}, false, nil
	}
	p, err := b.list(ctx, query{prefix: key + "/", limit: 2})
	if len(p.entries) == 0 {
		return entry{}, false, err
	}
	return p.entries[0], true, err
}

// get passes use a range of one version, in one attempt. Any other version gives
// objstore.ErrConflict.
func (b *bucket) get(ctx context.Context, key, etag string, offset, length int64, use func(io.Reader) error) error {
	var opts minio.GetObjectOptions
	if err := errors.Join(opts.SetMatchETag(etag), opts.SetRange(offset, offset+length-1)); err != nil {
		return err
	}
	body, info, header, err := b.client.GetObject(ctx, b.name, key, opts)
	if reply, ok := errors.AsType[minio.ErrorResponse](err); ok &&
		(reply.Code == minio.NoSuchKey || reply.StatusCode == http.StatusPreconditionFailed || reply.StatusCode == http.StatusRequestedRangeNotSatisfiable) {
		return objstore.ErrConflict
	} else if err != nil {
		return err
	}
	defer body.Close()
	if info.ETag != etag { // a server or a cache may ignore the condition
		return objstore.ErrConflict
	}
	var first int64
	if text := header.Get("Content-Range"); text != "" {
		if first, _, err = objstore.ParseContentRange(text); err != nil {
			return err
		}
	}
	if first != offset {
		return fmt.Errorf("got the bytes at %d, not those at %d", first, offset)
	}
	return use(body)
}

// read fills buf from one version.
func (b *bucket) read(ctx context.Context, key, etag string, offset int64, buf []byte) error {
	return b.retry(ctx, func(ctx context.Context) error {
		return b.get(ctx, key, etag, offset, int64(len(buf)), func(r io.Reader) error {
			_, err := io.ReadFull(r, buf)
			return err
		})
	})
}

// downloadPart is the size of the ranges in which download fetches an object.
const downloadPart = 8 << 20

// download copies the first size bytes of one version to a file.
func (b *bucket) download(ctx context.Context, key, etag string, to *os.File, size int64) error {
	if size == 0 {
		return nil
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(partsAtOnce)
	for offset := int64(0); offset < size && ctx.Err() == nil; offset += downloadPart {
		length := min(downloadPart, size-offset)
		group.Go(func() error {
			var diskErr error
			err := b.retry(ctx, func(ctx context.Context) error {
				return b.get(ctx, key, etag, offset, length, func(r io.Reader) error {
					_, err := io.CopyN(io.NewOffsetWriter(to, offset), r, length)
					if _, onDisk := errors.AsType[*os.PathError](err); onDisk { // a retry would not help
						diskErr, err = err, nil
					}
					return err
				})
			})
			return errors.Join(err, diskErr)
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	if info, err := to.Stat(); err != nil || info.Size() != size {
		return errors.Join(err, context.Canceled) // the loop ended early
	}
	return nil
}

// remove deletes whatever version there is.
func (b *bucket) remove(ctx context.Context, key string) error {
	err := b.retry(ctx, func(ctx context.Context) error {
		return b.client.RemoveObject(ctx, b.name, key, minio.RemoveObjectOptions{})
	})
	if errors.Is(err, objstore.ErrNotFound) {
		return nil
	}
	return err
}

// removeVersion deletes one version. If it finds another, it leaves that and gives
// objstore.ErrConflict. It checks the ETag first, since many servers have no conditional
// delete.
func (b *bucket) removeVersion(ctx context.Context, key, etag string) error {
	err := b.retry(ctx, func(ctx context.Context) error {
		o, err := b.statOnce(ctx, key)
		if err != nil || !o.exists() {
			return err
		}
		if o.ETag != etag {
			return objstore.ErrConflict
		}
		err = b.client.RemoveObject(objstore.IfMatch(ctx, etag), b.name, key, minio.RemoveObjectOptions{})
		if reply, ok := errors.AsType[minio.ErrorResponse](err); ok && reply.StatusCode == http.StatusNotImplemented {
			return b.client.RemoveObject(ctx, b.name, key, minio.RemoveObjectOptions{})
		}
		return err
	})
	if errors.Is(err, objstore.ErrNotFound) {
		return nil
	}
	return err
}
