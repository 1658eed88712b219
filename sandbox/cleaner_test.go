package sandbox_test

import (
	"context"
	"io"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/stash"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fakevm"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

const (
	// grace is short, so that there are few timers to run while periods pass.
	grace = 20 * time.Second

	// aFewPeriods is enough for something to be cleaned away, and its data to be freed.
	aFewPeriods = 5 * grace
	// unusedLife is how long an unused cache stays.
	unusedLife = 24 * grace
)

// startCollecting starts a daemon with the default settings, apart from the grace period.
func startCollecting(f *fleet.Fleet, host string) *fleet.Daemon {
	d := f.NewDaemon(host)
	d.Options.GCGrace = grace
	return d.Serve()
}

func countObjects(f *fleet.Fleet, prefix string) int {
	return len(must(f.Objects.List(ctx, "ns/default/"+prefix)))
}

// countRequests counts those of a daemon from now on that match.
func countRequests(d *fleet.Daemon, op testenv.Op, keyPart string) *atomic.Int64 {
	var count atomic.Int64
	d.Objects.Before(func(_ context.Context, c testenv.Call) error {
		if (op == "" || c.Op == op) && strings.Contains(c.Key, keyPart) {
			count.Add(1)
		}
		return nil
	})
	return &count
}

func remove(d *fleet.Daemon, name string) model.Removal {
	return must(d.Delete(ctx, name, model.DeleteOptions{}))
}

func putsKey(keyPart string) func(testenv.Call) bool {
	return func(c testenv.Call) bool { return c.Op == testenv.OpPut && strings.Contains(c.Key, keyPart) }
}

func TestListingsDoNotGrowWithWhatIsGone(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{})
		checkpoint(a, model.CheckpointSpec{Name: "saved"})
		for i := range testenv.Scale(3, 1000) {
			name := "run-" + strconv.Itoa(i)
			create(a, model.Spec{Name: name, Lifetime: model.Lifetime{TTL: time.Second}})
			must(a.Checkpoints().Create(ctx, name, model.CheckpointSpec{Name: name}))
			f.Check(a.Checkpoints().Remove(ctx, name))
			if i%2 == 0 {
				remove(a, name)
			} else {
				f.Pass(3 * time.Second)
			}
		}
		gone := f.Start("gone")
		create(gone, model.Spec{Name: "noticed"})
		gone.LosePower()
		f.Pass(lease + time.Second)
		wantNotice(f, remove(a, "noticed").Notices, "is given up")

		b := f.NewDaemon("b")
		f.Check(b.Open(ctx))
		requests := countRequests(b, "", "")
		f.Equal([]any{len(must(b.List(ctx))), requests.Swap(0)}, []any{1, int64(2)})
		f.Equal(len(must(b.Checkpoints().List(ctx))), 2) // with the template
		if got := requests.Load(); got > 8 {
			f.Fatalf("listing the checkpoints took %d requests", got)
		}
	})
}

func TestOneDaemonAPeriodCollectsByDefault(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		never := f.NewDaemon("never")
		never.Options.GCEvery, never.Options.GCGrace = -1, -1
		ofNever := countRequests(never.Serve(), "", "gc")
		a, b := f.Start("a"), f.Start("b")
		create(a, model.Spec{Cold: true})
		remove(a, "box")
		packs, ofA, ofB := countObjects(f, "packs/"), countRequests(a, testenv.OpPut, "gc/last"), countRequests(b, testenv.OpPut, "gc/last")
		f.Pass(snapshot.DefaultGrace)
		f.Equal([]any{countObjects(f, "packs/"), ofA.Load() + ofB.Load()}, []any{packs, int64(2)}) // a run notes its start and its end
		f.Pass(15 * time.Minute)
		f.Equal([]any{countObjects(f, "packs/"), ofA.Load() + ofB.Load(), ofNever.Load()}, []any{0, int64(4), int64(0)})
	})
}

func TestAVMThatWaitsForItsDaemonOutlastsTheCollector(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a := startTicking(f, model.Spec{Workspace: "work"})
		must(a.Pause(ctx, "box"))
		must(a.Resume(ctx, "box"))
		// It dies with packs that no head names yet, for which `wsfs gc` would replace it.
		a.Fail(testenv.OpPut, "heads/")
		packs := countObjects(f, "packs/")
		sh(a, "write file unsent; write /file unsent; sync")
		f.Pass(6 * time.Second)
		f.Equal(countObjects(f, "packs/") > packs, true)
		pid := a.Host.Machine("box").PID()
		a = withoutCache(f, a.Die())
		f.Pass(time.Hour) // the lease of its VM workspace

		b := startCollecting(f, "b")
		runs := countRequests(b, testenv.OpPut, "gc/last")
		f.Pass(unusedLife + aFewPeriods)
		f.Equal([]any{runs.Load() > 10, countInternal(b, "template")}, []any{true, 0})

		a.Serve()
		f.Equal(sh(a, "touch; cat file /file"), "unsent\nunsent\n")
		f.Equal([]any{a.Host.Machine("box").PID(), wantState(f, b, model.Running).Notices, workspaceNames(b)}, []any{pid, []string(nil), []string{"work"}})
		wantTicking(f, "a")
	})
}

func TestAMountThatCollectsFirstDoesNotStopTheCleaning(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, mount := startCollecting(f, "a"), f.Start("mount")
		create(a, model.Spec{})
		remove(a, "box")
		f.Check(errorOfGC(snapshot.AutoGC{Every: grace / 2, Grace: grace}.RunIfDue(ctx, mount.FS())))
		runs := countRequests(a, testenv.OpPut, "gc/last")
		for range (unusedLife + aFewPeriods) / (grace / 2) {
			f.Pass(grace / 2)
			f.Check(errorOfGC(snapshot.AutoGC{Every: grace / 2, Grace: grace}.RunIfDue(ctx, mount.FS())))
		}
		f.Equal([]any{runs.Load(), countInternal(a, "template"), countObjects(f, "packs/")}, []any{int64(0), 0, 0})
	})
}

func errorOfGC(_ snapshot.Collected, _ bool, err error) error { return err }

func TestATemplateStaysForAsLongAsItIsUsed(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := startCollecting(f, "a")
		create(a, model.Spec{Name: "other", MemoryMiB: 256})
		create(a, model.Spec{})
		templates := countRequests(a, testenv.OpPut, "heads/_template")
		for range 3 {
			remove(a, "box")
			f.Pass(unusedLife / 2)
			create(a, model.Spec{})
		}
		f.Equal([]any{templates.Load(), countInternal(a, "template")}, []any{int64(1), 1}) // the other has gone

		notes := countRequests(a, testenv.OpPut, "used/")
		create(a, model.Spec{Name: "next"})
		f.Equal(notes.Load(), int64(0))
		f.Pass(unusedLife + aFewPeriods)
		f.Equal([]int{countInternal(a, "template"), countObjects(f, "used/")}, []int{0, 0})
		sh(a, "touch")
	})
}

func TestStepsStayForAsLongAsSomethingCameFromThem(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := startCollecting(f, "a")
		build := func(from string, kind model.CheckpointKind, names ...string) {
			must(a.Create(ctx, model.Spec{Name: "box", Image: fleet.Image, From: from, Cold: true}))
			for _, name := range names {
				checkpoint(a, model.CheckpointSpec{Name: name, Cold: true, Kind: kind})
			}
			remove(a, "box")
		}
		build("", model.KindStep, "1", "2")
		build("2", model.KindStep, "3")
		build("2", model.KindStep, "failed")
		build("3", model.KindUser, "result")
		f.Pass(unusedLife - grace)
		f.Equal(checkpointsOf(a, model.KindStep), []string{"1", "2", "3", "failed"})
		f.Pass(aFewPeriods)
		f.Equal(checkpointsOf(a, model.KindStep), []string{"1", "2", "3"})
		f.Check(a.Checkpoints().Remove(ctx, "result"))
		f.Pass(aFewPeriods)
		f.Equal([]int{len(checkpointsOf(a, model.KindStep)), countObjects(f, "packs/")}, []int{0, 0})
	})
}

func TestPeriodicCheckpointsLeaveNoMoreTombstonesOverTime(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(a, model.Spec{Lifetime: model.Lifetime{CheckpointEvery: time.Second}})
		f.Pass(4500 * time.Millisecond)
		keys := func() []int { return []int{countObjects(f, "checkpoints/"), countObjects(f, "heads/")} }
		before, oldest := keys(), checkpointsOf(a, model.KindPeriodic)[0]
		f.Pass(5 * time.Second)
		must(a.Pause(ctx, "box"))
		must(b.Resume(ctx, "box"))
		b.Host.Refuse(fakevm.Save, fleet.ErrInjected)
		f.Pass(3 * time.Second)
		b.Heal()
		sh(b, "write file last")
		f.Pass(5 * time.Second)
		f.Equal(keys(), before)

		wantError(f, errorOf(b.Checkpoints().Get(ctx, oldest)), errcode.NotFound)
		wantError(f, errorOf(b.Checkpoints().Create(ctx, "box", model.CheckpointSpec{Name: oldest})), errcode.Invalid, "periodic")
		must(a.Create(ctx, model.Spec{Name: "copy", From: checkpointsOf(a, model.KindPeriodic)[0]}))
		f.Equal(shIn(a.Jobs("copy"), "cat file"), "last\n")
	})
}

func TestASlowCopyNeverGetsALaterPeriodicCheckpoint(t *testing.T) {
	for _, how := range []string{"create", "rollback"} {
		fleet.Run(t, func(f *fleet.Fleet) {
			a, b := f.Start("a"), f.Start("b")
			create(a, model.Spec{Lifetime: model.Lifetime{CheckpointEvery: time.Second}})
			f.Pass(1500 * time.Millisecond)
			first := must(a.Checkpoints().Get(ctx, checkpointsOf(a, model.KindPeriodic)[0]))
			copyIt := func() error { return errorOf(b.Create(ctx, model.Spec{Name: "copy", From: first.Name, Cold: true})) }
			if how == "rollback" {
				f.Check(copyIt())
				copyIt = func() error { return errorOf(b.Rollback(ctx, "copy", first.Name, model.RollbackOptions{Cold: true})) }
			}
			var stalled atomic.Bool
			b.Objects.Before(func(_ context.Context, c testenv.Call) error {
				if strings.HasSuffix(c.Key, "_private."+first.ID) && !stalled.Swap(true) {
					time.Sleep(4 * time.Second) // by then, the fifth has that workspace
				}
				return nil
			})
			wantError(f, copyIt(), errcode.NotFound, "was removed while it was copied")
		})
	}
}

func TestWhatADeadDaemonHasBegunIsCleanedAway(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		b := startCollecting(f, "b")
		create(b, model.Spec{Workspace: "work", Cold: true, Lifetime: model.Lifetime{ExpirePaused: 24 * time.Hour}})
		must(b.Pause(ctx, "box"))
		for _, cutShort := range []struct {
			at   string
			call func(*fleet.Daemon) error
		}{
			{"heads/_private", func(d *fleet.Daemon) error { return errorOf(d.Fork(ctx, "box", model.Spec{Name: "copy"})) }},
			{"heads/_private", func(d *fleet.Daemon) error {
				return errorOf(d.Checkpoints().Create(ctx, "box", model.CheckpointSpec{Name: "saved"}))
			}},
			{"images/", func(d *fleet.Daemon) error {
				return errorOf(d.Images().Load(ctx, f.ImageArchive("local/app:1", v1.Config{}), ""))
			}},
			{vmHeadKey, func(d *fleet.Daemon) error { return errorOf(d.Delete(ctx, "box", model.DeleteOptions{})) }},
		} {
			d := f.Start("dead")
			dieAt(f, d, putsKey(cutShort.at), func() error { return cutShort.call(d) })
		}
		d := f.Start("dead")
		create(d, model.Spec{Name: "build-aaaaaaaaaaaa", Cold: true, Labels: map[string]string{"snapd.build": "app"}})
		d.LosePower()
		f.Equal([]int{len(must(b.List(ctx))), countInternal(b, "vm"), countInternal(b, "image"), countObjects(f, "due/")}, []int{3, 4, 1, 1})

		f.Pass(lease + aFewPeriods)
		f.Equal([]int{len(must(b.List(ctx))), len(must(b.Checkpoints().List(ctx))), countObjects(f, "due/"), len(snapshotsOf(b, "work"))}, []int{0, 0, 0, 0})
		f.Equal([]int{countInternal(b, "vm"), countInternal(b, "private"), countInternal(b, "image")}, []int{0, 0, 0})
		f.Equal(workspaceNames(b), []string{"work"})
		wantError(f, errorOf(b.Get(ctx, "copy")), errcode.NotFound, "a copy that was cut short")
		wantError(f, errorOf(b.Get(ctx, "build-aaaaaaaaaaaa")), errcode.NotFound, "its build was cut short", "is given up")
	})
}

func TestFinishingARemovalTakesNoSilentWritersLease(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, c := f.Start("a"), f.Start("c")
		create(a, model.Spec{Name: "old", Workspace: "work"})
		must(a.Pause(ctx, "old"))
		dieAt(f, a, writesAVMHead, func() error { return errorOf(a.Delete(ctx, "old", model.DeleteOptions{})) })
		create(c, model.Spec{Workspace: "work"})
		c = c.Die()

		b := startCollecting(f, "b")
		f.Pass(lease + aFewPeriods)
		f.Equal(must(b.Get(ctx, "old")).State, model.Removing)
		sh(c.Serve(), "write file 1")
		remove(c, "box")
		f.Pass(aFewPeriods)
		f.Equal([]int{len(must(b.List(ctx))), len(snapshotsOf(b, "work"))}, []int{0, 0})
	})
}

func TestWhatHasNoOwnerGoesUnlessItHasAUsersFiles(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := startCollecting(f, "a")
		written := create(a, model.Spec{Lifetime: model.Lifetime{CheckpointEvery: time.Second}}).ID
		sh(a, "write file kept")
		f.Pass(1500 * time.Millisecond)
		must(a.Pause(ctx, "box"))
		create(a, model.Spec{Name: "named", Workspace: "work"})
		must(a.Pause(ctx, "named"))
		for _, name := range []string{"_private.0123456789abcdef", "_vm.0123456789abcdef", "_vm.0123456789abcdef-recovered-01234567"} {
			f.Check(a.Store.Fork(ctx, volume.Spec{Workspace: "_private." + written}, name))
		}
		f.Check(f.Objects.Delete(ctx, a.Store.Key("sandboxes/named")))
		// A record that cannot be read may own anything.
		must(f.Objects.Put(ctx, a.Store.Key(recordKey), []byte("{}"), objstore.Condition{}))
		counts := func() []int {
			return []int{countInternal(a, "vm"), countInternal(a, "private"), len(checkpointsOf(a, model.KindPeriodic)), len(snapshotsOf(a, "work"))}
		}
		f.Pass(aFewPeriods)
		f.Equal(counts(), []int{5, 3, 1, 1})

		f.Check(f.Objects.Delete(ctx, a.Store.Key(recordKey)))
		f.Pass(aFewPeriods)
		f.Equal([]any{counts(), workspaceNames(a)}, []any{[]int{0, 0, 0, 0}, []string{"private." + written, "work"}})
		f.Equal(a.Workspace("private."+written), files{"file": "kept\n"})
	})
}

func TestAHostIsWaitedForAsLongAsTheSandboxStays(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(a, model.Spec{})
		sh(a, "write /file stored")
		must(a.Pause(ctx, "box"))
		must(a.Resume(ctx, "box"))
		sh(a, "write /file left; sync")
		back := a.LosePower()
		f.Pass(lease + time.Second)
		_ = a.ShutDown(ctx) // or its timers would run for all those days
		box := must(b.Start(ctx, "box"))
		f.Check(b.ShutDown(ctx))
		f.Pass(1000 * 24 * time.Hour)
		b = startCollecting(f, "b")
		f.Pass(aFewPeriods)
		f.Equal(vmSnapshots(b, box.ID), 3)

		back.Serve()
		f.Pass(aFewPeriods)
		all := must(b.List(ctx))
		f.Equal([]int{len(all), vmSnapshots(b, box.ID)}, []int{2, 1})
		must(b.Start(ctx, all[1].Name))
		f.Equal(shIn(b.Jobs(all[1].Name), "cat /file"), "left\n")
	})
}

// Its maker may only be late, or the cleaner's clock ahead.
func TestACheckpointWhoseLeaseHasRunOutHasTheGracePeriod(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.NewDaemon("b")
		create(a, model.Spec{Cold: true})
		must(a.Pause(ctx, "box"))
		dieAt(f, a, putsKey("heads/_private"), func() error {
			return errorOf(a.Checkpoints().Create(ctx, "box", model.CheckpointSpec{Name: "saved"}))
		})
		b.Options.GCEvery, b.Options.GCGrace = grace, lease+aFewPeriods
		b.Serve()
		f.Pass(lease + 3*grace)
		f.Equal(len(must(b.Checkpoints().List(ctx))), 1)
		f.Pass(aFewPeriods)
		f.Equal(len(must(b.Checkpoints().List(ctx))), 0)
	})
}

func TestUploadsForBuildsExpire(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		d := f.Start("a")
		f.Check(stash.Put(ctx, d.Store, "name", strings.NewReader("data"), func(io.Reader) error { return nil }))
		f.Pass(stash.Life - time.Minute)
		f.Equal(string(must(io.ReadAll(must(stash.Open(ctx, d.Store, "name"))))), "data")
		f.Pass(3 * snapshot.DefaultGCEvery)
		f.Equal(countObjects(f, "stash/"), 0)
	})
}
