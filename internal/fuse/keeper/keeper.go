// Package keeper lets a mount outlive the process that serves it. The keeper is that
// server's parent. It keeps the mount's files open in a Handover, and starts a new server
// when one dies. It also runs the tasks that can block where no signal ends them, since a
// server in such a task could not die. No request passes through it.
package keeper

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"
)

const (
	// The keeper gives up after maxCrashes within crashWindow, or when no server has
	// managed to adopt the mount for failureLimit.
	maxCrashes   = 30
	crashWindow  = time.Minute
	failureLimit = 10 * time.Minute

	// exitFailure is the exit status of a server that has reported its own error. A panic
	// or a fatal error of the Go runtime gives another status.
	exitFailure = 1
)

// Outcome is how the last server ended.
type Outcome struct {
	Status int // its exit status, or 1 if it was killed
	// Unclean is set if a server died and no successor has ended the mount in good order.
	// The connection to the kernel is closed in any case.
	Unclean bool
}

// Run starts this program again with the same arguments, as a server. It starts another
// whenever a server ends and leaves files in the Handover. When ctx ends, the server gets
// SIGTERM. A server does not outlive the keeper.
//
// prepare completes each command, and may add ExtraFiles after the Handover's two.
//
// task runs for each Handover.StartTask. It gets the two files, which it must close, and a
// channel that is closed once the last server has ended and the Handover is empty. Run
// waits for every task.
func Run(ctx context.Context, log *slog.Logger, task func(fds []int, ended <-chan struct{}), prepare func(cmd *exec.Cmd, first bool) (started func())) (Outcome, error) {
	// The server gets its Pdeathsig when the thread that started it ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	handover, err := newHandover()
	if err != nil {
		return Outcome{}, err
	}
	var tasks sync.WaitGroup
	ended := make(chan struct{})
	tasks.Go(func() {
		for fds := range handover.tasks {
			tasks.Go(func() { task(fds, ended) })
		}
	})
	defer func() {
		handover.shutDown()
		close(ended)
		tasks.Wait()
		handover.close()
	}()
	var crashes []time.Time
	for first, lastCrash := true, time.Now(); ; first = false {
		cmd := command(ctx, handover)
		started := prepare(cmd, first)
		status, err := exitFailure, cmd.Start()
		started()
		if err == nil {
			err = cmd.Wait()
			status = cmd.ProcessState.ExitCode()
		} else if first {
			return Outcome{Status: exitFailure}, fmt.Errorf("start the serving process: %w", err)
		} else {
			// The last server may have died for lack of memory, which the host may still lack.
			log.Warn("cannot start a serving process", "error", err)
		}
		outcome := Outcome{Status: status, Unclean: status < 0 || status != 0 && (!first || handover.HasFiles())}
		if status < 0 {
			outcome.Status = exitFailure
		}
		switch {
		case ctx.Err() != nil || !handover.HasFiles():
			if status < 0 {
				return outcome, fmt.Errorf("the serving process ended: %w", err)
			}
			return outcome, nil
		case status != exitFailure:
			lastCrash = time.Now()
			crashes = slices.DeleteFunc(append(crashes, lastCrash), func(t time.Time) bool { return time.Since(t) > crashWindow })
			if len(crashes) >= maxCrashes {
				return outcome, fmt.Errorf("the serving process died %d times in a minute, last with: %w", maxCrashes, err)
			}
			log.Warn("the serving process died; starting another", "pid", cmd.Process.Pid, "cause", err)
		case time.Since(lastCrash) > failureLimit:
			return outcome, errors.New("no serving process could take over from the one that died")
		default:
			select {
			case <-ctx.Done():
				return outcome, nil
			case <-time.After(time.Second):
			}
		}
	}
}

func command(ctx context.Context, handover *Handover) *exec.Cmd {
	// The path gives the process its name, but the file may have been replaced by
	// another release.
	const running = "/proc/self/exe"
	program, _ := os.Executable()
	named, _ := os.Stat(program)
	if ours, _ := os.Stat(running); !os.SameFile(named, ours) {
		program = running
	}
	cmd := exec.CommandContext(ctx, program, os.Args[1:]...)
	cmd.Args[0], cmd.Env = os.Args[0], append(os.Environ(), serverVariable+"=1")
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = os.Stdout, os.Stderr, []*os.File{handover.in, handover.out}
	// In a group of its own, it gets a terminal's signals once, from us.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	return cmd
}
