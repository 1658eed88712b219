package fileworker

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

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
	got := fileFailure(call, overwrite(strings.NewReader("new"), fdPath(file), call))
	if got.Code != proto.CodePermission || !strings.Contains(got.Message, "a mixture of its old and new content") {
		t.Fatalf("got %+v", got)
	}
}
