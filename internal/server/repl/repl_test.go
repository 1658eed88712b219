package repl

import (
	"context"
	"errors"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/testenv/fakevm"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
)

// The interpreters here are those of package fakevm, whose language is its scripts.

const timeout = 10 * time.Second

type session struct {
	*fleet.Fleet
	daemon       *fleet.Daemon
	interpreters *Interpreters
}

func inSession(t *testing.T, test func(session)) {
	fleet.Run(t, func(f *fleet.Fleet) {
		s := newSession(f, "a")
		_, err := s.daemon.Create(f.Context(), model.Spec{Name: "box", Image: fleet.Image})
		f.Check(err)
		s.want("set state kept", "", "")
		test(s)
	})
}

func newSession(f *fleet.Fleet, host string) session {
	d := f.Start(host)
	return session{f, d, &Interpreters{Manager: d.Manager}}
}

func (s session) run(ctx context.Context, code string) (Result, error) {
	return s.interpreters.Run(ctx, "box", Python, code, timeout)
}

func (s session) want(code, stdout, trouble string) {
	s.Helper()
	result, err := s.run(s.Context(), code)
	s.Check(err)
	s.Equal([]string{string(result.Stdout), result.Trouble}, []string{stdout, trouble})
}

func TestHowARunEnds(t *testing.T) {
	const (
		timedOut = "the run timed out after 10s"
		newOne   = "; the next run starts a new one"
	)
	for code, want := range map[string]struct {
		trouble string
		kept    bool
	}{
		"cat /missing":        {"", true},
		"sleep 99":            {timedOut, true},
		"trap; sleep 99":      {timedOut + "; the interpreter was ended, and the next run starts a new one", false},
		"exit 3":              {"the interpreter exited with status 3" + newOne, false},
		"oom":                 {"the interpreter ran out of memory" + newOne, false},
		"oom child":           {"", true},
		"oom child; exit 3":   {"the interpreter exited with status 3" + newOne, false},
		"oom child; sleep 99": {timedOut, true},
	} {
		t.Run(code, func(t *testing.T) {
			inSession(t, func(s session) {
				s.want("echo before; "+code, "before\n", want.trouble)
				s.want("echo $state", map[bool]string{true: "kept\n", false: "\n"}[want.kept], "")
			})
		})
	}
}

func TestEachLanguageHasOneInterpreterThatAnyDaemonFinds(t *testing.T) {
	inSession(t, func(s session) {
		result, err := s.interpreters.Run(s.Context(), "box", Node, "echo [$state]; warn error", timeout)
		s.Check(err)
		s.Equal([]string{string(result.Stdout), string(result.Stderr)}, []string{"[]\n", "error\n"})

		s.Check(s.daemon.ShutDown(s.Context()))
		s = newSession(s.Fleet, "b")
		_, err = s.daemon.Resume(s.Context(), "box")
		s.Check(err)
		s.want("echo $state", "kept\n", "")
	})
}

func TestRunsTakeTurnsAndGetOnlyTheirOwnOutput(t *testing.T) {
	inSession(t, func(s session) {
		var runs sync.WaitGroup
		for _, word := range []string{"a", "b", "c"} {
			runs.Go(func() {
				// Together they take longer than one may.
				result, err := s.run(s.Context(), "echo "+word+"; sleep 8; echo "+word)
				if err != nil || string(result.Stdout) != strings.Repeat(word+"\n", 2) || result.Trouble != "" {
					s.Errorf("run %s: %q, %q, %v", word, result.Stdout, result.Trouble, err)
				}
			})
		}
		runs.Wait()
	})
}

func TestLongOutputIsTruncated(t *testing.T) {
	inSession(t, func(s session) {
		result, err := s.run(s.Context(), "flood 1040000")
		s.Check(err)
		s.Equal([]any{len(result.Stdout), result.Truncated, result.Trouble}, []any{MaxOutput, true, ""})
		s.want("echo $state", "kept\n", "")
	})
}

func TestACallerThatHangsUpInterruptsOnlyItsCode(t *testing.T) {
	inSession(t, func(s session) {
		brief, cancel := context.WithTimeout(s.Context(), time.Second)
		defer cancel()
		_, err := s.run(brief, "sleep 5; set state changed")
		s.Equal(errors.Is(err, context.DeadlineExceeded), true)
		s.want("echo $state", "kept\n", "")
	})
}

// deaf is an interpreter that loses every signal before some time.
type deaf struct {
	jobs
	until time.Time
}

func (d deaf) Signal(ctx context.Context, id string, signal int) error {
	if signal == int(syscall.SIGINT) && time.Now().Before(d.until) {
		return nil
	}
	return d.jobs.Signal(ctx, id, signal)
}

func TestAnInterpreterThatIsSlowToGiveWayKeepsItsState(t *testing.T) {
	inSession(t, func(s session) {
		// The first caller waits for its time-out, and the second hangs up before that.
		for _, c := range []struct{ waits, deafFor time.Duration }{{time.Hour, timeout + 10*time.Second}, {time.Second, 25 * time.Second}} {
			job, err := s.interpreters.find(s.Context(), "box", Python)
			s.Check(err)
			slow := deaf{s.daemon.Jobs("box"), time.Now().Add(c.deafFor)}
			ctx, cancel := context.WithTimeout(s.Context(), c.waits)
			_, err = newRun(slow, Python, job).exchange(ctx, request{Code: "sleep 999"}, timeout)
			s.Equal(errors.Is(err, ctx.Err()), true)
			cancel()
			s.want("echo $state", "kept\n", "")
		}
	})
}

func TestARunThatAPauseCutOffGivesWayToTheNext(t *testing.T) {
	inSession(t, func(s session) {
		time.AfterFunc(time.Second, func() { _, _ = s.daemon.Pause(s.Context(), "box") }) // the run shows the outcome
		_, err := s.run(s.Context(), "sleep 999; echo stale")
		s.Equal(errcode.Of(err), errcode.WrongState)
		_, err = s.daemon.Resume(s.Context(), "box")
		s.Check(err)
		s.want("echo $state", "kept\n", "")
	})
}

func TestAnInterpreterThatDiesBeforeTheRunIsAnError(t *testing.T) {
	inSession(t, func(s session) {
		jobs := s.daemon.Jobs("box")
		list, err := jobs.List(s.Context())
		s.Check(err)
		s.daemon.Host.SetHook(func(op string, _ *fakevm.Machine) error {
			if op == string(proto.OpWrite) {
				return jobs.Signal(s.Context(), list[0].ID, 9)
			}
			return nil
		})
		_, err = s.run(s.Context(), "echo never")
		s.Equal(errcode.Of(err), errcode.CannotRun)
		s.Contains(err.Error(), "python3 ended with status 137 before the run began")
	})
}
