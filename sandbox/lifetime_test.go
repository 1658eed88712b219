package sandbox_test

import (
	"errors"
	"testing"
	"time"

	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
	"wsfs/internal/testenv/fakevm"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
)

var idleAfterAMinute = model.Spec{Lifetime: model.Lifetime{IdlePause: time.Minute}}

// wantAudited checks that the daemon has done something to box by itself, once.
func wantAudited(f *fleet.Fleet, d *fleet.Daemon, action string) {
	f.Helper()
	entries := d.Audited(action)
	f.Equal(len(entries), 1)
	f.Equal([]string{entries[0].Actor, entries[0].Sandbox, entries[0].Outcome}, []string{"daemon", "box", audit.OK})
}

func TestAnIdleSandboxPausesAndAnyCallWakesIt(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.NewDaemon("a").WithAudit().Serve(), f.Start("b")
		create(a, idleAfterAMinute)
		must(a.Jobs("box").Detach(ctx, model.Command{Script: ticker, Service: true}))
		detach(f, a, "sleep 100")
		f.Pass(155 * time.Second)
		wantState(f, a, model.Running)
		f.Pass(35 * time.Second)
		wantState(f, a, model.Paused)
		wantAudited(f, a, "idle-pause")

		var waits []func() error
		for range 5 {
			waits = append(waits, async(func() error { return errorOf(execute(b.Jobs("box"), model.Command{Script: "append /calls x"})) }))
		}
		for _, wait := range waits {
			f.Check(wait())
		}
		f.Equal(sh(b, "cat /calls"), "x\nx\nx\nx\nx\n")
		wantTicking(f, "b")
	})
}

func TestACallDuringAnIdlePauseIsServed(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a").WithAudit().Serve()
		create(a, idleAfterAMinute)
		saving := make(chan struct{})
		a.Host.SetHook(func(op string, _ *fakevm.Machine) error {
			if op == fakevm.Save {
				close(saving)
				time.Sleep(time.Second)
			}
			return nil
		})
		<-saving
		f.Equal(sh(a, "echo served"), "served\n")
		wantAudited(f, a, "idle-pause")
	})
}

func TestAFailedIdlePauseWaitsForAnotherIdleTime(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a").WithAudit().Serve()
		create(a, idleAfterAMinute)
		a.Host.Refuse(fakevm.Save, fleet.ErrInjected)
		f.Pass(110 * time.Second)
		f.Equal(len(a.Audited("idle-pause")), 1)
		wantState(f, a, model.Running)
		a.Heal()
		f.Pass(time.Minute)
		wantState(f, a, model.Paused)
	})
}

func TestLookingNeitherKeepsAwakeNorWakes(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, idleAfterAMinute)
		var healthy []bool
		for range 4 {
			f.Pass(25 * time.Second)
			must(a.Stats(ctx, "box"))
			_, _ = a.Console(ctx, "box") // a paused one has none
			healthy = append(healthy, must(a.CheckHealth(ctx, "box", time.Second)).Healthy)
		}
		f.Equal(healthy, []bool{true, true, false, false})
		wantState(f, a, model.Paused)
	})
}

func TestATimeToLiveCountsOnlyRunningTime(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.NewDaemon("b").WithAudit().Serve()
		create(a, model.Spec{Workspace: "work", Lifetime: model.Lifetime{TTL: time.Minute}})
		f.Pass(40 * time.Second)
		f.Equal(must(a.Pause(ctx, "box")).Ran, 40*time.Second)
		f.Pass(2 * time.Minute)
		must(b.Resume(ctx, "box"))

		began := time.Now()
		_, err := execute(b.Jobs("box"), model.Command{Script: "write file kept; sleep 100"})
		wantError(f, err, errcode.NotFound, "was removed, because its time to live (TTL) of 1m0s ran out")
		f.Equal(time.Since(began).Round(5*time.Second), 20*time.Second)
		f.Pass(time.Second)
		wantError(f, errorOf(a.Get(ctx, "box")), errcode.NotFound, "was removed at", "time to live")
		wantAudited(f, b, "ttl")
		wantNothingHere(f, b)
		f.Equal(a.Workspace("work"), files{"file": "kept\n"})
	})
}

func TestAnyDaemonExpiresASandboxThatStaysPaused(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.NewDaemon("b").WithAudit().Serve()
		for _, name := range []string{"box", "resumed", "stopped"} {
			create(a, model.Spec{Name: name, Lifetime: model.Lifetime{ExpirePaused: 2 * time.Minute}})
			must(a.Pause(ctx, name))
		}
		f.Pass(90 * time.Second)
		must(a.Resume(ctx, "box")) // the time begins again at its next pause
		must(b.Resume(ctx, "resumed"))
		must(b.Stop(ctx, "stopped"))
		f.Check(a.ShutDown(ctx))
		f.Pass(110 * time.Second)
		wantState(f, b, model.Paused)

		f.Pass(lease + 10*time.Second)
		wantError(f, errorOf(b.Get(ctx, "box")), errcode.NotFound, "--expire-paused of 2m0s")
		wantAudited(f, b, "expire")
		f.Equal(len(must(b.List(ctx))), 2)
		f.Equal(len(must(f.Objects.List(ctx, b.Store.Key("due/")))), 0)
	})
}

func TestAnotherDaemonPicksUpWhatADrainPauses(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, unfit, b := f.NewDaemon("a").WithAudit().Serve(), f.NewDaemon("unfit").WithAudit(), f.NewDaemon("b").WithAudit()
		unfit.Host.CPU = "other"
		unfit.Serve()
		create(a, model.Spec{})
		create(a, model.Spec{Name: "stopped"})
		must(a.Stop(ctx, "stopped"))
		detach(f, a, ticker)

		f.Check(a.Ready())
		f.Equal(must(a.Drain()), []string{"box"})
		wantAudited(f, a, "drain")
		for _, err := range []error{
			a.Ready(), errorOf(a.Resume(ctx, "box")), errorOf(a.Start(ctx, "stopped")), errorOf(tryCreate(a, model.Spec{Name: "new"})),
		} {
			f.Equal(errors.Is(err, sandbox.ErrDraining), true)
		}

		// A daemon that cannot resume it tries less and less often.
		f.Pass(10 * lease)
		f.Equal(wantState(f, a, model.Paused).Moving, true)
		if tries := len(unfit.Audited("pick-up")); tries < 2 || tries > 6 {
			f.Fatalf("it tried %d times", tries)
		}

		b.Serve()
		f.Pass(time.Second)
		f.Equal(wantState(f, a, model.Running).Moving, false)
		wantAudited(f, b, "pick-up")
		wantTicking(f, "b")
	})
}

func TestAMoveEndsByACallAPauseOrAnUndrain(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.NewDaemon("b")
		f.Check(b.Open(ctx)) // without a scheduler, it picks nothing up
		for _, name := range []string{"box", "cancelled", "left"} {
			create(a, model.Spec{Name: name})
		}
		must(a.Drain())
		f.Equal(sh(b, "echo woken"), "woken\n")
		f.Equal(must(b.Pause(ctx, "cancelled")).Moving, false)
		a.Undrain()
		f.Pass(time.Second)
		var where []string
		for _, box := range must(a.List(ctx)) {
			where = append(where, box.Host)
		}
		f.Equal(where, []string{"b", "", "a"})
	})
}

func TestADrainThatFailsStrandsNothing(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{})
		create(a, model.Spec{Name: "writer", Workspace: "s3://bucket/data"})
		must(a.Jobs("writer").Detach(ctx, model.Command{Script: "open file; put half; sleep 1000"}))
		detach(f, a, ticker)
		a.Host.SetHook(func(op string, m *fakevm.Machine) error {
			if op == fakevm.Save && m.Hostname() == "box" {
				return fleet.ErrInjected
			}
			return nil
		})
		paused, err := a.Drain()
		f.Equal(paused, []string{"writer"})
		f.Contains(err.Error(), "sandbox box was not paused, and runs on")
		f.Equal(sh(a, "echo served"), "served\n")
		wantTicking(f, "a")

		f.Bucket.RefuseWrites.Store(true)
		f.Contains(errorOf(a.Stop(ctx, "writer")).Error(), "stays paused", "cannot be uploaded")
		writer := must(a.Get(ctx, "writer"))
		f.Equal([]any{writer.State, writer.Moving}, []any{model.Paused, true})
		wantNotice(f, must(a.Kill(ctx, "writer")).Notices, "unpublished/writer-")
		wantUnpublished(f, a, "half\n")

		// A shutdown goes on with the drain.
		a.Heal()
		f.Check(a.ShutDown(ctx))
		f.Equal(wantState(f, a, model.Paused).Moving, true)
	})
}
