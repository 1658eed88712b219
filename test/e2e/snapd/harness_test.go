package snapd_test

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
)

// patience bounds every wait. It is far above what a busy machine needs.
const patience = 2 * time.Minute

// These tests keep their VMs' files in memory. Those of the packages client and
// sandbox cover VMs on a disk.
func TestMain(m *testing.M) {
	testenv.PreferMemory()
	testenv.Main(m)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %.2000q, want %.2000q", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("%q is missing from %q", part, text)
		}
	}
}

// shell runs our commands with the settings and the state directory of one host.
type shell struct {
	t        *testing.T
	env      *testenv.Env
	stateDir string
	vars     []string
}

func newShell(t *testing.T, env *testenv.Env, vars ...string) *shell {
	testenv.Binary(t, "snapd-guest") // snapd looks for it in its own directory
	s := &shell{t: t, env: env, stateDir: t.TempDir()}
	t.Cleanup(must(testenv.WatchMonitors(s.stateDir)))
	// No command may fall back to the default port, where a real daemon may be, or
	// to the default image, which is in a registry.
	own := []string{"WSFS_STATE_DIR=" + s.stateDir, "WSFS_NAMESPACE=", "SNAPD_API_KEY=", "SNAPD_URL=none", "SNAPD_DEFAULT_IMAGE=busybox:host"}
	s.vars = slices.Concat(os.Environ(), env.Vars(), own, vars)
	return s
}

// command prepares one of our programs, which ends with the test at the latest.
func (s *shell) command(program string, args ...string) *exec.Cmd {
	path := testenv.Binary(s.t, program)
	ctx, cancel := context.WithTimeout(context.Background(), 8*patience)
	s.t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Env, cmd.SysProcAttr = s.vars, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

type outcome struct {
	stdout, stderr string
	status         int
}

func (s *shell) try(stdin []byte, program string, args ...string) outcome {
	s.t.Helper()
	var stdout, stderr strings.Builder
	cmd := s.command(program, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(stdin), &stdout, &stderr
	if err := cmd.Run(); err != nil && cmd.ProcessState == nil {
		s.t.Fatal(err)
	}
	return outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func (s *shell) run(stdin []byte, program string, args ...string) string {
	s.t.Helper()
	o := s.try(stdin, program, args...)
	if o.status != 0 {
		s.t.Fatalf("%s %q exited with %d: %s", program, args, o.status, o.stderr)
	}
	return o.stdout
}

func (s *shell) snapd(args ...string) string {
	s.t.Helper()
	return s.run(nil, "snapd", args...)
}

func (s *shell) wsfs(args ...string) string {
	s.t.Helper()
	return s.run(nil, "wsfs", args...)
}

// fails runs snapd, which must exit with status, and returns its stderr.
func (s *shell) fails(status int, args ...string) string {
	s.t.Helper()
	o := s.try(nil, "snapd", args...)
	if o.status != status {
		s.t.Fatalf("snapd %q exited with %d, want %d: %s", args, o.status, status, o.stderr)
	}
	return o.stderr
}

// sh runs a script in a sandbox.
func (s *shell) sh(sandbox, script string) string {
	s.t.Helper()
	return s.snapd("exec", sandbox, "--", "sh", "-ec", script)
}

// detach starts a script in a sandbox, and returns its job.
func (s *shell) detach(sandbox, script string) string {
	s.t.Helper()
	return strings.TrimSpace(s.snapd("exec", sandbox, "--detach", "--", "sh", "-ec", script))
}

// await waits until a shell condition holds in a sandbox.
func (s *shell) await(sandbox, condition string) {
	s.t.Helper()
	s.snapd("exec", sandbox, "--timeout", patience.String(), "--", "sh", "-c", "until "+condition+"; do sleep 0.1; done")
}

func decode[T any](text string) (value T) {
	return must(value, json.Unmarshal([]byte(text), &value))
}

func (s *shell) state(name string) client.State {
	s.t.Helper()
	for _, sandbox := range decode[[]client.Sandbox](s.snapd("list", "--json")) {
		if sandbox.Name == name {
			return sandbox.State
		}
	}
	return ""
}

func (s *shell) monitors() []int { return testenv.Monitors(s.stateDir) }

func (s *shell) nothingRemains() {
	s.t.Helper()
	testenv.CheckNothingRemains(s.t, s.env, s.stateDir)
}

// openStore opens the store directly, without a command.
func (s *shell) openStore() *volume.Store {
	store := must(volume.OpenStore(s.t.Context(), volume.Config{Store: s.env.Config, StateDir: s.t.TempDir()}))
	s.t.Cleanup(store.Close)
	return store
}

// storedFile returns a file of any workspace, such as a VM's.
func (s *shell) storedFile(workspace, name string) string {
	reader := must(s.openStore().Read(s.t.Context(), volume.Spec{Workspace: workspace}))
	defer reader.Close()
	path := filepath.Join(s.t.TempDir(), "file")
	must(0, vfs.New(reader).LoadFile(s.t.Context(), name, path))
	return string(must(os.ReadFile(path)))
}

// daemon is a shell with a `snapd serve` of its own.
type daemon struct {
	*shell
	url     string
	api     *client.Client
	process *exec.Cmd
	stdout  *json.Decoder
	log     *logBuffer
}

type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *logBuffer) Write(b []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(b)
}

func (l *logBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func newDaemon(t *testing.T, env *testenv.Env, flags ...string) *daemon {
	t.Helper()
	return newShell(t, env).serve(flags...)
}

func (s *shell) serve(flags ...string) *daemon {
	s.t.Helper()
	return s.start(s.command("snapd", append([]string{"serve", "--json", "--listen", "127.0.0.1:0"}, flags...)...))
}

func (s *shell) start(serve *exec.Cmd) *daemon {
	s.t.Helper()
	testenv.RequireVM(s.t)
	d := &daemon{process: serve}
	var log logBuffer
	d.log, d.process.Stderr = &log, &log
	d.shell, d.stdout = s, json.NewDecoder(must(d.process.StdoutPipe()))
	must(0, d.process.Start())
	s.t.Cleanup(func() {
		d.signal(syscall.SIGKILL)
		s.killMonitors()
		if s.t.Failed() || testing.Verbose() {
			s.t.Logf("the daemon's log:\n%s", &log)
		}
	})
	d.awaitURL()
	return d
}

// awaitURL returns once the daemon has said where it listens.
func (d *daemon) awaitURL() {
	s := d.shell
	s.t.Helper()
	var ready struct{ URL string }
	if err := d.stdout.Decode(&ready); err != nil {
		s.t.Fatal("the daemon did not start: ", err)
	}
	d.url, d.api = ready.URL, must(client.New(ready.URL, client.Options{}))
	d.shell = &shell{s.t, s.env, s.stateDir, append(slices.Clone(s.vars), "SNAPD_URL="+d.url)}
}

// signal sends a signal that ends the daemon, and returns the daemon's exit status.
func (d *daemon) signal(signal syscall.Signal) int {
	if d.process.ProcessState == nil {
		_ = d.process.Process.Signal(signal) // it may have ended
		_ = d.process.Wait()
	}
	return d.process.ProcessState.ExitCode()
}

// crashHost kills the daemon and its VMs.
func (d *daemon) crashHost() {
	d.signal(syscall.SIGKILL)
	d.killMonitors()
}

func (s *shell) killMonitors() {
	testenv.Eventually(s.t, "the monitors have ended", func() bool {
		pids := s.monitors()
		for _, pid := range pids {
			_ = syscall.Kill(pid, syscall.SIGKILL) // it may have ended
		}
		return len(pids) == 0
	})
}

// in returns the daemon for use in a subtest.
func (d *daemon) in(t *testing.T) *daemon {
	sub := *d
	sub.shell = &shell{t, d.env, d.stateDir, d.vars}
	return &sub
}

// subtest runs a subtest that shares this daemon and its sandboxes.
func (d *daemon) subtest(name string, test func(*testing.T, *daemon)) bool {
	return d.t.Run(name, func(t *testing.T) { test(t, d.in(t)) })
}

// step is a subtest that later ones depend on. If it fails, the whole test ends.
func (d *daemon) step(name string, test func(*testing.T, *daemon)) {
	if !d.subtest(name, test) {
		d.t.FailNow()
	}
}

// create makes a small sandbox from the shared template.
func (d *daemon) create(name string, flags ...string) {
	d.t.Helper()
	d.plantTemplate()
	d.snapd(append([]string{"create", name, "--memory", "256"}, flags...)...)
}

// tarOf returns an archive of executable files.
func tarOf(files map[string]string) []byte {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		must(0, w.WriteHeader(&tar.Header{Name: name, Mode: 0o755, Size: int64(len(files[name])), ModTime: time.Now()}))
		must(io.WriteString(w, files[name]))
	}
	must(0, w.Close())
	return archive.Bytes()
}

// filesOf returns the regular files of a plain archive.
func filesOf(archive string) map[string]string {
	files := map[string]string{}
	for r := tar.NewReader(strings.NewReader(archive)); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		if must(header, err).Typeflag == tar.TypeReg {
			files[filepath.Clean(header.Name)] = string(must(io.ReadAll(r)))
		}
	}
}
