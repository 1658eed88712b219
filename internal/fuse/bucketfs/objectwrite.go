package bucketfs

import (
	"context"
	"crypto/md5"
	"encoding/base64"
	"errors"
	"io"
	"maps"
	"net/http"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/objstore"
)

const (
	maxParts     = 10_000 // S3's limit
	uploadPart   = 16 << 20
	copyPart     = 512 << 20
	partsAtOnce  = 4
	abortTimeout = 3 * time.Second

	// tokenHeader lets a write whose reply was lost, or whose process died,
	// recognize its own object.
	tokenHeader = "X-Amz-Meta-Wsfs-Upload"
)

var errSourceChanged = errors.New("the object to copy was changed by someone else")

// write is one conditional write of an object. If its condition fails, it gives
// objstore.ErrConflict.
type write struct {
	*bucket
	key    string
	over   string // the ETag to replace; empty if there must be no object
	token  string
	header map[string]string
	tags   map[string]string
}

func (b *bucket) newWrite(key, over, token string) *write {
	return &write{bucket: b, key: key, over: over, token: token, header: map[string]string{}}
}

func (w *write) description() minio.PutObjectOptions {
	header := maps.Clone(w.header)
	header[tokenHeader] = w.token
	opts := minio.PutObjectOptions{UserMetadata: header, UserTags: w.tags, ContentType: header["Content-Type"], DisableContentSha256: true}
	delete(header, "Content-Type")
	return opts
}

func (w *write) conditional(opts minio.PutObjectOptions) minio.PutObjectOptions {
	if w.over == "" {
		opts.SetMatchETagExcept("*")
	} else {
		opts.SetMatchETag(w.over)
	}
	return opts
}

// commit sends the request that makes the object. Before it does so again, and
// with look also the first time, it sees what is there: an earlier attempt may
// have worked, and MinIO lets If-Match pass on a missing key.
func (w *write) commit(ctx context.Context, look bool, send func(context.Context) (minio.UploadInfo, error)) (etag string, err error) {
	landed := func() (bool, error) {
		o, err := w.statOnce(ctx, w.key)
		if err == nil && o.token() == w.token {
			etag = o.ETag
			return true, nil
		} else if err == nil && o.ETag != w.over {
			err = objstore.ErrConflict
		}
		return false, err
	}
	err = w.retry(ctx, func(ctx context.Context) error {
		if look {
			if done, err := landed(); done || err != nil {
				return err
			}
		}
		look = true
		info, err := send(ctx)
		etag = info.ETag
		if reply, ok := errors.AsType[minio.ErrorResponse](err); ok && (reply.Code == minio.PreconditionFailed || reply.StatusCode == http.StatusNotFound) {
			if done, err := landed(); done || err != nil {
				return err
			}
		}
		return err
	})
	return etag, err
}

// sending runs fn once the process has few enough transfers under way.
func (b *bucket) sending(ctx context.Context, fn func() error) error {
	if err := b.budget.senders.Acquire(ctx, 1); err != nil {
		return err
	}
	defer b.budget.senders.Release(1)
	return fn()
}

// digest returns the Content-MD5 by which the server checks what arrives.
func digest(data io.ReaderAt, offset, length int64) (string, error) {
	sum := md5.New()
	_, err := io.CopyN(sum, io.NewSectionReader(data, offset, length), length)
	return base64.StdEncoding.EncodeToString(sum.Sum(nil)), err
}

// upload streams data from where it is. The caller has just looked at the key.
func (w *write) upload(ctx context.Context, data io.ReaderAt, size int64) (etag string, err error) {
	if size > uploadPart {
		return w.inParts(ctx, size, uploadPart, func(ctx context.Context, id string, number int, offset, length int64) (string, error) {
			sum, err := digest(data, offset, length)
			if err != nil {
				return "", err
			}
			var part minio.ObjectPart
			err = w.retry(ctx, func(ctx context.Context) (err error) {
				part, err = w.client.PutObjectPart(ctx, w.name, w.key, id, number, io.NewSectionReader(data, offset, length), length,
					minio.PutObjectPartOptions{Md5Base64: sum, DisableContentSha256: true})
				return err
			})
			return part.ETag, err
		})
	}
	err = w.sending(ctx, func() error {
		sum, err := digest(data, 0, size)
		if err == nil {
			etag, err = w.commit(ctx, false, func(ctx context.Context) (minio.UploadInfo, error) {
				return w.client.PutObject(ctx, w.name, w.key, io.NewSectionReader(data, 0, size), size, sum, "", w.conditional(w.description()))
			})
		}
		return err
	})
	return etag, err
}

// copy has the server copy one version of an object. It goes by parts whatever
// the size, because MinIO ignores a condition on the target of a plain copy.
func (w *write) copy(ctx context.Context, key, etag string) (string, error) {
	from, err := w.stat(ctx, key)
	if err == nil && from.ETag != etag {
		err = errSourceChanged
	}
	if err == nil {
		err = w.inherit(ctx, from)
	}
	if err != nil {
		return "", err
	} else if from.Size == 0 {
		return w.upload(ctx, strings.NewReader(""), 0)
	}
	condition := map[string]string{"X-Amz-Copy-Source-If-Match": `"` + etag + `"`}
	return w.inParts(ctx, from.Size, w.copyPart, func(ctx context.Context, id string, number int, offset, length int64) (string, error) {
		if length == from.Size {
			length = -1 // S3 takes no range of a small object
		}
		var part minio.CompletePart
		err := w.retry(ctx, func(ctx context.Context) (err error) {
			if part, err = w.client.CopyObjectPart(ctx, w.name, key, w.name, w.key, id, number, offset, length, condition); err == nil && part.ETag == "" {
				err = errors.New("a copy failed after its status was sent")
			}
			return err
		})
		if errors.Is(err, objstore.ErrConflict) || errors.Is(err, objstore.ErrNotFound) {
			err = errSourceChanged
		}
		return part.ETag, err
	})
}

type partSender func(ctx context.Context, id string, number int, offset, length int64) (etag string, err error)

func (w *write) inParts(ctx context.Context, size, partSize int64, send partSender) (etag string, err error) {
	var id string
	if err := w.retry(ctx, func(ctx context.Context) (err error) {
		id, err = w.client.NewMultipartUpload(ctx, w.name, w.key, w.description())
		return err
	}); err != nil {
		return "", err
	}
	partSize = max(partSize, (size+maxParts-1)/maxParts)
	parts := make([]minio.CompletePart, (size+partSize-1)/partSize)
	group, partsCtx := errgroup.WithContext(ctx)
	group.SetLimit(partsAtOnce)
	for i := range parts {
		group.Go(func() error {
			return w.sending(partsCtx, func() (err error) {
				offset := int64(i) * partSize
				parts[i].PartNumber = i + 1
				parts[i].ETag, err = send(partsCtx, id, i+1, offset, min(partSize, size-offset))
				return err
			})
		})
	}
	if err = group.Wait(); err == nil {
		etag, err = w.commit(ctx, true, func(ctx context.Context) (minio.UploadInfo, error) {
			return w.client.CompleteMultipartUpload(ctx, w.name, w.key, id, parts, w.conditional(minio.PutObjectOptions{}))
		})
	}
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortTimeout)
		defer cancel()
		_ = w.client.AbortMultipartUpload(ctx, w.name, w.key, id) // parts that stay only take space
	}
	return etag, err
}
