package bucketfs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/s3io"
)

// minCopied is S3's least size of a part that another part follows.
const minCopied = 5 << 20

// errNoCopy says that the server does not copy these bytes, so they must be sent.
var errNoCopy = errors.New("the server cannot copy the object")

// copy has the server copy one version of an object with its headers, or gives
// s3io.ErrChanged if that version is gone.
func (w *objectWrite) copy(ctx context.Context, key, etag string) (string, error) {
	from, err := w.bucket.stat(ctx, key)
	if err != nil {
		return "", err
	}
	if from.ETag != etag {
		return "", s3io.ErrChanged
	}
	if err := w.inherit(ctx, from); err != nil {
		return "", err
	}
	if from.Size == 0 {
		return w.resend(ctx, from)
	}
	return w.copyWhole(ctx, from)
}

// resend downloads a small object, and uploads its bytes.
func (w *objectWrite) resend(ctx context.Context, from object) (string, error) {
	data := make([]byte, from.Size)
	if from.Size > 0 {
		if err := w.bucket.read(ctx, from.Key, from.ETag, 0, data); err != nil {
			return "", err
		}
	}
	return w.upload(ctx, bytes.NewReader(data), from.Size)
}

// copyWhole has the server copy an object's bytes. It uses a multipart upload whatever the
// size, because MinIO ignores a condition on the target of a plain copy.
func (w *objectWrite) copyWhole(ctx context.Context, from object) (string, error) {
	return w.copyParts(ctx, from, from.Size, w.bucket.copyPart, from.Size, nil)
}

// copyAndAdd makes an object of size bytes: the first stored ones of from, which the server
// copies, and then those of a spool file.
//
// R2 wants all parts but the last to have one size. So the stored bytes are cut into equal
// parts, and the few that are left over, fewer than there are parts, are downloaded.
func (w *objectWrite) copyAndAdd(ctx context.Context, from object, stored int64, f *spoolFile, size int64) (string, error) {
	if stored < minCopied || w.bucket.noCopies.Load() {
		return "", errNoCopy
	}
	count := min((stored+w.bucket.copyPart-1)/w.bucket.copyPart, stored/minCopied)
	partSize := stored / count
	if (size+partSize-1)/partSize > s3io.MaxParts {
		return "", errNoCopy
	}
	copied := count * partSize
	leftOver := make([]byte, stored-copied)
	if len(leftOver) > 0 {
		if err := w.bucket.read(ctx, from.Key, from.ETag, copied, leftOver); errors.Is(err, objstore.ErrConflict) {
			return "", s3io.ErrChanged
		} else if err != nil {
			return "", err
		}
	}
	return w.copyParts(ctx, from, copied, partSize, size, func(offset, length int64) io.Reader {
		var head []byte
		if offset == copied {
			head = leftOver
		}
		skip := int64(len(head))
		return io.MultiReader(bytes.NewReader(head), io.NewSectionReader(f.file, offset+skip-f.Base, length-skip))
	})
}

// copyParts makes an object of size bytes. The parts before the offset copied come from
// another object, and the rest from open.
func (w *objectWrite) copyParts(ctx context.Context, from object, copied, partSize, size int64, open func(offset, length int64) io.Reader) (string, error) {
	source := objstore.Info{Key: from.Key, ETag: from.ETag, Size: from.Size}
	var refused atomic.Bool
	etag, err := w.inParts(ctx, size, partSize, func(m *s3io.Multipart, offset, length int64, done func(error)) {
		if offset >= copied {
			m.PutPart(s3io.Body{Size: length, Open: func() io.Reader { return open(offset, length) }}, done)
			return
		}
		m.CopyPart(source, offset, length, func(err error) {
			// An objstore.Error is about the keys or the connection, and not about copying.
			_, general := errors.AsType[*objstore.Error](err)
			if first := err != nil && errors.Is(context.Cause(m.Context()), err); first && !general && !errors.Is(err, s3io.ErrChanged) {
				refused.Store(true)
			}
			done(err)
		})
	})
	if refused.Load() && ctx.Err() == nil {
		w.bucket.noCopies.Store(true)
		return "", fmt.Errorf("%w: %w", errNoCopy, err)
	}
	return etag, err
}
