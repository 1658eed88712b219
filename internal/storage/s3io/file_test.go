package s3io

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantErr(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}

// begin writes data and leaves the Writer uncommitted.
func begin(ctx context.Context, t *testing.T, name string, cfg objstore.Config, data []byte) Writer {
	t.Helper()
	w, err := Create(ctx, name, cfg, Notes{})
	must(t, err)
	t.Cleanup(func() { must(t, w.Abort()) })
	_, err = w.Write(data)
	must(t, err)
	return w
}

func wantContent(t *testing.T, name string, cfg objstore.Config, want []byte) {
	t.Helper()
	r, size, err := Open(t.Context(), name, cfg)
	must(t, err)
	defer r.Close()
	got, err := io.ReadAll(r)
	must(t, err)
	if string(got) != string(want) || size != int64(len(want)) {
		t.Fatalf("%s: %d bytes of size %d differ from the %d wanted: %.20q", name, len(got), size, len(want), got)
	}
}

var local objstore.Config

func TestFileIsReplacedOnlyByCommit(t *testing.T) {
	dir := t.TempDir()
	name := filepath.Join(dir, "a.tar")
	must(t, os.WriteFile(name, []byte("old"), 0o600))

	must(t, begin(t.Context(), t, name, local, []byte("aborted")).Abort())
	ctx, cancel := context.WithCancel(t.Context())
	w := begin(ctx, t, name, local, []byte("cancelled"))
	cancel()
	wantErr(t, w.Commit(), context.Canceled)

	w = begin(t.Context(), t, name, local, []byte("new"))
	wantContent(t, name, local, []byte("old"))
	must(t, w.Commit())
	must(t, w.Abort())
	wantContent(t, name, local, []byte("new"))

	if st, err := os.Stat(name); err != nil || st.Mode().Perm() != 0o600 {
		t.Errorf("the mode was not kept: %v, %v", st, err)
	}
	if entries, err := os.ReadDir(dir); err != nil || len(entries) != 1 {
		t.Errorf("left %v, %v", entries, err)
	}
}

func TestFileBehindDanglingLink(t *testing.T) {
	t.Chdir(t.TempDir())
	must(t, os.Symlink("target", "link"))
	must(t, begin(t.Context(), t, "link", local, []byte("x")).Commit())
	wantContent(t, "target", local, []byte("x"))
}

func TestFIFOIsWrittenThrough(t *testing.T) {
	name := filepath.Join(t.TempDir(), "fifo")
	must(t, syscall.Mkfifo(name, 0o600))
	got := make(chan string)
	go func() {
		r, size, err := Open(t.Context(), name, local)
		if err != nil {
			got <- err.Error()
			return
		}
		defer r.Close()
		data, err := io.ReadAll(r)
		got <- fmt.Sprintf("%s %d %v", data, size, err)
	}()
	must(t, begin(t.Context(), t, name, local, []byte("piped")).Commit())
	if text := <-got; text != "piped -1 <nil>" {
		t.Errorf("got %q", text)
	}
}

func TestRedirectedDescriptorsKeepTheirFile(t *testing.T) {
	f, err := os.Create(filepath.Join(t.TempDir(), "out"))
	must(t, err)
	defer f.Close()
	stdout := os.Stdout
	os.Stdout = f
	defer func() { os.Stdout = stdout }()

	for _, name := range []string{Stdio, "/dev/stdout", fmt.Sprint("/dev/fd/", f.Fd())} {
		must(t, begin(t.Context(), t, name, local, []byte("x")).Commit())
	}
	wantContent(t, f.Name(), local, []byte("xxx"))
}

func TestBadNames(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"", dir, dir + "/", dir + "/absent/a", "s3://bucket", "s3://bucket/dir/", "ftp://localhost/a"} {
		if _, err := Create(t.Context(), name, local, Notes{}); err == nil {
			t.Errorf("Create(%q) succeeded", name)
		}
		if _, _, err := Open(t.Context(), name, local); err == nil {
			t.Errorf("Open(%q) succeeded", name)
		}
	}
	_, _, err := Open(t.Context(), dir+"/absent", local)
	wantErr(t, err, fs.ErrNotExist)
}

func TestInsideStore(t *testing.T) {
	dir := t.TempDir()
	for _, c := range []struct {
		name, store string
		want        bool
	}{
		{"s3://bkt/ws/a.tar", "s3://bkt/ws", true},
		{"S3://bkt/ws", "s3://bkt/ws/", true},
		{"s3://bkt/a.tar", "s3://bkt", true},
		{"s3://bkt/ws.tar", "s3://bkt/ws", false},
		{"s3://bkt2/a.tar", "s3://bkt", false},
		{"s3://bkt/a.tar", dir, false},
		{dir + "/x/../a.tar", dir, true},
		{dir + ".tar", dir, false},
		{Stdio, ".", false},
	} {
		if got := InsideStore(c.name, objstore.Config{URL: c.store}); got != c.want {
			t.Errorf("InsideStore(%q, %q) = %v", c.name, c.store, got)
		}
	}
}
