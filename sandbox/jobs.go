package sandbox

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/internal/joblist"
	"wsfs/sandbox/model"
)

// longPoll is how long the agent may delay its answer to a call that waits for a job.
const longPoll = 20 * time.Second

// Jobs is the commands that run, or have run, in one sandbox. For one that is paused or stopped, the
// store has their records and last output. A call that needs more resumes a sandbox that pauses when
// idle, and fails for any other that does not run.
type Jobs struct {
	lifecycle *lifecycle
	sandbox   string
}

// Jobs returns a sandbox's jobs.
func (m *Manager) Jobs(sandbox string) Jobs { return Jobs{m.lifecycle, sandbox} }

// jobSource answers the calls that only read. It is a jobRunner, or storedJobs.
type jobSource interface {
	list(context.Context) ([]proto.ListedJob, error)
	wait(ctx context.Context, id string, maxWait time.Duration) (proto.Job, error)
	readOutput(context.Context, proto.Read) (proto.Output, [2][]byte, error)
	// entry returns what the host knows of a job, if anything.
	entry(id string) joblist.Entry
	// endedByDaemon returns the error that takes the place of a finished job's status if the
	// daemon has ended the jobs by itself.
	endedByDaemon(done bool) error
}

// jobReader reads jobs and their output from a source.
type jobReader struct{ jobSource }

// describe adds to a job's state what the host knows of it.
func (run jobReader) describe(job proto.Job) model.Job {
	e := run.entry(job.ID)
	e.Job = job
	return e.Describe()
}

// jobRunner makes the calls about jobs to a VM that is in use.
type jobRunner struct {
	vm    *vm
	guest *guest.Guest
	// followed, if set, collects the output of the one job that is read.
	followed *jobOutput
	login    bool           // the job that it starts is a session
	process  *proto.Process // set if that job is one
}

func (j Jobs) with(ctx context.Context, do func(jobRunner) error) error {
	return j.lifecycle.withGuest(ctx, j.sandbox, func(v *vm) error { return do(jobRunner{vm: v, guest: v.guest}) })
}

// read runs do on the stored jobs, if the sandbox is at rest and those are enough, and otherwise on its guest.
func (j Jobs) read(ctx context.Context, enough func(storedJobs) bool, do func(jobReader) error) error {
	r, ok, err := j.lifecycle.atRest(ctx, j.sandbox)
	var stored storedJobs
	if ok {
		stored, ok, err = j.lifecycle.readJobs(ctx, r)
	}
	if err != nil {
		return err
	} else if ok && (r.State == model.Stopped || enough(stored)) {
		return guest.WithCode(do(jobReader{stored}))
	}
	return j.with(ctx, func(run jobRunner) error { return do(jobReader{run}) })
}

// look is like read, for a call that waits for nothing. It does not count as use, and wakes only a sandbox
// that the last release has paused.
func (j Jobs) look(ctx context.Context, do func(jobReader) error) error {
	if v := j.lifecycle.registry.vm(j.sandbox); v != nil {
		if begun, err := v.activity.beginCall(j.sandbox); err != nil {
			return err
		} else if begun {
			defer v.activity.endLook()
			return v.guest.CallError(do(jobReader{jobRunner{vm: v, guest: v.guest}}))
		}
	}
	return j.read(ctx, func(storedJobs) bool { return true }, do)
}

// Detach starts a job, and returns at once.
func (j Jobs) Detach(ctx context.Context, cmd model.Command) (job model.Job, err error) {
	err = j.with(ctx, func(run jobRunner) error {
		started, err := run.start(ctx, cmd, false)
		if err == nil {
			job = jobReader{run}.describe(started)
			run.vm.jobs.watch(job.ID)
		}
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
		run.followed = &jobOutput{}
		return jobReader{run}.follow(ctx, job, proto.Read{Primary: true}, emit)
	})
}

// Wait returns a job once it is done, or after at most maxWait.
func (j Jobs) Wait(ctx context.Context, id string, maxWait time.Duration) (job model.Job, err error) {
	enough := func(stored storedJobs) bool { return maxWait <= 0 || stored.isSettled(id) }
	err = j.read(ctx, enough, func(jobs jobReader) error {
		state, err := jobs.wait(ctx, id, maxWait)
		if err != nil {
			return err
		}
		job = jobs.describe(state)
		return jobs.endedByDaemon(job.Done)
	})
	return job, err
}

// List returns the jobs that are remembered, oldest first. It does not count as use.
func (j Jobs) List(ctx context.Context) ([]model.Job, error) {
	var list []model.Job
	err := j.look(ctx, func(jobs jobReader) error {
		listed, err := jobs.list(ctx)
		for _, job := range listed {
			list = append(list, jobs.describe(job.Job))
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
		err := run.guest.Agent.Signal(ctx, id, signal)
		if _, kept := run.keptInstead(id, err); kept {
			return nil // as for any job that has ended
		}
		return err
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

func (run jobRunner) endedByDaemon(done bool) error {
	if !done {
		return nil
	}
	return run.guest.AnnouncedEnd()
}

// release lets a job go on without waiting for its reader.
func (run jobRunner) release(id string) {
	if run.vm.jobs.isRunning(id) {
		run.vm.jobs.watch(id)
	}
	ctx, cancel := run.guest.Deadline(context.Background(), 0)
	defer cancel()
	// A VM that has ended needs nothing, and a resume releases every job.
	if err := run.guest.Agent.Release(ctx, id); err != nil && !errors.Is(err, link.ErrClosed) {
		run.vm.log.Warn("cannot release a job", "job", id, "error", err)
	}
}

// keptInstead returns the entry of a finished job, if err says that the guest does not have it. That
// is a job of an earlier boot, or one whose output took too much room.
func (run jobRunner) keptInstead(id string, err error) (joblist.Entry, bool) {
	if !isNoJob(err) {
		return joblist.Entry{}, false
	}
	e, ok := run.vm.jobs.list.Find(id)
	return e, ok && e.Done
}

func (run jobRunner) entry(id string) joblist.Entry {
	e, _ := run.vm.jobs.list.Find(id)
	return e
}

// list returns the host's list, with the guest's newer states. Running jobs that it lacks come last.
func (run jobRunner) list(ctx context.Context) (jobs []proto.ListedJob, err error) {
	var inGuest []proto.ListedJob
	err = run.guest.CallAcrossSaves(ctx, 0, func(ctx context.Context) (err error) {
		inGuest, err = run.guest.Agent.NumberedJobs(ctx)
		return err
	})
	if err != nil {
		return nil, err
	}
	for _, e := range run.vm.jobs.list.List().Entries {
		jobs = append(jobs, e.ListedJob)
	}
	for _, job := range inGuest {
		run.vm.jobs.saw(job.Job, jobOutput{})
		if i := slices.IndexFunc(jobs, func(kept proto.ListedJob) bool { return kept.ID == job.ID }); i >= 0 {
			jobs[i].Job = job.Job
		} else if !job.Done {
			jobs = append(jobs, proto.ListedJob{Job: job.Job})
		}
	}
	return jobs, nil
}

func (run jobRunner) wait(ctx context.Context, id string, maxWait time.Duration) (proto.Job, error) {
	job, err := run.vm.jobs.askFor(ctx, id, maxWait)
	if e, kept := run.keptInstead(id, err); kept {
		return e.Job, nil
	} else if err == nil {
		run.vm.jobs.saw(job, jobOutput{})
	}
	return job, err
}

func (run jobRunner) readOutput(ctx context.Context, read proto.Read) (out proto.Output, pieces [2][]byte, err error) {
	err = run.guest.CallAcrossSaves(ctx, read.MaxWait, func(ctx context.Context) (err error) {
		out, pieces, err = run.guest.Agent.Read(ctx, read)
		return err
	})
	if e, kept := run.keptInstead(read.ID, err); kept {
		out, pieces = e.Read(read.Offsets)
		return out, pieces, nil
	} else if err != nil {
		return out, pieces, err
	}
	if !read.Primary && run.entry(read.ID).Login { // to other readers, all of it is dropped
		out.Offsets = [2]int64{max(read.Offsets[0], out.Job.StdoutBytes), max(read.Offsets[1], out.Job.StderrBytes)}
		out.Sizes, out.End, pieces = [2]int{}, out.Job.Done, [2][]byte{}
	}
	if run.followed == nil {
		run.vm.jobs.saw(out.Job, jobOutput{})
	} else if run.followed.add(out, pieces); out.End {
		run.vm.jobs.saw(out.Job, *run.followed)
	}
	return out, pieces, nil
}
