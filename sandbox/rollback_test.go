package sandbox_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

func rollBack(d *fleet.Daemon, to string) (model.Sandbox, error) {
	return d.Rollback(ctx, "box", to, model.RollbackOptions{})
}

func TestARollbackGoesBackAndKeepsWhatItReplaces(t *testing.T) {
	for _, mode := range []model.WorkspaceMode{model.FUSE, model.Bridge} {
		t.Run(string(mode), func(t *testing.T) {
			fleet.Run(t, func(f *fleet.Fleet) {
				a := f.Start("a")
				before := create(a, model.Spec{Workspace: "work", WorkspaceMode: mode, Labels: map[string]string{"team": "x"}})
				sh(a, "write file then; write /root/file then")
				job := detach(f, a, remembering)
				checkpoint(a, model.CheckpointSpec{Name: "saved"})
				wantRemembered(f, a, "box", job)
				sh(a, "write file later; write /root/file later; write extra later")
				must(snapshot.Create(ctx, a.FS(), "work", "mine", nil))
				later := detach(f, a, remembering)

				after := must(rollBack(a, "saved"))
				kept := checkpointsOf(a, model.KindReplaced)[0]
				wantNotice(f, after.Notices, "checkpoint saved", kept)
				f.Equal([]any{after.State, after.ID, after.Labels, after.Workspace}, []any{model.Running, before.ID, before.Labels, "work"})
				f.Equal(sh(a, "cat file /root/file; ls ."), "then\nthen\nfile\n")
				wantRemembered(f, a, "box", job)
				f.Equal(a.Workspace("work@mine")["file"], "later\n")

				// Both can go, and the rollback can be undone.
				f.Check(a.Checkpoints().Remove(ctx, "saved"))
				must(snapshot.GC(ctx, a.FS(), snapshot.GCOptions{}))
				must(rollBack(a, kept))
				f.Equal(sh(a, "cat file /root/file extra"), "later\nlater\nlater\n")
				wantRemembered(f, a, "box", later)
				must(a.Delete(ctx, "box", model.DeleteOptions{}))
				f.Equal(slices.ContainsFunc(snapshotsOf(a, "work"), func(s snapshot.Info) bool { return s.Kind == "pause" }), false)
			})
		})
	}
}

func TestARollbackLeavesASandboxRunningOnlyIfItWas(t *testing.T) {
	for _, test := range []struct {
		from model.State
		cold bool
		want model.State
	}{
		{model.Running, true, model.Running},
		{model.Paused, false, model.Paused},
		{model.Paused, true, model.Stopped},
		{model.Stopped, false, model.Paused},
		{model.Stopped, true, model.Stopped},
		{model.Lost, false, model.Paused},
		{model.Lost, true, model.Stopped},
	} {
		t.Run(fmt.Sprint(test.from, " ", test.cold), func(t *testing.T) {
			fleet.Run(t, func(f *fleet.Fleet) {
				a, b := f.Start("a"), f.Start("b")
				create(a, model.Spec{})
				sh(a, "write file then; write /root/file then")
				detach(f, a, remembering)
				checkpoint(a, model.CheckpointSpec{Name: "saved"})
				sh(a, "write file later; write /root/file later; sync file /root/file")
				switch test.from {
				case model.Running:
					b = a
				case model.Paused:
					must(a.Pause(ctx, "box"))
				case model.Stopped:
					must(a.Stop(ctx, "box"))
				default:
					a.LosePower()
					f.Pass(2 * lease)
				}
				f.Equal(must(b.Rollback(ctx, "box", "saved", model.RollbackOptions{Cold: test.cold})).State, test.want)
				if test.want == model.Paused {
					must(b.Resume(ctx, "box"))
				}
				must(b.Start(ctx, "box"))
				f.Equal(len(must(b.Jobs("box").List(ctx))) == 0, test.cold)
				f.Equal(sh(b, "cat file /root/file"), "then\nthen\n")
				must(b.Create(ctx, model.Spec{Name: "copy", From: checkpointsOf(b, model.KindReplaced)[0]}))
				f.Equal(shIn(b.Jobs("copy"), "cat file"), "later\n")
			})
		})
	}
}

func TestARollbackThatIsRefusedOrFailsLosesNothing(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{Name: "other"})
		must(a.Checkpoints().Create(ctx, "other", model.CheckpointSpec{Name: "foreign"}))
		create(a, model.Spec{})
		checkpoint(a, model.CheckpointSpec{Name: "saved"})
		sh(a, "write file later")
		detach(f, a, ticker)
		wantError(f, errorOf(rollBack(a, "none")), errcode.NotFound, "no checkpoint none")
		wantError(f, errorOf(rollBack(a, "foreign")), errcode.Invalid, "another sandbox", "create --from")

		a.Fail(testenv.OpPut, "checkpoints/")
		f.Contains(errorOf(rollBack(a, "saved")).Error(), "keep what it has now")
		a.Heal()
		wantTicking(f, "a")
		f.Equal(sh(a, "cat file"), "later\n")

		// A sandbox may go back to the checkpoint that it came from.
		must(a.Create(ctx, model.Spec{Name: "copy", From: "foreign"}))
		shIn(a.Jobs("copy"), "write file new")
		must(a.Rollback(ctx, "copy", "foreign", model.RollbackOptions{}))
		f.Equal(shIn(a.Jobs("copy"), "ls ."), "")
	})
}

var recovering = model.Lifetime{CheckpointEvery: time.Minute, Recover: true}

func TestOnlyTheLastPeriodicCheckpointsAreKept(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{Lifetime: model.Lifetime{CheckpointEvery: time.Minute}})
		checkpoint(a, model.CheckpointSpec{Name: "mine"})
		// Only running time counts.
		for range 2 {
			f.Equal(len(checkpointsOf(a, model.KindPeriodic)), 0)
			f.Pass(40 * time.Second)
			must(a.Pause(ctx, "box"))
			f.Pass(5 * time.Minute)
			must(a.Resume(ctx, "box"))
		}
		first := checkpointsOf(a, model.KindPeriodic)
		f.Equal(len(first), 1)

		f.Pass(4 * time.Minute)
		last := checkpointsOf(a, model.KindPeriodic)
		f.Equal([]any{len(last), slices.Contains(last, first[0]), wantState(f, a, model.Running).LastCheckpoint}, []any{3, false, last[2]})
		must(a.Delete(ctx, "box", model.DeleteOptions{}))
		f.Equal([]any{checkpointsOf(a, model.KindPeriodic), checkpointsOf(a, model.KindUser), countInternal(a, "vm")}, []any{[]string(nil), []string{"mine"}, 1})
	})
}

func TestATaskOutlivesItsHost(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(a, model.Spec{Workspace: "work", Lifetime: recovering})
		detach(f, a, "open log; loop; tick job; put $ticks; sleep 1")
		f.Pass(90 * time.Second)
		a.LosePower()
		f.Pass(3 * lease)

		box := wantState(f, b, model.Running)
		kept := checkpointsOf(b, model.KindReplaced)
		f.Equal([]any{box.Host, len(kept), must(b.Checkpoints().Get(ctx, kept[0])).Cold}, []any{"b", 1, true})
		wantNotice(f, box.Notices, "its host was lost", kept[0])
		numbers := strings.Fields(b.Workspace("work")["log"])
		f.Equal(len(numbers) > 90, true)
		for i, number := range numbers {
			f.Equal(number, fmt.Sprint(i+1))
		}
		must(b.Create(ctx, model.Spec{Name: "copy", From: kept[0]}))
		f.Contains(shIn(b.Jobs("copy"), "cat log"), "\n85\n")
	})
}

func TestOnlyTheLossOfAHostIsRecoveredFrom(t *testing.T) {
	t.Run("without a checkpoint it boots", func(t *testing.T) {
		fleet.Run(t, func(f *fleet.Fleet) {
			a, b := f.Start("a"), f.Start("b")
			create(a, model.Spec{Lifetime: recovering})
			a.LosePower()
			f.Pass(2*lease + time.Second)
			wantNotice(f, wantState(f, b, model.Running).Notices, "booted again, without its processes")
		})
	})
	t.Run("a removed checkpoint gives way to an older one", func(t *testing.T) {
		fleet.Run(t, func(f *fleet.Fleet) {
			a := f.Start("a")
			create(a, model.Spec{Lifetime: recovering})
			checkpoint(a, model.CheckpointSpec{Name: "older"})
			checkpoint(a, model.CheckpointSpec{Name: "newer"})
			f.Check(a.Checkpoints().Remove(ctx, "newer"))
			a = a.LosePower().Serve()
			f.Pass(lease + time.Second)
			wantNotice(f, wantState(f, a, model.Running).Notices, "goes on from checkpoint older")
		})
	})
	t.Run("a guest that ends by itself stays lost", func(t *testing.T) {
		fleet.Run(t, func(f *fleet.Fleet) {
			a := f.Start("a")
			f.Start("b")
			create(a, model.Spec{Lifetime: recovering})
			checkpoint(a, model.CheckpointSpec{Name: "saved"})
			a.Host.Machine("box").Crash("reboot: Power down")
			f.Pass(4 * lease)
			wantState(f, a, model.Lost)
		})
	})
	t.Run("it must be asked for, with care for buckets", func(t *testing.T) {
		fleet.Run(t, func(f *fleet.Fleet) {
			a, b := f.Start("a"), f.Start("b")
			wantError(f, errorOf(tryCreate(a, model.Spec{Lifetime: model.Lifetime{Recover: true}})), errcode.Invalid, "--checkpoint-every")
			mounts := []model.Mount{{Source: "s3://bucket/data", Path: "/data"}}
			wantError(f, errorOf(tryCreate(a, model.Spec{Lifetime: recovering, Mounts: mounts})), errcode.Invalid, "--share-mounts")
			create(a, model.Spec{Lifetime: model.Lifetime{CheckpointEvery: time.Minute}})
			f.Pass(90 * time.Second)
			a.LosePower()
			f.Pass(4 * lease)
			wantState(f, b, model.Lost)
		})
	})
}
