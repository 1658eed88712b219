package objstore

import (
	"context"
	"os"
	"strings"

	"github.com/minio/minio-go/v7"
)

// Unfinished adds up the uploads under prefix that were begun and have not ended. They take space,
// but no listing shows them.
//
// In a bucket they are never a store's own, since each Put is one request. In a directory they are
// temporary files, and Open removes those of dead writers.
func Unfinished(ctx context.Context, s Store, prefix string) (bytes int64, err error) {
	switch b := backendOf(s).(type) {
	case *s3Store:
		bytes, err = b.unfinished(ctx, b.prefix+prefix)
		return bytes, withoutRight(err, "s3:ListBucketMultipartUploads and s3:ListMultipartUploadParts")
	case *dirStore:
		entries, err := os.ReadDir(b.root)
		for _, entry := range entries {
			if st, err := entry.Info(); err == nil && prefix == "" && strings.HasPrefix(entry.Name(), tempPrefix) {
				bytes += st.Size()
			}
		}
		return bytes, err
	}
	return 0, nil
}

func (s *s3Store) unfinished(ctx context.Context, prefix string) (bytes int64, err error) {
	// MinIO takes a prefix for a whole key, so ask for all of the bucket's.
	var page minio.ListMultipartUploadsResult
	for more := true; more; more = page.IsTruncated && page.NextKeyMarker != "" {
		key, id := page.NextKeyMarker, page.NextUploadIDMarker
		if err := s.ask(ctx, func() (err error) {
			page, err = s.client.ListMultipartUploads(ctx, s.bucket, "", key, id, "", 0)
			return err
		}); err != nil {
			return 0, err
		}
		for _, upload := range page.Uploads {
			if !strings.HasPrefix(upload.Key, prefix) {
				continue
			}
			size, err := s.uploadedBytes(ctx, upload)
			if err != nil {
				return 0, err
			}
			bytes += size
		}
	}
	return bytes, nil
}

func (s *s3Store) uploadedBytes(ctx context.Context, upload minio.ObjectMultipartInfo) (bytes int64, err error) {
	var page minio.ListObjectPartsResult
	for more := true; more && err == nil; more = page.IsTruncated && len(page.ObjectParts) > 0 {
		after := page.NextPartNumberMarker
		err = s.ask(ctx, func() (err error) {
			page, err = s.client.ListObjectParts(ctx, s.bucket, upload.Key, upload.UploadID, after, 0)
			if minio.ToErrorResponse(err).Code == minio.NoSuchUpload {
				return nil // it has just ended
			}
			return err
		})
		for _, part := range page.ObjectParts {
			bytes += part.Size
		}
	}
	return bytes, err
}
