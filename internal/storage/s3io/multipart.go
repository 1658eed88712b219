package s3io

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/objstore"
)

// MaxParts is S3's limit on the parts of an object.
const MaxParts = 10_000

// Multipart is a multipart upload under way. One goroutine adds the parts in order, and
// then calls Complete. Unless that succeeds, it calls Abort.
//
// Each part is sent in the background, and the caller bounds how many are under way.
type Multipart struct {
	w       *Write
	id      string
	ctx     context.Context // ends at the first failure, which is its cause
	fail    context.CancelCauseFunc
	senders sync.WaitGroup
	added   int

	mu    sync.Mutex // guards parts
	parts []minio.CompletePart
}

// StartMultipart begins a multipart upload, which lasts no longer than ctx.
func (w *Write) StartMultipart(ctx context.Context) (*Multipart, error) {
	m := &Multipart{w: w}
	if err := w.Retry(ctx, func(ctx context.Context) (err error) {
		m.id, err = w.Client.NewMultipartUpload(ctx, w.Bucket, w.Key, w.options())
		return err
	}); err != nil {
		return nil, err
	}
	m.ctx, m.fail = context.WithCancelCause(ctx)
	return m, nil
}

// Context returns a context that ends when the upload has failed or ended.
func (m *Multipart) Context() context.Context { return m.ctx }

// PutPart starts sending the next part. It calls done when it has finished with body.
func (m *Multipart) PutPart(body Body, done func(error)) {
	w := m.w
	m.add(done, func(number int) (string, error) {
		sum, err := body.contentMD5()
		if err != nil {
			return "", err
		}
		var part minio.ObjectPart
		err = w.Retry(m.ctx, func(ctx context.Context) error {
			return body.read(func(r io.Reader) (err error) {
				opts := minio.PutObjectPartOptions{Md5Base64: sum, DisableContentSha256: true}
				part, err = w.Client.PutObjectPart(ctx, w.Bucket, w.Key, m.id, number, r, body.Size, opts)
				return err
			})
		})
		return part.ETag, err
	})
}

// CopyPart is PutPart for a range of one version of an object in the same bucket, which the
// server copies. If that version is gone, the upload fails with ErrChanged.
func (m *Multipart) CopyPart(source objstore.Info, offset, length int64, done func(error)) {
	if length == source.Size {
		length = -1 // S3 refuses a range of a small object
	}
	w, condition := m.w, map[string]string{"X-Amz-Copy-Source-If-Match": `"` + source.ETag + `"`}
	m.add(done, func(number int) (string, error) {
		var part minio.CompletePart
		err := w.Retry(m.ctx, func(ctx context.Context) (err error) {
			part, err = w.Client.CopyObjectPart(ctx, w.Bucket, source.Key, w.Bucket, w.Key, m.id, number, offset, length, condition)
			if err == nil && part.ETag == "" {
				err = errors.New("a copy failed after its status was sent")
			}
			return err
		})
		if errors.Is(err, objstore.ErrConflict) || errors.Is(err, objstore.ErrNotFound) {
			err = ErrChanged
		}
		return part.ETag, err
	})
}

// add runs send for the next part in the background.
func (m *Multipart) add(done func(error), send func(number int) (etag string, err error)) {
	m.added++
	number := m.added
	m.senders.Go(func() {
		etag, err := send(number)
		if err != nil {
			err = fmt.Errorf("part %d: %w", number, err)
			m.fail(err)
		} else {
			m.mu.Lock()
			m.parts = append(m.parts, minio.CompletePart{PartNumber: number, ETag: etag})
			m.mu.Unlock()
		}
		done(err)
	})
}

// Complete waits for the parts, makes the object, and returns its ETag.
func (m *Multipart) Complete() (etag string, err error) {
	defer m.fail(errFinished)
	m.senders.Wait()
	if err := context.Cause(m.ctx); err != nil {
		return "", err
	}
	slices.SortFunc(m.parts, func(a, b minio.CompletePart) int { return a.PartNumber - b.PartNumber })
	w := m.w
	return w.commit(m.ctx, w.Recheck, func(ctx context.Context) (minio.UploadInfo, error) {
		return w.Client.CompleteMultipartUpload(ctx, w.Bucket, w.Key, m.id, m.parts, w.conditional(minio.PutObjectOptions{}))
	})
}

// Abort stops the senders, and removes the parts from the bucket. It tries for at most
// timeout, even if the upload's context has ended.
func (m *Multipart) Abort(timeout time.Duration) error {
	m.fail(errFinished)
	m.senders.Wait()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(m.ctx), timeout)
	defer cancel()
	return m.w.Retry(ctx, func(ctx context.Context) error {
		if err := m.w.Client.AbortMultipartUpload(ctx, m.w.Bucket, m.w.Key, m.id); !hasCode(err, minio.NoSuchUpload) {
			return err
		}
		return nil
	})
}
