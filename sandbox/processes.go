package sandbox

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/joblist"
	"wsfs/sandbox/model"
)

const maxTag = 256

// Spawn is Exec for a process: a job that callers leave and come back to. Its stdin stays open when Spawn
// returns. A Dir that is relative, or that starts with "~", starts at its user's home, which is also the
// default in place of the workspace. signal is the one that ended the job, if any.
func (j Jobs) Spawn(ctx context.Context, cmd model.Command, opts model.SpawnOptions, emit func(model.Event) error) (signal int, err error) {
	if len(opts.Tag) > maxTag {
		return 0, errcode.Errorf(errcode.Invalid, "a tag has at most %d bytes", maxTag)
	} else if len(opts.Note) > proto.MaxCommand {
		return 0, errcode.Errorf(errcode.Invalid, "a command and its environment may have %d bytes; pass more on stdin", proto.MaxCommand)
	}
	err = j.with(ctx, func(run jobRunner) error {
		run.process = &proto.Process{Tag: opts.Tag, Note: opts.Note}
		job, err := run.start(ctx, cmd, true)
		if err != nil {
			return err
		}
		defer run.release(job.ID)
		run.followed = &jobOutput{}
		return jobReader{signalNoter{run, &signal}}.follow(ctx, job, proto.Read{Primary: true}, emit)
	})
	return signal, err
}

// asProcess completes the start of a process, for which dir was asked.
func asProcess(start *proto.Start, p *proto.Process, dir string) {
	if start.Process = p; dir != "" || start.WorkDir == nil {
		start.Dir = cmp.Or(dir, "~")
	}
}

// Join emits a job's events from now on, as Spawn does. No output is lost, because the job waits for emit.
func (j Jobs) Join(ctx context.Context, id string, emit func(model.Event) error) (signal int, err error) {
	err = j.with(ctx, func(run jobRunner) error {
		reader := proto.Reader{ID: id, Reader: rand.Uint64() | 1}
		defer run.leave(reader)
		var job proto.Job
		// The caller cannot cancel this, or the leaving might overtake it.
		err := run.guest.CallAcrossSaves(context.WithoutCancel(ctx), 0, func(ctx context.Context) (err error) {
			job, err = run.guest.Agent.Join(ctx, reader)
			return err
		})
		if err != nil {
			return err
		}
		return jobReader{signalNoter{run, &signal}}.follow(ctx, job, proto.Read{Reader: reader.Reader, Offsets: joblist.Written(job)}, emit)
	})
	return signal, err
}

func (run jobRunner) leave(reader proto.Reader) {
	err := run.guest.CallAcrossSaves(context.Background(), 0, func(ctx context.Context) error { return run.guest.Agent.Leave(ctx, reader) })
	// A refusal means that it had not joined, and a resume drops every reader.
	if err != nil && !proto.IsRefusal(err) && !errors.Is(err, link.ErrClosed) {
		run.vm.log.Warn("cannot release a job", "job", reader.ID, "error", err)
	}
}

// signalNoter notes the signal that has ended the job which it reads.
type signalNoter struct {
	jobRunner
	signal *int
}

func (s signalNoter) readOutput(ctx context.Context, read proto.Read) (proto.Output, [2][]byte, error) {
	out, pieces, err := s.jobRunner.readOutput(ctx, read)
	if out.Job.Signaled {
		*s.signal = max(0, out.Job.ExitCode-128)
	}
	return out, pieces, err
}

// Processes returns the jobs that run, oldest first, other than services and sessions. It does not ask the
// guest, so one may just have ended.
func (j Jobs) Processes(ctx context.Context) (all []model.Process, err error) {
	err = j.with(ctx, func(run jobRunner) error {
		for _, e := range run.vm.jobs.list.List().Entries {
			if isProcess(e) {
				all = append(all, model.Process{Job: e.Describe(), Tag: e.Tag})
			}
		}
		return nil
	})
	return all, err
}

// FindProcess returns the newest of Processes that matches. match must not wait.
func (j Jobs) FindProcess(ctx context.Context, match func(pid int, tag string) bool) (p model.Process, found bool, err error) {
	err = j.with(ctx, func(run jobRunner) error {
		var e joblist.Entry
		if e, found = run.vm.jobs.list.Newest(func(e joblist.Entry) bool { return isProcess(e) && match(e.PID, e.Tag) }); found {
			p = model.Process{Job: e.Describe(), Tag: e.Tag}
		}
		return nil
	})
	return p, found, err
}

func isProcess(e joblist.Entry) bool { return !e.Done && !e.Service && !e.Login }

// Note returns the one that a job was spawned with, if it still runs. The guest may have changed it.
func (j Jobs) Note(ctx context.Context, id string) (note []byte, runs bool, err error) {
	err = j.with(ctx, func(run jobRunner) error {
		return run.guest.CallAcrossSaves(ctx, 0, func(ctx context.Context) error {
			job, kept, err := run.guest.Agent.Note(ctx, id)
			if note, runs = kept, err == nil && !job.Done; isNoJob(err) {
				return nil
			}
			return err
		})
	})
	return note, runs, err
}
