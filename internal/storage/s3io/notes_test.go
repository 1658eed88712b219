package s3io

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

func TestOnlyAbandonedUploadsAreAborted(t *testing.T) {
	env, ctx := testenv.S3(t), t.Context()
	client, err := objstore.NewClient(env.Config)
	must(t, err)
	store := testenv.NewMemory()
	newHost := func() Notes { return Notes{dir: t.TempDir(), store: store, prefix: "uploads/"} }
	begin := func(key string) string {
		id, err := client.NewMultipartUpload(ctx, env.Bucket, key, minio.PutObjectOptions{})
		must(t, err)
		return id
	}
	want := func(keys ...string) {
		t.Helper()
		var got []string
		for _, key := range []string{"crashed", "live", "lost", "theirs"} {
			for range env.Client.ListIncompleteUploads(ctx, env.Bucket, key, true) {
				got = append(got, key)
			}
		}
		if !slices.Equal(got, keys) {
			t.Fatalf("the uploads are %q, want %q", got, keys)
		}
	}
	stored := func() int {
		notes, err := store.List(ctx, "")
		must(t, err)
		return len(notes)
	}

	here, lost := newHost(), newHost()
	begin("theirs")
	endLost := lost.For(env.Config).keep(env.Bucket, "lost", begin("lost"))
	live, err := Create(ctx, env.URL("live"), env.Config, here)
	must(t, err)
	_, err = live.Write(make([]byte, minPartSize+1))
	must(t, err)
	testenv.Eventually(t, "the notes in the store", func() bool { return stored() == 2 })
	endLost(false)
	here.For(env.Config).keep(env.Bucket, "crashed", begin("crashed"))(false)

	elsewhere := env.Proxy(t)
	must(t, here.Sweep(ctx, elsewhere.Env.Config))
	want("crashed", "live", "lost", "theirs")
	if sent := elsewhere.Count("", ""); sent > 0 {
		t.Errorf("%d requests went to another server", sent)
	}
	must(t, here.Sweep(ctx, env.Config))
	want("live", "lost", "theirs")
	must(t, live.Commit())
	must(t, here.sweepStored(ctx, env.Config, time.Now().Add(abandonedAfter+time.Minute)))
	want("theirs")
	if left, _ := os.ReadDir(here.dir); len(left) > 0 || stored() > 0 {
		t.Errorf("%d local and %d stored notes are left", len(left), stored())
	}
}

func TestAnUploadIsAbortedInItsOwnRegion(t *testing.T) {
	var signature atomic.Value
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		signature.Store(r.Header.Get("Authorization"))
		w.WriteHeader(http.StatusNoContent)
	}))
	defer server.Close()
	own := objstore.Config{URL: "s3://store", Endpoint: server.URL, Region: "here", Keys: objstore.Keys{AccessKey: "a", SecretKey: "s"}}
	mount, notes := own, Notes{dir: t.TempDir()}
	mount.Region = "there"
	notes.For(mount).keep("bucket", "key", "id")(false)
	must(t, notes.Sweep(t.Context(), own))
	if got, _ := signature.Load().(string); !strings.Contains(got, "/there/s3/") {
		t.Errorf("the abort was signed with %q", got)
	}
}

func FuzzNote(f *testing.F) {
	data, _ := json.Marshal(note{noteFormat, "bucket", "key", "id", "s3://bucket", "", "", ""})
	f.Add(data)
	f.Add([]byte(`{"format":1,"bucket":"..","upload":"id"}`))
	own := objstore.Config{URL: "s3://bucket", Endpoint: "not an endpoint"} // so nothing is sent
	f.Fuzz(func(t *testing.T, data []byte) {
		notes := Notes{dir: t.TempDir()}
		must(t, os.WriteFile(filepath.Join(notes.dir, "note"), data, 0o600))
		notes.For(own).SweepLocal(t.Context())
		if left, _ := os.ReadDir(notes.dir); len(left) != 1 {
			t.Error("a note went although its upload was not aborted")
		}
	})
}
