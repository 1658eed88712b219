package vmm

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func TestOnlyALiveMonitorIsFound(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	dir, child := t.TempDir(), exec.CommandContext(t.Context(), "sleep", "600")
	console, err := makeConsole(dir)
	check(err)
	check(errors.Join(console.Close(), child.Start()))
	pid := child.Process.Pid

	check(os.WriteFile(filepath.Join(dir, traceFile), fmt.Appendln(nil, pid, birthmark(pid)+"0"), 0o600))
	if _, err := FindProcess(dir); !errors.Is(err, ErrNoMonitor) {
		t.Fatalf("a process that only has the monitor's ID: got %v", err)
	}

	// A monitor that dies during an upgrade in place is the new daemon's child.
	check(errors.Join(leaveTrace(dir, pid), child.Process.Kill()))
	for errors.Is(unix.Waitid(unix.P_PID, pid, nil, unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
		continue
	}
	if _, err := FindProcess(dir); !errors.Is(err, ErrNoMonitor) {
		t.Fatalf("a monitor that has ended: got %v", err)
	} else if _ = child.Wait(); child.ProcessState != nil {
		t.Fatal("it was not reaped")
	}
}
