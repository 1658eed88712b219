package fileworker

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func asRoot(op proto.FileOp, name string) Request {
	return Request{FileCall: proto.FileCall{Op: op, Path: []byte(name), Recursive: true}}
}

func TestRootGivesWhatItCreatesToTheUser(t *testing.T) {
	if os.Getuid() != 0 {
		t.Skip("it needs root")
	}
	dir := t.TempDir()
	check(t, os.Chmod(dir, 0o700), os.WriteFile(dir+"/old", nil, 0o400))
	ended := make(chan error)
	go func() {
		runtime.LockOSThread() // the thread ends with the goroutine
		var errs []error
		for _, r := range []Request{asRoot(proto.RootWrite, dir+"/a/new"), asRoot(proto.RootWrite, dir+"/old"), asRoot(proto.RootMkdir, dir+"/b/c")} {
			r.As = User{UID: 1234, GID: 5678}
			restore, err := r.becomeUser()
			if err == nil {
				_, err = runAsRoot(r, strings.NewReader("text"), nil)
				errs = append(errs, restore())
			}
			errs = append(errs, err)
		}
		errs = append(errs, os.Mkdir(dir+"/after", 0o755))
		_, err := User{UID: 1234, GID: 5678}.become(false)
		if _, denied := os.ReadDir(dir); !errors.Is(denied, os.ErrPermission) {
			err = fmt.Errorf("the next call kept root's rights: %w", err)
		}
		ended <- errors.Join(append(errs, err)...)
	}()
	check(t, <-ended)
	for name, want := range map[string]uint32{"a": 1234, "a/new": 1234, "b": 1234, "b/c": 1234, "old": 0, "after": 0} {
		if info, err := describe(dir+"/"+name, false); err != nil || info.UID != want || want != 0 && info.GID != 5678 {
			t.Errorf("%s: got %+v and %v", name, info, err)
		}
	}
}

func TestAWriteReplacesOnlyTheMetadata(t *testing.T) {
	name := t.TempDir() + "/file"
	check(t, os.WriteFile(name, nil, 0o644))
	if err := unix.Setxattr(name, "user.other", []byte("kept"), 0); errors.Is(err, unix.ENOTSUP) {
		t.Skip("the temporary directory has no extended attributes")
	}
	for i, metadata := range []map[string]string{{"a": "1", "b": ""}, {"c": "3"}, {"d": "4"}, nil} {
		if i == 2 { // it can now only be overwritten in place
			check(t, os.Link(name, name+"2"))
		}
		r := asRoot(proto.RootWrite, name)
		r.Metadata = metadata
		_, err := runAsRoot(r, strings.NewReader("text"), nil)
		_, lost := unix.Getxattr(name, "user.other", nil)
		if check(t, err, lost); fmt.Sprint(readMetadata(name)) != fmt.Sprint(metadata) {
			t.Errorf("got %v, want %v", readMetadata(name), metadata)
		}
	}
}

func TestAWalkIsSortedAndFollowsOnlyItsRoot(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	check(t, os.MkdirAll("top/a/b/c", 0o755), os.WriteFile("top/a.txt", nil, 0o644), os.Symlink("a", "top/link"), os.Symlink("no", "top/lost"), os.Symlink("top", "root"))
	r := asRoot(proto.RootWalk, dir+"/root")
	r.Length = 2
	var out bytes.Buffer
	_, err := runAsRoot(r, nil, &out)
	got := ""
	for line := range bytes.Lines(out.Bytes()) {
		var e proto.Entry
		check(t, json.Unmarshal(line, &e))
		got += fmt.Sprintf("%s>%s:%o ", e.Path, e.Target, e.TargetMode&unix.S_IFMT)
	}
	const want = "root/a>:0 root/a/b>:0 root/a.txt>:0 root/link>top/a:40000 root/lost>top/no:0 "
	if got = strings.ReplaceAll(got, dir+"/", ""); got != want || err != nil {
		t.Errorf("got %q and %v", got, err)
	}
}

func TestAMoveBetweenFilesystems(t *testing.T) {
	from := t.TempDir() + "/tree"
	other, err := os.MkdirTemp("/dev/shm", "move")
	if err != nil {
		t.Skip("it needs a second filesystem: ", err)
	}
	defer func() { check(t, os.RemoveAll(other)) }()
	old := time.Unix(1e9, 0)
	check(t, os.MkdirAll(from+"/sub", 0o750), os.WriteFile(from+"/sub/file", []byte("text"), 0o700), os.Symlink("sub/file", from+"/link"),
		unix.Mkfifo(from+"/fifo", 0o600), os.Chtimes(from+"/sub", old, old), os.MkdirAll(other+"/full/x", 0o755))

	// This is CAP_NET_RAW. Only root can set it, and only on some filesystems.
	capability := append([]byte{1, 0, 0, 2, 0, 0x20}, make([]byte, 14)...)
	check(t, os.WriteFile(other+"/full/probe", nil, 0o700))
	capable := errors.Join(unix.Setxattr(from+"/sub/file", "security.capability", capability, 0), unix.Setxattr(other+"/full/probe", "security.capability", capability, 0)) == nil

	err = move(from, other+"/full")
	if left, _ := os.ReadDir(other); !errors.Is(err, unix.ENOTEMPTY) || len(left) != 1 {
		t.Fatalf("got %v, which left %v", err, left)
	}
	to := other + "/new/tree"
	check(t, move(from, to))
	if _, err := unix.Getxattr(to+"/sub/file", "security.capability", nil); capable && err != nil {
		t.Error("the file has lost its capability: ", err)
	}
	text, _ := os.ReadFile(to + "/link")
	sub, _ := describe(to+"/sub", false)
	fifo, _ := describe(to+"/fifo", false)
	if _, err := os.Lstat(from); err == nil || string(text) != "text" || sub.Mode != unix.S_IFDIR|0o750 || sub.ModTime[0] != old.Unix() || fifo.Mode != unix.S_IFIFO|0o600 {
		t.Errorf("got %q, %+v and %+v; the source gives %v", text, sub, fifo, err)
	}
}
