package tarutil

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"wsfs/internal/testenv/archives"
	"wsfs/internal/testenv/trees"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func sh(t testing.TB, dir, script string) string {
	t.Helper()
	return string(archives.Run(t, dir, nil, "sh", "-ec", script))
}

// tree returns a new directory in which script has run.
func tree(t testing.TB, script string) string {
	t.Helper()
	dir := trees.TempDir(t)
	sh(t, dir, script)
	return dir
}

func persist(t testing.TB, dir string, opts WriteOptions) ([]byte, Summary) {
	t.Helper()
	var buf bytes.Buffer
	summary, err := ArchiveDir(t.Context(), &buf, dir, opts)
	must(t, err)
	return buf.Bytes(), summary
}

func hydrate(t testing.TB, archive []byte, opts ReadOptions) (string, Summary) {
	t.Helper()
	dir := filepath.Join(trees.TempDir(t), "out")
	summary, err := ExtractDir(t.Context(), bytes.NewReader(archive), dir, ExtractOptions{ReadOptions: opts})
	must(t, err)
	return dir, summary
}

func validate(t testing.TB, archive []byte, opts ReadOptions) error {
	_, err := Validate(t.Context(), bytes.NewReader(archive), opts)
	return err
}

// listing describes the entries of an archive of small files in one line.
func listing(t testing.TB, archive []byte, opts ReadOptions) (string, Summary) {
	t.Helper()
	r, err := NewReader(t.Context(), bytes.NewReader(archive), opts)
	must(t, err)
	defer r.Close()
	var words []string
	for {
		e, err := r.Next()
		if errors.Is(err, io.EOF) {
			return strings.Join(words, " "), r.Summary()
		}
		must(t, err)
		word := e.Path + [...]string{File: "=", Dir: "/", Symlink: "->", HardLink: "=>", FIFO: "|", Whiteout: "%"}[e.Type] + e.Link
		words = append(words, word+string(readData(t, r, e)))
	}
}

func readData(t testing.TB, r *Reader, e *Entry) []byte {
	t.Helper()
	data := make([]byte, e.Size)
	for {
		offset, run, err := r.ReadRun()
		if errors.Is(err, io.EOF) {
			return data
		}
		must(t, err)
		copy(data[offset:], run)
	}
}

func wantRefusal(t testing.TB, err error, member, reason string) {
	t.Helper()
	if e, ok := errors.AsType[*Error](err); !ok || e.Member != member || !strings.Contains(e.Reason, reason) {
		t.Errorf("got %v, want member %.80q refused for %q", err, member, reason)
	}
}

// wantFailure expects an error that does not blame the archive.
func wantFailure(t testing.TB, err error, text string) {
	t.Helper()
	if _, refused := errors.AsType[*Error](err); err == nil || refused || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want a failure that says %q", err, text)
	}
}

func wantEqual[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s:\n got %#v\nwant %#v", what, got, want)
	}
}

func paths(r Report) string {
	var list []string
	for _, n := range r.First {
		list = append(list, n.Path)
	}
	return strings.Join(list, " ")
}

func readFile(t testing.TB, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return string(data)
}

func fileEntry(path string, size int64) *Entry {
	return &Entry{Path: path, Type: File, Mode: 0o644, ModTime: time.Unix(1, 0), Size: size}
}

func dense(data string) Content {
	return Content{Copy: func(d *DataWriter) error {
		_, err := d.WriteAt([]byte(data), 0)
		return err
	}}
}

// written returns the archive of what add adds.
func written(t testing.TB, opts WriteOptions, add func(*Writer)) []byte {
	t.Helper()
	var buf bytes.Buffer
	w, err := NewWriter(&buf, opts)
	must(t, err)
	add(w)
	_, err = w.Close()
	must(t, err)
	return buf.Bytes()
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }
