package vmm

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func startMonitor(t *testing.T) *Process {
	p := must(StartProcess(t.TempDir(), must(exec.LookPath("sleep")), "600"))
	t.Cleanup(p.Kill)
	return p
}

func TestAMonitorIsFoundWhateverItsTraceSays(t *testing.T) {
	stranger := startMonitor(t)
	strangersTrace := string(must(os.ReadFile(filepath.Join(stranger.Dir(), traceFile))))
	write := func(edit func(trace string) string) func(string) error {
		return func(path string) error {
			return os.WriteFile(path, []byte(edit(string(must(os.ReadFile(path))))), 0o600)
		}
	}
	for name, damage := range map[string]func(path string) error{
		"whole":             func(string) error { return nil },
		"missing":           os.Remove,
		"unreadable":        func(path string) error { return errors.Join(os.Remove(path), os.Mkdir(path, 0o700)) },
		"empty":             write(func(string) string { return "" }),
		"zeros":             write(func(trace string) string { return strings.Repeat("\x00", len(trace)) }),
		"cut in the ID":     write(func(trace string) string { return trace[:1] }),
		"cut near the end":  write(func(trace string) string { return trace[:len(trace)-2] }),
		"another monitor's": write(func(string) string { return strangersTrace }),
		"from an earlier boot": write(func(string) string {
			return fmt.Sprintln(stranger.PID(), "earlier"+birthmark(stranger.PID()))
		}),
	} {
		t.Run(name, func(t *testing.T) {
			monitor := startMonitor(t)
			must(0, damage(filepath.Join(monitor.Dir(), traceFile)))
			if found, err := FindProcess(monitor.Dir()); err != nil {
				t.Errorf("while it runs: %v", err)
			} else if found.PID() != monitor.PID() {
				t.Errorf("found process %d, want %d", found.PID(), monitor.PID())
			}
			monitor.Kill()
			if _, err := FindProcess(monitor.Dir()); !errors.Is(err, ErrNoMonitor) {
				t.Errorf("after it has ended: got %v", err)
			}
		})
	}
}

func TestAMonitorThatCannotBeToldIsNotCalledDead(t *testing.T) {
	wantDoubt := func(what, dir string) {
		t.Helper()
		if _, err := FindProcess(dir); err == nil || errors.Is(err, ErrNoMonitor) {
			t.Errorf("%s: got %v", what, err)
		}
	}
	// This stands for a monitor in another PID namespace.
	dir := t.TempDir()
	console := must(makeConsole(dir))
	defer console.Close()
	wantDoubt("a console that an unknown process holds", dir)

	monitor := startMonitor(t)
	must(0, os.Remove(filepath.Join(monitor.Dir(), consoleFile)))
	wantDoubt("a monitor whose console was deleted", monitor.Dir())

	if _, err := FindProcess(t.TempDir()); !errors.Is(err, ErrNoMonitor) {
		t.Errorf("a directory where none was started: got %v", err)
	}
}

// A monitor that dies during an upgrade in place is the new daemon's child.
func TestAMonitorThatHasEndedIsReaped(t *testing.T) {
	dir, child := t.TempDir(), exec.CommandContext(t.Context(), "sleep", "600")
	must(0, errors.Join(must(makeConsole(dir)).Close(), child.Start()))
	pid := child.Process.Pid
	must(0, errors.Join(leaveTrace(dir, pid), child.Process.Kill()))
	for errors.Is(unix.Waitid(unix.P_PID, pid, nil, unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
		continue
	}
	if _, err := FindProcess(dir); !errors.Is(err, ErrNoMonitor) {
		t.Fatalf("got %v", err)
	} else if _ = child.Wait(); child.ProcessState != nil {
		t.Fatal("it was not reaped")
	}
}
