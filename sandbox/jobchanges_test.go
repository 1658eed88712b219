package sandbox_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

// tryJobDiff returns a job's changes to files, as in "added a, removed b", each with the jobs that it overlapped.
func tryJobDiff(d *fleet.Daemon, name, job string) (string, error) {
	var changes []string
	err := d.History(name).DiffJob(ctx, job, snapshot.DiffOptions{}, func(c sandbox.JobChange) error {
		if c.Type != "directory" {
			changes = append(changes, strings.Join(append([]string{c.Kind, c.Path}, c.OverlappedWith...), " "))
		}
		return nil
	})
	return strings.Join(changes, ", "), err
}

func jobDiff(d *fleet.Daemon, job string) string { return must(tryJobDiff(d, "box", job)) }

func runJob(d *fleet.Daemon, script string) model.Job {
	return must(execute(d.Jobs("box"), model.Command{Script: script})).Job
}

func countJobSnapshots(d *fleet.Daemon, workspace string) (count int) {
	for _, s := range must(d.Store.Snapshots(ctx, must(d.Store.LiveHead(ctx, workspace)).Snapshots)) {
		if s.Kind == volume.KindJob {
			count++
		}
	}
	return count
}

func TestATrackedJobHasADiffAndCanBeUndone(t *testing.T) {
	inBothModes(t, func(f *fleet.Fleet, mode model.WorkspaceMode) {
		a, b := f.Start("a"), f.Start("b")
		create(a, model.Spec{Workspace: "work", WorkspaceMode: mode, TrackJobs: true})
		first := runJob(a, "write one 1")
		must(a.Files("box", "").Write(ctx, "copied", strings.NewReader("x"), model.WriteFileOptions{}))
		idle, second := runJob(a, "cat one"), runJob(a, "rm one; write two 2")
		f.Equal([]bool{first.Changed, idle.Changed, second.Changed, second.Overlapped}, []bool{true, false, true, false})
		f.Equal([]string{jobDiff(a, first.ID), jobDiff(a, idle.ID), jobDiff(a, second.ID)}, []string{"added one", "", "removed one, added two"})
		wantError(f, errorOf(tryJobDiff(b, "box", first.ID)), errcode.Busy)
		wantError(f, errorOf(tryJobDiff(a, "box", "missing")), errcode.NotFound, "no job")
		f.Equal([]int{len(snapshotsOf(a, "work")), len(must(a.History("box").Log(ctx)))}, []int{0, 1})

		kept := must(restore(a, "box", sandbox.BeforeJob+idle.ID))
		f.Equal(sh(a, "ls"), "copied\none\n")
		must(restore(a, "box", kept))
		f.Equal(sh(a, "ls"), "copied\ntwo\n")
		f.Equal(must(restore(a, "box", sandbox.BeforeJob+second.ID, "/workspace/one")) != "", true)
		f.Equal(sh(a, "ls"), "copied\none\ntwo\n")

		must(a.Pause(ctx, "box"))
		f.Equal(jobDiff(b, first.ID), "added one")
		must(restore(b, "box", sandbox.BeforeJob+first.ID))
		wantState(f, b, model.Paused)
		f.Equal(b.Workspace("work"), files{})

		must(b.Fork(ctx, "box", model.Spec{Name: "copy"}))
		wantError(f, errorOf(tryJobDiff(b, "copy", first.ID)), errcode.NotFound, "is a copy of")
		checkpoint(b, model.CheckpointSpec{Name: "saved", Cold: true})
		must(b.Create(ctx, model.Spec{Name: "child", From: "saved"}))
		must(b.Resume(ctx, "copy"))
		for _, name := range []string{"copy", "child"} {
			job := must(execute(b.Jobs(name), model.Command{Script: "write own 1"}))
			f.Equal(must(tryJobDiff(b, name, job.ID)), "added own")
		}
		must(b.Delete(ctx, "box", model.DeleteOptions{}))
		f.Equal(countJobSnapshots(b, "work"), 0)
	})
}

func TestAJobIsTrackedHoweverItEnds(t *testing.T) {
	inBothModes(t, func(f *fleet.Fleet, mode model.WorkspaceMode) {
		a := f.Start("a")
		create(a, model.Spec{WorkspaceMode: mode, TrackJobs: true})
		start := func() { must(a.Start(ctx, "box")) }
		for _, way := range []struct {
			name string
			end  func(id string)
		}{
			{"alone", func(string) {}},
			{"signal", func(id string) { f.Check(a.Jobs("box").Signal(ctx, id, int(syscall.SIGKILL))) }},
			{"pause", func(string) { must(a.Pause(ctx, "box")); must(a.Resume(ctx, "box")) }},
			{"restart", func(string) { a = a.Die().Serve() }},
			{"unseen", func(string) { a = a.Die(); f.Pass(6 * time.Second); a.Serve() }},
			{"stop", func(string) { must(a.Stop(ctx, "box")); start() }},
			{"kill", func(string) { must(a.Kill(ctx, "box")); start() }},
			{"cold", func(string) { must(a.Pause(ctx, "box")); must(a.ResumeCold(ctx, "box")) }},
			{"lost", func(string) { a = a.LosePower().Serve(); f.Pass(2 * lease); start() }},
		} {
			job := detach(f, a, "write "+way.name+" 1; sync "+way.name+"; sleep 5")
			way.end(job.ID)
			f.Pass(6 * time.Second)
			must(a.Files("box", "").Write(ctx, "after-"+way.name, strings.NewReader("x"), model.WriteFileOptions{}))
			f.Equal(jobDiff(a, job.ID), "added "+way.name)
		}

		// Its diff ends with the pause, although the workspace is restored before the next start.
		job := detach(f, a, "write last 1; cat")
		f.Equal(jobDiff(a, job.ID), "added last")
		must(a.Pause(ctx, "box"))
		must(a.Stop(ctx, "box"))
		must(restore(a, "box", sandbox.BeforeJob+job.ID))
		start()
		f.Equal(jobDiff(a, job.ID), "added last")
	})
}

func TestJobsThatOverlapAreMarked(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{TrackJobs: true})
		long := detach(f, a, "write long 1; sleep 5")
		short := runJob(a, "write short 1")
		f.Pass(6 * time.Second)
		runJob(a, "write alone 1")
		jobs := must(a.Jobs("box").List(ctx))
		f.Equal([]bool{jobs[0].Overlapped, jobs[1].Overlapped, jobs[2].Overlapped}, []bool{true, true, false})
		f.Equal(jobDiff(a, long.ID), "added long "+short.ID+", added short "+short.ID)
		f.Equal(jobDiff(a, short.ID), "added short "+long.ID)
	})
}

func TestAFailureToRecordAJobIsTold(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{TrackJobs: true})
		late := detach(f, a, "write late 1; sleep 1")
		a.Host.Refuse(string(proto.OpFlush), fleet.ErrInjected)
		f.Pass(2 * time.Second)
		job := runJob(a, "write file 1")
		a.Heal()
		f.Contains(job.NotRecorded, "injected")
		for _, id := range []string{job.ID, late.ID} {
			wantError(f, errorOf(tryJobDiff(a, "box", id)), errcode.NotFound, "were not recorded", "injected")
		}
		wantError(f, errorOf(restore(a, "box", sandbox.BeforeJob+job.ID)), errcode.NotFound, "were not recorded")
		must(restore(a, "box", sandbox.BeforeJob+late.ID))
		wantNotice(f, must(a.Pause(ctx, "box")).Notices, "were not recorded", "injected")

		create(a, model.Spec{Name: "plain"})
		wantError(f, errorOf(tryJobDiff(a, "plain", job.ID)), errcode.Invalid, "--track-jobs")
		wantError(f, errorOf(tryCreate(a, model.Spec{Name: "bucket", Workspace: "s3://bucket/data", TrackJobs: true})), errcode.Invalid, "--track-jobs")
	})
}

func TestTheSnapshotsOfJobsAreBoundedAndGoWithTheirSandbox(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a")
		a.Options.GCGrace = time.Second
		create(a.Serve(), model.Spec{Workspace: "work", TrackJobs: true})
		first := runJob(a, "write file first")
		for i := range proto.MaxJobs + 5 {
			runJob(a, fmt.Sprint("write file ", i))
		}
		f.Equal(countJobSnapshots(a, "work"), proto.MaxJobs+1)
		wantError(f, errorOf(tryJobDiff(a, "box", first.ID)), errcode.NotFound)

		// Another sandbox has the workspace, so the cleaner must remove them later.
		must(a.Stop(ctx, "box"))
		create(a, model.Spec{Name: "next", Workspace: "work"})
		must(a.Delete(ctx, "box", model.DeleteOptions{}))
		must(a.Stop(ctx, "next"))
		f.Pass(5 * time.Second)
		f.Equal(countJobSnapshots(a, "work"), 0)
	})
}

func TestTheRequestsOfAJob(t *testing.T) {
	inBothModes(t, func(f *fleet.Fleet, mode model.WorkspaceMode) {
		a := f.Start("a")
		var requests atomic.Int64
		a.Objects.Before(func(context.Context, testenv.Call) error {
			requests.Add(1)
			return nil
		})
		cost := func(name, script string) int64 {
			before := requests.Load()
			shIn(a.Jobs(name), script)
			f.Pass(0)
			return requests.Load() - before
		}
		create(a, model.Spec{Name: "plain", WorkspaceMode: mode})
		create(a, model.Spec{WorkspaceMode: mode, TrackJobs: true})
		sh(a, ":")
		forChange := map[model.WorkspaceMode]int64{model.FUSE: 2, model.Bridge: 5}[mode]
		f.Equal([]int64{cost("plain", "write file 1; echo x"), cost("box", "echo x"), cost("box", "write file 1"), cost("box", "cat file")},
			[]int64{0, 0, forChange, 0})
	})
}
