package mount_test

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"testing"

	"wsfs/internal/testenv"

	"golang.org/x/sys/unix"
)

func lstat(t *testing.T, path string) (st unix.Stat_t) {
	t.Helper()
	must(t, unix.Lstat(path, &st))
	return st
}

func listNames(t *testing.T, dir string) []string {
	t.Helper()
	f, err := os.Open(dir)
	must(t, err)
	defer f.Close()
	names, err := f.Readdirnames(-1)
	must(t, err)
	slices.Sort(names)
	return names
}

func TestNamesAreAnyBytes(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.Mount(workspace)
	names := []string{".go-fuse-epoll-hack", "...", "case", "CASE", "\u00e9", "e\u0301", strings.Repeat("\xff", 255)}
	for b := 1; b < 256; b++ {
		if b != '/' && b != '.' {
			names = append(names, string([]byte{byte(b)}))
		}
	}
	for _, name := range names {
		writeFile(t, m.Path(name), []byte(name))
	}
	wantErrno(t, "a name of 256 bytes", unix.Mkdir(m.Path(strings.Repeat("n", 256)), 0o755), unix.ENAMETOOLONG)
	must(t, os.Symlink(strings.Repeat("\xfe", 4095), m.Path("link")))
	m = s.moveIntact(m)
	for _, name := range names {
		wantFile(t, m.Path(name), []byte(name))
	}
	if got := listNames(t, m.Dir); !slices.Equal(got, slices.Sorted(slices.Values(append(names, "link")))) {
		t.Errorf("the listing is %q", got)
	}
}

func TestTimesLinksAndNumbersAreStored(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.Mount(workspace)
	s.Shell(m.Dir, "mkdir -p dir/a dir/b dir/c; rmdir dir/c; echo x >file; ln file dir/second; ln file third; rm third; ln -s file link")
	times := []unix.Timespec{{Sec: -1e10, Nsec: 1}, {Sec: 1e11, Nsec: 999_999_999}}
	links, before := map[string]int{"dir": 4, "file": 2, "link": 1}, map[string]unix.Stat_t{}
	for name := range links {
		must(t, unix.UtimesNanoAt(unix.AT_FDCWD, m.Path(name), times, unix.AT_SYMLINK_NOFOLLOW))
		before[name] = lstat(t, m.Path(name))
	}
	writeFile(t, m.Path("gone"), nil)
	gone := lstat(t, m.Path("gone")).Ino
	must(t, os.Remove(m.Path("gone")))
	m = s.move(m)
	for name, want := range before {
		got := lstat(t, m.Path(name))
		if got.Dev = want.Dev; got != want || got.Atim != times[0] || got.Mtim != times[1] || int(got.Nlink) != links[name] {
			t.Errorf("%s is %+v, and was %+v", name, got, want)
		}
	}
	if writeFile(t, m.Path("new"), nil); lstat(t, m.Path("new")).Ino <= gone {
		t.Error("an inode number was used again")
	}
}

func TestFIFOsAndSocketsCarryData(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.Mount(workspace)
	must(t, unix.Mkfifo(m.Path("fifo"), 0o644))
	root, err := os.Open(m.Dir)
	must(t, err)
	address := fmt.Sprintf("/proc/self/fd/%d/socket", root.Fd()) // short enough anywhere
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: address})
	must(t, err)
	listener.SetUnlinkOnClose(false)
	client, err := net.Dial("unix", address)
	must(t, err)
	must(t, errors.Join(client.Close(), listener.Close(), root.Close()))
	m = s.moveIntact(m)
	if got := s.Shell(m.Dir, "test -S socket; test -p fifo; echo through >fifo & cat fifo; wait"); got != "through\n" {
		t.Errorf("the FIFO gave %q", got)
	}
}

func TestExtendedAttributes(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.Mount(workspace)
	path, large := m.Path("file"), noise(1, 64*kib)
	writeFile(t, path, nil)
	must(t, unix.Setxattr(path, "user.large", large, unix.XATTR_CREATE))
	must(t, unix.Setxattr(path, "user.empty", nil, 0))
	must(t, unix.Setxattr(path, "user.=\xff", large, 0))
	must(t, unix.Setxattr(path, "user.third", large, 0))
	wantErrno(t, "past 256 KiB in all", unix.Setxattr(path, "user.fourth", large, 0), unix.ENOSPC)
	wantErrno(t, "create twice", unix.Setxattr(path, "user.large", nil, unix.XATTR_CREATE), unix.EEXIST)
	wantErrno(t, "replace nothing", unix.Setxattr(path, "user.none", nil, unix.XATTR_REPLACE), unix.ENODATA)
	wantErrno(t, "no namespace", unix.Setxattr(path, "other.name", nil, 0), unix.EOPNOTSUPP)
	wantErrno(t, "no name", unix.Setxattr(path, "user.", nil, 0), unix.EINVAL)
	_, err := unix.Getxattr(path, "user.large", make([]byte, 10))
	wantErrno(t, "a small buffer for a value", err, unix.ERANGE)
	_, err = unix.Listxattr(path, make([]byte, 10))
	wantErrno(t, "a small buffer for the list", err, unix.ERANGE)
	s.moveIntact(m)
	for name, want := range map[string]int{"user.large": len(large), "user.empty": 0} {
		if size, err := unix.Getxattr(path, name, nil); err != nil || size != want {
			t.Errorf("%s has %d bytes, want %d; error: %v", name, size, want, err)
		}
	}
}

func TestUnnamedFilesLiveWhileOpen(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.Mount(workspace)
	data := noise(1, mib)
	tmpfile := func() *os.File {
		f, err := os.OpenFile(m.Dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
		must(t, err)
		return f
	}
	named, unnamed, unlinked, replaced := tmpfile(), tmpfile(), open(t, m.Path("unlinked")), open(t, m.Path("replaced"))
	all := []*os.File{named, unnamed, unlinked, replaced}
	must(t, os.Rename(m.Path("unlinked"), m.Path("replaced")))
	must(t, os.Remove(m.Path("replaced")))
	for _, f := range all {
		_, err := f.Write(data)
		must(t, err)
	}
	s.Run("snapshot", workspace, "committed")
	for _, f := range all {
		path := fmt.Sprint("/proc/self/fd/", f.Fd())
		uncache(t, path)
		wantFile(t, path, data)
	}
	must(t, unix.Linkat(unix.AT_FDCWD, fmt.Sprint("/proc/self/fd/", named.Fd()), unix.AT_FDCWD, m.Path("named"), unix.AT_SYMLINK_FOLLOW))
	must(t, errors.Join(named.Close(), unnamed.Close(), unlinked.Close()))
	testenv.Eventually(t, "closed files to be freed", func() bool { return s.status(m).Bytes == 2*mib })

	m.Kill()
	m = s.MountOn(m.Dir, workspace)
	if status := s.status(m); status.Bytes != mib || status.Inodes != 2 {
		t.Errorf("a file that was open at a crash was not swept: %+v", status)
	}
	wantFile(t, s.moveIntact(m).Path("named"), data)
}

func TestListingWhileTheDirectoryChanges(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.Mount(workspace)
	const count = 2000
	s.Shell(m.Dir, fmt.Sprintf("for i in {1..%d}; do : >stays-$i; : >goes-$i; done", count))
	m = s.move(m)
	dir, err := os.Open(m.Dir)
	must(t, err)
	defer dir.Close()
	seen := map[string]int{}
	for i := 1; ; i++ {
		names, err := dir.Readdirnames(4)
		if errors.Is(err, io.EOF) {
			break
		}
		must(t, err)
		for _, name := range names {
			seen[name]++
		}
		if i < count/2 {
			must(t, os.Remove(m.Path(fmt.Sprint("goes-", i*7%count+1))))
			writeFile(t, m.Path(fmt.Sprint("comes-", i)), nil)
			writeFile(t, m.Path("next"), nil)
			must(t, os.Rename(m.Path("next"), m.Path(fmt.Sprint("stays-", i*13%count+1))))
			delete(seen, "next")
		}
	}
	for i := 1; i <= count; i++ {
		if name := fmt.Sprint("stays-", i); seen[name] != 1 || seen[fmt.Sprint("goes-", i)] > 1 || seen[fmt.Sprint("comes-", i)] > 1 {
			t.Fatalf("number %d was missed or listed twice (%s %d times)", i, name, seen[name])
		}
	}
	if got := len(listNames(t, m.Dir)); got != 2*count {
		t.Errorf("a new listing has %d names, want %d", got, 2*count)
	}
}

func TestAHugeDirectory(t *testing.T) {
	t.Parallel()
	count := testenv.Scale(50_000, 1_000_000)
	middle, last := fmt.Sprintf("%07d", count/2), fmt.Sprintf("%07d", count-1)
	s := newProxiedSite(t)
	hydrate := s.Command("hydrate", workspace, "-")
	pipe, err := hydrate.StdinPipe()
	must(t, err)
	go func() {
		// A failure here cuts the archive short, which hydrate reports.
		buffered := bufio.NewWriterSize(pipe, mib)
		archive := tar.NewWriter(buffered)
		for i := range count {
			_ = archive.WriteHeader(&tar.Header{Name: fmt.Sprintf("big/%07d", i), Mode: 0o644})
		}
		_ = errors.Join(archive.Close(), buffered.Flush(), pipe.Close())
	}()
	if r := s.Finish(hydrate); r.Code != 0 {
		t.Fatal(r)
	}
	must(t, os.RemoveAll(s.StateDir))
	s.proxy.ResetCounts()
	m := s.Mount(workspace)
	s.Shell(m.Dir, fmt.Sprintf("cd big; rm %s; mv %s last; echo data >0000000; mkdir new; test ! -e %07d", middle, last, count))
	if requests := s.proxy.Count("GET", "/packs/"); requests > 50 {
		t.Errorf("a mount and five calls took %d reads of the store", requests)
	}
	m = s.move(m)
	names := listNames(t, m.Path("big"))
	if len(names) != count || len(slices.Compact(names)) != count || slices.Contains(names, middle) || !slices.Equal(names[count-3:], []string{fmt.Sprintf("%07d", count-2), "last", "new"}) {
		t.Errorf("the listing has %d names, and ends with %q", len(names), names[max(0, len(names)-3):])
	}
	wantFile(t, m.Path("big/0000000"), []byte("data\n"))
}
