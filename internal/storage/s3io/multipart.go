package s3io

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/objstore"
)

// MaxParts is S3's limit on the parts of an object.
const MaxParts = 10_000

// maxBeginnings bounds how often one object's upload is begun.
const maxBeginnings = 4

// errVoid reports an upload whose parts the server will not complete, although the write's
// condition holds. AWS does that after a write to the same key came between.
var errVoid = errors.New("the server gave up the upload, which must begin anew")

// repeatVoid calls upload again after errVoid.
func repeatVoid(upload func() error) error {
	err := upload()
	for n := 1; n < maxBeginnings && errors.Is(err, errVoid); n++ {
		err = upload()
	}
	return err
}

// Multipart is a multipart upload under way. One goroutine adds the parts in order, and
// then calls complete. Unless that succeeds, it calls abort.
//
// Each part is sent in the background, and the caller bounds how many are under way.
type Multipart struct {
	w       *Write
	upload  objstore.Upload
	ctx     context.Context // ends at the first failure, which is its cause
	fail    context.CancelCauseFunc
	endNote func(gone bool)
	senders sync.WaitGroup
	added   int

	mu        sync.Mutex // guards the fields below
	parts     []minio.CompletePart
	unguarded map[objstore.Info]struct{} // the versions that were copied without a condition
}

// InParts makes the object by a multipart upload, to which add adds all the parts. It calls
// add again if the server wants the upload begun anew. After a failure it tries to remove the
// parts, for at most abortTimeout.
func (w *Write) InParts(ctx context.Context, abortTimeout time.Duration, add func(*Multipart)) (etag string, err error) {
	err = repeatVoid(func() error {
		m, err := w.startMultipart(ctx, false)
		if err != nil {
			return err
		}
		add(m)
		if etag, err = m.complete(); err != nil {
			_ = m.abort(abortTimeout) // parts that stay only take space
		}
		return err
	})
	return etag, err
}

// startMultipart begins a multipart upload, which lasts no longer than ctx. With noCopies,
// CopyPart must not be called.
func (w *Write) startMultipart(ctx context.Context, noCopies bool) (*Multipart, error) {
	m := &Multipart{w: w, unguarded: map[objstore.Info]struct{}{}}
	if w.Notes != nil {
		w.Notes.SweepLocal(ctx)
	}
	if err := w.Retry(ctx, func(ctx context.Context) (err error) {
		m.upload, err = w.Client.StartUpload(ctx, w.Bucket, w.Key, noCopies, w.options())
		return err
	}); err != nil {
		return nil, err
	}
	m.endNote = w.Notes.keep(w.Bucket, w.Key, m.upload.ID)
	m.ctx, m.fail = context.WithCancelCause(ctx)
	return m, nil
}

// Context returns a context that ends when the upload has failed or ended.
func (m *Multipart) Context() context.Context { return m.ctx }

// PutPart starts sending the next part. It calls done when it has finished with body.
func (m *Multipart) PutPart(body Body, done func(error)) {
	w := m.w
	m.add(done, func(number int) (part minio.CompletePart, err error) {
		err = w.Retry(m.ctx, func(ctx context.Context) (err error) {
			part, err = w.Client.PutPart(ctx, m.upload, number, body)
			return err
		})
		return part, err
	})
}

// CopyPart is PutPart for a range of one version of an object in the same bucket, which the
// server copies. If that version is gone, the upload fails with ErrChanged.
func (m *Multipart) CopyPart(source objstore.Info, offset, length int64, done func(error)) {
	if length == source.Size {
		length = -1 // S3 refuses a range of a small object
	}
	w := m.w
	m.add(done, func(number int) (minio.CompletePart, error) {
		var part minio.CompletePart
		send := func(condition map[string]string) error {
			return w.Retry(m.ctx, func(ctx context.Context) (err error) {
				part, err = w.Client.CopyObjectPart(ctx, w.Bucket, source.Key, w.Bucket, w.Key, m.upload.ID, number, offset, length, condition)
				if err == nil && part.ETag == "" {
					err = errors.New("a copy failed after its status was sent")
				}
				return err
			})
		}
		// R2 has no such condition, and SeaweedFS refuses one that holds if the source has large parts.
		err := objstore.ErrConflict
		if !w.Client.LikeR2() {
			err = send(map[string]string{"X-Amz-Copy-Source-If-Match": `"` + source.ETag + `"`})
		}
		if errors.Is(err, objstore.ErrConflict) {
			if err = m.checkSource(source); err == nil {
				m.mu.Lock()
				m.unguarded[source] = struct{}{}
				m.mu.Unlock()
				err = send(nil)
			}
		}
		if errors.Is(err, objstore.ErrNotFound) {
			err = ErrChanged
		}
		return minio.CompletePart{PartNumber: number, ETag: part.ETag}, err
	})
}

// checkSource returns ErrChanged unless an object still has its version.
func (m *Multipart) checkSource(source objstore.Info) error {
	var now minio.ObjectInfo
	err := m.w.Retry(m.ctx, func(ctx context.Context) (err error) {
		now, err = m.w.Client.StatObject(ctx, m.w.Bucket, source.Key, minio.StatObjectOptions{})
		return err
	})
	if errors.Is(err, objstore.ErrNotFound) || err == nil && now.ETag != source.ETag {
		return ErrChanged
	}
	return err
}

// add runs send for the next part in the background.
func (m *Multipart) add(done func(error), send func(number int) (minio.CompletePart, error)) {
	m.added++
	number := m.added
	m.senders.Go(func() {
		part, err := send(number)
		if err != nil {
			err = fmt.Errorf("part %d: %w", number, err)
			m.fail(err)
		} else {
			m.mu.Lock()
			m.parts = append(m.parts, part)
			m.mu.Unlock()
		}
		done(err)
	})
}

// complete waits for the parts, makes the object, and returns its ETag.
func (m *Multipart) complete() (etag string, err error) {
	defer m.fail(errFinished)
	m.senders.Wait()
	if err := context.Cause(m.ctx); err != nil {
		return "", err
	}
	for source := range m.unguarded {
		if err := m.checkSource(source); err != nil {
			return "", err
		}
	}
	slices.SortFunc(m.parts, func(a, b minio.CompletePart) int { return a.PartNumber - b.PartNumber })
	w, void, completed := m.w, false, false
	etag, err = w.commit(m.ctx, w.Recheck, func(ctx context.Context) (minio.UploadInfo, error) {
		info, err := w.Client.CompleteMultipartUpload(ctx, w.Bucket, w.Key, m.upload.ID, m.parts, w.Only.Apply(minio.PutObjectOptions{}))
		if hasCode(err, "ConditionalRequestConflict") {
			// Repeating the request cannot help, just as if the upload were gone.
			err = minio.ErrorResponse{StatusCode: http.StatusNotFound, Code: minio.NoSuchUpload}
		}
		void, completed = hasCode(err, minio.NoSuchUpload), err == nil
		return info, err
	})
	if void && err != nil && !errors.Is(err, objstore.ErrConflict) && m.ctx.Err() == nil {
		return "", errVoid
	}
	if err == nil {
		m.endNote(completed) // if not, another upload with the same token may have made the object
	}
	return etag, err
}

// abort stops the senders, and removes the parts from the bucket. It tries for at most
// timeout, even if the upload's context has ended.
func (m *Multipart) abort(timeout time.Duration) (err error) {
	defer func() { m.endNote(err == nil) }()
	m.fail(errFinished)
	m.senders.Wait()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(m.ctx), timeout)
	defer cancel()
	return m.w.Retry(ctx, func(ctx context.Context) error {
		if err := m.w.Client.AbortMultipartUpload(ctx, m.w.Bucket, m.w.Key, m.upload.ID); !hasCode(err, minio.NoSuchUpload) {
			return err
		}
		return nil
	})
}
