// Package hosts runs the real wsfs command for tests. A Host is one state
// directory, so two of them on one store stand for two machines.
package hosts

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"wsfs/internal/fuse/device"
	"wsfs/internal/testenv"
)

// Deadline bounds every command, and the life of every mount.
const Deadline = 5 * time.Minute

// Host is a state directory and the settings that lead to a store.
type Host struct {
	StateDir string
	Vars     []string // added to the environment of its commands
	t        testing.TB
}

// New returns a Host with an empty state directory.
func New(t testing.TB, env *testenv.Env) *Host {
	dir := t.TempDir()
	return &Host{StateDir: dir, Vars: append(env.Vars(), "WSFS_STATE_DIR="+dir), t: t}
}

// Command prepares wsfs with these arguments. It is killed at the Deadline, or
// when the test ends.
func (h *Host) Command(args ...string) *exec.Cmd {
	return h.Program(testenv.Binary(h.t, "wsfs"), args...)
}

// Program is Command for any program.
func (h *Host) Program(name string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.Background(), Deadline)
	h.t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Env, cmd.WaitDelay = append(os.Environ(), h.Vars...), 5*time.Second
	return cmd
}

// Result is how a command ended.
type Result struct {
	Stdout, Stderr string
	Code           int
}

func (r Result) String() string { return fmt.Sprintf("exit %d\n%s%s", r.Code, r.Stdout, r.Stderr) }

// Finish runs a prepared command to its end.
func (h *Host) Finish(cmd *exec.Cmd) Result {
	h.t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil && cmd.ProcessState == nil {
		h.t.Fatalf("%s: %v", cmd, err)
	}
	return Result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func (h *Host) succeed(cmd *exec.Cmd) string {
	h.t.Helper()
	r := h.Finish(cmd)
	if r.Code != 0 {
		h.t.Fatalf("%s: %s", cmd, r)
	}
	return r.Stdout
}

// Try runs wsfs, which may fail.
func (h *Host) Try(args ...string) Result {
	h.t.Helper()
	return h.Finish(h.Command(args...))
}

// Run runs wsfs, which must succeed, and returns its stdout.
func (h *Host) Run(args ...string) string {
	h.t.Helper()
	return h.succeed(h.Command(args...))
}

// JSON is Run with --json, decoded into result.
func (h *Host) JSON(result any, args ...string) {
	h.t.Helper()
	out := h.Run(append(slices.Clone(args), "--json")...)
	if err := json.Unmarshal([]byte(out), result); err != nil {
		h.t.Fatalf("wsfs %q printed %q: %v", args, out, err)
	}
}

// Shell runs a bash script in dir, which must succeed, and returns its stdout.
// It finds wsfs on its PATH.
func (h *Host) Shell(dir, script string) string {
	h.t.Helper()
	prologue := `cd "$1"; PATH=$2:$PATH; set --` + "\n"
	return h.succeed(h.Program("bash", "-euo", "pipefail", "-c", prologue+script, "bash", dir, filepath.Dir(testenv.Binary(h.t, "wsfs"))))
}

// Mount is a mount that `wsfs mount` left running in the background.
type Mount struct {
	Dir      string   `json:"mountpoint"`
	PID      int      `json:"pid"`
	Created  bool     `json:"created"`
	LogPath  string   `json:"log"`
	Problems []string `json:"problems"`
	host     *Host

	// These are pidfds, so a signal cannot reach a process that reuses an ID.
	process, keeper *os.Process
}

// Mount mounts spec on a new directory.
func (h *Host) Mount(spec string, flags ...string) *Mount {
	h.t.Helper()
	return h.MountOn(h.t.TempDir(), spec, flags...)
}

// MountOn mounts spec on dir. Its processes are killed at the Deadline,
// which frees whatever hangs on it, or when the test ends.
func (h *Host) MountOn(dir, spec string, flags ...string) *Mount {
	h.t.Helper()
	testenv.RequireMount(h.t)
	m := &Mount{host: h}
	h.JSON(m, append([]string{"mount", spec, dir}, flags...)...)
	var err error
	if m.process, err = os.FindProcess(m.PID); err != nil {
		h.t.Fatal(err)
	}
	m.keeper = keeperOf(m.process)
	watchdog := time.AfterFunc(Deadline, func() { _ = m.keeper.Kill() })
	h.t.Cleanup(func() {
		watchdog.Stop()
		m.Kill()
		if mounted, _ := device.IsMount(m.Dir); mounted {
			if err := device.Unmount(m.Dir, true); err != nil {
				h.t.Error(err)
			}
		}
		if log := m.Log(); h.t.Failed() && log != "" {
			h.t.Logf("log of the mount of %s:\n%s", spec, log)
		}
	})
	return m
}

// keeperOf returns the server's parent, which restarts it, if the parent runs the
// same program. Otherwise it returns the server itself.
func keeperOf(server *os.Process) *os.Process {
	_, rest, _ := strings.Cut(statusOf(server.Pid), "\nPPid:")
	var parent int
	_, _ = fmt.Sscan(rest, &parent) // a server that has ended has none
	ours, _ := os.Stat(fmt.Sprintf("/proc/%d/exe", server.Pid))
	theirs, _ := os.Stat(fmt.Sprintf("/proc/%d/exe", parent))
	if keeper, err := os.FindProcess(parent); err == nil && os.SameFile(ours, theirs) {
		return keeper
	}
	return server
}

func statusOf(pid int) string {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	return string(status)
}

func hasEnded(p *os.Process) bool {
	status := statusOf(p.Pid)
	zombie := strings.Contains(status, "\nState:\tZ") && strings.Contains(status, "\nThreads:\t1\n")
	return zombie || p.Signal(syscall.Signal(0)) != nil
}

// Path returns the path of a name in the mount.
func (m *Mount) Path(name string) string { return filepath.Join(m.Dir, name) }

// Log returns what has been logged for the workspace on this Host.
func (m *Mount) Log() string {
	log, _ := os.ReadFile(m.LogPath)
	return string(log)
}

// Unmount runs `wsfs unmount`, which must succeed, and waits for the process.
func (m *Mount) Unmount() {
	m.host.t.Helper()
	m.host.Run("unmount", m.Dir)
	m.Wait()
}

// Signal signals the serving process, unless it has ended.
func (m *Mount) Signal(sig syscall.Signal) { m.signal(m.process, sig) }

// Keeper returns the process that starts the mount's servers.
func (m *Mount) Keeper() *os.Process { return m.keeper }

func (m *Mount) signal(p *os.Process, sig syscall.Signal) {
	if err := p.Signal(sig); err != nil && !errors.Is(err, os.ErrProcessDone) {
		m.host.t.Error(err)
	}
}

// Kill is kill -9 for the keeper and then the server, and returns once both have
// ended. The dead mount stays.
func (m *Mount) Kill() {
	m.signal(m.keeper, syscall.SIGKILL)
	m.Signal(syscall.SIGKILL)
	m.Wait()
}

// Wait returns once the serving process and its keeper have ended.
func (m *Mount) Wait() {
	m.host.t.Helper()
	testenv.Eventually(m.host.t, "the serving process to end", func() bool { return hasEnded(m.process) && hasEnded(m.keeper) })
}
