package vmm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// consoleSize bounds what is kept of a monitor's output.
	consoleSize = 64 << 10
	// consoleFile is a named pipe, so that a later daemon can read on from it.
	consoleFile = "console"

	// The gaps of Poll grow with the time that it has waited.
	minPollGap, maxPollGap = 2 * time.Millisecond, 500 * time.Millisecond
)

// Process is a monitor's process. Drivers embed it for the methods of Machine
// that are the same for all.
type Process struct {
	dir     string
	pid     int
	pidfd   *os.File
	exited  chan struct{}
	console consoleTail

	// stdin is the monitor's end of the lifeline. Both are nil if it was found.
	stdin, lifeline *os.File
}

// StartProcess runs a monitor in dir. The monitor gets no environment, since
// ours holds the store's credentials; it does not get the terminal's signals,
// so that Ctrl-C can pause it; and until Outlive it ends with this process.
func StartProcess(dir, program string, args ...string) (*Process, error) {
	return Launch{}.Start(dir, program, args...)
}

// Start is StartProcess with l's additions.
func (l Launch) Start(dir, program string, args ...string) (_ *Process, err error) {
	output, err := makeConsole(dir)
	if err != nil {
		return nil, err
	}
	defer output.Close()
	console, err := openConsole(dir)
	if err != nil {
		return nil, err
	}
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, errors.Join(os.NewSyscallError("pipe", err), console.Close())
	}
	p := &Process{dir: dir, exited: make(chan struct{}), stdin: os.NewFile(uintptr(ends[0]), "stdin"), lifeline: os.NewFile(uintptr(ends[1]), "lifeline")}
	cmd, pidfd := exec.Command(program, args...), -1
	cmd.Dir, cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = dir, []string{}, p.stdin, output, output
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, PidFD: &pidfd}
	if err = l.start(cmd); err == nil && pidfd < 0 {
		_, _ = cmd.Process.Kill(), cmd.Wait()
		err = errors.New("this kernel cannot watch a process by descriptor; snapd needs Linux 5.4 or later")
	}
	if err != nil {
		return nil, errors.Join(err, console.Close(), p.stdin.Close(), p.lifeline.Close())
	}
	p.pid, p.pidfd = cmd.Process.Pid, os.NewFile(uintptr(pidfd), "monitor")
	_ = cmd.Process.Release() // watch waits for it
	err = errors.Join(killOnHangup(p.stdin, p.pid), leaveTrace(dir, p.pid), output.Close())
	go p.watch(console)
	if err != nil {
		return nil, p.Abandon(err)
	}
	return p, nil
}

// makeConsole opens the pipe for reading too, so that the monitor's writes do not
// fail while no daemon reads.
func makeConsole(dir string) (*os.File, error) {
	path := filepath.Join(dir, consoleFile)
	if err := errors.Join(os.RemoveAll(path), unix.Mkfifo(path, 0o600)); err != nil {
		return nil, fmt.Errorf("make %s: %w", path, err)
	}
	return os.OpenFile(path, os.O_RDWR, 0)
}

func openConsole(dir string) (*os.File, error) {
	return os.OpenFile(filepath.Join(dir, consoleFile), os.O_RDONLY|unix.O_NONBLOCK, 0)
}

// watch reads the console to its end, which is the monitor's or just before.
func (p *Process) watch(console *os.File) {
	_, _ = io.Copy(&p.console, console) // the console tells more than the status
	fd := int(p.pidfd.Fd())
	for {
		if _, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, -1); !errors.Is(err, unix.EINTR) {
			break
		}
	}
	// One that was found is our child only after an upgrade in place.
	_ = unix.Waitid(unix.P_PIDFD, fd, nil, unix.WEXITED, nil)
	_, _, _, _ = console.Close(), p.pidfd.Close(), p.stdin.Close(), p.lifeline.Close()
	close(p.exited)
}

// Outlive implements Machine.
func (p *Process) Outlive() {
	control(p.stdin, func(fd uintptr) { _, _ = unix.FcntlInt(fd, unix.F_SETOWN, 0) }) // cannot fail
}

// control runs do on a file, unless that is nil or closed.
func control(f *os.File, do func(fd uintptr)) {
	if raw, err := f.SyscallConn(); err == nil {
		_ = raw.Control(do)
	}
}

// killOnHangup has the kernel kill a process when the other end of a pipe that
// it holds is closed. Unlike the death signal, this survives a change of user,
// which a jailer makes, and can be taken back.
func killOnHangup(pipe *os.File, pid int) error {
	for _, set := range [][2]int{{unix.F_SETOWN, pid}, {unix.F_SETSIG, int(unix.SIGKILL)}} {
		if _, err := unix.FcntlInt(pipe.Fd(), set[0], set[1]); err != nil {
			return os.NewSyscallError("fcntl", err)
		}
	}
	// Unlike F_SETFL, this leaves alone the flags that the process may be setting.
	const fioasync = 0x5452
	return os.NewSyscallError("ioctl", unix.IoctlSetPointerInt(int(pipe.Fd()), fioasync, 1))
}

// PID returns the monitor's process ID.
func (p *Process) PID() int { return p.pid }

// Dir returns the directory of the monitor's VM.
func (p *Process) Dir() string { return p.dir }

// Abandon kills a monitor whose VM never ran, and adds its last words to err.
func (p *Process) Abandon(err error) error {
	p.Kill()
	if text := strings.TrimSpace(p.Console()); text != "" {
		return fmt.Errorf("%w: %q", err, text[max(0, len(text)-1024):])
	}
	return err
}

// Poll calls done until that succeeds or fails, or the monitor or ctx ends.
func (p *Process) Poll(ctx context.Context, done func() (bool, error)) error {
	for began := time.Now(); ; {
		if ok, err := done(); ok || err != nil {
			return err
		}
		select {
		case <-time.After(min(max(time.Since(began)/32, minPollGap), maxPollGap)):
		case <-p.exited:
			return errors.New("the monitor exited")
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// Kill implements Machine.
func (p *Process) Kill() {
	control(p.pidfd, func(fd uintptr) { _ = unix.PidfdSendSignal(int(fd), unix.SIGKILL, nil, 0) }) // fails only if it has ended
	<-p.exited
}

// Exited implements Machine.
func (p *Process) Exited() <-chan struct{} { return p.exited }

// Console implements Machine.
func (p *Process) Console() string { return p.console.String() }

// DialSocket connects to a Unix socket below the monitor's directory, whose path
// may be longer than a socket address can be. It does not follow a link that a
// jailed monitor has put in the socket's place.
func (p *Process) DialSocket(ctx context.Context, name string) (net.Conn, error) {
	socket, err := os.OpenFile(filepath.Join(p.dir, name), unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	var dialer net.Dialer
	return dialer.DialContext(ctx, "unix", fmt.Sprintf("/proc/self/fd/%d", socket.Fd()))
}

type consoleTail struct {
	mu   sync.Mutex
	text []byte
}

func (c *consoleTail) Write(b []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.text = append(c.text, b...); len(c.text) > 2*consoleSize {
		c.text = append(c.text[:0], c.text[len(c.text)-consoleSize:]...)
	}
	return len(b), nil
}

func (c *consoleTail) String() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return string(c.text[max(0, len(c.text)-consoleSize):])
}
