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
	s, err := startMinIO("MINIO_KMS_SECRET_KEY=" + KMSKey + ":" + base64.StdEncoding.EncodeToString(key))
	if err == nil {
		onCleanup(s.Close)
	}
	return s, err
})

// KMS is S3 on a second MinIO, which can encrypt. The first one cannot.
func KMS(t testing.TB) *Env {
	t.Helper()
	server, err := kmsServer()
	if errors.Is(err, ErrNoMinIO) && !InCI() {
		t.Skip("needs S3:", err)
	} else if err != nil {
		t.Fatal(err)
	}
	env, err := server.NewEnv(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return env
}

// OnDisk reports whether the server's own files for a bucket from KMS hold text.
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
