package testenv

import (
	"crypto/rand"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"wsfs/internal/storage/objstore"
)

// Allowing returns the same bucket, reached with new keys that may do only the given S3 actions.
func (e *Env) Allowing(t testing.TB, actions ...string) *Env {
	t.Helper()
	policy, err := json.Marshal(map[string]any{"Version": "2012-10-17", "Statement": []any{map[string]any{
		"Effect": "Allow", "Action": actions, "Resource": []string{"arn:aws:s3:::" + e.Bucket, "arn:aws:s3:::" + e.Bucket + "/*"},
	}}})
	if err != nil {
		t.Fatal(err)
	}
	return e.Under(t, policy)
}

// Under returns the same bucket, reached with new keys that have an IAM policy.
func (e *Env) Under(t testing.TB, policy []byte) *Env {
	t.Helper()
	file := filepath.Join(t.TempDir(), "policy.json")
	if err := os.WriteFile(file, policy, 0o600); err != nil {
		t.Fatal(err)
	}
	limited := *e
	limited.Config.Keys = objstore.Keys{AccessKey: rand.Text()[:20], SecretKey: rand.Text()}
	e.MC(t, nil, "admin", "user", "svcacct", "add", "minio", e.Config.Keys.AccessKey, "--policy", file,
		"--access-key", limited.Config.Keys.AccessKey, "--secret-key", limited.Config.Keys.SecretKey)
	return &limited
}
