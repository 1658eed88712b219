package vmm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// consoleSize bounds what is kept of a monitor's output.
	consoleSize = 64 << 10

	// The gaps of Poll grow with the time that it has waited.
	minPollGap, maxPollGap = 2 * time.Millisecond, 500 * time.Millisecond
)

// Process is a monitor's process. Drivers embed it for the methods of Machine
// that are the same for all.
type Process struct {
	cmd     *exec.Cmd
	exited  chan struct{}
	console consoleTail
}

// StartProcess runs a monitor in dir. The monitor gets no environment, since
// ours holds the store's credentials; it does not get the terminal's signals,
// so that Ctrl-C can pause it; and it does not outlive this process.
func StartProcess(dir, program string, args ...string) (*Process, error) {
	p := &Process{cmd: exec.Command(program, args...), exited: make(chan struct{})}
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, os.NewSyscallError("pipe", err)
	}
	stdin, lifeline := os.NewFile(uintptr(ends[0]), "stdin"), os.NewFile(uintptr(ends[1]), "lifeline")
	defer stdin.Close()
	p.cmd.Dir, p.cmd.Env, p.cmd.Stdin = dir, []string{}, stdin
	p.cmd.Stdout, p.cmd.Stderr = &p.console, &p.console
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	started := make(chan error)
	go func() {
		// The death signal is tied to the thread that forked.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer lifeline.Close()
		err := p.cmd.Start()
		started <- err
		if err == nil {
			_ = p.cmd.Wait() // the console tells more than the status
			close(p.exited)
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	if err := killOnHangup(stdin, p.PID()); err != nil {
		return nil, p.Abandon(err)
	}
	return p, nil
}

// killOnHangup has the kernel kill a process when the other end of a pipe that
// it holds is closed. Unlike the death signal, this survives a change of user,
// which a jailer makes.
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
func (p *Process) PID() int { return p.cmd.Process.Pid }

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
	_ = p.cmd.Process.Kill() // fails only if it has ended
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
	socket, err := os.OpenFile(filepath.Join(p.cmd.Dir, name), unix.O_PATH|unix.O_NOFOLLOW, 0)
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
