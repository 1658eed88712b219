package sandbox

import (
	"context"
	"errors"
	"io"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/model"
)

// longPoll is how long the agent may delay its answer to a call that waits for a job.
const longPoll = 20 * time.Second

// Jobs is the commands that run, or have run, in one sandbox. A call resumes a sandbox that
// pauses when idle, and fails for any other that does not run.
type Jobs struct {
	lifecycle *lifecycle
	sandbox   string
}

// Jobs returns a sandbox's jobs.
func (m *Manager) Jobs(sandbox string) Jobs { return Jobs{m.lifecycle, sandbox} }

// jobRunner makes the calls about jobs to a VM that is in use.
type jobRunner struct {
	vm    *vm
	guest *guest.Guest
}

func (j Jobs) with(ctx context.Context, do func(jobRunner) error) error {
	return j.lifecycle.withGuest(ctx, j.sandbox, func(v *vm) error { return do(jobRunner{v, v.guest}) })
}

// Detach starts a job, and returns at once.
func (j Jobs) Detach(ctx context.Context, cmd model.Command) (job model.Job, err error) {
	err = j.with(ctx, func(run jobRunner) error {
		job, err = run.start(ctx, cmd, false)
		return err
	})
	return job, err
}

// Exec starts a job, and emits its events until it ends. No output is lost, because the job
// waits for emit. If Exec returns early, the job goes on detached.
func (j Jobs) Exec(ctx context.Context, cmd model.Command, emit func(model.Event) error) error {
	return j.with(ctx, func(run jobRunner) error {
		job, err := run.start(ctx, cmd, true)
		if err != nil {
			return err
		}
		defer run.release(job.ID)
		return run.follow(ctx, job, proto.Read{Primary: true}, emit)
	})
}

// Wait returns a job once it is done, or after at most maxWait.
func (j Jobs) Wait(ctx context.Context, id string, maxWait time.Duration) (job model.Job, err error) {
	err = j.with(ctx, func(run jobRunner) error {
		if job, err = run.wait(ctx, id, maxWait); err != nil {
			return err
		}
		return run.endedByDaemon(job.Done)
	})
	return job, err
}

// List returns the jobs that the guest remembers.
func (j Jobs) List(ctx context.Context) ([]model.Job, error) {
	var list []model.Job
	err := j.with(ctx, func(run jobRunner) error {
		jobs, err := run.list(ctx)
		for _, job := range jobs {
			list = append(list, model.Job(job.Job))
		}
		return err
	})
	return list, err
}

// Signal sends a signal to a job's process group. SIGKILL ends all of the job's descendants.
func (j Jobs) Signal(ctx context.Context, id string, signal int) error {
	return j.with(ctx, func(run jobRunner) error {
		ctx, cancel := run.guest.Deadline(ctx, 0)
		defer cancel()
		return run.guest.Agent.Signal(ctx, id, signal)
	})
}

// Resize changes the size of a job's terminal.
func (j Jobs) Resize(ctx context.Context, id string, size model.TerminalSize) error {
	checked, err := terminalSize(size)
	if err != nil {
		return err
	}
	return j.with(ctx, func(run jobRunner) error {
		return run.guest.CallAcrossSaves(ctx, 0, func(ctx context.Context) error { return run.guest.Agent.Resize(ctx, id, *checked) })
	})
}

// WriteStdin copies input to a job, as fast as the job reads.
func (j Jobs) WriteStdin(ctx context.Context, id string, input io.Reader, thenClose bool) error {
	return j.with(ctx, func(run jobRunner) error {
		buf := make([]byte, proto.MaxChunk)
		for written := false; ; {
			n, err := input.Read(buf)
			if err != nil && !errors.Is(err, io.EOF) {
				return errcode.Errorf(errcode.Invalid, "read the request: %v", err)
			}
			end := err != nil
			if end && n == 0 && !thenClose && written {
				return nil
			}
			written = true
			if err := run.guest.Agent.Write(ctx, id, buf[:n], end && thenClose); err != nil || end {
				return err
			}
		}
	})
}

// endedByDaemon returns the error that takes the place of a finished job's status if the
// daemon has ended the jobs by itself.
func (run jobRunner) endedByDaemon(done bool) error {
	if !done {
		return nil
	}
	return run.guest.AnnouncedEnd()
}

// release lets a job go on without waiting for its reader.
func (run jobRunner) release(id string) {
	ctx, cancel := run.guest.Deadline(context.Background(), 0)
	defer cancel()
	// A VM that has ended needs nothing, and a resume releases every job.
	if err := run.guest.Agent.Release(ctx, id); err != nil && !errors.Is(err, link.ErrClosed) {
		run.vm.log.Warn("cannot release a job", "job", id, "error", err)
	}
}

func (run jobRunner) list(ctx context.Context) (jobs []proto.ListedJob, err error) {
	err = run.guest.CallAcrossSaves(ctx, 0, func(ctx context.Context) (err error) {
		jobs, err = run.guest.Agent.NumberedJobs(ctx)
		return err
	})
	return jobs, err
}

func (run jobRunner) wait(ctx context.Context, id string, maxWait time.Duration) (model.Job, error) {
	var job proto.Job
	err := run.guest.CallAcrossSaves(ctx, maxWait, func(ctx context.Context) (err error) {
		job, err = run.guest.Agent.Wait(ctx, id, maxWait)
		return err
	})
	return model.Job(job), err
}
