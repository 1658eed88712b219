package s3io

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(data)
	return data
}

func TestSmallObjectIsOnePut(t *testing.T) {
	p := testenv.S3(t).Proxy(t)
	name, cfg := p.Env.URL("a.tar"), p.Env.Config
	for _, size := range []int{0, 100, minPartSize} {
		p.ResetCounts()
		must(t, begin(t.Context(), t, name, cfg, noise(size)).Commit())
		if n := p.Count("", ""); n != 1 {
			t.Errorf("%d bytes took %d requests", size, n)
		}
		wantContent(t, name, cfg, noise(size))
	}
}

func TestMultipartSurvivesFaults(t *testing.T) {
	p := testenv.S3(t).Proxy(t)
	name, cfg, data := p.Env.URL("a.tar"), p.Env.Config, noise(6*minPartSize+1)
	p.Set(
		testenv.Fault{Method: "PUT", Path: "partNumber=1", Times: 2, Status: 503},
		testenv.Fault{Method: "PUT", Path: "partNumber=2", Times: 1, LoseReply: true},
		testenv.Fault{Method: "POST", Path: "uploadId", Times: 1, LoseReply: true},
	)
	w := begin(t.Context(), t, name, cfg, data)
	_, _, err := Open(t.Context(), name, cfg)
	wantErr(t, err, fs.ErrNotExist)
	must(t, w.Commit())
	wantContent(t, name, cfg, data)
	if n := p.Count("PUT", "partNumber"); n != 7+3 {
		t.Errorf("sent %d parts, want 7 and 3 repeats", n)
	}
}

func TestUnfinishedUploadLeavesNothing(t *testing.T) {
	for name, end := range map[string]func(*testing.T, *testenv.Proxy, Writer, context.CancelFunc){
		"abort": func(t *testing.T, _ *testenv.Proxy, w Writer, _ context.CancelFunc) { must(t, w.Abort()) },
		"cancel": func(t *testing.T, _ *testenv.Proxy, w Writer, cancel context.CancelFunc) {
			cancel()
			wantErr(t, w.Commit(), context.Canceled)
		},
		"denied": func(t *testing.T, p *testenv.Proxy, w Writer, _ context.CancelFunc) {
			p.Set(testenv.Fault{Path: "partNumber=2", Status: 403})
			wantErr(t, w.Commit(), objstore.ErrDenied)
		},
	} {
		t.Run(name, func(t *testing.T) {
			p := testenv.S3(t).Proxy(t)
			url, cfg := p.Env.URL("a.tar"), p.Env.Config
			must(t, begin(t.Context(), t, url, cfg, []byte("old")).Commit())
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			end(t, p, begin(ctx, t, url, cfg, noise(minPartSize+1)), cancel)

			wantContent(t, url, cfg, []byte("old"))
			for left := range p.Env.Client.ListIncompleteUploads(t.Context(), p.Env.Bucket, "a.tar", true) {
				t.Errorf("left %+v", left)
			}
		})
	}
}

func TestPartsHoldTerabytes(t *testing.T) {
	var total int64
	for number := 1; number <= MaxParts; number++ {
		total += int64(growingPartSize(number))
	}
	if total < 3<<40 {
		t.Errorf("an object can have only %d bytes", total)
	}
}

func TestDownloadResumes(t *testing.T) {
	p := testenv.S3(t).Proxy(t)
	name, cfg, data := p.Env.URL("a.tar"), p.Env.Config, noise(1<<20)
	must(t, begin(t.Context(), t, name, cfg, data).Commit())
	p.Set(testenv.Fault{Times: 3, CutReply: true}, testenv.Fault{Times: 1, Status: 500})
	wantContent(t, name, cfg, data)
	if n := p.Count("GET", ""); n != 5 {
		t.Errorf("took %d requests, want 5", n)
	}
}

func TestDownloadNeverYieldsOtherBytes(t *testing.T) {
	for name, c := range map[string]struct {
		fault   testenv.Fault
		replace bool
		want    error
	}{
		"replaced":                    {testenv.Fault{}, true, ErrChanged},
		"replaced, condition ignored": {testenv.Fault{IgnoreConditions: true}, true, ErrChanged},
		"range ignored":               {testenv.Fault{IgnoreHeader: "Range"}, false, nil},
		"down for good":               {testenv.Fault{Down: true}, false, objstore.ErrUnreachable},
	} {
		t.Run(name, func(t *testing.T) {
			p := testenv.S3(t).Proxy(t)
			url, cfg := p.Env.URL("a.tar"), p.Env.Config
			cfg.RetryFor = 100 * time.Millisecond
			must(t, begin(t.Context(), t, url, cfg, noise(1000)).Commit())
			p.Set(testenv.Fault{Times: 1, CutReply: true}, c.fault)
			r, _, err := Open(t.Context(), url, cfg)
			must(t, err)
			defer r.Close()
			if c.replace {
				must(t, begin(t.Context(), t, url, cfg, noise(1001)).Commit())
			}
			got, err := io.ReadAll(r)
			if len(got) != 500 || err == nil || errors.Is(err, io.ErrUnexpectedEOF) || (c.want != nil && !errors.Is(err, c.want)) {
				t.Errorf("got %d bytes and %v, want 500 and %v", len(got), err, c.want)
			}
		})
	}
}

func TestOwnEncryptionWinsOverInherited(t *testing.T) {
	env := testenv.KMS(t)
	var etag string
	for _, step := range []struct{ setting, want string }{{"s3", "AES256"}, {"kms:" + testenv.KMSKey, "aws:kms"}, {"", "aws:kms"}, {"s3", "AES256"}} {
		cfg := env.Config
		cfg.URL, cfg.SSE = env.URL("data"), step.setting
		p, err := OpenPrefix(cfg, Notes{})
		must(t, err)
		written, err := p.Put(t.Context(), "file", etag, 0, func(io.Writer) error { return nil })
		must(t, err)
		etag = written.ETag
		info, err := env.Client.StatObject(t.Context(), env.Bucket, "data/file", minio.StatObjectOptions{})
		must(t, err)
		if got := info.Metadata.Get("X-Amz-Server-Side-Encryption"); got != step.want {
			t.Errorf("with the setting %q the object is encrypted with %q, want %q", step.setting, got, step.want)
		}
	}
}

func TestAnObjectThatAppearsDuringAnUploadIsAConflict(t *testing.T) {
	env := testenv.S3(t)
	cfg := env.Config
	cfg.RetryFor = time.Second
	prefix, err := OpenPrefix(cfg.Beside(env.URL("p"), "", ""), Notes{})
	must(t, err)
	for key, size := range map[string]int{"small": 1, "multipart": minPartSize + 1} {
		_, err = prefix.Put(t.Context(), key, "", int64(size), func(w io.Writer) error {
			must(t, begin(t.Context(), t, env.URL("p/"+key), cfg, []byte("theirs")).Commit())
			_, err := w.Write(noise(size))
			return err
		})
		wantErr(t, err, objstore.ErrConflict)
		wantContent(t, env.URL("p/"+key), cfg, []byte("theirs"))
	}
}
