package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"
)

const (
	commandLimit = 10 * time.Minute
	daemonLimit  = 30 * time.Minute
	startLimit   = 2 * time.Minute
	exitLimit    = 30 * time.Second
)

// command prepares a process in its own process group, so that Ctrl-C reaches only the benchmark,
// and the end of ctx kills a whole pipeline.
func (s *scope) command(ctx context.Context, args []string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Env = s.env
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = exitLimit
	return cmd
}

// pipe runs a command to its end. A nil stream is /dev/null.
func (s *scope) pipe(stdin io.Reader, stdout io.Writer, args ...string) {
	ctx, cancel := context.WithTimeout(s.ctx, commandLimit)
	defer cancel()
	var stderr bytes.Buffer
	cmd := s.command(ctx, args)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, stdout, &stderr
	if err := cmd.Run(); err != nil {
		failf("%q: %w\n%s", args, errors.Join(err, context.Cause(ctx)), tail(stderr.Bytes()))
	}
}

// run returns a command's output.
func (s *scope) run(args ...string) string {
	var stdout strings.Builder
	s.pipe(nil, &stdout, args...)
	return stdout.String()
}

// sh runs a script in dir, with args as $1, $2 and so on, and returns its output.
func (s *scope) sh(dir, script string, args ...string) string {
	return s.run(shell(dir, script, args...)...)
}

// shell lets bash change directory. Doing that between fork and exec could deadlock: the child
// waits for a mount, the mount for our proxy, and the proxy for the forking thread.
func shell(dir, script string, args ...string) []string {
	return append([]string{"bash", "--norc", "-o", "pipefail", "-ec", `cd "$0"; ` + script, dir}, args...)
}

func tail(log []byte) []byte { return bytes.TrimSpace(log[max(0, len(log)-2000):]) }

// daemon is a process that is killed when its scope ends, at the latest. Killing it also unblocks
// any of our system calls that hang in its mount.
type daemon struct {
	pid    int
	server int // the server process beneath a mount's keeper, if any
	stdout *os.File
	log    string
	exited chan struct{}
	kill   func()
}

func (s *scope) start(args ...string) *daemon {
	log := must(os.CreateTemp(s.dir, "log"))
	defer log.Close()
	stdout, theirs, err := os.Pipe()
	check(err)
	defer theirs.Close()
	s.onExit(stdout.Close)

	ctx, kill := context.WithTimeout(s.ctx, daemonLimit)
	d := &daemon{stdout: stdout, log: log.Name(), exited: make(chan struct{}), kill: kill}
	cmd := s.command(ctx, args)
	cmd.Stdout, cmd.Stderr = theirs, log
	check(cmd.Start())
	d.pid = cmd.Process.Pid
	go func() {
		defer close(d.exited)
		_ = cmd.Wait() // the exit status is ignored; the data that it served is checked
	}()
	s.onExit(func() error {
		d.kill()
		return d.wait()
	})
	return d
}

func (d *daemon) wait() error {
	select {
	case <-d.exited:
		return nil
	case <-time.After(exitLimit):
		return fmt.Errorf("process %d has not ended after %v", d.pid, exitLimit)
	}
}

func (d *daemon) fail(err error) {
	log, _ := os.ReadFile(d.log)
	failf("process %d: %w\n%s", d.pid, err, tail(log))
}

// ready reads the JSON that our daemons print once they are serving.
func (d *daemon) ready(announcement any) {
	check(d.stdout.SetReadDeadline(time.Now().Add(startLimit)))
	if err := json.NewDecoder(d.stdout).Decode(announcement); err != nil {
		d.fail(fmt.Errorf("did not start: %w", err))
	}
}

// await polls until the daemon has reached some state.
func (d *daemon) await(state string, limit time.Duration, reached func() bool) {
	for deadline := time.After(limit); !reached(); {
		select {
		case <-d.exited:
			d.fail(fmt.Errorf("ended before it was %s", state))
		case <-deadline:
			d.fail(fmt.Errorf("not %s after %v", state, limit))
		case <-time.After(10 * time.Millisecond):
		}
	}
}
