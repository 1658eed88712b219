package machinefs

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"wsfs/internal/fuse/holder"
	"wsfs/internal/storage/pack"
	"wsfs/internal/testenv"
)

func TestMain(m *testing.M) {
	holder.Main()
	testenv.Main(m)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// fakeDisk is a Disk in memory.
type fakeDisk struct {
	away    bool  // every call waits for the store
	refusal error // the result of every write
	waiting atomic.Int32
	reads   atomic.Int32
	flushes atomic.Int32

	mu   sync.Mutex
	data []byte
}

func newDisk(text string) *fakeDisk { return &fakeDisk{data: []byte(text)} }

func awayDisk(size int) *fakeDisk { return &fakeDisk{data: make([]byte, size), away: true} }

func (d *fakeDisk) do(ctx context.Context, change func()) error {
	if d.away && pack.IsNoWait(ctx) {
		return pack.ErrWouldWait
	} else if d.away {
		d.waiting.Add(1)
		defer d.waiting.Add(-1)
		<-ctx.Done()
		return ctx.Err()
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	change()
	return nil
}

func (d *fakeDisk) String() (text string) {
	must(0, d.do(context.Background(), func() { text = string(d.data) }))
	return text
}

func (d *fakeDisk) Size() int64 { return int64(len(d.data)) }

func (d *fakeDisk) Read(ctx context.Context, offset int64, dst []byte) error {
	return d.do(ctx, func() { d.reads.Add(1); copy(dst, d.data[offset:][:len(dst)]) })
}

func (d *fakeDisk) Write(ctx context.Context, offset int64, data []byte) error {
	if d.refusal != nil {
		return d.refusal
	}
	return d.do(ctx, func() { copy(d.data[offset:], data) })
}

func (d *fakeDisk) Discard(ctx context.Context, offset, length int64) error {
	return d.do(ctx, func() { clear(d.data[offset:][:length]) })
}

func (d *fakeDisk) Flush(ctx context.Context) error { return d.do(ctx, func() { d.flushes.Add(1) }) }

func (d *fakeDisk) awaitCall(t *testing.T) {
	t.Helper()
	testenv.Eventually(t, "a call waits for the store", func() bool { return d.waiting.Load() > 0 })
}

// longDir is longer than a socket's address can be. Its holders must be gone by the end of the test.
func longDir(t *testing.T) string {
	testenv.RequireMount(t)
	testenv.RequireRoot(t)
	t.Parallel()
	dir := filepath.Join(t.TempDir(), strings.Repeat("d", 120))
	must(0, os.Mkdir(dir, 0o700))
	t.Cleanup(func() {
		testenv.Eventually(t, "the holders have ended", func() bool { return len(holders(dir))+len(must(holder.Sockets(dir))) == 0 })
	})
	return dir
}

func holders(dir string) (pids []int) {
	for _, path := range must(filepath.Glob("/proc/[0-9]*/cmdline")) {
		var pid int
		if line, _ := os.ReadFile(path); bytes.HasPrefix(line, []byte("snapd-holder\x00"+dir)) {
			must(fmt.Sscanf(path, "/proc/%d/", &pid))
			pids = append(pids, pid)
		}
	}
	return pids
}

func open(t *testing.T, dir string) *Server {
	s := must(Open(dir, must(os.Executable()), slog.New(slog.DiscardHandler)))
	t.Cleanup(s.Close)
	return s
}

// user is a shell script that runs in a mount, since the serving process may not touch that.
type user struct {
	*exec.Cmd
	out bytes.Buffer
}

func start(t *testing.T, s *Server, script string) *user {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	u := &user{Cmd: exec.CommandContext(ctx, "sh", "-c", "cd -P /proc/self/fd/3 2>/dev/null; "+script)}
	u.ExtraFiles, u.Stdout, u.Stderr, u.Env = []*os.File{must(s.Root())}, &u.out, &u.out, []string{"PATH=" + os.Getenv("PATH")}
	must(0, u.Start())
	return u
}

func (u *user) prints(t *testing.T, want string) {
	t.Helper()
	_ = u.Wait() // its output tells
	if got := u.out.String(); !strings.Contains(got, want) {
		t.Fatalf("%s printed %.500q, want %q", u.Args[2], got, want)
	}
}

func TestRequests(t *testing.T) {
	s := open(t, longDir(t))
	disk, image, full := newDisk("0123456789"), newDisk("image"), newDisk("full")
	full.refusal = syscall.ENOSPC
	s.Offer("disk", disk)
	s.Offer("image", struct{ File }{image})
	s.Offer("full", full)
	const write = "printf ab | dd bs=2 conv=notrunc,fsync status=none "
	for _, step := range [][2]string{
		{"cat image image", "imageimage"},
		{"stat -c %s,%i disk", fmt.Sprint("10,", nodeOf("disk"))},
		{"stat -f -c %S .", "4096"},
		{"cat absent", "No such file"},
		{write + "of=disk seek=1; fallocate -p -o 5 -l 1 disk; fallocate -z -o 7 -l 2 disk; cat disk", "01ab4\x006\x00\x009"},
		{write + "of=disk seek=5", "File too large"},
		{write + "of=image", "Read-only"},
		{write + "of=full", "No space"},
	} {
		start(t, s, step[0]).prints(t, step[1])
	}
	if got := disk.String(); got != "01ab4\x006\x00\x009" || disk.flushes.Load() == 0 {
		t.Errorf("the disk has %q after %d flushes", got, disk.flushes.Load())
	}
	if n := image.reads.Load(); n != 1 {
		t.Errorf("two opens made %d reads", n)
	}
}

func TestAReadOutlivesItsOffer(t *testing.T) {
	s, first, second := open(t, longDir(t)), awayDisk(6), awayDisk(6)
	withdrawFirst, withdrawSecond := s.Offer("memory", first), s.Offer("memory", second)
	reader := start(t, s, "cat memory")
	first.awaitCall(t)
	if withdrawFirst(); first.waiting.Load() != 0 {
		t.Error("withdraw did not wait for the call")
	}
	second.awaitCall(t)
	withdrawSecond()
	time.Sleep(2 * abandonedPoll) // nobody offers it
	s.Offer("memory", newDisk("shared"))
	reader.prints(t, "shared")
}

func TestASuccessorAnswersWhatWasLeft(t *testing.T) {
	const size = 256 << 10 // more than a slot of the inbox
	dir := longDir(t)
	s, image, disk := open(t, dir), awayDisk(5), awayDisk(size)
	s.Offer("image", image)
	s.Offer("disk", disk)
	reader := start(t, s, "cat image")
	writer := start(t, s, "yes | dd of=disk bs=256k count=1 iflag=fullblock conv=notrunc status=none && echo written")
	image.awaitCall(t)
	disk.awaitCall(t)

	// A holder that is killed is replaced.
	first := holders(dir)[0]
	must(0, syscall.Kill(first, syscall.SIGKILL))
	testenv.Eventually(t, "there is another holder", func() bool { pids := holders(dir); return len(pids) == 1 && pids[0] != first })

	s.Close()
	open(t, dir).Close() // this one is offered nothing
	s, disk = open(t, dir), newDisk(strings.Repeat(" ", size))
	s.Offer("image", newDisk("image"))
	s.Offer("disk", disk)
	reader.prints(t, "image")
	writer.prints(t, "written")
	if disk.String() != strings.Repeat("y\n", size/2) {
		t.Error("the write is not on the disk")
	}
}

func TestAKilledUserEnds(t *testing.T) {
	for name, leave := range map[string]func(s *Server, withdraw func()){
		"while the store is away": func(*Server, func()) {},
		"without an offer":        func(_ *Server, withdraw func()) { withdraw() },
		"without a daemon":        func(s *Server, _ func()) { s.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			s, disk := open(t, longDir(t)), awayDisk(4096)
			s.Offer("other", newDisk("other"))
			start(t, s, "cat other").prints(t, "other") // the kernel now knows that a close needs no request
			withdraw := s.Offer("disk", disk)
			writer := start(t, s, "exec dd if=/dev/zero of=disk count=1 conv=notrunc")
			disk.awaitCall(t)
			leave(s, withdraw)
			must(0, writer.Process.Kill())
			var ended atomic.Bool
			go func() { _ = writer.Wait(); ended.Store(true) }()
			testenv.Eventually(t, "it has ended", ended.Load)
		})
	}
}

func TestTheReadAheadOfAKilledUserEndsWhileTheStoreIsAway(t *testing.T) {
	s, memory := open(t, longDir(t)), awayDisk(1<<20)
	s.Offer("memory", memory)
	reader := start(t, s, "exec cat memory")
	memory.awaitCall(t)
	must(0, reader.Process.Kill())
	_ = reader.Wait()
	testenv.Eventually(t, "no call waits", func() bool { return memory.waiting.Load() == 0 })
}

func TestRequestsDoNotWakeTheHolder(t *testing.T) {
	const requests = 2000
	dir := longDir(t)
	s := open(t, dir)
	s.Offer("disk", newDisk(strings.Repeat(" ", requests)))
	start(t, s, fmt.Sprint("dd if=/dev/zero of=disk bs=1 conv=notrunc count=", requests)).prints(t, fmt.Sprint(requests, " bytes"))
	for _, path := range must(filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", holders(dir)[0]))) {
		var wakes int
		_, text, _ := strings.Cut(string(must(os.ReadFile(path))), "\nvoluntary_ctxt_switches:")
		if must(fmt.Sscan(text, &wakes)); wakes > requests/2 {
			t.Errorf("a thread woke %d times", wakes)
		}
	}
}

func TestADeadHoldersSocketIsRemoved(t *testing.T) {
	dir := longDir(t)
	must(0, syscall.Mknod(filepath.Join(dir, "holder-dead"), syscall.S_IFSOCK|0o600, 0))
	open(t, dir)
	if left := must(os.ReadDir(dir)); len(left) > 0 {
		t.Errorf("%v is left", left)
	}
}

func TestAProgramThatCannotHoldIsReported(t *testing.T) {
	s := must(Open(longDir(t), testenv.Tool(t, "false"), slog.New(slog.DiscardHandler)))
	defer s.Close()
	if _, err := s.Root(); err == nil || !strings.Contains(err.Error(), "it ended at once") {
		t.Errorf("got %v", err)
	}
}

// The VMs of one release are served by the next.
func TestNodeIDsNeverChange(t *testing.T) {
	if got := nodeOf("abc"); got != 0xba7816bf8f01cfea>>2|1<<62 {
		t.Errorf("got %#x", got)
	}
}
