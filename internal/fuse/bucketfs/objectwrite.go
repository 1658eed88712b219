package bucketfs

import (
	"bytes"
	"context"
	"io"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/s3io"
)

const (
	uploadPart  = 16 << 20
	copyPart    = 512 << 20
	partsAtOnce = 4

	// abortTimeout is short, because Close waits for an abort.
	abortTimeout = 3 * time.Second
)

// objectWrite is one conditional write of an object, within the mount's Budget. If its
// condition fails, it gives objstore.ErrConflict.
type objectWrite struct {
	s3io.Write
	bucket *bucket
}

// newWrite returns a write that replaces the version with the ETag over. If that is empty,
// there must be no object.
func (b *bucket) newWrite(key, over, token string) *objectWrite {
	return &objectWrite{bucket: b, Write: s3io.Write{
		Client: b.client, Bucket: b.name, Key: key, Retry: b.retry, Header: map[string]string{},
		Only: objstore.Condition{Absent: over == "", ETag: over}, Token: token, Recheck: true, Notes: b.notes,
	}}
}

// upload streams data to the object. The caller has just checked what is at the key.
func (w *objectWrite) upload(ctx context.Context, data io.ReaderAt, size int64) (etag string, err error) {
	section := func(offset, length int64) s3io.Body {
		return s3io.Body{Size: length, Open: func() io.Reader { return io.NewSectionReader(data, offset, length) }}
	}
	if size > uploadPart {
		return w.inParts(ctx, size, uploadPart, func(m *s3io.Multipart, offset, length int64, done func(error)) {
			m.PutPart(section(offset, length), done)
		})
	}
	if err := w.bucket.budget.senders.Acquire(ctx, 1); err != nil {
		return "", err
	}
	defer w.bucket.budget.senders.Release(1)
	return w.Put(ctx, section(0, size))
}

// putSmall writes a new marker or symlink.
func (w *objectWrite) putSmall(ctx context.Context, a s3io.Attributes, data []byte) (etag string, err error) {
	a.AddTo(w.Header)
	if a.Type == syscall.S_IFDIR {
		w.Header["Content-Type"] = s3io.DirectoryType
	}
	return w.upload(ctx, bytes.NewReader(data), int64(len(data)))
}

// inParts makes the object by a multipart upload. It calls add for each part in order, once
// this write and the process both have few enough transfers under way.
func (w *objectWrite) inParts(ctx context.Context, size, partSize int64, add func(m *s3io.Multipart, offset, length int64, done func(error))) (etag string, err error) {
	partSize = max(partSize, (size+s3io.MaxParts-1)/s3io.MaxParts)
	return w.InParts(ctx, abortTimeout, func(m *s3io.Multipart) {
		own, all := semaphore.NewWeighted(partsAtOnce), w.bucket.budget.senders
		for offset := int64(0); offset < size; offset += partSize {
			if own.Acquire(m.Context(), 1) != nil || all.Acquire(m.Context(), 1) != nil {
				break // InParts returns the cause
			}
			add(m, offset, min(partSize, size-offset), func(error) {
				all.Release(1)
				own.Release(1)
			})
		}
	})
}
