package bucketfs

import (
	"strings"
	"syscall"
	"testing"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/testenv"
)

func TestNewContentLosesWhatDescribedTheOld(t *testing.T) {
	env := testenv.S3(t)
	k := newKernel(t, options(t, env.Config))
	ofBytes := []string{"Md5", "Md5chksum", "Content-Md5", "Sha256", "Large_file_sha1", "Checksum", "Crc32c", "File-Hash", "Uncompressed-Size", "S3cmd-Attrs", "X-Amz-Iv"}
	others := []string{"Author", "Hashtag", "Shared-With", "Page-Size"}
	edit := func(name string) writer {
		node := k.find(1, name)
		return writer{k, node, order.Uint32(k.must(opOpen, node, words(syscall.O_WRONLY, 0)))}
	}
	rename := func(from, to string) { k.must(opRename, 1, words(1, 0), text(from), text(to)) }
	for name, change := range map[string]func(name string){
		"overwritten": func(name string) { expect(t, name, k.overwrite(name).write(0, "new").close(), 0) },
		"edited":      func(name string) { expect(t, name, edit(name).write(1, "x").close(), 0) },
		"appended":    func(name string) { expect(t, name, edit(name).write(3, "x").close(), 0) },
		"truncated":   func(name string) { k.must(opSetAttr, k.find(1, name), words(1<<3, 0, 0, 0, 1), make([]byte, 68)) },
		"replaced": func(name string) {
			expect(t, name, k.begin("temporary").write(0, "new").close(), 0)
			k.find(1, name)
			rename("temporary", name)
		},
		"moved-while-open": func(name string) {
			w := edit(name).write(0, "x")
			rename(name, "open")
			expect(t, name, w.close(), 0)
			rename("open", name)
		},
		"moved": func(name string) {
			k.find(1, name)
			rename(name, "away")
			rename("away", name)
		},
	} {
		opts := minio.PutObjectOptions{ContentEncoding: "gzip", CacheControl: "no-cache", UserMetadata: map[string]string{}}
		for _, key := range append(others, ofBytes...) {
			opts.UserMetadata["X-Amz-Meta-"+key] = "old"
		}
		_, err := env.Client.PutObject(t.Context(), env.Bucket, "store/"+name, strings.NewReader("old"), 3, opts)
		check(t, err)
		change(name)
		o, err := k.bucket.stat(t.Context(), "store/"+name)
		check(t, err)
		expect(t, name+" was written by the mount", o.token() != "", true)
		expect(t, name+" has Content-Encoding", o.header.Get("Content-Encoding") != "", name == "moved")
		expect(t, name+" has Cache-Control", o.header.Get("Cache-Control") != "", name != "replaced")
		for _, key := range ofBytes {
			expect(t, name+" has "+key, o.header.Get("X-Amz-Meta-"+key) != "", name == "moved")
		}
		for _, key := range others {
			expect(t, name+" has "+key, o.header.Get("X-Amz-Meta-"+key) != "", name != "replaced")
		}
	}
}
