package wsfs_test

import (
	"bytes"
	"encoding/json"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/cli"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/internal/testenv/hosts"
	"wsfs/snapshot"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %#v, want %#v", what, got, want)
	}
}

func expectIn(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from %q", part, text)
		}
	}
}

// fails runs wsfs with --json, and expects that exit status and error code.
func fails(t *testing.T, h *hosts.Host, exit int, code string, args ...string) cli.Failure {
	t.Helper()
	r := h.Try(append(args, "--json")...)
	var out struct{ Error cli.Failure }
	if err := json.Unmarshal([]byte(r.Stdout), &out); err != nil || r.Code != exit || out.Error.Code != code || r.Stderr == "" {
		t.Errorf("wsfs %q: want exit %d and code %s, got %s", args, exit, code, r)
	}
	return out.Error
}

func tempFile(t *testing.T, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "archive")
	check(t, os.WriteFile(path, data, 0o644))
	return path
}

// tarOf returns the path of an archive of files, given as name and content in turn.
func tarOf(t *testing.T, pairs ...string) string {
	t.Helper()
	var members []archives.Member
	for ; len(pairs) > 0; pairs = pairs[2:] {
		members = append(members, archives.File(pairs[0], pairs[1]))
	}
	return tempFile(t, archives.Tar(members...))
}

// noise returns bytes that do not compress.
func noise(seed byte, size int) string {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data) // never fails
	return string(data)
}

func content(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	check(t, err)
	return string(data)
}

func inode(t *testing.T, path string) uint64 {
	t.Helper()
	var st syscall.Stat_t
	check(t, syscall.Lstat(path, &st))
	return st.Ino
}

// names lists the root of spec, separated by spaces.
func names(h *hosts.Host, spec string) string {
	var files []snapshot.File
	h.JSON(&files, "ls", spec)
	var all []string
	for _, f := range files {
		all = append(all, f.Name)
	}
	return strings.Join(all, " ")
}

func history(h *hosts.Host, workspace string) (list []snapshot.Info) {
	h.JSON(&list, "log", workspace)
	return list
}

// objects returns the sizes of the bucket's objects under a prefix, and their sum.
func objects(t *testing.T, env *testenv.Env, prefix string) (sizes map[string]int64, total int64) {
	t.Helper()
	sizes = map[string]int64{}
	for o := range env.Client.ListObjects(t.Context(), env.Bucket, minio.ListObjectsOptions{Prefix: prefix, Recursive: true}) {
		check(t, o.Err)
		sizes[o.Key] = o.Size
		total += o.Size
	}
	return sizes, total
}

func packBytes(t *testing.T, env *testenv.Env) int64 {
	t.Helper()
	_, total := objects(t, env, "store/ns/default/packs/")
	return total
}

// eachHolder runs test on a workspace "ws" that holds the file "old", once with
// no mount and once mounted on the same host. Unmounted, m is nil.
func eachHolder(t *testing.T, test func(t *testing.T, env *testenv.Env, h *hosts.Host, m *hosts.Mount)) {
	for _, name := range []string{"unmounted", "mounted"} {
		t.Run(name, func(t *testing.T) {
			env := testenv.S3(t)
			h := hosts.New(t, env)
			h.Run("hydrate", "ws", tarOf(t, "old", "before"))
			var m *hosts.Mount
			if name == "mounted" {
				m = h.Mount("ws")
			}
			test(t, env, h, m)
		})
	}
}

func upload(t *testing.T, env *testenv.Env, key string, data []byte) {
	t.Helper()
	_, err := env.Client.PutObject(t.Context(), env.Bucket, key, bytes.NewReader(data), int64(len(data)), minio.PutObjectOptions{})
	check(t, err)
}
