package wsfs_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/testenv/archives"
)

func TestAnExportKeepsWhatStillDescribesAnObject(t *testing.T) {
	t.Parallel()
	f := newFerry(t)
	gzipped := func(text string) string { return string(archives.Compress(t, "gzip", []byte(text))) }
	old := gzipped("before")
	for _, key := range []string{"large", "plain", "zipped"} {
		_, err := f.env.Client.PutObject(t.Context(), f.env.Bucket, "data/"+key, strings.NewReader(old), int64(len(old)), minio.PutObjectOptions{
			ContentType: "text/html", ContentEncoding: "gzip", CacheControl: "no-cache", UserTags: map[string]string{"keep": "forever"},
			UserMetadata: map[string]string{"Author": "ann", "Sha256": "old", "Mtime": "5"},
		})
		check(t, err)
	}
	f.does("copied large,plain,zipped", "import")
	f.Run("hydrate", "ws", tarOf(t, "large", gzipped("after")+strings.Repeat("\x00", 9<<20), "plain", "after", "zipped", gzipped("after")))
	changed := f.does("copied large,plain,zipped; changed large,plain,zipped", "export").Changed.First
	expectIn(t, changed[1].Reason, "Content-Encoding, X-Amz-Meta-Sha256,")

	for key, encoding := range map[string]string{"large": "gzip", "plain": "", "zipped": "gzip"} {
		o, err := f.env.Client.StatObject(t.Context(), f.env.Bucket, "data/"+key, minio.StatObjectOptions{})
		check(t, err)
		delete(o.UserMetadata, "Wsfs-Upload")
		expect(t, key+"'s encoding", o.Metadata.Get("Content-Encoding"), encoding)
		expect(t, key, fmt.Sprintln(o.ContentType, o.Metadata.Get("Cache-Control"), o.UserMetadata, o.UserTagCount), "text/html no-cache map[Author:ann] 1\n")
	}
}
