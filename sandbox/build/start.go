package build

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/model"
)

const (
	// readyGap is the time between two tries of the ready command.
	readyGap = 250 * time.Millisecond
	// startGrace is how long a start command must run if nothing says when it is ready.
	startGrace = time.Second
	// maxQuoted bounds the output that an error quotes.
	maxQuoted = 1 << 10
)

// server is the job of the start command.
type server struct {
	*workshop
	id      string // empty if there is none, or it has ended well
	offsets [2]int64
	output  tail
}

// start runs the start command, and returns once it is ready.
func (w *workshop) start(ctx context.Context) error {
	s := &server{workshop: w}
	if w.spec.Start != "" {
		if err := w.emit(Event{Step: "--start", Sandbox: w.name}); err != nil {
			return err
		}
		cmd := s.commandOf(w.spec.Start)
		cmd.Service = true
		job, err := w.manager.Jobs(w.name).Detach(ctx, cmd)
		if err != nil {
			return fmt.Errorf("--start: %w", err)
		}
		s.id = job.ID
	}
	if w.spec.Ready == "" {
		return s.watch(ctx, startGrace)
	}
	if err := w.emit(Event{Step: "--ready", Sandbox: w.name}); err != nil {
		return err
	}
	limit := cmp.Or(w.spec.ReadyTimeout, DefaultReadyTimeout)
	for deadline := time.Now().Add(limit); ; {
		probe, output, err := s.probe(ctx, max(time.Until(deadline), readyGap))
		if err != nil {
			return fmt.Errorf("--ready: %w", err)
		} else if probe.ExitCode == 0 {
			return s.watch(ctx, 0)
		}
		if err := s.watch(ctx, readyGap); err != nil {
			return err
		} else if time.Now().After(deadline) {
			return errcode.Errorf(errcode.CannotRun, "the command of --ready did not succeed within %v, which --ready-timeout sets; it last %s%s", limit, ending(probe), output)
		}
	}
}

func (s *server) commandOf(script string) model.Command {
	if r := s.spec.Recipe; r != nil {
		return model.Command{Argv: append(slices.Clone(r.Shell), script), User: r.StartUser, Dir: cmp.Or(r.StartDir, s.dir)}
	}
	return model.Command{Script: script, Dir: s.dir}
}

// probe runs the ready command once.
func (s *server) probe(ctx context.Context, timeout time.Duration) (job model.Job, output tail, err error) {
	cmd := s.commandOf(s.spec.Ready)
	cmd.Timeout = timeout
	err = s.manager.Jobs(s.name).Exec(ctx, cmd, func(e model.Event) error {
		if output.add(e.Data); e.Job != nil {
			job = *e.Job
		}
		return nil
	})
	return job, output, err
}

// watch passes on the server's output for a time, and fails if the server has ended.
func (s *server) watch(ctx context.Context, d time.Duration) error {
	deadline := time.Now().Add(d)
	for s.id != "" {
		out, err := s.manager.Jobs(s.name).ReadOutput(ctx, s.id, s.offsets, max(0, time.Until(deadline)))
		if err != nil {
			return err
		}
		s.offsets = [2]int64{out.StdoutOffset, out.StderrOffset}
		for _, e := range []Event{{Stream: "stdout", Data: out.Stdout}, {Stream: "stderr", Data: out.Stderr}} {
			if s.output.add(e.Data); len(e.Data) > 0 {
				if err := s.emit(e); err != nil {
					return err
				}
			}
		}
		if out.Job.Done && s.spec.Recipe != nil && out.Job.ExitCode == 0 {
			s.id = ""
		} else if out.Job.Done {
			return errcode.Errorf(errcode.CannotRun, "the command of --start must keep running, but it %s%s", ending(out.Job), s.output)
		} else if !time.Now().Before(deadline) {
			return nil
		}
	}
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(time.Until(deadline)):
		return nil
	}
}

// tail is the last of a command's output.
type tail []byte

func (t *tail) add(data []byte) {
	*t = append(*t, data...)
	*t = (*t)[max(0, len(*t)-maxQuoted):]
}

// String is for the end of an error.
func (t tail) String() string {
	if len(t) == 0 {
		return ""
	}
	return fmt.Sprintf(", after printing %q", strings.TrimSpace(string(t)))
}
