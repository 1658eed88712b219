package bucketfs

import (
	"context"
	"maps"
	"mime"
	"path"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/s3io"
)

// inherit takes over the headers, metadata and tags of an object.
func (w *objectWrite) inherit(ctx context.Context, from object) error {
	for name := range from.header {
		if s3io.Inherited(name) {
			w.Header[name] = from.header.Get(name)
		}
	}
	if !from.tagged {
		return nil
	}
	return w.bucket.retry(ctx, func(ctx context.Context) error {
		tags, err := w.bucket.client.GetObjectTagging(ctx, w.bucket.name, from.Key, minio.GetObjectTaggingOptions{})
		if err == nil {
			w.Tags = tags.ToMap()
		}
		return err
	})
}

// describeNewContent is inherit for an object with other bytes than like, which may be the
// zero object. It drops the headers that described the old bytes.
func (w *objectWrite) describeNewContent(ctx context.Context, like object, a s3io.Attributes) error {
	if err := w.inherit(ctx, like); err != nil {
		return err
	}
	maps.DeleteFunc(w.Header, func(name, _ string) bool { return s3io.DescribesContent(name) || name == extendsHeader })
	if !like.exists() {
		w.Header["Content-Type"] = mime.TypeByExtension(path.Ext(w.Key))
	}
	a.AddTo(w.Header)
	return nil
}
