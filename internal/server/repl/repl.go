// Package repl runs code in interpreters that keep their state.
//
// An interpreter is a service job, which the daemon finds again by its command.
// All its state is thus in the guest, and lasts through a pause and a change of
// daemon. It reads a line of JSON for each run from the job's stdin, which the code
// does not have, and puts the run's output on each stream between two marks that
// are new each time.
//
// Run has one interpreter for each language, and returns what the code printed. Execute has
// any number, called contexts, and runs the code as a notebook does a cell. Its events travel
// on stdout under a third mark, which cell.go describes.
package repl

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"strings"
	"syscall"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/keylock"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
)

const (
	// MaxOutput is the most that a run keeps of each stream. With its marks it fits
	// into the guest's buffer, so no less is lost to a slow daemon.
	MaxOutput = 1000 << 10

	// startPatience is how long a run may take to begin: the interpreter may still be in a run
	// that a pause has parted from its caller. One that has yet to begin its first has bootPatience,
	// since a signal would kill it.
	startPatience = time.Minute
	bootPatience  = 3 * time.Minute

	// grace is how long code has to give way to an interrupt. It is long, because a busy guest is slow
	// and the interpreter's state is at stake. The signal is repeated after firstRepeat, and then ever more seldom.
	grace       = time.Minute
	firstRepeat = 4 * time.Second

	// timeoutGrace takes its place after a time-out. The caller is then waiting for an answer,
	// and microsandbox's clients give up half a minute after the default one.
	timeoutGrace = 25 * time.Second

	longPoll = 20 * time.Second

	// pace is how long a cell that is a whole buffer ahead waits for the daemon, from the start of its last read.
	pace = longPoll + 10*time.Second
)

// Result is what a run printed. An exception is only output.
type Result struct {
	Stdout, Stderr []byte
	Truncated      bool

	// Trouble, if set, says why the run did not come to its end, and whether the
	// interpreter's state is lost.
	Trouble string
}

// Interpreters are those of one namespace's sandboxes.
type Interpreters struct {
	Manager *sandbox.Manager
	queues  keylock.Queues
}

// Run waits for its turn at a sandbox's interpreter, starts one if there is none,
// and runs code. After timeout, or if ctx ends, the code is interrupted, and if that
// does not help the interpreter is killed.
//
// The code is parsed as a whole. Node accepts await at the top level, and Python's sys.exit
// ends only the run. What is printed between runs is only in the job's log.
func (in *Interpreters) Run(ctx context.Context, name string, l Language, code string, timeout time.Duration) (Result, error) {
	done, err := in.queues.Take(ctx, fmt.Sprintf("%s in sandbox %s", l.Program, name))
	if err != nil {
		return Result{}, err
	}
	defer done()
	job, err := in.find(ctx, name, l)
	if err != nil {
		return Result{}, err
	}
	return newRun(in.Manager.Jobs(name), l, job).exchange(ctx, request{Code: code}, timeout)
}

func (in *Interpreters) find(ctx context.Context, name string, l Language) (model.Job, error) {
	jobs, err := in.Manager.Jobs(name).List(ctx)
	if err != nil {
		return model.Job{}, err
	}
	for _, job := range jobs {
		if job.Service && !job.Done && strings.HasPrefix(job.Command, shell+l.signature()) {
			return job, nil
		}
	}
	return in.Manager.Jobs(name).Detach(ctx, model.Command{Argv: l.argv(l.signature()), Stdin: true, Service: true})
}

// jobs is what a run needs of sandbox.Jobs.
type jobs interface {
	WriteStdin(ctx context.Context, id string, input io.Reader, thenClose bool) error
	Signal(ctx context.Context, id string, signal int) error
	ReadPaced(ctx context.Context, id string, offsets [2]int64, maxWait, pace time.Duration) (model.Output, error)
}

// run is one piece of code on its way through an interpreter.
type run struct {
	jobs     jobs
	language Language
	job      model.Job
	offsets  [2]int64
	streams  [2]capture
	exited   bool
	stray    []byte // the last of stderr, for an interpreter that does not start

	cell *cellReader // if set, it takes the output as it comes
}

func newRun(jobs jobs, l Language, job model.Job) *run {
	return &run{jobs: jobs, language: l, job: job, offsets: [2]int64{job.StdoutBytes, job.StderrBytes}}
}

// newMark has a control character, which keeps code that prints its callers' variables from printing a mark.
func newMark(kind string) string { return "\x1e" + kind + " " + rand.Text() }

// exchange gives a request its marks, and sees it through.
func (r *run) exchange(ctx context.Context, q request, timeout time.Duration) (Result, error) {
	q.Begin, q.End = newMark("begin")+"\n", newMark("end")+"\n"
	for i := range r.streams {
		r.streams[i] = capture{begin: []byte(q.Begin), end: []byte(q.End), unlimited: r.cell != nil}
	}
	// The first newline ends a request that was cut off.
	result, err := r.perform(ctx, fmt.Appendf(nil, "\n%s\n", r.language.encode(q)), timeout)
	if ctx.Err() != nil || errors.Is(err, sandbox.ErrRemoved) {
		return result, err
	}
	// If the sandbox has moved, the code may have begun to run, and must not be run again there.
	return result, errcode.Opaque(err)
}

func (r *run) begun() bool { return r.streams[0].begun }
func (r *run) over() bool  { return r.exited || r.streams[0].ended && r.streams[1].ended }

// submit waits until the run has begun or the interpreter has exited. It interrupts
// an earlier run that is in the way for too long, and gives up if that does not help.
func (r *run) submit(ctx context.Context, request []byte) error {
	if r.cell != nil { // sets the pace before the code can print
		if err := r.readOnce(ctx, 0); err != nil {
			return err
		}
	}
	patience := startPatience
	if r.offsets[0] == 0 { // it has printed no mark
		patience = bootPatience
	}
	sending, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	err := r.jobs.WriteStdin(sending, r.job.ID, bytes.NewReader(request), false)
	if err != nil && sending.Err() != nil {
		return nil
	} else if err != nil && errcode.Of(err) != errcode.StdinClosed {
		return err
	}
	taken := func() bool { return r.begun() || r.exited }
	if err := r.read(ctx, patience, taken); err != nil || taken() {
		return err
	}
	return r.interrupt(ctx, grace, taken)
}

// interrupt signals until enough holds, for at most patience. One signal may not do: Python loses one that comes
// just before a system call, and Node one that comes just as code begins to await.
func (r *run) interrupt(ctx context.Context, patience time.Duration, enough func() bool) error {
	for wait, left := firstRepeat, patience; left > 0 && !enough(); wait, left = 2*wait, left-wait {
		if err := r.jobs.Signal(ctx, r.job.ID, int(syscall.SIGINT)); err != nil {
			return err
		} else if err := r.read(ctx, min(wait, left), enough); err != nil {
			return err
		}
	}
	return nil
}

func (r *run) perform(ctx context.Context, request []byte, timeout time.Duration) (Result, error) {
	// A caller that hangs up now must not cost the interpreter its life: only code that runs can be interrupted.
	err := r.submit(context.WithoutCancel(ctx), request)
	if err == nil && r.begun() {
		err = r.read(ctx, timeout, r.over)
	}
	if err != nil && ctx.Err() == nil {
		return Result{}, err
	}
	var trouble string
	switch {
	case !r.over():
		if trouble = fmt.Sprintf("the run timed out after %v", timeout); !r.begun() {
			trouble = "the interpreter did not take the run"
		}
		kept, err := r.abort(ctx)
		if err != nil {
			return Result{}, err
		} else if !kept {
			trouble += "; the interpreter was ended, and the next run starts a new one"
		}
	case r.exited && !r.begun():
		return Result{}, errcode.Errorf(errcode.CannotRun,
			"%s ended with status %d before the run began; does the image have it? It said %q", r.language.Program, r.job.ExitCode, r.stray)
	case r.exited && r.job.OutOfMemory && r.job.ExitCode == 128+int(syscall.SIGKILL): // not just a child of it
		trouble = "the interpreter ran out of memory; the next run starts a new one"
	case r.exited:
		trouble = fmt.Sprintf("the interpreter exited with status %d; the next run starts a new one", r.job.ExitCode)
	}
	stdout, stderr := &r.streams[0], &r.streams[1]
	stdout.finish()
	stderr.finish()
	return Result{stdout.kept, stderr.kept, stdout.truncated || stderr.truncated, trouble}, ctx.Err()
}

// abort ends the run, and reports whether the interpreter has outlived it.
func (r *run) abort(ctx context.Context) (kept bool, err error) {
	patience := timeoutGrace
	if ctx.Err() != nil {
		patience = grace
	}
	ctx = context.WithoutCancel(ctx)
	if err := r.interrupt(ctx, patience, r.over); err != nil || r.over() {
		return !r.exited, err
	}
	if err := r.jobs.Signal(ctx, r.job.ID, int(syscall.SIGKILL)); err != nil {
		return false, err
	}
	// The next run must not find it dying.
	return false, r.read(ctx, startPatience, func() bool { return r.exited })
}

// read takes in output until enough holds, for at most maxWait.
func (r *run) read(ctx context.Context, maxWait time.Duration, enough func() bool) error {
	for deadline := time.Now().Add(maxWait); !enough() && time.Now().Before(deadline); {
		before := r.offsets
		if err := r.readOnce(ctx, max(0, min(longPoll, time.Until(deadline)))); err != nil {
			return err
		} else if r.offsets == before && !r.exited {
			time.Sleep(50 * time.Millisecond) // a guest that does not wait must not make the host spin
		}
	}
	return nil
}

func (r *run) readOnce(ctx context.Context, maxWait time.Duration) error {
	var paced time.Duration
	if r.cell != nil {
		paced, maxWait = pace, r.cell.patience(maxWait)
	}
	out, err := r.jobs.ReadPaced(ctx, r.job.ID, r.offsets, maxWait, paced)
	if err != nil {
		return err
	}
	next := [2]int64{out.StdoutOffset, out.StderrOffset}
	for i, piece := range [2][]byte{out.Stdout, out.Stderr} {
		if next[i]-int64(len(piece)) > r.offsets[i] {
			r.streams[i].skip()
		}
		r.streams[i].add(piece)
		if r.cell != nil {
			r.cell.take(i, &r.streams[i])
		}
	}
	if len(out.Stderr) > 0 {
		r.stray = bytes.Clone(out.Stderr[max(0, len(out.Stderr)-500):])
	}
	r.offsets, r.job, r.exited = next, out.Job, out.End
	return nil
}
