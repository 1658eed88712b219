package mount_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sys/unix"

	"wsfs/internal/testenv/fsmodel"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
)

func (s *site) packs() (packs []minio.ObjectInfo, total int64) {
	s.t.Helper()
	for object := range s.env.Client.ListObjectsIter(s.t.Context(), s.env.Bucket, minio.ListObjectsOptions{Prefix: "store/ns/default/packs/", Recursive: true}) {
		must(s.t, object.Err)
		packs, total = append(packs, object), total+object.Size
	}
	return packs, total
}

func TestSparseFileOf100GiB(t *testing.T) {
	t.Parallel()
	const size, middle, chunk = 100 << 30, 50 << 30, volume.ChunkSize
	s := newSite(t)
	m := s.Mount(workspace)
	f, data := open(t, m.Path("sparse")), noise(1, 3*chunk)
	must(t, f.Truncate(size))
	_, err := f.WriteAt(data, middle)
	must(t, err)
	_, err = f.WriteAt([]byte("end"), size-3)
	must(t, err)
	must(t, unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, middle+chunk, chunk))
	clear(data[chunk : 2*chunk])
	wantErrno(t, "collapse a range", unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_COLLAPSE_RANGE, 0, chunk), unix.EOPNOTSUPP)
	wantErrno(t, "grow past 1 PiB", f.Truncate(1<<50+1), unix.EFBIG)
	must(t, f.Close())
	s.Shell(m.Dir, "cp sparse copy")

	for range 2 {
		for _, name := range []string{"sparse", "copy"} {
			f := open(t, m.Path(name))
			at := int64(0)
			for i, want := range []int64{middle, middle + chunk, middle + 2*chunk, middle + 3*chunk, size - chunk, size} {
				if at, err = f.Seek(at, []int{unix.SEEK_DATA, unix.SEEK_HOLE}[i%2]); err != nil || at != want {
					t.Fatalf("%s: edge %d is at %d, want %d; error: %v", name, i, at, want, err)
				}
			}
			got := make([]byte, len(data)+2)
			if _, err := f.ReadAt(got, middle-1); err != nil || !bytes.Equal(got, append(append([]byte{0}, data...), 0)) {
				t.Errorf("%s has other bytes in its middle; error: %v", name, err)
			}
			if st := lstat(t, m.Path(name)); st.Size != size || st.Blocks*512 != 3*chunk {
				t.Errorf("%s has %d bytes in %d blocks", name, st.Size, st.Blocks)
			}
			must(t, f.Close())
		}
		m = s.move(m)
	}
	s.fsck()
}

func TestCopyFileRangeSharesChunks(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	m := s.Mount(workspace)
	data := noise(1, 24*mib+123)
	writeFile(t, m.Path("original"), data)
	m = s.move(m)
	_, before := s.packs()
	src, dst := open(t, m.Path("original")), open(t, m.Path("copy"))
	if n, err := fsmodel.CopyRange(int(src.Fd()), 0, int(dst.Fd()), 0, len(data)); err != nil || n != len(data) {
		t.Fatalf("copied %d bytes: %v", n, err)
	}
	must(t, errors.Join(src.Close(), dst.Close(), os.Remove(m.Path("original"))))
	if cached := diskUsage(s.StateDir); cached > 4*mib {
		t.Errorf("the copy brought %d bytes to this host", cached)
	}
	m.Unmount()
	if _, after := s.packs(); after-before > 64*kib {
		t.Errorf("the copy added %d bytes to the store", after-before)
	}
	s.Run("gc", "--grace=0")
	s.wantStored("copy", data)
}

func TestAppendsOfManyProcessesAllArrive(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.Mount(workspace)
	s.Shell(m.Dir, `for writer in 1 2 3 4; do (for i in {1..500}; do echo $writer $i; done >>log) & done; wait`)
	log, err := os.ReadFile(s.move(m).Path("log"))
	must(t, err)
	last := map[string]int{}
	for line := range strings.Lines(string(log)) {
		writer, _, _ := strings.Cut(line, " ")
		if last[writer]++; line != fmt.Sprintln(writer, last[writer]) {
			t.Fatalf("line %q is out of place", line)
		}
	}
	if got := fmt.Sprint(last); got != "map[1:500 2:500 3:500 4:500]" {
		t.Errorf("lines by writer: %s", got)
	}
}

func TestSyncIncludesMappedPages(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.Mount(workspace, "--cache-size=16M") // so that most pages have to wait
	want, release := s.dirtyPages(m.Path("mapped"), 32*mib+1)
	defer release()
	s.Run("sync", m.Dir)
	s.wantStored("mapped", want)
}

func TestLocksExcludeOtherProcesses(t *testing.T) {
	t.Parallel()
	python := testenv.Tool(t, "python3")
	s := newSite(t)
	r := s.Finish(s.Program(python, "-c", `
import fcntl, os, sys
os.chdir(sys.argv[1])
def free(lock, *span):
    if os.fork() == 0:
        try:
            lock(os.open("link", os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB, *span)
        except BlockingIOError:
            os._exit(1)
        os._exit(0)
    return os.wait()[1] == 0
fd = os.open("file", os.O_RDWR | os.O_CREAT)
os.link("file", "link")
fcntl.flock(fd, fcntl.LOCK_SH)
fcntl.lockf(fd, fcntl.LOCK_EX, 10)
os.rename("file", "moved")
print(free(fcntl.flock), free(fcntl.lockf, 1, 9), free(fcntl.lockf, 1, 10))
os.close(fd)
print(free(fcntl.flock), free(fcntl.lockf, 1, 9))
`, s.Mount(workspace).Dir))
	if r.Stdout != "False False True\nTrue True\n" {
		t.Error(r)
	}
}

func statfs(t *testing.T, dir string) (st unix.Statfs_t) {
	t.Helper()
	must(t, unix.Statfs(dir, &st))
	return st
}

func TestStatfsCountsWhatIsUsed(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.Mount(workspace)
	writeFile(t, m.Path("large"), noise(1, 3*mib))
	s.Shell(m.Dir, "echo x >small; ln small link; truncate -s 1G hole; mkdir dir")
	for range 2 {
		st := statfs(t, m.Dir)
		if used := int64(st.Blocks-st.Bfree) * st.Bsize; used != 3*mib+4096 || st.Files-st.Ffree != 5 || st.Namelen != 255 || st.Bavail == 0 {
			t.Errorf("%d bytes are used: %+v", used, st)
		}
		m = s.move(m)
	}
}

func TestQuota(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.Mount(workspace, "--quota=4M")
	wantErrno(t, "write past the quota", os.WriteFile(m.Path("fill"), noise(1, 5*mib), 0o644), unix.ENOSPC)
	if st := statfs(t, m.Dir); int64(st.Blocks)*st.Bsize != 4*mib || st.Bavail != 0 {
		t.Errorf("statfs of a full workspace: %+v", st)
	}
	full, other := open(t, m.Path("fill")), open(t, m.Path("other"))
	must(t, full.Sync())
	wantErrno(t, "fallocate", unix.Fallocate(int(other.Fd()), 0, 0, mib), unix.ENOSPC)
	_, err := fsmodel.CopyRange(int(full.Fd()), 0, int(other.Fd()), 0, mib)
	wantErrno(t, "copy_file_range", err, unix.ENOSPC)
	must(t, other.Truncate(1<<30))
	wantErrno(t, "fallocate in a hole", unix.Fallocate(int(other.Fd()), 0, 0, mib), unix.ENOSPC)
	if err := unix.Fallocate(int(full.Fd()), 0, 0, mib); err != nil {
		t.Errorf("fallocate of what is there already: %v", err)
	}
	_, err = full.WriteAt([]byte("in place"), 0)
	must(t, errors.Join(err, full.Close(), other.Close()))

	// A workspace that is over its quota can still shrink.
	m = s.move(m, "--quota=2M")
	wantErrno(t, "write over a lowered quota", os.WriteFile(m.Path("new"), []byte("x"), 0o644), unix.ENOSPC)
	must(t, os.Truncate(m.Path("fill"), 3*mib))
	must(t, os.Remove(m.Path("fill")))
	writeFile(t, m.Path("new"), noise(2, mib))
	s.moveIntact(m)
}
