package mount_test

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
	"wsfs/internal/testenv/trees"
)

func follow(h *hosts.Host) *hosts.Mount { return h.Mount(workspace, "--read-only", "--follow") }

func awaitFile(t *testing.T, path, want string) {
	t.Helper()
	testenv.Eventually(t, path+" has "+want, func() bool {
		got, _ := os.ReadFile(path)
		return string(got) == want
	})
}

func (s *site) countPins() int {
	s.t.Helper()
	store, err := volume.NewStore(s.env.Open(s.t), "id", volume.Config{StateDir: s.t.TempDir()})
	must(s.t, err)
	defer store.Close()
	pins, err := store.Pins(s.t.Context())
	must(s.t, err)
	return len(pins)
}

func TestAFollowerShowsChangesAndRaisesTheirEvents(t *testing.T) {
	s := newSite(t)
	m, reader := s.Mount(workspace), hosts.New(t, s.env.Allowing(t, "s3:GetObject", "s3:ListBucket", "s3:GetBucketLocation"))
	s.Shell(m.Dir, treeBefore)
	s.Run("snapshot", workspace, "before")
	s.Shell(m.Dir, treeAfter)
	s.Run("snapshot", workspace, "after")
	s.Run("restore", workspace+"@before")
	f := follow(reader)
	wantErrno(t, "a write", os.WriteFile(f.Path("app/page"), nil, 0), unix.EROFS)
	if os.Geteuid() == 0 { // the server refuses too, as it must for other users
		must(t, unix.Mount("", f.Dir, "", unix.MS_REMOUNT|unix.MS_BIND, ""))
		_, err := os.OpenFile(f.Path("app/page"), os.O_RDWR, 0)
		wantErrno(t, "opening for writing", err, unix.EROFS)
		must(t, unix.Mount("", f.Dir, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))
	}
	trees.Equal(t, m.Dir, f.Dir, 0)

	w := watch(t, f.Dir, watchedPaths...)
	s.Run("restore", workspace+"@after")
	restored := time.Now()
	testenv.Eventually(t, "a poll has followed the switch", func() bool { return s.status(f).CurrentAt.After(restored.Add(1500 * time.Millisecond)) })
	w.want(treeEvents)
	trees.Equal(t, m.Dir, f.Dir, 0)
	wantText(t, reader.Run("status", f.Dir), "behind the store")

	m.Unmount()
	s.Run("rm", workspace)
	s.Mount(workspace)
	testenv.Eventually(t, "the status tells", func() bool { return strings.Contains(s.status(f).LastError, "another has its name") })
	wantText(t, reader.Run("status", f.Dir), "no longer", "removed")
	wantFile(t, f.Path("app/page"), []byte("two\n"))
}

// The writer raises some counters in turn, each in another way. So at any one time, none is ahead of an
// earlier one, and a reader who takes them in reverse order must never see a count go down.
func TestAFollowerShowsOnePointInTime(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.Mount(workspace)
	const dirs = 50 // many notifications, so that a reader can get between them
	s.Shell(m.Dir, fmt.Sprintf(": >log; mkdir names $(seq %d); : >names/0; for d in $(seq %[1]d); do printf %%08d 0 >$d/n; done", dirs))
	s.Run("sync", m.Dir)
	f := follow(s.elsewhere())
	writer := s.Program("python3", "-c", `
import itertools, os, sys, time
os.chdir(sys.argv[1])
log = os.open("log", os.O_WRONLY | os.O_APPEND)
for n in itertools.count(1):
    os.write(log, b"x")
    os.rename(f"names/{n-1}", f"names/{n}")
    for d in range(1, int(sys.argv[2]) + 1):
        fd = os.open(f"{d}/new" if d % 2 else f"{d}/n", os.O_WRONLY | os.O_CREAT)
        os.write(fd, b"%08d" % n)
        os.close(fd)
        if d % 2:
            os.rename(f"{d}/new", f"{d}/n")
    os.fsync(log)
    time.sleep(0.2)
`, m.Dir, strconv.Itoa(dirs))
	done := start(t, writer)
	defer func() {
		_ = writer.Process.Kill()
		<-done
	}()

	log, err := os.Open(f.Path("log"))
	must(t, err)
	defer log.Close()
	var logged []byte
	points, floor, deadline := 0, 0, time.Now().Add(time.Minute)
	for wanted := testenv.Scale(3, 20); points < wanted; {
		var counts []int
		for d := dirs; d > 0; d-- {
			text, err := os.ReadFile(f.Path(strconv.Itoa(d) + "/n"))
			n, badText := strconv.Atoi(string(text))
			must(t, errors.Join(err, badText))
			counts = append(counts, n)
		}
		names, err := os.ReadDir(f.Path("names"))
		must(t, err)
		name, _ := strconv.Atoi(names[len(names)-1].Name())
		if len(names) > 1 { // a listing takes two calls, so it may have the names of two points
			name = counts[dirs-1]
		}
		more, err := io.ReadAll(log)
		must(t, err)
		logged = append(logged, more...)
		counts = append(append([]int{floor}, counts...), name, strings.Count(string(logged), "x"))
		for i := range counts[1:] {
			if counts[i+1] < counts[i] || counts[len(counts)-1] != len(logged) || time.Now().After(deadline) {
				t.Fatalf("after %d points, the counts are %v, and the log is %q", points, counts, logged)
			}
		}
		if counts[1] > floor {
			points, floor = points+1, counts[1]
		}
	}
}

func TestAFollowerKeepsWhatItShowsThroughTrouble(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	writer := s.elsewhere()
	m, old := writer.Mount(workspace), noise(1, 2*mib)
	write := func(name string, data []byte) {
		writeFile(t, m.Path(name), data)
		writer.Run("sync", m.Dir)
	}
	write("big", old)
	f := follow(s.Host)
	held, err := os.Open(f.Path("big"))
	must(t, err)
	defer held.Close()

	write("big", []byte("new"))
	awaitFile(t, f.Path("big"), "new")
	m.Unmount()
	writer.Run("gc", "--grace", "0s")
	if got, err := io.ReadAll(held); err != nil || string(got) != string(old) {
		t.Errorf("the open file has %d other bytes: %v", len(got), err)
	}
	must(t, held.Close())

	awaitPoll := func() {
		since := time.Now()
		testenv.Eventually(t, "the follower has polled", func() bool { return s.status(f).CurrentAt.After(since) })
	}
	// The unmount made a new tree. The follower drops the old one's pin only after it shows that.
	awaitPoll()
	testenv.Eventually(t, "the follower has one pin", func() bool { return s.countPins() == 1 })
	awaitPoll()
	s.proxy.ResetCounts()
	since := time.Now()
	awaitPoll()
	if all, heads := s.proxy.Count("", ""), s.proxy.Count("GET", "heads/"); all != heads || all > 1+int(time.Since(since)/time.Second)+1 {
		t.Errorf("an idle follower made %d requests in %v, of which %d for the head", all, time.Since(since), heads)
	}

	m = writer.Mount(workspace)
	s.proxy.Set(testenv.Fault{Status: 503})
	write("big", []byte("missed"))
	wantFile(t, f.Path("big"), []byte("new"))
	s.proxy.Set()
	awaitFile(t, f.Path("big"), "missed")

	s.killServer(f)
	wantFile(t, f.Path("big"), []byte("missed"))
	write("big", []byte("after the kill"))
	awaitFile(t, f.Path("big"), "after the kill")
}
