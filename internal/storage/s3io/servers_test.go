package s3io

import (
	"bytes"
	"compress/gzip"
	"context"
	"io"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

func newWrite(t *testing.T, env *testenv.Env, key string) *Write {
	o, err := newObject(env.URL(key), env.Config)
	must(t, err)
	return &Write{Client: o.client, Bucket: o.bucket, Key: key, Retry: o.retrier(o.backoff), Only: objstore.Condition{Absent: true}, Token: key, Recheck: true}
}

func TestUploadsAndCopiesOnOtherServers(t *testing.T) {
	under := func(rules testenv.Rules) func(testing.TB) *testenv.Env {
		return func(t testing.TB) *testenv.Env { return testenv.S3(t).Strict(t, rules).Env }
	}
	data := noise(minPartSize + 1)
	for name, start := range map[string]func(testing.TB) *testenv.Env{
		"aws": under(testenv.AWS), "r2": under(testenv.R2), "ceph": under(testenv.Ceph), "old crc": under(testenv.Rules{RefusesCRC: true}),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			env := start(t)
			cfg := env.Config
			must(t, begin(t.Context(), t, env.URL("stream"), cfg, data).Commit())
			wantContent(t, env.URL("stream"), cfg, data)

			prefix, err := OpenPrefix(cfg.Beside(env.URL(""), "", ""), Notes{})
			must(t, err)
			put := func(old string, data []byte) (Written, error) {
				return prefix.Put(t.Context(), "file", old, int64(len(data)), func(w io.Writer) error {
					_, err := w.Write(data)
					return err
				})
			}
			small, err := put("", []byte("small"))
			must(t, err)
			large, err := put(small.ETag, data)
			must(t, err)
			_, err = put("", []byte("late"))
			wantErr(t, err, objstore.ErrConflict)

			source := objstore.Info{Key: "file", ETag: large.ETag, Size: int64(len(data))}
			copyTo := func(key string) error {
				_, err := newWrite(t, env, key).InParts(t.Context(), time.Minute, func(m *Multipart) {
					m.CopyPart(source, 0, source.Size, func(error) {})
					m.PutPart(objstore.BodyOf([]byte("tail")), func(error) {})
				})
				return err
			}
			must(t, copyTo("copy"))
			wantContent(t, env.URL("copy"), cfg, append(bytes.Clone(data), "tail"...))
			source.ETag = small.ETag
			wantErr(t, copyTo("stale"), ErrChanged)
			for _, key := range []string{"file", "copy", "stale"} {
				for left := range env.Client.ListIncompleteUploads(t.Context(), env.Bucket, key, true) {
					t.Errorf("left %+v", left)
				}
			}
		})
	}
}

func TestASourceThatChangesDuringACopyOnR2(t *testing.T) {
	t.Parallel()
	direct := testenv.S3(t)
	etag, err := newWrite(t, direct, "source").Put(t.Context(), objstore.BodyOf([]byte("old")))
	must(t, err)
	_, err = newWrite(t, direct.Strict(t, testenv.R2).Env, "copy").InParts(t.Context(), time.Minute, func(m *Multipart) {
		copied := make(chan error)
		m.CopyPart(objstore.Info{Key: "source", ETag: etag, Size: 3}, 0, 3, func(err error) { copied <- err })
		must(t, <-copied)
		must(t, begin(t.Context(), t, direct.URL("source"), direct.Config, []byte("new")).Commit())
	})
	wantErr(t, err, ErrChanged)
}

func TestAStreamsPartsStayEqualOnR2(t *testing.T) {
	t.Parallel()
	env := testenv.S3(t).Strict(t, testenv.R2).Env
	data := noise(r2PartSize + 1)
	w := begin(t.Context(), t, env.URL("stream"), env.Config, data)
	w.(*upload).sent = 5000 // where they would have grown
	if got := w.(*upload).partSize(); got != r2PartSize {
		t.Errorf("a late part has %d bytes", got)
	}
	must(t, w.Commit())
	wantContent(t, env.URL("stream"), env.Config, data)
}

func TestAGzipObjectArrivesAsItIsStored(t *testing.T) {
	env := testenv.S3(t)
	var stored bytes.Buffer
	z := gzip.NewWriter(&stored)
	_, err := z.Write(noise(1000))
	must(t, err)
	must(t, z.Close())
	_, err = env.Client.PutObject(t.Context(), env.Bucket, "z", bytes.NewReader(stored.Bytes()), int64(stored.Len()), minio.PutObjectOptions{ContentEncoding: "gzip"})
	must(t, err)

	cfg := env.Strict(t, testenv.R2).Env.Config
	wantContent(t, env.URL("z"), cfg, stored.Bytes())
	prefix, err := OpenPrefix(cfg.Beside(env.URL(""), "", ""), Notes{})
	must(t, err)
	info, err := prefix.root.client.StatObject(t.Context(), env.Bucket, "z", minio.StatObjectOptions{})
	must(t, err)
	got, _, err := prefix.Read(t.Context(), objstore.Info{Key: "z", ETag: info.ETag, Size: info.Size}, 10, 20)
	if err != nil || info.Size != int64(stored.Len()) || !bytes.Equal(got, stored.Bytes()[10:30]) {
		t.Errorf("got %q of %d bytes, and %v", got, info.Size, err)
	}
}

func TestUploadsToABucketWithObjectLock(t *testing.T) {
	env := *testenv.S3(t)
	env.Bucket += "-locked"
	must(t, env.Client.MakeBucket(t.Context(), env.Bucket, minio.MakeBucketOptions{ObjectLocking: true}))
	defer func() {
		_ = env.Client.RemoveBucketWithOptions(context.Background(), env.Bucket, minio.RemoveBucketOptions{ForceDelete: true}) // or with the server
	}()
	must(t, env.Client.SetObjectLockConfig(t.Context(), env.Bucket, new(minio.Governance), new(uint(1)), new(minio.Days)))
	for _, size := range []int{0, minPartSize + 1} {
		must(t, begin(t.Context(), t, env.URL("a"), env.Config, noise(size)).Commit())
		info, err := env.Client.StatObject(t.Context(), env.Bucket, "a", minio.StatObjectOptions{Checksum: true})
		if err != nil || info.Size != int64(size) || size > 0 && info.ChecksumCRC32 == "" {
			t.Errorf("got %+v, %v", info, err)
		}
	}
}

func TestAWriteThatMinIODeniesBesideADeleteIsRepeated(t *testing.T) {
	p := testenv.S3(t).Proxy(t)
	p.Set(testenv.Fault{Method: "PUT", Status: 403, Times: 1})
	_, err := newWrite(t, p.Env, "d/f").Put(t.Context(), objstore.BodyOf([]byte("text")))
	must(t, err)
	wantContent(t, p.Env.URL("d/f"), p.Env.Config, []byte("text"))
}
