package testenv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/objstore"
)

// Env is an empty place for a store. In a bucket the store lies under the
// prefix "store", which leaves the other keys free for archives and the like.
type Env struct {
	Config objstore.Config
	Bucket string        // empty for a directory
	Client *minio.Client // reaches the bucket directly, never through a proxy; nil for a directory
}

var sharedServer = sync.OnceValues(func() (*Server, error) {
	s, err := startThriftyMinIO()
	if err == nil {
		onCleanup(s.Close)
	} else if errors.Is(err, ErrNoMinIO) && !InCI() {
		fmt.Fprintf(os.Stderr, "testenv: %v: using directory stores, and skipping the tests of S3 itself\n", err)
	}
	return s, err
})

// MinIO returns a fresh bucket on this process's MinIO, which is removed when the
// test ends. It returns a directory instead under -short, and outside CI on a
// machine without minio.
func MinIO(t testing.TB) *Env {
	t.Helper()
	if testing.Short() {
		return Dir(t)
	}
	server, err := sharedServer()
	if errors.Is(err, ErrNoMinIO) && !InCI() {
		return Dir(t)
	}
	if err != nil {
		t.Fatal(err)
	}
	env, err := server.NewEnv(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		if err := env.Client.RemoveBucketWithOptions(ctx, env.Bucket, minio.RemoveBucketOptions{ForceDelete: true}); err != nil {
			t.Logf("remove bucket %s: %v", env.Bucket, err)
		}
	})
	return env
}

// S3 is like MinIO, but skips the test where MinIO would return a directory.
func S3(t testing.TB) *Env {
	t.Helper()
	env := MinIO(t)
	env.requireS3(t)
	return env
}

// Dir returns a fresh directory store.
func Dir(t testing.TB) *Env {
	return &Env{Config: objstore.Config{URL: filepath.Join(t.TempDir(), "store")}}
}

func (e *Env) requireS3(t testing.TB) {
	t.Helper()
	skipIfShort(t, "MinIO")
	if !e.Config.IsS3() {
		t.Skip("needs S3:", ErrNoMinIO)
	}
}

// URL returns s3://BUCKET/key.
func (e *Env) URL(key string) string { return "s3://" + e.Bucket + "/" + key }

// Open opens the store.
func (e *Env) Open(t testing.TB) *objstore.Handle {
	t.Helper()
	s, err := objstore.Open(t.Context(), e.Config)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

// Vars returns the NAME=VALUE settings that lead a child process to the store.
// Appended to os.Environ(), they also blank the user's own AWS settings.
func (e *Env) Vars() []string {
	return []string{
		"WSFS_STORE=" + e.Config.URL,
		"AWS_ENDPOINT_URL=" + e.Config.Endpoint,
		"AWS_ENDPOINT_URL_S3=" + e.Config.Endpoint,
		"AWS_ACCESS_KEY_ID=" + e.Config.Keys.AccessKey,
		"AWS_SECRET_ACCESS_KEY=" + e.Config.Keys.SecretKey,
		"AWS_SESSION_TOKEN=" + e.Config.Keys.SessionToken,
		"AWS_REGION=" + e.Config.Region,
		"WSFS_SSE=" + e.Config.SSE,
		"AWS_PROFILE=",
		"AWS_EC2_METADATA_DISABLED=true",
		"AWS_WEB_IDENTITY_TOKEN_FILE=",
		"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI=",
		"AWS_CONTAINER_CREDENTIALS_FULL_URI=",
		"AWS_CONFIG_FILE=" + os.DevNull,
		"AWS_SHARED_CREDENTIALS_FILE=" + os.DevNull,
	}
}

// Setenv applies Vars to this process until the test ends.
func (e *Env) Setenv(t testing.TB) {
	for _, setting := range e.Vars() {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
}

// Proxy returns a fault proxy in front of the bucket, closed when the test
// ends. On a directory it skips the test.
func (e *Env) Proxy(t testing.TB) *Proxy {
	t.Helper()
	e.requireS3(t)
	p, err := NewProxy(e)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.Close)
	return p
}

// MC runs MinIO's own client, and returns what it prints. In its arguments, the
// bucket's server has the alias "minio".
func (e *Env) MC(t testing.TB, stdin []byte, args ...string) []byte {
	t.Helper()
	e.requireS3(t)
	server, err := url.Parse(e.Config.Endpoint)
	if err != nil {
		t.Fatal(err)
	}
	server.User = url.UserPassword(e.Config.Keys.AccessKey, e.Config.Keys.SecretKey)
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), Tool(t, "mc"), append([]string{"--quiet", "--config-dir", t.TempDir()}, args...)...)
	cmd.Env = []string{"MC_HOST_minio=" + server.String(), "MC_UPDATE=off", "HOME=" + t.TempDir()}
	cmd.Stdin, cmd.Stderr = bytes.NewReader(stdin), &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("mc %q: %v: %s", args, err, &stderr)
	}
	return out
}
