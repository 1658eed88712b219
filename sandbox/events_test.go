package sandbox_test

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

// follower collects a stream's lines, in a few words each.
type follower struct {
	f    *fleet.Fleet
	stop func() error

	mu     sync.Mutex
	lines  []string
	cursor string
}

func startFollower(f *fleet.Fleet, run func(context.Context, *follower) error) *follower {
	ctx, cancel := context.WithCancel(f.Context())
	w := &follower{f: f}
	wait := sync.OnceValue(async(func() error { return run(ctx, w) }))
	w.stop = func() error {
		cancel()
		return wait()
	}
	f.Pass(0)
	return w
}

func (w *follower) add(kind model.EventType, cursor string, words ...string) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.cursor = cursor; kind != model.EventPosition {
		w.lines = append(w.lines, strings.Join(strings.Fields(strings.Join(words, " ")), " "))
	}
	return nil
}

func (w *follower) addEvent(e model.SandboxEvent) error {
	return w.add(e.Type, e.Cursor, e.Host, e.Sandbox, cmp.Or(string(e.State), string(e.Type)), e.Action, e.Target)
}

// want checks the lines that have arrived since the last call, within some time.
func (w *follower) want(within time.Duration, lines string) {
	w.f.Helper()
	w.f.Pass(within)
	w.mu.Lock()
	got := strings.Join(w.lines, "; ")
	w.lines = nil
	w.mu.Unlock()
	w.f.Equal(got, lines)
}

func followEvents(f *fleet.Fleet, d *fleet.Daemon, opts model.EventOptions) *follower {
	return startFollower(f, func(ctx context.Context, w *follower) error { return d.Events(ctx, opts, w.addEvent) })
}

var fromNowOn = model.EventOptions{Cursor: model.CursorNow, Follow: true}

// eventDelay is the time in which an event reaches a follower.
const eventDelay = 2 * time.Second

func watchBox(f *fleet.Fleet, d *fleet.Daemon, cursor string) *follower {
	return startFollower(f, func(ctx context.Context, w *follower) error {
		return d.Watch(ctx, "box", model.WatchOptions{Cursor: cursor}, func(c model.FileChange) error {
			return w.add(c.Type, c.Cursor, string(c.Type), c.Path)
		})
	})
}

func TestEventsCrossDaemonsAndOutliveThem(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b, c := f.Start("a"), f.Start("b"), f.Start("c")
		all := followEvents(f, c, model.EventOptions{Follow: true})
		create(a, model.Spec{})
		must(a.Checkpoints().Create(ctx, "box", model.CheckpointSpec{Name: "first"}))
		must(a.Pause(ctx, "box"))
		must(b.Resume(ctx, "box"))
		all.want(eventDelay, "a box starting; a box running; a box checkpoint first; a box paused; b box resuming; b box running")
		wantError(f, c.Events(ctx, model.EventOptions{Sandbox: "typo"}, nil), errcode.NotFound, "no sandbox typo")
		f.Check(c.ShutDown(ctx))
		wantError(f, all.stop(), errcode.Unavailable, "shutting down")

		create(b, model.Spec{Name: "other"})
		must(b.Stop(ctx, "other"))
		remove(b, "box")
		f.Check(b.ShutDown(ctx))
		followEvents(f, a, model.EventOptions{Sandbox: "box", Cursor: all.cursor}).want(0, "b box removing; b box removed")
	})
}

func TestAJobsStartAndEndAreEventsWithoutItsCommand(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{})
		job := must(a.Jobs("box").Detach(ctx, model.Command{Script: "set word hidden; sleep 5; exit 3", Env: map[string]string{"KEY": "hidden"}}))
		f.Pass(time.Minute)
		var got []model.SandboxEvent
		f.Check(a.Events(ctx, model.EventOptions{}, func(e model.SandboxEvent) error { got = append(got, e); return nil }))
		start, end := got[2], got[3]
		f.Equal([]any{start.Type, start.Job, end.Type, end.Job, *end.ExitCode}, []any{model.EventJobStart, job.ID, model.EventJobEnd, job.ID, 3})
		stored, _, err := f.Objects.Get(ctx, a.Store.Key("events/head"), objstore.Range{})
		f.Equal([]any{err, strings.Contains(string(stored), "hidden")}, []any{nil, false})
	})
}

func TestARollbackIsAnEvent(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{})
		must(a.Checkpoints().Create(ctx, "box", model.CheckpointSpec{Name: "first"}))
		must(a.Rollback(ctx, "box", "first", model.RollbackOptions{}))
		got := followEvents(f, a, model.EventOptions{})
		f.Check(got.stop())
		f.Contains(strings.Join(got.lines, "; "), "paused", "checkpoint box-before-rollback", "a box rollback first", "running")
	})
}

func TestARollbackThatIsNotRecordedIsNoEvent(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{})
		must(a.Stop(ctx, "box"))
		must(a.Checkpoints().Create(ctx, "box", model.CheckpointSpec{Name: "first"}))
		a.Objects.Before(func(_ context.Context, c testenv.Call) error {
			if c.Op == testenv.OpPut && strings.HasSuffix(c.Key, recordKey) && strings.Contains(string(c.Data), "jobs_from") {
				return fleet.ErrInjected // only the rollback's last write has that member
			}
			return nil
		})
		f.Equal(errors.Is(errorOf(a.Rollback(ctx, "box", "first", model.RollbackOptions{})), fleet.ErrInjected), true)
		a.Heal()
		got := followEvents(f, a, model.EventOptions{})
		f.Check(got.stop())
		f.Equal(slices.Contains(got.lines, "a box rollback first"), false)
	})
}

func TestALostSandboxIsReportedOnceWhoeverFindsIt(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b, c := f.Start("a"), f.Start("b"), f.Start("c")
		create(a, model.Spec{})
		f.Pass(eventDelay)
		onB, onC := followEvents(f, b, fromNowOn), followEvents(f, c, fromNowOn)
		a.LosePower()
		onB.want(2*lease, "a box missed; a box lost")
		must(b.Start(ctx, "box"))
		onC.want(eventDelay, "a box missed; a box lost; b box starting; b box running")

		// With no follower, the daemon that takes it over finds it.
		_, _ = onB.stop(), onC.stop()
		b.LosePower()
		f.Pass(2 * lease)
		must(c.Start(ctx, "box"))
		followEvents(f, c, model.EventOptions{Cursor: onC.cursor}).want(0, "b box missed; b box lost; c box starting; c box running")
	})
}

func TestASuccessorReportsUnsentEventsAndALateAdoption(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		onB := followEvents(f, b, fromNowOn)
		create(a, model.Spec{})
		a = a.Die().Serve()
		onB.want(eventDelay, "a missed")
		a = a.Die().Serve()
		onB.want(eventDelay, "")
		a = a.Die()
		onB.want(2*lease, "a box missed; a box lost")
		a.Serve()
		onB.want(eventDelay, "a box running")
	})
}

func TestAGuestsDenialsAreEvents(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{ReadOnlyPaths: []string{"kept"}, Egress: []string{"allowed.test"}})
		got := followEvents(f, a, fromNowOn)
		for _, script := range []string{"write kept 1", "connect other.test 80"} {
			must(execute(a.Jobs("box"), model.Command{Script: script}))
		}
		f.Pass(eventDelay)
		_ = got.stop()
		got.lines = slices.DeleteFunc(got.lines, func(line string) bool { return !strings.Contains(line, "denied") })
		got.want(0, "a box denied write kept; a box denied connect other.test:80")
	})
}

func TestAnIdleDaemonMakesNoRequestForEvents(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a")
		a.Options.GCEvery = -1
		create(a.Serve(), model.Spec{})
		f.Pass(eventDelay)
		requests := countRequests(a, "", "events/")
		f.Pass(10 * time.Minute)
		f.Equal(requests.Load(), int64(0))
	})
}

func TestAWatchIsPromptAndGoesOnElsewhere(t *testing.T) {
	for mode, delay := range map[model.WorkspaceMode]time.Duration{model.FUSE: 600 * time.Millisecond, model.Bridge: 4 * time.Second} {
		fleet.Run(t, func(f *fleet.Fleet) {
			a, b := f.Start("a"), f.Start("b")
			create(a, model.Spec{Workspace: "work", WorkspaceMode: mode})
			sh(a, "write old 1")
			must(snapshot.Create(ctx, a.FS(), "work", "first", nil))
			w := watchBox(f, a, "")
			sh(a, "write new 1; append old 2")
			w.want(delay, "create new; write old")
			must(snapshot.Restore(ctx, a.FS(), "work@first"))
			w.want(0, "remove new; write old")

			must(a.Pause(ctx, "box"))
			must(b.Resume(ctx, "box"))
			sh(b, "rm old")
			w.want(5*time.Second, "remove old")
			f.Check(a.ShutDown(ctx))
			wantError(f, w.stop(), errcode.Unavailable, "shutting down")

			sh(b, "write later 1")
			b = b.Die().Serve()
			w = watchBox(f, b, w.cursor)
			w.want(5*time.Second, "create later")
			remove(b, "box")
			f.Pass(5 * time.Second)
			wantError(f, w.stop(), errcode.NotFound, "box")
		})
	}
}

func TestAStreamThatFailsDuringAShutdownNamesIt(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		caller, hangUp := context.WithCancel(ctx)
		err := a.Events(caller, fromNowOn, func(model.SandboxEvent) error {
			hangUp()
			return a.ShutDown(ctx)
		})
		wantError(f, err, errcode.Unavailable, "shutting down")
	})
}

func TestACallThatAShutdownCutsShortNamesIt(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		a.SetStoreDelay("sandboxes/", time.Hour)
		created := async(func() error { return errorOf(tryCreate(a, model.Spec{})) })
		f.Pass(time.Second)
		limited, cancel := context.WithCancel(ctx)
		time.AfterFunc(time.Second, cancel)
		f.Check(a.ShutDown(limited))
		wantError(f, created(), errcode.Unavailable, "shutting down")
	})
}

func TestAWatchNeitherHoldsUpAWriterNorKeepsItAwake(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{Lifetime: model.Lifetime{IdlePause: time.Minute}})
		goOn := make(chan struct{})
		slow := startFollower(f, func(ctx context.Context, w *follower) error {
			return a.Watch(ctx, "box", model.WatchOptions{}, func(c model.FileChange) error {
				<-goOn
				return w.add(c.Type, c.Cursor, string(c.Type), c.Path)
			})
		})
		for range 3 {
			watchBox(f, a, "")
		}
		commits := countRequests(a, testenv.OpPut, "heads/_private")
		job := detach(f, a, "loop; append file 1; sleep 0.05")
		f.Pass(5 * time.Second)
		if got := commits.Load(); got < 8 || got > 11 {
			f.Fatalf("three watches made %d commits in 5 s", got)
		}
		f.Check(a.Jobs("box").Signal(ctx, job.ID, 9))
		f.Pass(2 * time.Minute)
		wantState(f, a, model.Paused)
		close(goOn)
		slow.want(2*time.Second, "create file")
	})
}

func TestAWatchSaysWhenItsCursorHasExpired(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := startCollecting(f, "a"), f.Start("b")
		create(a, model.Spec{})
		w := watchBox(f, a, "")
		sh(a, "write file 1")
		w.want(time.Second, "create file")
		_ = w.stop()
		sh(a, "write file 2")
		f.Pass(aFewPeriods)
		w = watchBox(f, b, w.cursor)
		w.want(time.Second, "missed")
		sh(a, "rm file")
		w.want(5*time.Second, "remove file")
	})
}
