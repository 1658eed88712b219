package sandbox

import (
	"context"
	"errors"
	"io"
	"time"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
)

const (
	// longPoll is how long the agent may hold a call that waits for a job.
	longPoll = 20 * time.Second

	// maxCalls bounds the calls that users have waiting in one guest.
	maxCalls = 256
)

// withGuest runs do on a sandbox that runs here, and translates its error.
func (m *Manager) withGuest(ctx context.Context, name string, do func(*vm) error) error {
	v, done, err := m.use(ctx, name)
	if err != nil {
		return err
	}
	defer done()
	return v.fromGuest(do(v))
}

// fromGuest gives the error of a call to the guest its code.
func (v *vm) fromGuest(err error) error {
	if errors.Is(err, link.ErrClosed) {
		return v.fate()
	}
	if refused, ok := errors.AsType[*proto.Error](err); ok {
		if code, ok := guestCodes[refused.Code]; ok {
			return errcode.Errorf(code, "%s", refused.Message)
		}
	}
	return err
}

var guestCodes = map[string]errcode.Code{
	proto.CodeUnknownOp:   errcode.Incompatible,
	proto.CodeNoUser:      errcode.Invalid,
	proto.CodeNoJob:       errcode.NotFound,
	proto.CodeTooManyJobs: errcode.Limit,
	proto.CodeNoCommand:   errcode.NoCommand,
	proto.CodeCannotRun:   errcode.CannotRun,
	proto.CodeStdinClosed: errcode.StdinClosed,
	proto.CodeNoTerminal:  errcode.Invalid,
}

// Detach starts a job that nobody follows.
func (m *Manager) Detach(ctx context.Context, name string, cmd client.Command) (job client.Job, err error) {
	err = m.withGuest(ctx, name, func(v *vm) error {
		job, err = v.startJob(ctx, cmd, false)
		return err
	})
	return job, err
}

// Exec starts a job and emits its events until it ends, losing no output: the
// job waits for emit. If Exec returns early, the job goes on detached.
func (m *Manager) Exec(ctx context.Context, name string, cmd client.Command, emit func(client.Event) error) error {
	return m.withGuest(ctx, name, func(v *vm) error {
		job, err := v.startJob(ctx, cmd, true)
		if err != nil {
			return err
		}
		defer v.releaseJob(job.ID)
		return v.follow(ctx, job, proto.Read{Holder: true}, emit)
	})
}

// Job returns a job once it is done, or after at most patience.
func (m *Manager) Job(ctx context.Context, name, id string, patience time.Duration) (job client.Job, err error) {
	err = m.withGuest(ctx, name, func(v *vm) error {
		if job, err = v.wait(ctx, id, patience); err != nil {
			return err
		}
		return v.endedByDaemon(job.Done)
	})
	return job, err
}

// Jobs lists a sandbox's jobs.
func (m *Manager) Jobs(ctx context.Context, name string) ([]client.Job, error) {
	list := []client.Job{}
	err := m.withGuest(ctx, name, func(v *vm) error {
		jobs, err := v.jobs(ctx)
		for _, job := range jobs {
			list = append(list, client.Job(job.Job))
		}
		return err
	})
	return list, err
}

// Signal signals a job.
func (m *Manager) Signal(ctx context.Context, name, id string, signal int) error {
	return m.withGuest(ctx, name, func(v *vm) error {
		ctx, cancel := v.deadline(ctx, 0)
		defer cancel()
		return v.guest.Signal(ctx, id, signal)
	})
}

// Resize changes the size of a job's terminal.
func (m *Manager) Resize(ctx context.Context, name, id string, size client.TerminalSize) error {
	checked, err := terminalSize(size)
	if err != nil {
		return err
	}
	return m.withGuest(ctx, name, func(v *vm) error {
		return v.outlastPause(ctx, 0, func(ctx context.Context) error { return v.guest.Resize(ctx, id, *checked) })
	})
}

// WriteStdin copies input to a job, as fast as the job reads.
func (m *Manager) WriteStdin(ctx context.Context, name, id string, input io.Reader, thenClose bool) error {
	return m.withGuest(ctx, name, func(v *vm) error {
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
			if err := v.guest.Write(ctx, id, buf[:n], end && thenClose); err != nil || end {
				return err
			}
		}
	})
}

// endedByDaemon returns what a reader gets in place of a finished job's status if
// the daemon is ending the jobs by itself, as when a time to live has run out.
func (v *vm) endedByDaemon(done bool) error {
	if why := v.endedBy.Load(); done && why != nil {
		return *why
	}
	return nil
}

func (v *vm) releaseJob(id string) {
	ctx, cancel := v.deadline(context.Background(), 0)
	defer cancel()
	// A VM that has ended needs nothing, and a resume releases every job.
	if err := v.guest.Release(ctx, id); err != nil && !errors.Is(err, link.ErrClosed) {
		v.log.Warn("cannot release a job", "job", id, "error", err)
	}
}

// outlastPause runs a call that may take patience in the guest. Its time-out
// does not count if the VM is stopped for a pause, however long that takes.
func (v *vm) outlastPause(ctx context.Context, patience time.Duration, call func(context.Context) error) error {
	for {
		pauses := v.pauses.Load()
		attempt, cancel := v.deadline(ctx, patience)
		err := call(attempt)
		cancel()
		if !errors.Is(err, errGuestSilent) || ctx.Err() != nil || pauses%2 == 0 && pauses == v.pauses.Load() {
			return err
		}
	}
}

func (v *vm) jobs(ctx context.Context) (jobs []proto.ListedJob, err error) {
	err = v.outlastPause(ctx, 0, func(ctx context.Context) (err error) {
		jobs, err = v.guest.NumberedJobs(ctx)
		return err
	})
	return jobs, err
}

func (v *vm) wait(ctx context.Context, id string, patience time.Duration) (client.Job, error) {
	var job proto.Job
	err := v.outlastPause(ctx, patience, func(ctx context.Context) (err error) {
		job, err = v.guest.Wait(ctx, id, patience)
		return err
	})
	return client.Job(job), err
}
