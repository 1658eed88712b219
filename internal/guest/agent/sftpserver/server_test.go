package sftpserver

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/pkg/sftp"
	"golang.org/x/sys/unix"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func equal(t *testing.T, got, want any) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %.200v, want %.200v", got, want)
	}
}

// connect returns a client that others have written, of a server in a new directory.
func connect(t *testing.T) *sftp.Client {
	t.Chdir(t.TempDir())
	near, far := net.Pipe()
	served := make(chan error)
	go func() { served <- Serve(far, far) }()
	c := must(sftp.NewClientPipe(near, near))
	t.Cleanup(func() {
		_ = c.Close()
		equal(t, <-served, nil)
	})
	return c
}

func content(name string) string { return string(must(os.ReadFile(name))) }

func TestReadsAndWritesAtAnyOffset(t *testing.T) {
	c := connect(t)
	random := rand.NewChaCha8([32]byte{1})
	f, want := must(c.Create("file\xff")), make([]byte, 600_000)
	must(0, f.Truncate(int64(len(want))))
	for range 20 {
		at := random.Uint64() % 500_000
		piece := want[at : at+random.Uint64()%100_000]
		must(random.Read(piece))
		must(f.WriteAt(piece, int64(at)))
	}
	must(0, f.Sync())
	equal(t, content("file\xff") == string(want), true)
	tail := make([]byte, 100_000)
	n, err := f.ReadAt(tail, 550_000)
	equal(t, []any{bytes.Equal(tail[:n], want[550_000:]), err}, []any{true, io.EOF})
	must(0, f.Close())

	f = must(c.OpenFile("file\xff", os.O_WRONLY|os.O_APPEND))
	must(f.Write([]byte("more")))
	equal(t, content("file\xff") == string(want)+"more", true)
	_, err = c.OpenFile("file\xff", os.O_WRONLY|os.O_CREATE|os.O_EXCL)
	equal(t, strings.Contains(fmt.Sprint(err), "file exists"), true)
	_, err = c.Open("missing")
	equal(t, errors.Is(err, fs.ErrNotExist), true)
}

func TestNamesAndAttributes(t *testing.T) {
	c := connect(t)
	must(0, c.MkdirAll("dir/sub"))
	for _, name := range []string{"a", "b"} {
		must(0, os.WriteFile(name, []byte(name), 0o644))
	}
	equal(t, c.Rename("a", "b") != nil && content("b") == "b", true)
	must(0, c.PosixRename("a", "b"))
	must(0, c.Rename("b", "dir/c"))
	must(0, c.Link("dir/c", "hard"))
	must(0, c.Symlink("dir/sub", "soft"))
	equal(t, []string{content("hard"), must(c.ReadLink("soft")), must(os.Readlink("soft"))}, []string{"a", "dir/sub", "dir/sub"})
	equal(t, []fs.FileMode{must(c.Lstat("soft")).Mode().Type(), must(c.Stat("soft")).Mode().Type()}, []fs.FileMode{fs.ModeSymlink, fs.ModeDir})
	equal(t, must(c.RealPath("soft/../new")), must(unix.Getwd())+"/dir/new")

	then := time.Unix(4_000_000_000, 0)
	must(0, c.Chmod("hard", 0o751|fs.ModeSetuid))
	must(0, c.Chtimes("hard", then, then))
	for _, info := range []fs.FileInfo{must(os.Stat("hard")), must(c.Stat("hard")), must(must(c.Open("hard")).Stat())} {
		equal(t, []any{info.Mode(), info.ModTime().Unix(), info.Size()}, []any{0o751 | fs.ModeSetuid, then.Unix(), int64(1)})
	}
	equal(t, must(c.StatVFS(".")).Namemax, uint64(255))
	equal(t, c.RemoveDirectory("hard") != nil && c.RemoveDirectory("dir") != nil, true)
	must(0, c.Remove("soft"))
	must(0, c.RemoveAll("dir"))
	equal(t, len(must(os.ReadDir("."))), 1)
}

func TestLongListingsAndManyHandles(t *testing.T) {
	c := connect(t)
	for i := range namesAtOnce + 1 {
		must(0, os.Symlink("nowhere", fmt.Sprintf("%0255d", i)))
	}
	equal(t, len(must(c.ReadDir("."))), namesAtOnce+1)
	for range maxHandles {
		must(c.Open("."))
	}
	_, err := c.Open(".")
	equal(t, strings.Contains(fmt.Sprint(err), "too many open files"), true)
	st := unix.Stat_t{Mode: unix.S_IFDIR | 0o5654, Nlink: 2, Uid: 7, Size: 9, Mtim: unix.Timespec{Sec: 86400 * 14}}
	equal(t, strings.Fields(longName("d", &st))[:6], []string{"drwSr-xr-T", "2", "7", "0", "9", "Jan"})
}

func TestBadRequestsChangeNothing(t *testing.T) {
	t.Chdir(t.TempDir())
	for fields, want := range map[string]byte{
		"\x0e\x00\x00\x00\x01\x00\x00\x00\x01d\x00\x00\x00\x04": statusBadMessage, // a mkdir without the mode that it promises
		"\xc8\x00\x00\x00\x01\x00\x00\x00\x01x":                 statusUnsupported,
		"\x04\x00\x00\x00\x01\x00\x00\x00\x011":                 statusFailure, // a handle that is not open
	} {
		var out bytes.Buffer
		must(0, Serve(bytes.NewReader(appendString(nil, fields)), &out))
		equal(t, out.Bytes()[4:13], []byte{typeStatus, 0, 0, 0, 1, 0, 0, 0, want})
	}
	for _, stream := range []string{"\xff\xff\xff\xff", "\x00\x00\x00\x00", "\x00\x00\x00\x09"} {
		equal(t, Serve(strings.NewReader(stream), io.Discard) != nil, true)
	}
	equal(t, len(must(os.ReadDir("."))), 0)
}

// The requests are only read: carried out, they could change any file of this machine.
func FuzzParse(f *testing.F) {
	f.Add(byte(typeOpen), "\x00\x00\x00\x01a\x00\x00\x00\x0a\x00\x00\x00\x0f")
	f.Add(byte(typeExtended), "\x00\x00\x00\x11fsync@openssh.com\xff\xff\xff\xff")
	f.Fuzz(func(t *testing.T, kind byte, fields string) {
		r := &request{rest: []byte(fields)}
		(&server{}).parse(kind, r)
		if !strings.HasSuffix(fields, string(r.rest)) || len(fields) < 4 && !r.short {
			t.Errorf("%q is left, and short is %t", r.rest, r.short)
		}
	})
}
