package bucketfs

import (
	"context"
	"fmt"
	"maps"
	"mime"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/vfs"
)

const metadataPrefix = "X-Amz-Meta-"

var inheritedHeaders = []string{
	"Content-Type", "Content-Encoding", "Content-Language", "Content-Disposition", "Cache-Control",
	"X-Amz-Storage-Class", "X-Amz-Server-Side-Encryption", "X-Amz-Server-Side-Encryption-Aws-Kms-Key-Id",
}

// contentMetadata matches the names of metadata that describes an object's bytes.
// Nothing marks such metadata, so this goes by the names that tools give it.
var contentMetadata = regexp.MustCompile(`(?i)` + strings.Join([]string{
	`md5|checksum|chksum|sha-?(1|224|256|384|512)|crc-?(32|64)|blake[23]|xxh`,
	`(^|[-_.])(hash|digest|etag|sha|crc)($|[-_.])`,
	`(^|[-_.])(content|file|original|uncompressed|unencrypted)[-_.]?(size|length|encoding|hash)$`,
	`^(size|length|mc-attrs|s3cmd-attrs)$`,
	`^x-amz-`, // the envelope of client-side encryption
}, "|"))

// describesContent reports whether a header is wrong for any other bytes.
func describesContent(header string) bool {
	name, isMetadata := strings.CutPrefix(header, metadataPrefix)
	return header == "Content-Encoding" || isMetadata && contentMetadata.MatchString(name)
}

// inherit takes over the headers, metadata and tags of an object.
func (w *write) inherit(ctx context.Context, from object) error {
	for name := range from.header {
		if slices.Contains(inheritedHeaders, name) || strings.HasPrefix(name, metadataPrefix) {
			w.header[name] = from.header.Get(name)
		}
	}
	if !from.tagged {
		return nil
	}
	return w.retry(ctx, func() error {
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
	maps.DeleteFunc(w.header, func(name, _ string) bool { return describesContent(name) })
	if !like.exists() {
		w.header["Content-Type"] = mime.TypeByExtension(path.Ext(w.key))
	}
	w.header["X-Amz-Meta-Mtime"] = fmt.Sprintf("%d.%09d", mtime.Sec, mtime.Nsec) // as rclone has it
	return nil
}
