package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/agent/fileworker"
	"wsfs/internal/guest/agent/pipes"
	"wsfs/internal/guest/proto"
)

const (
	// filesCgroup holds the workers. It freezes with the jobs.
	filesCgroup = jobsCgroup + "/files"

	// cleanupGrace is how long an aborted worker has to clean up, not counting frozen time.
	cleanupGrace = 20 * time.Second

	maxOutcome = proto.MaxPayload / 2
)

// callFile refuses every call named "file.*": file operations are pipe tasks, not calls.
func (a *agent) callFile(op proto.Op, _ json.RawMessage, _ []byte) (result any, out []byte, err error) {
	return nil, nil, proto.UnknownCall(string(op))
}

// fileTask returns the task for a pipe that runs a file call, or nil for any other name.
func (a *agent) fileTask(name proto.Task) pipes.Task {
	if name != proto.TaskFile {
		return nil
	}
	return a.runFileCall
}

// worker is the process that runs one file call. A separate process has four advantages:
//   - It has exactly its user's permissions.
//   - It can be killed wherever it is blocked.
//   - It is frozen together with the jobs.
//   - No job inherits its descriptors in a fork. Closing such a copy would make a
//     bucket mount upload a half-written file.
type worker struct {
	pid                   int
	exit                  <-chan syscall.WaitStatus
	input, output, report *os.File
}

func (a *agent) runFileCall(ctx context.Context, args json.RawMessage, stream io.ReadWriter) (any, error) {
	w, err := a.startWorker(ctx, args)
	if err != nil {
		return nil, err
	}
	defer closeAll([]*os.File{w.input, w.output, w.report})
	go func() { // ends when the pipe is closed, at the latest
		// The worker sees end of file only if the whole input arrived.
		if _, err := io.Copy(w.input, fileworker.Chunked{Reader: stream}); err == nil {
			_ = w.input.Close()
		}
	}()
	var outcome []byte
	var status syscall.WaitStatus
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		// Errors here can be ignored: they make the outcome unreadable, or come from ctx ending.
		_, _ = io.Copy(stream, fileworker.Chunked{Reader: w.output})
		outcome, _ = io.ReadAll(io.LimitReader(w.report, maxOutcome))
		_ = w.report.Close()
		status = <-w.exit
	}()
	select {
	case <-ended:
	case <-ctx.Done():
		a.abortWorker(w, ended)
	}
	if ctx.Err() != nil {
		return nil, pipes.ErrAbandoned
	}
	var m proto.Message
	if json.Unmarshal(outcome, &m) != nil {
		return nil, fmt.Errorf("the file call's process died with status %#x; the guest may be out of memory, or stopping", status)
	} else if m.Error != nil {
		return nil, m.Error
	}
	return m.Body, nil
}

func (a *agent) startWorker(ctx context.Context, args json.RawMessage) (_ *worker, err error) {
	var call proto.FileCall
	if err := json.Unmarshal(args, &call); err != nil {
		return nil, err
	}
	user, err := lookupUser(call.User)
	if err != nil {
		return nil, err
	}
	if err := os.Mkdir(filesCgroup, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	cgroup, err := os.Open(filesCgroup)
	if err != nil {
		return nil, err
	}
	defer cgroup.Close()
	w := &worker{}
	var theirs [3]*os.File
	defer func() {
		closeAll(theirs[:])
		if err != nil {
			closeAll([]*os.File{w.input, w.output, w.report})
		}
	}()
	var failed [3]error
	theirs[0], w.input, failed[0] = os.Pipe()
	w.output, theirs[1], failed[1] = os.Pipe()
	w.report, theirs[2], failed[2] = os.Pipe()
	if err := errors.Join(failed[:]...); err != nil {
		return nil, err
	}
	for _, end := range theirs[:2] {
		_, _ = unix.FcntlInt(end.Fd(), unix.F_SETPIPE_SZ, proto.PipeChunk) // only for speed
	}
	sys := &syscall.SysProcAttr{Setsid: true, Credential: &user.Credential, UseCgroupFD: true, CgroupFD: int(cgroup.Fd())}
	if call.Op == proto.FileOwn {
		sys.AmbientCaps = []uintptr{unix.CAP_CHOWN, unix.CAP_DAC_READ_SEARCH}
	}
	a.freezer.whileThawed(func() {
		if ctx.Err() != nil {
			err = pipes.ErrAbandoned
			return
		}
		w.pid, w.exit, err = a.mounts.reaper.spawn("/proc/self/exe", []string{fileworker.Name, string(args)}, &syscall.ProcAttr{
			Dir:   "/",
			Env:   []string{"GOMAXPROCS=1", "GODEBUG=asyncpreemptoff=1"},
			Files: []uintptr{theirs[0].Fd(), theirs[1].Fd(), 2, fileworker.ReportFD: theirs[2].Fd()},
			Sys:   sys,
		})
	})
	if err != nil {
		return nil, fmt.Errorf("start the file call's process: %w", err)
	}
	return w, nil
}

// abortWorker sends SIGTERM, and SIGKILL after cleanupGrace. It does not wait after SIGKILL,
// because a process that is blocked on a hung mount may never exit.
func (a *agent) abortWorker(w *worker, ended <-chan struct{}) {
	a.signalWorker(w, unix.SIGTERM)
	for limit := a.freezer.runningTime() + cleanupGrace; a.freezer.runningTime() < limit; {
		select {
		case <-ended:
			return
		case <-time.After(time.Second):
		}
	}
	a.signalWorker(w, unix.SIGKILL)
}

// signalWorker signals a worker unless it has exited, when its PID may have been reused.
func (a *agent) signalWorker(w *worker, signal unix.Signal) {
	r := a.mounts.reaper
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, lives := r.waiting[w.pid]; lives {
		_ = unix.Kill(w.pid, signal)
	}
}
