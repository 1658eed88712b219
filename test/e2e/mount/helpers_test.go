package mount_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"wsfs/fs"
	"wsfs/internal/fuse/device"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
	"wsfs/internal/testenv/trees"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	kib = 1 << 10
	mib = 1 << 20

	workspace = "work"
)

// site is a fresh store, and one host that uses it.
type site struct {
	*hosts.Host
	t     *testing.T
	env   *testenv.Env
	proxy *testenv.Proxy // between the host and the store, if there is one
}

func newSite(t *testing.T) *site {
	t.Helper()
	testenv.RequireMount(t)
	testenv.Require(t, device.Check())
	env := testenv.MinIO(t)
	return &site{Host: hosts.New(t, env), t: t, env: env}
}

func newProxiedSite(t *testing.T) *site {
	t.Helper()
	s := newSite(t)
	s.proxy = s.env.Proxy(t)
	s.Host = hosts.New(t, s.proxy.Env)
	return s
}

// elsewhere returns a host with an empty cache and a direct line to the store.
func (s *site) elsewhere() *hosts.Host { return hosts.New(s.t, s.env) }

// move unmounts m, and mounts the workspace again with an empty cache.
func (s *site) move(m *hosts.Mount, flags ...string) *hosts.Mount {
	s.t.Helper()
	m.Unmount()
	must(s.t, os.RemoveAll(s.StateDir))
	return s.MountOn(m.Dir, workspace, flags...)
}

// moveIntact is move, and checks that the tree is the same and the store sound.
func (s *site) moveIntact(m *hosts.Mount) *hosts.Mount {
	s.t.Helper()
	before := trees.Scan(s.t, m.Dir)
	m = s.move(m)
	before.Check(s.t, m.Dir, 0)
	s.fsck()
	return m
}

func (s *site) fsck() {
	s.t.Helper()
	s.elsewhere().Run("fsck", "--data")
}

// wantStored checks a file as the store alone has it.
func (s *site) wantStored(name string, want []byte) {
	s.t.Helper()
	if got := s.elsewhere().Run("cat", workspace, name); got != string(want) {
		s.t.Errorf("the store has other bytes in %s: %d of them, want %d", name, len(got), len(want))
	}
}

func (s *site) status(m *hosts.Mount) (status fs.Status) {
	s.t.Helper()
	s.JSON(&status, "status", m.Dir)
	return status
}

// failure is an error as --json prints it.
type failure struct {
	Code, Message string
	Holder        *fs.Holder
}

// wantFailure runs wsfs, which must fail with this code.
func wantFailure(t *testing.T, h *hosts.Host, code string, args ...string) failure {
	t.Helper()
	r := h.Try(append(args, "--json")...)
	var out struct{ Error failure }
	if err := json.Unmarshal([]byte(r.Stdout), &out); err != nil || r.Code == 0 || out.Error.Code != code {
		t.Fatalf("wsfs %q should fail with %s: %s", args, code, r)
	}
	return out.Error
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantErrno(t *testing.T, what string, err error, want unix.Errno) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s: got %v, want %v", what, err, want)
	}
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

func wantFile(t *testing.T, path string, want []byte) {
	t.Helper()
	got, err := os.ReadFile(path)
	if err != nil || !bytes.Equal(got, want) {
		t.Errorf("%s differs: read %d bytes, want %d; error: %v", path, len(got), len(want), err)
	}
}

func wantMounted(t *testing.T, dir string, want bool) {
	t.Helper()
	if got, err := device.IsMount(dir); err != nil || got != want {
		t.Fatalf("%s is mounted: %v, want %v; error: %v", dir, got, want, err)
	}
}

// noise returns bytes that do not compress and depend only on the seed.
func noise(seed uint64, size int) []byte {
	var key [32]byte
	copy(key[:], strconv.FormatUint(seed, 16))
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(key).Read(data)
	return data
}

func writeFile(t *testing.T, path string, data []byte) {
	t.Helper()
	must(t, os.WriteFile(path, data, 0o644))
}

// open opens a file for reading and writing, and makes it if it is missing.
func open(t *testing.T, path string) *os.File {
	t.Helper()
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o644)
	must(t, err)
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func fsync(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

// uncache makes the next read of a file reach the server.
func uncache(t *testing.T, path string) {
	t.Helper()
	f, err := os.Open(path)
	must(t, err)
	must(t, errors.Join(unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED), f.Close()))
}

// start starts a program, and returns a channel that is closed when it has ended.
func start(t *testing.T, cmd *exec.Cmd) <-chan struct{} {
	t.Helper()
	must(t, cmd.Start())
	done := make(chan struct{})
	go func() {
		_ = cmd.Wait() // the caller looks at ProcessState
		close(done)
	}()
	return done
}

func ended(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// dirtyPages has another process fill a new file with 'm' through mmap, and keep
// the mapping until release is called.
func (s *site) dirtyPages(path string, size int) (content []byte, release func()) {
	s.t.Helper()
	cmd := s.Program(testenv.Tool(s.t, "python3"), "-c", `
import mmap, os, sys
fd, size = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT), int(sys.argv[2])
os.ftruncate(fd, size)
pages = mmap.mmap(fd, size)
pages[:] = b"m" * size
os.write(1, b".")
sys.stdin.read()
`, path, strconv.Itoa(size))
	in, err := cmd.StdinPipe()
	must(s.t, err)
	out, err := cmd.StdoutPipe()
	must(s.t, err)
	done := start(s.t, cmd)
	_, err = io.ReadFull(out, make([]byte, 1))
	must(s.t, err)
	return bytes.Repeat([]byte("m"), size), func() {
		_ = in.Close()
		<-done
	}
}

// diskUsage returns the bytes in the files beneath a directory that may be changing.
func diskUsage(dir string) (total int64) {
	_ = filepath.Walk(dir, func(_ string, info os.FileInfo, err error) error {
		if err == nil && info.Mode().IsRegular() {
			total += info.Size()
		}
		return nil
	})
	return total
}
