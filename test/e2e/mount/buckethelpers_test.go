package mount_test

import (
	"bytes"
	"io"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/testenv/hosts"
)

// bucketSite is a mount of the prefix "data", through a proxy.
type bucketSite struct {
	*site
	m *hosts.Mount
}

func newBucketSite(t *testing.T, flags ...string) *bucketSite {
	t.Helper()
	s := newProxiedSite(t)
	return &bucketSite{s, s.Mount(s.env.URL("data"), flags...)}
}

// put is a write by someone else.
func (s *bucketSite) put(name string, data []byte) {
	s.t.Helper()
	_, err := s.env.Client.PutObject(s.t.Context(), s.env.Bucket, "data/"+name, bytes.NewReader(data), int64(len(data)), minio.PutObjectOptions{DisableContentSha256: true})
	must(s.t, err)
}

func (s *bucketSite) remove(name string) {
	s.t.Helper()
	must(s.t, s.env.Client.RemoveObject(s.t.Context(), s.env.Bucket, "data/"+name, minio.RemoveObjectOptions{}))
}

// object returns "missing" if there is none.
func (s *bucketSite) object(name string) string {
	s.t.Helper()
	o, err := s.env.Client.GetObject(s.t.Context(), s.env.Bucket, "data/"+name, minio.GetObjectOptions{})
	must(s.t, err)
	defer o.Close()
	data, err := io.ReadAll(o)
	if minio.ToErrorResponse(err).Code == minio.NoSuchKey {
		return "missing"
	}
	must(s.t, err)
	return string(data)
}

func (s *bucketSite) wantObject(name, want string) {
	s.t.Helper()
	if got := s.object(name); got != want {
		s.t.Errorf("the object %s has %d bytes, %.40q; want %d, %.40q", name, len(got), got, len(want), want)
	}
}

func (s *bucketSite) keys(prefix string) (names []string) {
	s.t.Helper()
	for o := range s.env.Client.ListObjects(s.t.Context(), s.env.Bucket, minio.ListObjectsOptions{Prefix: "data/" + prefix, Recursive: true}) {
		must(s.t, o.Err)
		names = append(names, strings.TrimPrefix(o.Key, "data/"))
	}
	return names
}

func (s *bucketSite) wantKeys(prefix, want string) {
	s.t.Helper()
	if got := strings.Join(s.keys(prefix), " "); got != want {
		s.t.Errorf("the keys under %q are %q, want %q", prefix, got, want)
	}
}

// wantConflictCopy checks that a file has one, and returns its name.
func (s *bucketSite) wantConflictCopy(name, want string) string {
	s.t.Helper()
	copies := s.keys(name + ".conflict-")
	if len(copies) != 1 {
		s.t.Fatalf("%s has the conflict copies %q", name, copies)
	}
	s.wantObject(copies[0], want)
	return copies[0]
}

// halfWrite starts a writer that holds its file open, and starts no process.
func (s *bucketSite) halfWrite(name string) {
	s.t.Helper()
	cmd := s.Program("python3", "-c", `import os, sys
os.write(os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT), b"half"); print(flush=True); sys.stdin.read()`, s.m.Path(name))
	in, err := cmd.StdinPipe()
	must(s.t, err)
	out, err := cmd.StdoutPipe()
	must(s.t, err)
	done := start(s.t, cmd)
	s.t.Cleanup(func() { _ = in.Close(); <-done })
	_, err = io.ReadFull(out, make([]byte, 1))
	must(s.t, err)
}

func (s *bucketSite) problems() string { return strings.Join(s.status(s.m).Problems, "\n") }

func (s *bucketSite) wantOutput(script, want string) {
	s.t.Helper()
	if got := s.Shell(s.m.Dir, script); got != want {
		s.t.Errorf("%s\nprinted %q, want %q", script, got, want)
	}
}

func write(t *testing.T, w io.Writer, text string) {
	t.Helper()
	_, err := io.WriteString(w, text)
	must(t, err)
}
