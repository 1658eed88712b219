package vmm

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// traceFile, in a VM's directory, tells a later daemon which process is the
// monitor: its ID, and its birthmark, since IDs are reused.
const traceFile = "monitor"

// ErrNoMonitor reports that no monitor runs in a directory.
var ErrNoMonitor = errors.New("its VM has ended")

// birthmark returns the host's boot, and when in it a process was started.
func birthmark(pid int) string {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	// The fields from the third on follow the process's name, which may hold anything.
	const startTime = 22 - 3
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	if len(fields) <= startTime {
		return ""
	}
	return strings.TrimSpace(string(boot)) + "/" + fields[startTime]
}

func leaveTrace(dir string, pid int) error {
	return os.WriteFile(filepath.Join(dir, traceFile), fmt.Appendln(nil, pid, birthmark(pid)), 0o600)
}

// FindProcess returns the monitor that an earlier daemon left running in dir, or
// ErrNoMonitor.
func FindProcess(dir string) (*Process, error) {
	text, err := os.ReadFile(filepath.Join(dir, traceFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var pid int
	var mark string
	if _, err := fmt.Sscan(string(text), &pid, &mark); err != nil || pid <= 0 {
		return nil, ErrNoMonitor
	}
	// The descriptor comes first, so that the check holds for what it refers to.
	pidfd, err := unix.PidfdOpen(pid, 0)
	if birthmark(pid) != mark {
		_ = unix.Close(pidfd)
		return nil, ErrNoMonitor
	} else if err != nil {
		return nil, os.NewSyscallError("pidfd_open", err)
	}
	p := &Process{dir: dir, pid: pid, pidfd: os.NewFile(uintptr(pidfd), "monitor"), exited: make(chan struct{})}
	console, err := openConsole(dir)
	if ended, _ := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 0); ended > 0 {
		_ = unix.Waitid(unix.P_PIDFD, pidfd, nil, unix.WEXITED|unix.WNOHANG, nil) // it is our child after an upgrade in place
		err = ErrNoMonitor
	}
	if err != nil {
		_, _ = console.Close(), p.pidfd.Close()
		return nil, err
	}
	go p.watch(console)
	return p, nil
}
