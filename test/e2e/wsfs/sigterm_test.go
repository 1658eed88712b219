package wsfs_test

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/cli"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
)

// fullPipe returns the writing end of a pipe that has no room, and is never read.
func fullPipe(t *testing.T) *os.File {
	t.Helper()
	r, w, err := os.Pipe()
	check(t, err)
	t.Cleanup(func() { _, _ = r.Close(), w.Close() })
	size, err := unix.FcntlInt(w.Fd(), unix.F_GETPIPE_SZ, 0)
	check(t, err)
	_, err = w.Write(make([]byte, size))
	check(t, err)
	return w
}

func newFIFO(t *testing.T) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "fifo")
	check(t, unix.Mkfifo(path, 0o600))
	return path
}

// waitsIn reports whether a thread of a process sleeps in a kernel function whose
// name has one of these parts.
func waitsIn(pid int, parts ...string) bool {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/wchan", pid))
	for _, thread := range threads {
		function, _ := os.ReadFile(thread)
		for _, part := range parts {
			if strings.Contains(string(function), part) {
				return true
			}
		}
	}
	return false
}

// The commands all wait side by side, since some take the whole stop limit.
func TestEveryCommandEndsOnSIGTERM(t *testing.T) {
	t.Parallel()
	env := testenv.S3(t)
	h := hosts.New(t, env)
	var files []string
	for i := range 200 {
		files = append(files, fmt.Sprint("file", i), "text")
	}
	archive := tarOf(t, files...)
	h.Run("hydrate", "ws", archive)
	h.Run("snapshot", "ws", "then")
	upload(t, env, "objects/file", []byte("text"))

	var running sync.WaitGroup
	defer running.Wait()
	// terminate signals cmd once it is stuck, and expects a failure that says why.
	terminate := func(cmd *exec.Cmd, stuck func() bool) {
		var stderr bytes.Buffer
		if cmd.Stderr == nil {
			cmd.Stderr = &stderr
		}
		check(t, cmd.Start())
		testenv.Eventually(t, fmt.Sprint(cmd.Args[1:], " to be stuck"), stuck)
		check(t, cmd.Process.Signal(syscall.SIGTERM))
		running.Go(func() {
			// A wait for the store would end by itself after a minute.
			defer time.AfterFunc(45*time.Second, func() { _ = cmd.Process.Kill() }).Stop()
			err := cmd.Wait()
			if cmd.ProcessState.ExitCode() != 1 || cmd.Stderr == &stderr && !strings.Contains(stderr.String(), "interrupted") {
				t.Errorf("%q ended with %v: %q", cmd.Args[1:], err, &stderr)
			}
		})
	}

	for _, args := range [][]string{
		{"validate", newFIFO(t)}, {"hydrate", "new", newFIFO(t)}, {"hydrate", "--dir", t.TempDir(), newFIFO(t)},
		{"persist", "--dir", t.TempDir(), newFIFO(t), "--compression=none"},
	} {
		cmd := h.Command(args...)
		terminate(cmd, func() bool { return waitsIn(cmd.Process.Pid, "wait_for_partner", "fifo_open") })
	}

	for _, args := range [][]string{{"validate", "-"}, {"hydrate", "piped", "-"}} {
		cmd := h.Command(args...)
		_, err := cmd.StdinPipe()
		check(t, err)
		terminate(cmd, func() bool { return waitsIn(cmd.Process.Pid, "pipe_read") })
	}

	for _, args := range [][]string{{"ls", "ws"}, {"ls", "ws", "--json"}, {"cat", "ws", "file1"}, {"log", "ws"}, {"list", "--json"}, {"rm", "missing"}} {
		cmd := h.Command(args...)
		cmd.Stdout = fullPipe(t)
		cmd.Stderr = cmd.Stdout
		terminate(cmd, func() bool { return waitsIn(cmd.Process.Pid, "pipe_write") })
	}

	// A command on a mount whose server is stopped waits in the kernel. The mount is
	// read-only, so that it holds up nobody's sync(1).
	viewer := hosts.New(t, env)
	view := viewer.Mount("ws@then")
	view.Signal(syscall.SIGSTOP)
	for _, command := range []string{"status", "sync", "unmount"} {
		cmd := viewer.Command(command, view.Dir)
		terminate(cmd, func() bool { return waitsIn(cmd.Process.Pid, "request_wait_answer", "fuse_") })
	}

	// The store hangs from the first request on, or once the command holds a lease.
	hang := func(fault testenv.Fault, args ...string) {
		proxy := env.Proxy(t)
		fault.Latency = hosts.Deadline
		proxy.Set(fault)
		terminate(hosts.New(t, proxy.Env).Command(args...), func() bool { return proxy.Count(fault.Method, fault.Path) > fault.Skip })
	}
	for _, args := range [][]string{
		{"mount", "ws", t.TempDir()}, {"mount", env.URL("objects"), t.TempDir(), "--foreground"}, {"status", "ws"}, {"list"}, {"log", "ws"},
		{"diff", "ws", "ws@then"}, {"fork", "ws", "copy"}, {"persist", "ws", env.URL("a.tar")}, {"validate", env.URL("a.tar")},
		{"export", "ws", env.URL("exported")}, {"fsck"},
	} {
		hang(testenv.Fault{}, args...)
	}
	for i, args := range [][]string{
		{"snapshot", "%s", "new"}, {"restore", "%s@then"}, {"rm", "%s"}, {"hydrate", "%s", archive}, {"import", "%s", env.URL("objects")},
	} {
		name := fmt.Sprint("held", i)
		h.Run("fork", "ws", name)
		h.Run("snapshot", name, "then")
		args[1] = fmt.Sprintf(args[1], name)
		hang(testenv.Fault{Method: "PUT", Path: "heads/" + name, Skip: 1}, args...)
	}
	hang(testenv.Fault{Method: "PUT", Path: "heads/", Skip: 1}, "gc")
}

func TestMountOutlastsTheStopLimitToCommit(t *testing.T) {
	t.Parallel()
	env := testenv.S3(t)
	proxy := env.Proxy(t)
	m := hosts.New(t, proxy.Env).Mount("ws")
	proxy.Set(testenv.Fault{Method: "PUT", Times: 1, Latency: cli.DefaultStopLimit + 2*time.Second})
	check(t, os.WriteFile(m.Path("file"), []byte("text"), 0o644))
	check(t, m.Keeper().Signal(syscall.SIGTERM))
	m.Wait()
	expect(t, "the keeper had to clean up", strings.Contains(m.Log(), "has failed"), false)
	expect(t, "the store has", hosts.New(t, env).Run("cat", "ws", "file"), "text")
}
