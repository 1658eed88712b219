package fakevm

import (
	"bytes"
	"errors"
	"fmt"
	"syscall"
	"time"

	"wsfs/internal/guest/proto"
)

// job is a script on its way.
type job struct {
	proto.ListedJob
	Dir      string
	User     proto.Account
	Vars     map[string]string
	Deadline time.Duration // in running time; zero is none
	Size     proto.TerminalSize

	Todo    []command     // the first is under way
	WakeAt  time.Duration // in running time, if that is a sleep that has begun
	Exiting bool          // it has its status, and only its files remain to be closed
	Killed  bool
	Traps   bool
	Files   []openFile

	Stdin     []byte
	StdinOpen bool
	LastToken uint64 // of a write to stdin

	Output   [2]tail
	Lossless bool     // it waits for its primary reader, rather than drop output
	Taken    [2]int64 // how much that reader has

	Process *proto.Process      `json:",omitempty"`
	Joined  map[uint64][2]int64 `json:",omitempty"` // how much each reader has that has joined it

	pacedUntil time.Time // until then, it also waits for another reader
}

// tail is the last proto.OutputBuffer bytes of a stream.
type tail struct {
	Start int64
	Data  []byte
}

func (t *tail) end() int64 { return t.Start + int64(len(t.Data)) }

const stdout, stderr = 0, 1

// blocked is the result of a command that has done nothing, and is to run again once ready
// is true or limit has passed.
type blocked struct {
	ready func() bool
	limit time.Duration
}

func (blocked) Error() string { return "the command would block" }

func until(ready func() bool) error { return blocked{ready, forever} }
func never() bool                   { return false }

// run takes mu, and runs a job to its end.
func (m *Machine) run(j *job) {
	_ = m.onCPU(func() error { // fails when the VM ends
		for !j.Exiting {
			if err := m.advance(j); err != nil {
				return err
			}
			// A job that never waits must not keep the agent from the CPU.
			if err := m.unlocked(func() {}); err != nil {
				return err
			}
		}
		for len(j.Files) > 0 {
			f := j.Files[0]
			if err := m.filesystemOf(f).close(f, j.Killed); errors.Is(err, errEnded) {
				return err
			}
			j.Files = j.Files[1:]
		}
		j.Done, j.StdinOpen, j.Todo = true, false, nil
		return nil
	})
}

// advance runs a job's next command, or waits until that is worth another try.
func (m *Machine) advance(j *job) error {
	if err := m.await(forever, func() bool { return !m.Frozen || j.Exiting }); err != nil || j.Exiting {
		return err
	}
	left := j.Deadline - m.runningTime()
	switch {
	case len(j.Todo) == 0:
		j.exit(0)
		return nil
	case j.Deadline > 0 && left <= 0:
		j.TimedOut = true
		j.signal(syscall.SIGKILL)
		return nil
	}
	next := j.Todo[0]
	j.Todo = j.Todo[1:]
	err := m.step(func() error { return m.execute(j, next) })
	wait, isBlocked := errors.AsType[blocked](err)
	if !isBlocked {
		if err != nil {
			j.fail(next, err)
		}
		return nil
	}
	j.prepend(next)
	if j.Deadline > 0 && (wait.limit == forever || left < wait.limit) {
		wait.limit = left
	}
	todo := len(j.Todo) // an interrupt shortens it
	err = m.await(wait.limit, func() bool { return j.Exiting || len(j.Todo) != todo || wait.ready() })
	if errors.Is(err, errTimedOut) {
		return nil
	}
	return err
}

func (j *job) prepend(commands ...command) { j.Todo = append(commands, j.Todo...) }

func (j *job) exit(status int) {
	if !j.Exiting {
		j.Exiting, j.ExitCode = true, status
	}
}

func (j *job) fail(c command, err error) {
	j.write(stderr, fmt.Appendf(nil, "%s: %v\n", c[0], err))
	if !j.abortRun() {
		j.exit(1)
	}
}

func (j *job) signal(signal syscall.Signal) {
	switch {
	case j.Exiting, signal == 0, signal == syscall.SIGCONT, signal == syscall.SIGWINCH:
	case signal != syscall.SIGKILL && j.Traps:
	case signal == syscall.SIGINT && j.isInterpreter():
		j.abortRun()
	default:
		j.Killed, j.Signaled = true, true
		j.exit(128 + int(signal))
	}
}

// print is write that waits for a reader who must get everything.
func (j *job) print(stream int, data []byte) error {
	fitsFor := func(taken [2]int64) bool {
		unread := j.Output[stream].end() - taken[stream]
		return unread == 0 || unread+int64(len(data)) <= proto.OutputBuffer
	}
	fits := func() bool { return fitsFor(j.Taken) }
	losesNothing := func() bool {
		for _, taken := range j.Joined {
			if !fitsFor(taken) {
				return false
			}
		}
		return !j.Lossless || fits()
	}
	if !losesNothing() {
		return until(losesNothing)
	}
	if left := time.Until(j.pacedUntil); left > 0 && !fits() {
		return blocked{fits, left}
	}
	j.write(stream, data)
	return nil
}

func (j *job) write(stream int, data []byte) {
	if j.Terminal {
		stream, data = stdout, bytes.ReplaceAll(data, []byte("\n"), []byte("\r\n"))
	}
	t := &j.Output[stream]
	t.Data = append(t.Data, data...)
	if extra := len(t.Data) - proto.OutputBuffer; extra > 0 {
		t.Start, t.Data = t.Start+int64(extra), t.Data[extra:]
	}
	j.StdoutBytes, j.StderrBytes = j.Output[stdout].end(), j.Output[stderr].end()
}

// readLine returns false at the end of stdin.
func (j *job) readLine() (line string, ok bool, _ error) {
	ready := func() bool { return !j.StdinOpen || bytes.Contains(j.Stdin, []byte("\n")) }
	if !ready() {
		return "", false, until(ready)
	}
	first, rest, found := bytes.Cut(j.Stdin, []byte("\n"))
	j.Stdin = rest
	return string(first), found || len(first) > 0, nil
}

func (j *job) release() {
	if j.Lossless {
		j.Lossless, j.StdinOpen = false, j.StdinOpen && (j.Terminal || j.Process != nil)
	}
}
