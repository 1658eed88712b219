package testenv

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"testing"
)

// KMSKey names the one key of the server behind KMS.
const KMSKey = "test-key"

var kmsServer = sync.OnceValues(func() (*Server, error) {
	key := make([]byte, 32)
	rand.Read(key)
	s, err := startThriftyMinIO("MINIO_KMS_SECRET_KEY=" + KMSKey + ":" + base64.StdEncoding.EncodeToString(key))
	if err == nil {
		onCleanup(s.Close)
	}
	return s, err
})

// KMS is like S3, but uses a second MinIO that has an encryption key. The one that
// S3 uses cannot encrypt.
func KMS(t testing.TB) *Env {
	t.Helper()
	skipIfShort(t, "MinIO")
	server, err := kmsServer()
	if errors.Is(err, ErrNoMinIO) {
		Require(t, err)
	}
	if err != nil {
		t.Fatal(err)
	}
	env, err := server.NewEnv(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return env
}

// OnDisk reports whether text appears in the files in which MinIO keeps a bucket
// from KMS.
// Nothing may be writing to that bucket.
func OnDisk(t testing.TB, env *Env, text []byte) (found bool) {
	t.Helper()
	server, err := kmsServer()
	if err != nil {
		t.Fatal(err)
	}
	err = filepath.WalkDir(filepath.Join(server.dir.path, "data", env.Bucket), func(path string, d fs.DirEntry, err error) error {
		if err != nil || d.IsDir() {
			return err
		}
		data, err := os.ReadFile(path)
		found = found || bytes.Contains(data, text)
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return found
}
