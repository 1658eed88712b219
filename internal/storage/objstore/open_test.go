package objstore_test

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

func onBothKinds(t *testing.T, test func(*testing.T, *testenv.Env)) {
	t.Run("s3", func(t *testing.T) { test(t, testenv.S3(t)) })
	t.Run("dir", func(t *testing.T) { test(t, testenv.Dir(t)) })
}

func wantEmptyBucket(t *testing.T, env *testenv.Env) {
	t.Helper()
	for object := range env.Client.ListObjectsIter(t.Context(), env.Bucket, minio.ListObjectsOptions{Recursive: true}) {
		t.Errorf("left %q, %v", object.Key, object.Err)
	}
}

// wantRefusal checks that Open and Diagnose agree on the cause, name a way out
// and keep the secret, without sitting through the retries.
func wantRefusal(t *testing.T, cfg objstore.Config, cause error, failedCheck string) {
	t.Helper()
	start := time.Now()
	_, err := objstore.Open(t.Context(), cfg)
	wantErr(t, err, cause)
	if took := time.Since(start); took > objstore.DefaultRetryFor/3 {
		t.Errorf("took %v", took)
	}
	checks := objstore.Diagnose(t.Context(), cfg)
	last := checks[len(checks)-1]
	wantErr(t, last.Err, cause)
	if last.OK || last.Name != failedCheck || last.Hint == "" || !strings.Contains(err.Error(), last.Hint) {
		t.Errorf("Diagnose ended with %+v, and Open with %v", last, err)
	}
	if secret := cfg.Keys.SecretKey; secret != "" && strings.Contains(err.Error()+last.Detail, secret) {
		t.Errorf("the secret key is in %v", err)
	}
}

func TestFirstUseByManyAtOnce(t *testing.T) {
	onBothKinds(t, func(t *testing.T, env *testenv.Env) {
		ids := make([]string, 6)
		var wg sync.WaitGroup
		for i := range ids {
			wg.Go(func() {
				s, err := objstore.Open(t.Context(), env.Config)
				if err == nil {
					ids[i] = s.ID()
					_, err = s.Put(t.Context(), "data", nil, objstore.Condition{})
				}
				if err != nil {
					t.Error(err)
				}
			})
		}
		wg.Wait()
		s := env.Open(t)
		if got := s.Stats(); got.Gets != 1 || got.Requests() != 1 {
			t.Errorf("a later Open cost %+v", got)
		}
		for _, id := range ids {
			if id != s.ID() || id == "" {
				t.Errorf("got the ids %q and %q", id, s.ID())
			}
		}
		wantKeys(t, s, "", "data", objstore.MarkerKey)
	})
}

func TestFirstUseSurvivesEachLostReply(t *testing.T) {
	// Four writes race three times, and then comes the marker. Losing all the
	// replies of a race loses the winner's.
	for skip, times := range map[int]int{0: 4, 4: 4, 8: 4, 12: 1} {
		p := testenv.S3(t).Proxy(t)
		p.Set(testenv.Fault{Method: "PUT", Skip: skip, Times: times, LoseReply: true})
		wantKeys(t, p.Env.Open(t), "", objstore.MarkerKey)
		if n := p.Count("PUT", ""); n != 13+times {
			t.Errorf("losing %d replies after %d led to %d PUTs", times, skip, n)
		}
	}
}

func TestOpenRefusesWhatIsNotOurs(t *testing.T) {
	onBothKinds(t, func(t *testing.T, env *testenv.Env) {
		s := env.Open(t)
		put(t, s, objstore.MarkerKey, `{"format":"wsfs","version":2,"id":{}}`)
		wantRefusal(t, env.Config, objstore.ErrVersion, "contents")
		put(t, s, objstore.MarkerKey, `{"name":"something else"}`)
		wantRefusal(t, env.Config, objstore.ErrForeign, "contents")
		must(t, s.Delete(t.Context(), objstore.MarkerKey))
		put(t, s, "photos/cat.jpg", "")
		wantRefusal(t, env.Config, objstore.ErrForeign, "contents")
		wantKeys(t, s, "", "photos/cat.jpg")
	})
}

func TestOpenRemovesAbandonedProbe(t *testing.T) {
	env := testenv.Dir(t)
	probe, old := filepath.Join(env.Config.URL, "wsfs-probe-x"), time.Now().Add(-2*time.Hour)
	must(t, os.Mkdir(env.Config.URL, 0o700))
	must(t, os.WriteFile(probe, nil, 0o600))
	must(t, os.Chtimes(probe, old, old))
	wantKeys(t, env.Open(t), "", objstore.MarkerKey)
}

func TestOpenRefusesServerWithoutConditions(t *testing.T) {
	p := testenv.S3(t).Proxy(t)
	for _, fault := range []testenv.Fault{
		{IgnoreConditions: true}, {IgnoreHeader: "If-Match"}, {IgnoreHeader: "If-None-Match"},
		{Method: "PUT", Status: 501}, {Method: "PUT", Status: 412},
	} {
		p.Set(fault)
		wantRefusal(t, p.Env.Config, objstore.ErrNoConditions, "conditional writes")
		wantEmptyBucket(t, p.Env)
	}
}

func TestOpenNamesTheCause(t *testing.T) {
	env := testenv.S3(t)
	testenv.Dir(t).Setenv(t) // no keys in the environment
	secure := httptest.NewUnstartedServer(http.NotFoundHandler())
	secure.Config.ErrorLog = log.New(io.Discard, "", 0)
	secure.StartTLS()
	defer secure.Close()
	down, denying := env.Proxy(t), env.Proxy(t)
	down.Set(testenv.Fault{Down: true})
	denying.Set(testenv.Fault{Status: 403})

	for name, c := range map[string]struct {
		change func(*objstore.Config)
		cause  error
		check  string
	}{
		"no keys":       {func(c *objstore.Config) { c.Keys = objstore.Keys{} }, objstore.ErrNoKeys, "keys"},
		"half the keys": {func(c *objstore.Config) { c.Keys.AccessKey = "" }, objstore.ErrNoKeys, "keys"},
		"wrong key":     {func(c *objstore.Config) { c.Keys.AccessKey = "nobody" }, objstore.ErrBadKeys, "keys"},
		"wrong secret":  {func(c *objstore.Config) { c.Keys.SecretKey = "mistyped" }, objstore.ErrBadKeys, "keys"},
		"denied":        {func(c *objstore.Config) { *c = denying.Env.Config }, objstore.ErrDenied, "keys"},
		"no bucket":     {func(c *objstore.Config) { c.URL = "s3://absent/x" }, objstore.ErrNoBucket, "bucket"},
		"https to http": {func(c *objstore.Config) { c.Endpoint = strings.TrimPrefix(c.Endpoint, "http://") }, objstore.ErrScheme, "endpoint"},
		"http to https": {func(c *objstore.Config) { c.Endpoint = "http://" + secure.Listener.Addr().String() }, objstore.ErrScheme, "endpoint"},
		"certificate":   {func(c *objstore.Config) { c.Endpoint = secure.URL }, objstore.ErrCertificate, "endpoint"},
		"unreachable":   {func(c *objstore.Config) { *c = down.Env.Config }, objstore.ErrUnreachable, "endpoint"},
		"keys in URL":   {func(c *objstore.Config) { c.URL = "s3://a:" + c.Keys.SecretKey + "@bucket" }, objstore.ErrConfig, "store"},
		"keys in endpoint": {func(c *objstore.Config) {
			c.Endpoint = strings.Replace(c.Endpoint, "//", "//a:"+c.Keys.SecretKey+"@", 1)
		}, objstore.ErrConfig, "store"},
		"other scheme": {func(c *objstore.Config) { c.URL = "gs://bucket" }, objstore.ErrConfig, "store"},
		"a file":       {func(c *objstore.Config) { c.URL = os.Args[0] }, objstore.ErrConfig, "store"},
	} {
		t.Run(name, func(t *testing.T) {
			cfg := env.Config
			c.change(&cfg)
			wantRefusal(t, cfg, c.cause, c.check)
		})
	}
}

func TestDiagnoseLeavesNothing(t *testing.T) {
	wantHealthy := func(t *testing.T, cfg objstore.Config, last string) {
		t.Helper()
		checks := objstore.Diagnose(t.Context(), cfg)
		checks = slices.DeleteFunc(checks, func(c objstore.Check) bool { return c.Name == "server lacks" })
		if got := checks[len(checks)-1]; !got.OK || got.Name != last {
			t.Errorf("got %+v", checks)
		}
	}
	onBothKinds(t, func(t *testing.T, env *testenv.Env) {
		if env.Config.IsS3() {
			wantHealthy(t, env.Config, "conditional writes")
			wantEmptyBucket(t, env)
			for left := range env.Client.ListIncompleteUploads(t.Context(), env.Bucket, "", true) {
				if strings.Contains(left.Key, "probe") { // MinIO lists those of all buckets
					t.Errorf("left %+v", left)
				}
			}
		} else {
			wantHealthy(t, env.Config, "directory")
			must(t, os.Mkdir(env.Config.URL, 0o700))
			wantHealthy(t, env.Config, "conditional writes")
			must(t, os.Remove(env.Config.URL))
		}
		s := env.Open(t)
		wantHealthy(t, env.Config, "conditional writes")
		wantKeys(t, s, "", objstore.MarkerKey)
	})
}
