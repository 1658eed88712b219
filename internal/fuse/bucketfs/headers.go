package bucketfs

import (
	"context"
	"fmt"
	"maps"
	"mime"
	"path"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/s3io"
	"wsfs/internal/workspace/vfs"
)

// inherit takes over the headers, metadata and tags of an object.
func (w *write) inherit(ctx context.Context, from object) error {
	for name := range from.header {
		if s3io.Inherited(name) {
			w.header[name] = from.header.Get(name)
		}
	}
	if !from.tagged {
		return nil
	}
	return w.retry(ctx, func(ctx context.Context) error {
		tags, err := w.client.GetObjectTagging(ctx, w.name, from.Key, minio.GetObjectTaggingOptions{})
		if err == nil {
			w.tags = tags.ToMap()
		}
		return err
	})
}

// describeNewContent is inherit for other bytes than those of like, which may be the
// zero object.
func (w *write) describeNewContent(ctx context.Context, like object, mtime vfs.Time) error {
	if err := w.inherit(ctx, like); err != nil {
		return err
	}
	maps.DeleteFunc(w.header, func(name, _ string) bool { return s3io.DescribesContent(name) })
	if !like.exists() {
		w.header["Content-Type"] = mime.TypeByExtension(path.Ext(w.key))
	}
	w.header["X-Amz-Meta-Mtime"] = fmt.Sprintf("%d.%09d", mtime.Sec, mtime.Nsec) // as rclone has it
	return nil
}
