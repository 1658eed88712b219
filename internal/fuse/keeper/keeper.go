// Package keeper lets a mount outlive its server. The keeper is the server's
// parent. It holds a Safe open, starts a new server when one dies, and runs the
// errands in which a server could not die. No request passes through it.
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
	// The keeper gives up after maxCrashes within crashWindow, and when for
	// failureLimit no server has managed to take over.
	maxCrashes   = 30
	crashWindow  = time.Minute
	failureLimit = 10 * time.Minute

	// exitFailure is the status of a server that has said what went wrong. Go ends
	// with another after a fatal error.
	exitFailure = 1
)

// Outcome is how the last server ended.
type Outcome struct {
	Status int // its exit status, or 1 if it was killed
	// Unclean is set if it, or one before it, died, and no successor has ended the
	// mount in good order. The connection to the kernel is closed by now.
	Unclean bool
}

// Run starts this program again with the same arguments, as a server, and goes on
// doing so while one ends with something in the Safe. It passes the end of ctx on
// as SIGTERM. prepare completes each command, and may add ExtraFiles after the
// Safe's two. A server does not outlive the keeper.
//
// errand gets the two files of each Safe.Ask, to close, and a channel that is
// closed once the last server has ended and the Safe is empty. Run waits for it.
func Run(ctx context.Context, log *slog.Logger, errand func(fds []int, ended <-chan struct{}), prepare func(cmd *exec.Cmd, first bool) (started func())) (Outcome, error) {
	// The death signal is tied to the thread that forked.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	safe, err := newSafe()
	if err != nil {
		return Outcome{}, err
	}
	var errands sync.WaitGroup
	ended := make(chan struct{})
	errands.Go(func() {
		for fds := range safe.asked {
			errands.Go(func() { errand(fds, ended) })
		}
	})
	defer func() {
		safe.shut()
		close(ended)
		errands.Wait()
		safe.close()
	}()
	var crashes []time.Time
	for first, lastCrash := true, time.Now(); ; first = false {
		cmd := command(ctx, safe)
		started := prepare(cmd, first)
		status, err := exitFailure, cmd.Start()
		if started(); err == nil {
			err = cmd.Wait()
			status = cmd.ProcessState.ExitCode()
		} else if first {
			return Outcome{Status: exitFailure}, fmt.Errorf("start the serving process: %w", err)
		} else {
			// The host may still lack the memory for want of which the last one died.
			log.Warn("cannot start a serving process", "error", err)
		}
		outcome := Outcome{Status: status, Unclean: status < 0 || status != 0 && (!first || safe.Holding())}
		if status < 0 {
			outcome.Status = exitFailure
		}
		switch {
		case ctx.Err() != nil || !safe.Holding():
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

func command(ctx context.Context, safe *Safe) *exec.Cmd {
	// The path gives the process its name, but may lead to another release by now.
	const running = "/proc/self/exe"
	program, _ := os.Executable()
	named, _ := os.Stat(program)
	if ours, _ := os.Stat(running); !os.SameFile(named, ours) {
		program = running
	}
	cmd := exec.CommandContext(ctx, program, os.Args[1:]...)
	cmd.Args[0], cmd.Env = os.Args[0], append(os.Environ(), serverVariable+"=1")
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = os.Stdout, os.Stderr, []*os.File{safe.in, safe.out}
	// In a group of its own, it gets a terminal's signals once, from us.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	return cmd
}
