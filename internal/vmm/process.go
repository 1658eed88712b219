package vmm

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
)

// consoleSize bounds what is kept of a monitor's output.
const consoleSize = 64 << 10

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
	p.cmd.Dir, p.cmd.Env = dir, []string{}
	p.cmd.Stdout, p.cmd.Stderr = &p.console, &p.console
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	started := make(chan error)
	go func() {
		// The death signal is tied to the thread that forked.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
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
	return p, nil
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

// DialSocket connects to a Unix socket in the monitor's directory, whose path
// may be longer than a socket address can be.
func (p *Process) DialSocket(ctx context.Context, name string) (net.Conn, error) {
	dir, err := os.Open(p.cmd.Dir)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	var dialer net.Dialer
	return dialer.DialContext(ctx, "unix", fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), name))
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
