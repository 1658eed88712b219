package s3io

import (
	"context"
	"errors"
	"net/http"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/objstore"
)

// TokenHeader is the metadata in which an object has the Token of the Write that made it.
const TokenHeader = metadataPrefix + "Wsfs-Upload"

// Write is one write of an ordinary object: by Put, or by InParts. Archives, exports
// and bucket mounts all write through it. Its fields must not change while a request is
// under way.
type Write struct {
	Client      *objstore.Client
	Bucket, Key string
	// Retry repeats a call of minio-go after transient failures, and explains its error.
	Retry func(ctx context.Context, call func(context.Context) error) error

	// Header has the new object's headers and metadata, by their full names.
	Header map[string]string
	Tags   map[string]string

	// Only is the condition on the object that is replaced. If it does not hold, the write
	// gives objstore.ErrConflict.
	Only objstore.Condition
	// Token, if set, is stored with the object. A write whose reply was lost, or whose
	// process died, recognizes its own object by it.
	Token string
	// Recheck has the write check Only and Token itself: before it completes a multipart
	// upload, and before each retry of a Put. MinIO lets If-Match pass on a missing key.
	Recheck bool
	// Notes, if set, lets a multipart upload be aborted after a crash.
	Notes *Notebook
}

// Body is the content of an object or of a part.
type Body = objstore.Body

// Put makes the object with one request, and returns its ETag.
func (w *Write) Put(ctx context.Context, body Body) (etag string, err error) {
	return w.commit(ctx, false, func(ctx context.Context) (minio.UploadInfo, error) {
		return w.Client.Put(ctx, w.Bucket, w.Key, body, w.Only.Apply(w.options()))
	})
}

// options describes the new object to minio-go.
func (w *Write) options() minio.PutObjectOptions {
	opts := minio.PutObjectOptions{UserMetadata: map[string]string{}, UserTags: w.Tags}
	for name, value := range w.Header {
		if name == "Content-Type" {
			opts.ContentType = value
		} else {
			opts.UserMetadata[name] = value
		}
	}
	if w.Token != "" {
		opts.UserMetadata[TokenHeader] = w.Token
	}
	return opts
}

// commit sends the request that makes the object, with retries. With checkFirst, it checks
// the key before the first attempt too.
func (w *Write) commit(ctx context.Context, checkFirst bool, send func(context.Context) (minio.UploadInfo, error)) (etag string, err error) {
	check := checkFirst
	err = w.Retry(ctx, func(ctx context.Context) (err error) {
		if check {
			if etag, err = w.findOwn(ctx); etag != "" || err != nil {
				return err
			}
		}
		check = w.Recheck
		sendErr := objstore.RepeatDenied(func() error {
			info, err := send(ctx)
			etag = info.ETag
			return err
		})
		// An earlier attempt whose reply was lost would cause either of these refusals.
		reply, _ := errors.AsType[minio.ErrorResponse](sendErr)
		if w.Token != "" && (reply.Code == minio.PreconditionFailed || reply.StatusCode == http.StatusNotFound) {
			if etag, err = w.findOwn(ctx); etag != "" || err != nil {
				return err
			}
		}
		return sendErr
	})
	return etag, err
}

// findOwn returns the ETag of the object at the key if this write made it. Otherwise it
// returns "", and objstore.ErrConflict if Only does not hold.
func (w *Write) findOwn(ctx context.Context) (etag string, err error) {
	info, err := w.Client.StatObject(ctx, w.Bucket, w.Key, minio.StatObjectOptions{})
	if hasCode(err, minio.NoSuchKey) {
		info = minio.ObjectInfo{}
	} else if err != nil {
		return "", err
	}
	if w.Token != "" && info.Metadata.Get(TokenHeader) == w.Token {
		return info.ETag, nil
	}
	if w.Only != (objstore.Condition{}) && info.ETag != w.Only.ETag {
		return "", objstore.ErrConflict
	}
	return "", nil
}

// hasCode reports whether err is a reply from the server with that error code.
func hasCode(err error, code string) bool {
	reply, ok := errors.AsType[minio.ErrorResponse](err)
	return ok && reply.Code == code
}
