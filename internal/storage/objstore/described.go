package objstore

import (
	"encoding/xml"
	"errors"
	"net/http"

	"github.com/minio/minio-go/v7"
)

// ListDescribed is minio-go's ListObjectsV2. On MinIO it also fills in the UserMetadata of the
// objects that the keys may read. Other servers are not asked, since some refuse a parameter
// that they do not know.
func (c *Client) ListDescribed(bucket, prefix, after, token, delimiter string, limit int) (minio.ListBucketV2Result, error) {
	list := func(core *minio.Core) (minio.ListBucketV2Result, error) {
		return core.ListObjectsV2(bucket, prefix, after, token, delimiter, limit)
	}
	if !c.transport.minio.Load() {
		// This reply may be the first, and so the one that names the server.
		if result, err := list(c.Core); err != nil || len(result.Contents) == 0 || !c.transport.minio.Load() {
			return result, err
		}
	}
	result, err := list(c.describing)
	if _, ok := errors.AsType[*xml.SyntaxError](err); ok {
		return list(c.Core) // MinIO makes a tag of each name in the metadata, even of one like a+b
	}
	return result, err
}

// askForMetadata adds MinIO's parameter to a listing. minio-go does so only in the calls that
// hide where a page ends.
type askForMetadata struct{ next http.RoundTripper }

func (t askForMetadata) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.URL.RawQuery += "&metadata=true"
	return t.next.RoundTrip(req)
}
