package sandbox_test

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fakevm"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

// writes reports whether a call stores the record of box in a state.
func writes(c testenv.Call, state model.State) bool {
	return c.Op == testenv.OpPut && strings.HasSuffix(c.Key, recordKey) && strings.Contains(string(c.Data), `"state":"`+string(state)+`"`)
}

func TestAJobWithThreeMountsLivesThroughManyHosts(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		d := f.Start("first")
		create(d, model.Spec{Workspace: "work", Mounts: []model.Mount{
			{Source: "s3://bucket/a", Path: "/workspace/a"}, {Source: "s3://bucket/b", Path: "/b"},
		}})
		job := detach(f, d, "open /file; open file; open a/file; open /b/file; loop; read line; put $line")
		detach(f, d, ticker)
		written := ""
		for i := range testenv.Scale(5, 20) {
			line := strconv.Itoa(i) + "\n"
			written += line
			f.Check(d.Jobs("box").WriteStdin(ctx, job.ID, strings.NewReader(line), false))
			f.Pass(0)
			f.Equal(must(d.Pause(ctx, "box")).Host, "")
			wantNothingHere(f, d)
			wantNoTicks(f)
			f.Check(d.ShutDown(ctx))

			f.WholeFiles = i%4 == 1 || i%4 == 2 // each way resumes what either has paused
			d = f.Start("host" + strconv.Itoa(i))
			f.Check(d.CheckResume(ctx, "box"))
			must(d.Resume(ctx, "box"))
			wantTicking(f, d.Host.Name)
		}
		f.Equal(len(f.Bucket.Objects("")), 0) // the files are still open
		f.Check(d.Jobs("box").WriteStdin(ctx, job.ID, strings.NewReader(""), true))
		must(d.Jobs("box").Wait(ctx, job.ID, time.Minute))
		f.Equal(sh(d, "cat /file file"), written+written)
		f.Equal(f.Bucket.Objects(""), files{"a/file": written, "b/file": written})
		f.Equal(len(snapshotsOf(d, "work")), 0)
	})
}

func TestAPauseThatCannotBeStoredIsUndone(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{Workspace: "work"})
		detach(f, a, ticker)
		for _, breakIt := range []func(){
			func() { a.Fail(testenv.OpPut, vmHeadKey) },
			func() { a.Host.Refuse(fakevm.Save, fleet.ErrInjected) },
			func() { a.Host.Refuse(string(proto.OpFreeze), fleet.ErrInjected) },
		} {
			breakIt()
			f.Contains(errorOf(a.Pause(ctx, "box")).Error(), "was not paused, and runs on", "injected")
			a.Heal()
			wantState(f, a, model.Running)
			wantTicking(f, "a")
			f.Equal(len(snapshotsOf(a, "work")), 0)
		}
	})
}

func TestPagesThatAGuestLostBecomeANotice(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{})
		a.Host.Refuse(string(proto.OpFlush), proto.Errorf(proto.CodePagesLost, "pages were not stored"))
		f.Contains(errorOf(a.Pause(ctx, "box")).Error(), "runs on", "pages were not stored")
		a.Heal()
		f.Equal(must(a.Pause(ctx, "box")).Notices, []string{"pages were not stored"})
	})
}

func TestAPauseWhoseRecordLosesItsReplySucceeds(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(a, model.Spec{})
		var waiting result
		exec := async(func() error {
			return a.Jobs("box").Exec(ctx, model.Command{Script: "sleep 10; echo done"}, waiting.add)
		})
		f.Pass(time.Second)
		var lost atomic.Bool
		a.Objects.After(func(_ context.Context, c testenv.Call) error {
			if writes(c, model.Paused) && !lost.Swap(true) {
				return objstore.ErrUnavailable
			}
			return nil
		})
		f.Equal(must(a.Pause(ctx, "box")).State, model.Paused)
		f.Equal(lost.Load(), true)
		wantError(f, exec(), errcode.WrongState, "is paused")
		wantNothingHere(f, a)

		must(b.Resume(ctx, "box"))
		var rest result
		f.Check(b.Jobs("box").Attach(ctx, waiting.ID, [2]int64{}, rest.add))
		f.Equal(rest.stdout, "done\n")
	})
}

func TestAFailedResumeStaysPausedAndCanBeRepeated(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(a, model.Spec{Workspace: "work"})
		detach(f, a, ticker)
		must(a.Pause(ctx, "box"))
		for _, breakIt := range []func(){
			func() { b.Fail(testenv.OpGet, vmHeadKey) },
			func() { b.Host.Refuse(fakevm.Restore, fleet.ErrInjected) },
			func() { b.Host.Refuse(string(proto.OpRefresh), fleet.ErrInjected) },
		} {
			breakIt()
			f.Contains(errorOf(b.Resume(ctx, "box")).Error(), "stays paused", "injected")
			b.Heal()
			f.Equal(wantState(f, a, model.Paused).Host, "")
			wantNothingHere(f, b)
		}
		must(b.Resume(ctx, "box"))
		wantTicking(f, "b")
	})
}

func TestOfRacingResumesOneWins(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		daemons := []*fleet.Daemon{f.Start("a"), f.Start("b"), f.Start("c")}
		winner := daemons[0]
		create(winner, model.Spec{})
		detach(f, winner, ticker)
		for range 3 {
			must(winner.Pause(ctx, "box"))
			var waits []func() error
			for _, d := range daemons {
				// All have read the record before any writes it.
				d.Objects.Before(func(_ context.Context, c testenv.Call) error {
					if writes(c, model.Resuming) {
						time.Sleep(time.Millisecond)
					}
					return nil
				})
				waits = append(waits, async(func() error { return errorOf(d.Resume(ctx, "box")) }))
			}
			var losers []string
			for i, wait := range waits {
				err := wait()
				if held, ok := errors.AsType[*model.HeldElsewhereError](err); ok {
					losers = append(losers, held.Host)
					f.Equal(len(daemons[i].Host.Machines()), 0)
				} else {
					f.Check(err)
					winner = daemons[i]
				}
			}
			f.Equal(losers, []string{winner.Host.Name, winner.Host.Name})
			wantTicking(f, winner.Host.Name)
		}
	})
}

func TestAnotherCPUCanResumeOnlyCold(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.NewDaemon("b")
		b.Host.CPU = "other"
		b.Serve()
		create(a, model.Spec{Workspace: "work"})
		detach(f, a, "write /file 1; write file 2; "+ticker)
		must(a.Pause(ctx, "box"))
		wantError(f, b.CheckResume(ctx, "box"), errcode.Incompatible, "cannot be resumed here", "snapd resume --cold box")
		wantError(f, errorOf(b.Resume(ctx, "box")), errcode.Incompatible, "stays paused", "snapd resume --cold box")

		b.Host.Refuse(fakevm.Boot, fleet.ErrInjected)
		f.Contains(errorOf(b.ResumeCold(ctx, "box")).Error(), "injected")
		f.Check(a.CheckResume(ctx, "box"))
		b.Heal()
		f.Equal(must(b.ResumeCold(ctx, "box")).Platform.CPU, "other")
		wantNoTicks(f)
		f.Equal(sh(b, "cat /file file"), "1\n2\n")
		f.Equal(len(snapshotsOf(b, "work")), 0)
	})
}

func TestAPausedSandboxsWorkspaceIsFreeButItsOwn(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{Workspace: "work"})
		sh(a, "write old 1")
		must(a.Pause(ctx, "box"))

		create(a, model.Spec{Name: "rival", Workspace: "work"})
		shIn(a.Jobs("rival"), "rm old; write new 2")
		wantError(f, a.CheckResume(ctx, "box"), errcode.Busy, "sandbox rival")
		wantError(f, errorOf(a.Resume(ctx, "box")), errcode.Busy, "stays paused", "sandbox rival")
		must(a.Delete(ctx, "rival", model.DeleteOptions{}))
		must(a.Resume(ctx, "box"))
		f.Equal(sh(a, "ls"), "new\n")

		must(a.Pause(ctx, "box"))
		wantError(f, snapshot.Remove(ctx, a.FS(), "work"), errcode.InUse)
		must(a.Stop(ctx, "box"))
		f.Check(snapshot.Remove(ctx, a.FS(), "work"))
	})
}

func TestADamagedVMSaysHowToGoOn(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(a, model.Spec{Workspace: "s3://bucket/data"})
		must(a.Pause(ctx, "box"))
		for _, pack := range must(f.Objects.List(ctx, a.Store.Key("packs/"))) {
			must(f.Objects.Put(ctx, pack.Key, make([]byte, pack.Size), objstore.Condition{}))
		}
		wantError(f, errorOf(b.Resume(ctx, "box")), errcode.Incompatible, "stays paused", "--cold")
		f.Contains(errorOf(b.Delete(ctx, "box", model.DeleteOptions{})).Error(), "stays paused", "cannot be fetched")
		wantNotice(f, must(b.Delete(ctx, "box", model.DeleteOptions{Force: true})).Notices, "if any, are lost")
	})
}

func TestAShutdownPauses(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(a, model.Spec{})
		detach(f, a, ticker)
		f.Check(a.ShutDown(ctx))
		wantError(f, a.Ready(), errcode.Unavailable, "shutting down")
		wantNothingHere(f, a)
		f.Pass(2 * lease)
		f.Equal(wantState(f, b, model.Paused).Moving, false)
		must(b.Resume(ctx, "box"))
		wantTicking(f, "b")
	})
}

func TestAForkHasTheMemoryAndGoesItsOwnWay(t *testing.T) {
	for _, state := range []model.State{model.Running, model.Paused} {
		t.Run(string(state), func(t *testing.T) {
			fleet.RunBothWays(t, func(f *fleet.Fleet) {
				a := f.Start("a")
				create(a, model.Spec{Workspace: "work"})
				job := detach(f, a, "set secret 42; open file; put before; read who; put $who $secret")
				must(snapshot.Create(ctx, a.FS(), "work", "mine", nil))
				if state == model.Paused {
					must(a.Pause(ctx, "box"))
				}
				f.Equal(must(a.Fork(ctx, "box", model.Spec{Name: "copy", Workspace: "branch"})).State, state)
				wantState(f, a, state)
				for _, name := range []string{"box", "copy"} {
					must(a.Resume(ctx, name))
					f.Check(a.Jobs(name).WriteStdin(ctx, job.ID, strings.NewReader(name), true))
					f.Equal(must(a.Jobs(name).Wait(ctx, job.ID, time.Minute)).Done, true)
					f.Equal(shIn(a.Jobs(name), "hostname"), name+"\n")
					must(a.Delete(ctx, name, model.DeleteOptions{}))
				}
				f.Equal(a.Workspace("work"), files{"file": "before\nbox 42\n"})
				f.Equal(a.Workspace("branch"), files{"file": "before\ncopy 42\n"})
				f.Equal([]int{len(snapshotsOf(a, "work")), len(snapshotsOf(a, "branch"))}, []int{1, 0})
			})
		})
	}
}

func TestAForkThatIsRefusedOrFailsLeavesTheSourceAlone(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{Workspace: "work", Mounts: []model.Mount{{Source: "s3://bucket/data", Path: "/data"}}})
		create(a, model.Spec{Name: "reader", Workspace: "s3://bucket/data", ReadOnly: true})
		detach(f, a, ticker)
		fork := func(name, workspace string) error {
			return errorOf(a.Fork(ctx, "box", model.Spec{Name: name, Workspace: workspace, ShareMounts: true}))
		}
		wantError(f, errorOf(a.Fork(ctx, "box", model.Spec{Name: "copy"})), errcode.Invalid, "--share-mounts")
		wantError(f, errorOf(a.Fork(ctx, "reader", model.Spec{Name: "copy", Workspace: "w"})), errcode.Invalid, "kind of workspace", "--cold")
		wantError(f, fork("a/b", ""), errcode.Invalid)
		wantError(f, fork("box", ""), errcode.Exists)
		wantError(f, fork("reader", ""), errcode.Exists)
		wantError(f, fork("copy", "work"), errcode.Exists, "was not forked, and runs on")
		wantError(f, errorOf(a.Get(ctx, "copy")), errcode.NotFound)

		a.Host.Refuse(fakevm.Restore, fleet.ErrInjected)
		f.Contains(fork("copy", "").Error(), "the copy is made, but", "stays paused")
		f.Equal(must(a.Get(ctx, "copy")).State, model.Paused)
		wantTicking(f, "a")
	})
}
