package vmm

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// traceFile, in a VM's directory, tells a later daemon which process is the
// monitor: its ID, and its birthmark, since IDs are reused. It only spares a search.
// What proves that a monitor runs is that it holds the console open.
const traceFile = "monitor"

// ErrNoMonitor reports that it is certain that no monitor runs in a directory.
var ErrNoMonitor = errors.New("its VM has ended")

// The fields of /proc/PID/stat that are read, numbered as in proc(5).
const statGroup, statStartTime = 5, 22

// statField returns a field from the third on, or "" if the process has gone.
func statField(pid, field int) string {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	// They follow the process's name, which may hold anything.
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	if len(fields) <= field-3 {
		return ""
	}
	return fields[field-3]
}

// birthmark returns the host's boot, and when in it a process was started. It is
// empty if either is unknown.
func birthmark(pid int) string {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	started := statField(pid, statStartTime)
	if err != nil || started == "" {
		return ""
	}
	return strings.TrimSpace(string(boot)) + "/" + started
}

func leaveTrace(dir string, pid int) error {
	return os.WriteFile(filepath.Join(dir, traceFile), fmt.Appendln(nil, pid, birthmark(pid)), 0o600)
}

// FindProcess returns the monitor that an earlier daemon left running in dir, or
// ErrNoMonitor. After any other error a monitor may be running there.
func FindProcess(dir string) (_ *Process, err error) {
	p := &Process{dir: dir, exited: make(chan struct{})}
	p.pid, p.pidfd = followTrace(dir)
	console, err := openConsole(dir)
	defer func() {
		if err != nil {
			_, _ = console.Close(), p.pidfd.Close()
		}
	}()
	if errors.Is(err, fs.ErrNotExist) && p.pidfd == nil {
		return nil, ErrNoMonitor // none is started without a console
	} else if err != nil {
		return nil, err
	}
	pipe, err := console.Stat()
	if err != nil {
		return nil, err
	}
	if p.pidfd != nil {
		// This user may not be allowed to look; then the trace is believed.
		if out, err := os.Stat(stdoutOf(p.pid)); err == nil && !os.SameFile(out, pipe) {
			_ = p.pidfd.Close()
			p.pidfd = nil
		}
	}
	if p.pidfd == nil {
		p.pid, p.pidfd = findWriter(pipe)
	}
	if !p.readBacklog(console) {
		return nil, ErrNoMonitor
	} else if p.pidfd == nil {
		return nil, fmt.Errorf("a process writes to %s, and it is none that this daemon can see", console.Name())
	}
	go p.watch(console)
	return p, nil
}

// followTrace returns the running process that the trace names, if there is one.
func followTrace(dir string) (pid int, pidfd *os.File) {
	text, _ := os.ReadFile(filepath.Join(dir, traceFile))
	var mark string
	if _, err := fmt.Sscan(string(text), &pid, &mark); err != nil {
		return 0, nil
	}
	return pid, openProcess(pid, func() bool { return birthmark(pid) == mark })
}

// findWriter searches for the process whose output is a console. A monitor leads a
// process group, which tells it from any children that it has.
func findWriter(console fs.FileInfo) (pid int, pidfd *os.File) {
	processes, _ := os.ReadDir("/proc")
	for _, process := range processes {
		pid, err := strconv.Atoi(process.Name())
		if err != nil {
			continue
		}
		// The name comes first, since a stat of a stranger's file could hang.
		if path, _ := os.Readlink(stdoutOf(pid)); filepath.Base(path) != consoleFile {
			continue
		}
		pidfd := openProcess(pid, func() bool {
			out, err := os.Stat(stdoutOf(pid))
			return err == nil && os.SameFile(out, console) && statField(pid, statGroup) == process.Name()
		})
		if pidfd != nil {
			return pid, pidfd
		}
	}
	return 0, nil
}

func stdoutOf(pid int) string { return fmt.Sprintf("/proc/%d/fd/1", pid) }

// openProcess returns a descriptor of a process that runs and passes a check, or nil.
func openProcess(pid int, check func() bool) *os.File {
	// The descriptor comes first, so that the check holds for what it refers to.
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return nil
	}
	if check() {
		if ended, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0); ended <= 0 {
			return os.NewFile(uintptr(fd), "monitor")
		}
		_ = unix.Waitid(unix.P_PIDFD, fd, nil, unix.WEXITED|unix.WNOHANG, nil) // it is our child after an upgrade in place
	}
	_ = unix.Close(fd)
	return nil
}

// readBacklog takes what the console holds, without waiting. It reports false if it
// has met the pipe's end, which shows that no process holds it open for writing.
func (p *Process) readBacklog(console *os.File) (open bool) {
	open = true
	control(console, func(fd uintptr) {
		// The first read empties the pipe, so the second finds its end if it has one.
		buffer := make([]byte, consoleSize)
		for range 2 {
			n, err := unix.Read(int(fd), buffer)
			if err != nil {
				return
			}
			_, _ = p.console.Write(buffer[:n])
			open = n > 0
		}
	})
	return open
}
