package s3io

import (
	"bytes"
	"context"
	"maps"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/minio/minio-go/v7"
)

const (
	metadataPrefix   = "X-Amz-Meta-"
	encryptionPrefix = "X-Amz-Server-Side-Encryption"
)

var inheritedHeaders = []string{
	"Content-Type", "Content-Encoding", "Content-Language", "Content-Disposition", "Cache-Control", "Expires",
	"X-Amz-Website-Redirect-Location", "X-Amz-Storage-Class", "X-Amz-Server-Side-Encryption", "X-Amz-Server-Side-Encryption-Aws-Kms-Key-Id",
}

// Inherited reports whether a new object takes over a header from the object that it
// replaces. If their bytes differ, DescribesContent must be checked too.
func Inherited(header string) bool {
	return slices.Contains(inheritedHeaders, header) || strings.HasPrefix(header, metadataPrefix)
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

// DescribesContent reports whether a header describes an object's bytes, and so may be
// wrong for new ones.
func DescribesContent(header string) bool {
	name, isMetadata := strings.CutPrefix(header, metadataPrefix)
	return header == "Content-Encoding" || isMetadata && contentMetadata.MatchString(name)
}

// encodingMagic has the encodings that can be told from an object's first bytes.
var encodingMagic = map[string]string{"gzip": "\x1f\x8b", "zstd": "\x28\xb5\x2f\xfd"}

// description is the headers, metadata and tags of an object.
type description struct {
	header, tags map[string]string
}

// inherit returns the description of an object, for the one that replaces it.
func (o object) inherit(ctx context.Context, old minio.ObjectInfo) (description, error) {
	d := description{header: map[string]string{}}
	for name := range old.Metadata {
		// The time and our own tokens belong to the write that made the old object.
		ofOldWrite := name == mtimeHeader || strings.HasPrefix(name, metadataPrefix+"Wsfs-")
		// The new object is a file, whatever the old one stood for.
		ofOldWrite = ofOldWrite || name == modeHeader && ParseAttributes(old.Metadata).Type != syscall.S_IFREG
		// Encryption that the user asked for replaces that of the old object.
		overridden := o.client.Encrypts() && strings.HasPrefix(name, encryptionPrefix)
		if Inherited(name) && !ofOldWrite && !overridden {
			d.header[name] = old.Metadata.Get(name)
		}
	}
	if old.UserTagCount == 0 {
		return d, nil
	}
	err := o.retry(ctx, o.backoff, func() error {
		tags, err := o.client.GetObjectTagging(ctx, o.bucket, o.key, minio.GetObjectTaggingOptions{})
		if err == nil {
			d.tags = tags.ToMap()
		}
		return err
	})
	return d, err
}

// headerFor returns the headers for an object whose bytes start with head. It also returns
// the names of those that it drops, because they described other bytes.
func (d description) headerFor(head []byte) (header map[string]string, dropped []string) {
	header = map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(d.header)) {
		value := d.header[name]
		magic, known := encodingMagic[strings.ToLower(value)]
		stillEncoded := name == "Content-Encoding" && known && bytes.HasPrefix(head, []byte(magic))
		if DescribesContent(name) && !stillEncoded {
			dropped = append(dropped, name)
		} else {
			header[name] = value
		}
	}
	return header, dropped
}
