package fileworker

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"wsfs/internal/base/acl"
	"wsfs/internal/guest/proto"
)

// FuzzResolve compares with the standard library, wherever a path exists.
func FuzzResolve(f *testing.F) {
	dir := f.TempDir()
	err := errors.Join(os.MkdirAll(dir+"/a/b", 0o755), os.Symlink("a/b", dir+"/deep"), os.Symlink(dir+"/deep/", dir+"/a/abs"), os.Symlink("loop", dir+"/loop"))
	if err != nil {
		f.Fatal(err)
	}
	for _, seed := range []string{"deep/..", "a//abs/../abs/.", "deep/", "loop/x", "no/../a"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, name string) {
		got, err := resolve(dir+"/"+name, true)
		if _, missing := os.Stat(dir + "/" + name); missing != nil {
			return
		}
		if want, _ := filepath.EvalSymlinks(dir + "/" + name); err != nil || got != want {
			t.Fatalf("got %q, %v; want %q", got, err, want)
		}
	})
}

func TestAFailedOverwriteSaysWhatItLeaves(t *testing.T) {
	// A file that cannot shrink takes the new bytes, and keeps the rest of the old.
	fd, err := unix.MemfdCreate("old", unix.MFD_ALLOW_SEALING)
	if err != nil {
		t.Fatal(err)
	}
	file := os.NewFile(uintptr(fd), "old")
	defer file.Close()
	_, err = file.WriteString("the old content")
	if _, sealErr := unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK); err != nil || sealErr != nil {
		t.Fatal(err, sealErr)
	}
	call := proto.FileCall{Op: proto.FileWrite, Path: []byte(fdPath(file))}
	got := call.Failure(overwrite(strings.NewReader("new"), fdPath(file), call))
	if got.Code != proto.CodePermission || !strings.Contains(got.Message, "a mixture of its old and new content") {
		t.Fatalf("got %+v", got)
	}
}

func TestAReplacedFileGainsNoACL(t *testing.T) {
	dir := t.TempDir()
	name := dir + "/file"
	list, err := acl.ParseText("u::rw,u:5:rw,g::-,m::rw,o::-", nil)
	if err = errors.Join(err, os.WriteFile(name, nil, 0o640), unix.Setxattr(dir, acl.Default, []byte(list.Encode()), 0)); err != nil {
		t.Fatal(err)
	}
	if _, err := writeFile(strings.NewReader("new"), proto.FileCall{Op: proto.FileWrite, Path: []byte(name)}); err != nil {
		t.Fatal(err)
	}
	if _, err := unix.Getxattr(name, acl.Access, nil); !errors.Is(err, unix.ENODATA) {
		t.Errorf("reading its ACL gives %v", err)
	}
}

// FuzzInput checks that a stream ends well only at an empty frame.
func FuzzInput(f *testing.F) {
	var stream bytes.Buffer
	w := StreamWriter{&stream}
	_, err := io.WriteString(w, "some data")
	if err = errors.Join(err, w.End()); err != nil {
		f.Fatal(err)
	}
	for size := range stream.Len() + 1 {
		f.Add(stream.Bytes()[:size])
	}
	f.Fuzz(func(t *testing.T, sent []byte) {
		var want []byte
		whole := false
		for frames := bytes.NewReader(sent); !whole; {
			data, err := ReadFrame(frames)
			if err != nil {
				break
			}
			want, whole = append(want, data...), len(data) == 0
		}
		const neverClosed = -1 // poll ignores it
		got, err := io.ReadAll(&input{inbox: &inbox{fd: neverClosed, frames: bufio.NewReader(bytes.NewReader(sent))}})
		if (err == nil) != whole || whole && !bytes.Equal(got, want) {
			t.Fatalf("got %q and %v, want %q", got, err, want)
		}
	})
}

func TestAnAbortedWriteChangesNothingAlthoughAllOfItHasCome(t *testing.T) {
	name := t.TempDir() + "/file"
	requests, agent, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer requests.Close()
	_, err = io.WriteString(StreamWriter{agent}, "data")
	if err = errors.Join(err, StreamWriter{agent}.End(), agent.Close()); err != nil {
		t.Fatal(err)
	}
	_, err = writeFile(&input{inbox: newInbox(requests)}, proto.FileCall{Path: []byte(name)})
	if left, _ := os.ReadDir(filepath.Dir(name)); !errors.Is(err, errAborted) || len(left) > 0 {
		t.Fatalf("got %v, and %v", err, left)
	}
}

func TestWhichTreesArePlain(t *testing.T) {
	mounts, err := mountinfo.GetMountsFromReader(strings.NewReader(`1 0 0:1 / / rw - overlay root rw
2 1 0:9 / /workspace rw,noatime - fuse.wsfs wsfs rw
3 2 0:8 / /workspace/a/data rw - fuse.wsfs wsfs rw
4 1 0:9 /a /srv rw - fuse.wsfs wsfs rw
5 1 0:9 /b /fixed ro - fuse.wsfs wsfs rw
`), nil)
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		mount         int
		dir, only     string
		toWrite, want bool
	}{
		{2, "/workspace", ".", false, false},
		{2, "/workspace", "a", true, false},
		{2, "/workspace", "a/data/x", true, false},
		{2, "/workspace", "b", true, true},
		{2, "/workspace/a", "dat", true, true},
		{4, "/srv", ".", true, false},
		{4, "/srv/other", ".", true, true},
		{5, "/fixed", ".", true, false},
		{5, "/fixed", "", false, true},
		{6, "/unknown", "", false, false},
	} {
		if got := isPlainTree(mounts, c.mount, c.dir, c.only, c.toWrite); got != c.want {
			t.Errorf("%+v: got %t", c, got)
		}
	}
}
