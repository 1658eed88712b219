package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"wsfs/client"
	"wsfs/internal/guestlink"
	"wsfs/internal/guestproto"
)

const (
	defaultJobTimeout = 300 * time.Second
	maxJobTimeout     = 365 * 24 * time.Hour

	// longPoll is how long the agent may hold a call that waits for a job.
	longPoll = 20 * time.Second

	// maxCalls bounds the calls that users have waiting in one guest.
	maxCalls = 256
)

var streamNames = [2]string{"stdout", "stderr"}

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
	if errors.Is(err, guestlink.ErrClosed) {
		return v.fate()
	}
	if refused, ok := errors.AsType[*guestproto.Error](err); ok {
		if code, ok := guestCodes[refused.Code]; ok {
			return failure(code, "%s", refused.Message)
		}
	}
	return err
}

var guestCodes = map[string]client.Code{
	guestproto.CodeUnknownOp:   client.CodeIncompatible,
	guestproto.CodeNoUser:      client.CodeInvalid,
	guestproto.CodeNoJob:       client.CodeNotFound,
	guestproto.CodeTooManyJobs: client.CodeLimit,
	guestproto.CodeNoCommand:   client.CodeNoCommand,
	guestproto.CodeCannotRun:   client.CodeCannotRun,
	guestproto.CodeStdinClosed: client.CodeStdinClosed,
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
		return v.follow(ctx, job, guestproto.Read{Holder: true}, emit)
	})
}

// Attach emits a job's events from the given offsets of stdout and stderr,
// until it ends.
func (m *Manager) Attach(ctx context.Context, name, id string, offsets [2]int64, emit func(client.Event) error) error {
	return m.withGuest(ctx, name, func(v *vm) error {
		job, err := v.wait(ctx, id, 0)
		if err != nil {
			return err
		}
		return v.follow(ctx, job, guestproto.Read{Offsets: offsets}, emit)
	})
}

// Job returns a job once it is done, or after at most patience.
func (m *Manager) Job(ctx context.Context, name, id string, patience time.Duration) (job client.Job, err error) {
	err = m.withGuest(ctx, name, func(v *vm) error {
		job, err = v.wait(ctx, id, patience)
		return err
	})
	return job, err
}

// Jobs lists a sandbox's jobs.
func (m *Manager) Jobs(ctx context.Context, name string) ([]client.Job, error) {
	list := []client.Job{}
	err := m.withGuest(ctx, name, func(v *vm) error {
		ctx, cancel := v.deadline(ctx, 0)
		defer cancel()
		jobs, err := v.guest.Jobs(ctx)
		for _, job := range jobs {
			list = append(list, client.Job(job))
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

// WriteStdin copies input to a job, as fast as the job reads.
func (m *Manager) WriteStdin(ctx context.Context, name, id string, input io.Reader, thenClose bool) error {
	return m.withGuest(ctx, name, func(v *vm) error {
		buf := make([]byte, guestproto.MaxChunk)
		for {
			n, err := input.Read(buf)
			if err != nil && !errors.Is(err, io.EOF) {
				return failure(client.CodeInvalid, "read the request: %v", err)
			}
			end := err != nil
			if err := v.guest.Write(ctx, id, buf[:n], end && thenClose); err != nil || end {
				return err
			}
		}
	})
}

func (v *vm) startJob(ctx context.Context, cmd client.Command, attached bool) (client.Job, error) {
	r := v.claim.record()
	env, err := v.m.environment(r)
	if err != nil {
		return client.Job{}, err
	}
	start, err := newStart(cmd, r.workDir(), env, attached)
	if err != nil {
		return client.Job{}, err
	}
	// A start that was under way at a pause would take place after the resume,
	// with its caller told that it failed.
	v.gate.RLock()
	defer v.gate.RUnlock()
	if err := ctx.Err(); err != nil {
		return client.Job{}, err
	}
	ctx, cancel := v.deadline(context.WithoutCancel(ctx), 0)
	defer cancel()
	job, err := v.guest.Start(ctx, start)
	return client.Job(job), err
}

func newStart(cmd client.Command, dir string, sandboxEnv map[string]string, attached bool) (guestproto.Start, error) {
	start := guestproto.Start{ID: newID()[:8], Argv: cmd.Argv, Dir: cmd.Dir, Stdin: cmd.Stdin, Hold: attached, Service: cmd.Service}
	if !path.IsAbs(start.Dir) {
		start.Dir = path.Join(dir, start.Dir)
	}
	switch {
	case len(cmd.Argv) == 0 || strings.Contains(strings.Join(cmd.Argv, "")+cmd.Dir, "\x00"):
		return start, failure(client.CodeInvalid, "a command needs at least one argument, and holds no NUL")
	case cmd.TimeoutSeconds == client.NoTimeout:
	case cmd.TimeoutSeconds < 0 || cmd.TimeoutSeconds > maxJobTimeout.Seconds():
		return start, failure(client.CodeInvalid, "a time-out is at most a year, or -1 for none")
	case cmd.TimeoutSeconds > 0:
		start.Timeout = max(time.Duration(cmd.TimeoutSeconds*float64(time.Second)), time.Millisecond)
	case attached:
		start.Timeout = defaultJobTimeout
	}
	if err := checkEnv(cmd.Env); err != nil {
		return start, err
	}
	env := map[string]string{"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}
	maps.Copy(env, sandboxEnv)
	maps.Copy(env, cmd.Env)
	for _, name := range slices.Sorted(maps.Keys(env)) {
		start.Env = append(start.Env, name+"="+env[name])
	}
	if encoded, err := json.Marshal(start); err != nil || len(encoded) > guestproto.MaxCommand {
		return start, failure(client.CodeInvalid,
			"a command and its environment may have %d bytes; pass more on stdin", guestproto.MaxCommand)
	}
	return start, nil
}

func (v *vm) releaseJob(id string) {
	ctx, cancel := v.deadline(context.Background(), 0)
	defer cancel()
	// A VM that has ended needs nothing, and a resume releases every job.
	if err := v.guest.Release(ctx, id); err != nil && !errors.Is(err, guestlink.ErrClosed) {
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

func (v *vm) wait(ctx context.Context, id string, patience time.Duration) (client.Job, error) {
	var job guestproto.Job
	err := v.outlastPause(ctx, patience, func(ctx context.Context) (err error) {
		job, err = v.guest.Wait(ctx, id, patience)
		return err
	})
	return client.Job(job), err
}

func (v *vm) follow(ctx context.Context, job client.Job, read guestproto.Read, emit func(client.Event) error) error {
	if err := emit(client.Event{Job: &job}); err != nil {
		return err
	}
	read.ID, read.Patience = job.ID, longPoll
	for {
		var out guestproto.Output
		var pieces [2][]byte
		err := v.outlastPause(ctx, longPoll, func(ctx context.Context) (err error) {
			out, pieces, err = v.guest.Read(ctx, read)
			return err
		})
		if err != nil {
			return err
		}
		for stream, data := range pieces {
			read.Offsets[stream] = out.Offsets[stream] + int64(len(data))
			if len(data) == 0 {
				continue
			}
			if err := emit(client.Event{Stream: streamNames[stream], Offset: out.Offsets[stream], Data: data}); err != nil {
				return err
			}
		}
		if out.End {
			return emit(client.Event{Job: new(client.Job(out.Job))})
		}
	}
}
