package inotify

import (
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestWatchesAreFoundByDevice(t *testing.T) {
	dir := t.TempDir()
	var st unix.Stat_t
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC)
	if err == nil {
		defer unix.Close(fd)
		_, err = unix.InotifyAddWatch(fd, dir, unix.IN_CREATE)
	}
	if err != nil || unix.Stat(dir, &st) != nil {
		t.Fatal(err)
	}
	var fs unix.Statfs_t
	if unix.Statfs(dir, &fs) == nil && (fs.Type == unix.BTRFS_SUPER_MAGIC || fs.Type == unix.OVERLAYFS_SUPER_MAGIC) {
		t.Skip("here stat gives another device than the filesystem's own")
	}
	processes := []string{"/proc/self", "/proc/0"}
	if w := FindWatches(processes, st.Dev); w.All || !slices.Equal(w.Inodes, []uint64{st.Ino}) {
		t.Errorf("got %+v, want the inode %d", w, st.Ino)
	}
	if w := FindWatches(processes, st.Dev+1); w.All || len(w.Inodes) > 0 {
		t.Errorf("another device has %+v", w)
	}
}

func FuzzWatches(f *testing.F) {
	f.Add("inotify wd:1 ino:2a sdev:700001 mask:2 ignored_mask:0\nfanotify sdev:700001 mflags:0\n")
	f.Fuzz(func(t *testing.T, info string) {
		var w Watches
		w.add(strings.NewReader(info), unix.Mkdev(7, 1))
		if len(w.Inodes) > strings.Count(info, " sdev:700001 ") {
			t.Errorf("got %+v", w)
		}
	})
}

func FuzzSteps(f *testing.F) {
	f.Add(Step{Move, "a/b", "c"}.Encode())
	f.Add("\xff\x00")
	f.Fuzz(func(t *testing.T, value string) {
		if step, ok := Decode(value); ok && step.Encode() != value {
			t.Errorf("%q became %+v", value, step)
		}
	})
}
