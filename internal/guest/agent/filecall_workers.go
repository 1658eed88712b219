package agent

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"sync"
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

	// spareWait is how long after the last call the idle workers end, but for one.
	spareWait = 10 * time.Second
)

// worker is a process that runs file calls, one at a time. A separate process has three advantages:
//   - It can be killed wherever it is blocked.
//   - It is frozen together with the jobs.
//   - No job inherits its descriptors in a fork. Closing such a copy would make a
//     bucket mount upload a half-written file.
type worker struct {
	reaper            *reaper
	pid               int
	exit              <-chan syscall.WaitStatus
	requests, replies *os.File
	frames            *bufio.Reader // of replies
}

// workerPool has the idle workers, which are no more than proto.MaxFilePipes. The zero value is
// ready to use.
type workerPool struct {
	mu    sync.Mutex // guards the fields below
	idle  []*worker
	spare *time.Timer
}

// take returns nil if no worker is idle.
func (p *workerPool) take() (w *worker) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.idle) - 1; last >= 0 {
		w, p.idle = p.idle[last], p.idle[:last]
	}
	return w
}

func (p *workerPool) put(w *worker) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.idle = append(p.idle, w); len(p.idle) == 1 {
		return
	}
	if p.spare != nil {
		p.spare.Stop()
	}
	p.spare = time.AfterFunc(spareWait, func() { p.endIdle(1) })
}

// endIdle ends the idle workers, except for the given number.
func (p *workerPool) endIdle(keep int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ; len(p.idle) > keep; p.idle = p.idle[1:] {
		p.idle[0].end()
	}
}

// assignWorker waits until the jobs are thawed, and returns a worker that has been sent r.
func (a *agent) assignWorker(ctx context.Context, r fileworker.Request) (w *worker, err error) {
	for reused := true; reused; {
		a.freezer.whileThawed(func() {
			if ctx.Err() != nil {
				err = pipes.ErrAbandoned
			} else if w = a.workers.take(); w == nil {
				reused = false
				w, err = startWorker(a.mounts.reaper)
			}
		})
		if err != nil {
			return nil, err
		}
		// While it was idle, root in the guest may have stopped or killed it.
		w.signal(unix.SIGCONT)
		failed := fileworker.WriteValue(w.requests, r)
		if failed == nil {
			return w, nil
		}
		w.end()
		if !reused {
			err = fmt.Errorf("the file call's process ended at once; the guest may be out of memory, or stopping: %w", failed)
		}
	}
	return nil, err
}

func startWorker(r *reaper) (_ *worker, err error) {
	if err := os.Mkdir(filesCgroup, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	cgroup, err := os.Open(filesCgroup)
	if err != nil {
		return nil, err
	}
	defer cgroup.Close()
	w := &worker{reaper: r}
	var theirs [2]*os.File
	defer func() {
		closeAll(theirs[:])
		if err != nil {
			closeAll([]*os.File{w.requests, w.replies})
		}
	}()
	var failed [2]error
	theirs[0], w.requests, failed[0] = os.Pipe()
	w.replies, theirs[1], failed[1] = os.Pipe()
	if err := errors.Join(failed[:]...); err != nil {
		return nil, err
	}
	for _, end := range theirs {
		_, _ = unix.FcntlInt(end.Fd(), unix.F_SETPIPE_SZ, 2*proto.PipeChunk) // only for speed
	}
	w.frames = bufio.NewReader(w.replies)
	w.pid, w.exit, err = r.spawn("/proc/self/exe", []string{fileworker.Name}, &syscall.ProcAttr{
		Dir:   "/",
		Env:   []string{"GOMAXPROCS=1", "GODEBUG=asyncpreemptoff=1"},
		Files: []uintptr{theirs[0].Fd(), theirs[1].Fd(), 2},
		Sys:   &syscall.SysProcAttr{Setsid: true, UseCgroupFD: true, CgroupFD: int(cgroup.Fd())},
	})
	if err != nil {
		return nil, fmt.Errorf("start the file call's process: %w", err)
	}
	return w, nil
}

// finish copies the output of the worker's call to dst, and returns its outcome.
func (w *worker) finish(dst io.Writer) (outcome fileworker.Outcome, err error) {
	for {
		data, err := fileworker.ReadFrame(w.frames)
		if err != nil {
			return outcome, err
		} else if len(data) == 0 {
			break
		}
		if _, err := dst.Write(data); err != nil {
			return outcome, err
		}
	}
	err = fileworker.ReadValue(w.frames, &outcome)
	return outcome, err
}

// abortWorker ends a worker whose call is not wanted any more. A call with input has files to remove,
// so it first gets cleanupGrace to close ended.
func (a *agent) abortWorker(w *worker, op proto.FileOp, ended <-chan struct{}) {
	if op.HasInput() {
		_ = w.requests.Close()
		for limit := a.freezer.runningTime() + cleanupGrace; a.freezer.runningTime() < limit; {
			select {
			case <-ended:
				return
			case <-time.After(time.Second):
			}
		}
	}
	w.end()
}

// end kills a worker, and fails all use of it. It does not wait, because a process that is blocked
// on a hung mount may never exit.
func (w *worker) end() {
	w.signal(unix.SIGKILL)
	closeAll([]*os.File{w.requests, w.replies})
}

// signal signals a worker unless it has exited, when its PID may have been reused.
func (w *worker) signal(signal unix.Signal) {
	w.reaper.mu.Lock()
	defer w.reaper.mu.Unlock()
	if _, lives := w.reaper.waiting[w.pid]; lives {
		_ = unix.Kill(w.pid, signal)
	}
}

// fileWorkerThreads returns how many of the threads in jobsCgroup are not a job's.
func fileWorkerThreads() int64 {
	threads, _ := os.ReadFile(filesCgroup + "/cgroup.threads") // it is missing before the first call
	return int64(strings.Count(string(threads), "\n"))
}
