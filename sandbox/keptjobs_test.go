package sandbox_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv/fleet"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox"
	"wsfs/sandbox/internal/joblist"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

// logOf returns a sandbox's log, with each gap in brackets.
func logOf(jobs sandbox.Jobs, opts model.LogOptions) (text string) {
	err := jobs.Logs(ctx, opts, func(e model.Event) error {
		if e.Dropped > 0 {
			text += fmt.Sprintf("[%d bytes]", e.Dropped)
		} else if e.DroppedJobs > 0 {
			text += fmt.Sprintf("[%d jobs]", e.DroppedJobs)
		}
		text += string(e.Data)
		return nil
	})
	return must(text, err)
}

// statesOf returns how each job has ended.
func statesOf(jobs sandbox.Jobs) string {
	var states []string
	for _, job := range must(jobs.List(ctx)) {
		switch {
		case job.Interrupted:
			states = append(states, "interrupted")
		case job.Done:
			states = append(states, fmt.Sprint(job.ExitCode))
		default:
			states = append(states, "running")
		}
	}
	return strings.Join(states, " ")
}

func TestJobsOutliveAPauseAndAStop(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(a, model.Spec{Lifetime: model.Lifetime{IdlePause: time.Hour}})
		first := must(execute(a.Jobs("box"), model.Command{Script: "echo one; warn two; exit 3"}))
		detach(f, a, "echo three")
		waiting := detach(f, a, "echo four; read line; echo $line; cat")
		must(a.Pause(ctx, "box"))

		jobs := b.Jobs("box")
		f.Equal(statesOf(jobs), "3 0 running")
		f.Equal(logOf(jobs, model.LogOptions{}), "one\ntwo\nthree\nfour\n")
		f.Equal(logOf(jobs, model.LogOptions{Job: first.ID, Tail: new(1), Follow: true}), "two\n")
		f.Equal(must(jobs.Wait(ctx, first.ID, time.Hour)), first.Job)
		f.Equal(must(jobs.Wait(ctx, waiting.ID, 0)).Done, false)
		var again result
		f.Check(jobs.Attach(ctx, first.ID, [2]int64{}, again.add))
		f.Equal(again, first)
		wantError(f, errorOf(jobs.Wait(ctx, "missing", time.Hour)), errcode.NotFound, "no job")
		wantState(f, b, model.Paused)

		f.Check(jobs.WriteStdin(ctx, waiting.ID, strings.NewReader("five\n"), false)) // this wakes it
		f.Pass(0)
		must(b.Stop(ctx, "box"))
		jobs = a.Jobs("box")
		f.Equal(statesOf(jobs), "3 0 143")
		f.Equal(logOf(jobs, model.LogOptions{Tail: new(2), Follow: true}), "four\nfive\n")

		must(a.Start(ctx, "box"))
		detach(f, a, "echo six; cat")
		f.Equal(logOf(jobs, model.LogOptions{}), "one\ntwo\nthree\nfour\nfive\nsix\n")
		f.Equal(string(must(jobs.ReadOutput(ctx, first.ID, [2]int64{1}, 0)).Stdout), "ne\n")
		f.Check(jobs.Signal(ctx, first.ID, int(syscall.SIGKILL)))
		must(a.Pause(ctx, "box"))
		must(b.Stop(ctx, "box"))
		f.Equal(statesOf(jobs), "3 0 143 interrupted")
		f.Equal(logOf(jobs, model.LogOptions{Tail: new(1)}), "six\n")
	})
}

func TestEachEndIsAuditedOnce(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a").WithAudit().Serve()
		create(a, model.Spec{})
		var want []string
		start := func(script, end string) {
			want = append(want, detach(f, a, script).ID+" "+end)
		}
		check := func() {
			f.Helper()
			var got []string
			for _, e := range a.Audited("job-end") {
				got = append(got, fmt.Sprint(e.Job, " ", *e.ExitCode, " ", e.Outcome))
			}
			f.Equal(got, want)
		}
		want = append(want, must(execute(a.Jobs("box"), model.Command{Script: "exit 1"})).ID+" 1 ok")
		start("sleep 1000; exit 2", "2 ok")
		f.Pass(1001 * time.Second)
		check()

		start("sleep 5; exit 3", "3 ok")
		must(a.Pause(ctx, "box"))
		must(a.Resume(ctx, "box"))
		f.Pass(6 * time.Second)
		check()

		start("echo unseen; sleep 1; exit 4", "4 ok")
		start("sleep 10; exit 5", "5 ok")
		a = a.Die()
		f.Pass(2 * time.Second)
		a.Serve()
		f.Pass(10 * time.Second)
		check()

		start("cat", "137 failed")
		must(a.Kill(ctx, "box"))
		must(a.Start(ctx, "box"))
		start("cat", "137 failed")
		must(a.Pause(ctx, "box"))
		must(a.Stop(ctx, "box"))
		check()
		must(a.Start(ctx, "box"))
		start("cat", "137 failed")
		a = a.LosePower().Serve()
		f.Pass(2 * lease)
		must(a.Start(ctx, "box"))
		check()
		f.Equal(statesOf(a.Jobs("box")), "1 2 3 4 5 interrupted interrupted interrupted")
		f.Equal(logOf(a.Jobs("box"), model.LogOptions{}), "unseen\n")

		start("cat", "137 failed")
		must(a.Pause(ctx, "box"))
		remove(a, "box")
		check()
	})
}

func TestARestoreDuringAPauseIsAuditedAtItsEnd(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a").WithAudit().Serve()
		create(a, model.Spec{Workspace: "work"})
		must(snapshot.Create(ctx, a.FS(), "work", "first", nil))
		var want []string
		for _, end := range []func(){
			func() { must(a.Resume(ctx, "box")) },
			func() { must(a.ResumeCold(ctx, "box")) },
			func() { must(a.Stop(ctx, "box")); must(a.Start(ctx, "box")) },
			func() { remove(a, "box") },
		} {
			must(snapshot.Restore(ctx, a.FS(), "work@first")) // not during the pause
			must(a.Pause(ctx, "box"))
			want = append(want, "work "+must(snapshot.Restore(ctx, a.FS(), "work@first")))
			end()
			var got []string
			for _, e := range a.Audited("changed-while-paused") {
				got = append(got, e.Workspace+" "+e.Target)
			}
			f.Equal(got, want)
		}
	})
}

func TestASecretReachesNoDenial(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a").WithAudit()
		file := f.File("Hunter2")
		a.Options.Policy = f.Policy("secrets: {TOKEN: {file: " + file + "}}\nnamespaces: {default: {secrets: [TOKEN]}}").Namespace("default")
		hydrate(f, a.Serve(), "work", files{"kept/file": ""})
		create(a, model.Spec{Workspace: "work", Secrets: []string{"TOKEN"}, ReadOnlyPaths: []string{"kept"}})
		for _, script := range []string{"connect Hunter2.test 80", "write kept/Hunter2 1"} {
			must(execute(a.Jobs("box"), model.Command{Script: script}))
		}
		must(0, os.WriteFile(file, []byte("rotated"), 0o600))
		must(execute(a.Jobs("box"), model.Command{Script: "write kept/old-Hunter2 1"}))
		f.Pass(eventDelay)
		stored, _, err := f.Objects.Get(ctx, a.Store.Key("events/head"), objstore.Range{})
		all := strings.ToLower(fmt.Sprint(string(stored), a.Audited("")))
		f.Contains(all, "***.test", "kept/***", "kept/old-***")
		f.Equal([]any{err, strings.Contains(all, "hunter2")}, []any{nil, false})
	})
}

func TestKeptJobsAreBounded(t *testing.T) {
	withBox(t, func(f *fleet.Fleet, a *fleet.Daemon) {
		jobs := a.Jobs("box")
		for range proto.MaxJobs - 18 {
			sh(a, "echo small")
		}
		for range 20 {
			sh(a, "flood 70000")
		}
		must(a.Stop(ctx, "box"))
		list := must(jobs.List(ctx))
		f.Equal(len(list), proto.MaxJobs)
		f.Contains(logOf(jobs, model.LogOptions{})[:20], "[2 jobs][6 bytes]")
		for i, dropped := range map[int]int64{proto.MaxJobs - 17: 70000, proto.MaxJobs - 16: 70000 - joblist.MaxTail} {
			out := must(jobs.ReadOutput(ctx, list[i].ID, [2]int64{}, 0))
			f.Equal([]any{out.Dropped, out.StdoutOffset, out.End}, []any{dropped, int64(70000), true})
		}
	})
}

func TestKeptOutputHasNoSecretAndGoesOnlyWhereTheMemoryGoes(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a")
		a.Options.Policy = f.Policy("secrets: {TOKEN: {file: " + f.File("hunter2") + "}}\nnamespaces: {default: {secrets: [TOKEN]}}").Namespace("default")
		create(a.Serve(), model.Spec{Secrets: []string{"TOKEN"}})
		f.Equal(sh(a, "echo is $TOKEN"), "is hunter2\n")
		detach(f, a, "warn $TOKEN; cat")
		must(a.Fork(ctx, "box", model.Spec{Name: "cold-of-running", Cold: true}))
		must(a.Pause(ctx, "box"))
		f.Equal(logOf(a.Jobs("box"), model.LogOptions{}), "is *******\n*******\n")

		must(a.Fork(ctx, "box", model.Spec{Name: "warm"}))
		must(a.Fork(ctx, "warm", model.Spec{Name: "warmer"}))
		must(a.Stop(ctx, "warmer"))
		f.Equal(statesOf(a.Jobs("warmer")), "0 interrupted")
		must(a.Fork(ctx, "box", model.Spec{Name: "cold", Cold: true}))
		f.Equal(statesOf(a.Jobs("cold")), "")
		must(a.Start(ctx, "cold"))
		f.Equal(statesOf(a.Jobs("cold"))+statesOf(a.Jobs("cold-of-running")), "")

		cold := checkpoint(a, model.CheckpointSpec{Name: "cold", Cold: true})
		tree := must(a.Store.Read(ctx, volume.Spec{Workspace: volume.InternalName("vm", cold.ID)}))
		defer tree.Close()
		f.Equal(errorOf(vfs.New(tree).Resolve(ctx, "jobs")), error(syscall.ENOENT))

		checkpoint(a, model.CheckpointSpec{Name: "warm"})
		must(a.Resume(ctx, "box"))
		sh(a, "echo later")
		must(a.Rollback(ctx, "box", "warm", model.RollbackOptions{}))
		f.Equal(statesOf(a.Jobs("box")), "0 running")
	})
}

func TestAVMThatWasPausedWithoutAListIsAskedForItsJobs(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		f.WholeFiles = true // so that the current tree counts
		a := f.Start("a")
		box := create(a, model.Spec{})
		sh(a, "echo before")
		detach(f, a, "sleep 5; exit 7")
		must(a.Pause(ctx, "box"))
		stored := must(vfs.Open(ctx, a.Store, volume.InternalName("vm", box.ID), vfs.Options{}))
		must(stored.Remove(ctx, vfs.RootIno, "jobs", false))
		f.Check(stored.Close(ctx))

		wantError(f, errorOf(a.Jobs("box").List(ctx)), errcode.WrongState, "is paused")
		must(a.Resume(ctx, "box"))
		f.Pass(6 * time.Second)
		must(a.Kill(ctx, "box"))
		f.Equal(statesOf(a.Jobs("box")), "0 7")
		f.Equal(logOf(a.Jobs("box"), model.LogOptions{}), "before\n")
	})
}

func TestTheWorkspaceOfAPausedSandboxIsReadFromTheStore(t *testing.T) {
	for _, mode := range []model.WorkspaceMode{model.FUSE, model.Bridge} {
		fleet.Run(t, func(f *fleet.Fleet) {
			a, b := f.Start("a"), f.Start("b")
			create(a, model.Spec{Workspace: "work", WorkspaceMode: mode, Lifetime: model.Lifetime{IdlePause: time.Hour}})
			sh(a, "mkdir dir; write dir/a 0123456789; write dir/b 2; write /root/file outside")
			must(a.Pause(ctx, "box"))
			box := b.Files("box", "")
			var part, archive bytes.Buffer
			f.Check(box.Read(ctx, "dir/a", &part, model.FileRange{Offset: 2, Length: 3}))
			f.Equal(part.String(), "234")
			first := must(box.List(ctx, "dir", "", 1))
			second := must(box.List(ctx, "dir", first.Next, 1))
			f.Equal([]string{first.Entries[0].Path, second.Entries[0].Name, second.Next}, []string{"/workspace/dir/a", "b", ""})
			must(box.Pack(ctx, &archive, "dir", "top"))
			f.Equal(f.Untar(&archive), files{"top/a": "0123456789\n", "top/b": "2\n"})
			f.Equal(must(box.Stat(ctx, "new/file", model.StatOptions{MissingOK: true})).Path, "/workspace/new/file")
			wantError(f, box.Read(ctx, "dir", io.Discard, model.FileRange{}), errcode.IsDirectory)
			cancelled, cancel := context.WithCancel(ctx)
			cancel()
			f.Equal(box.Read(cancelled, "dir/a", io.Discard, model.FileRange{}) != nil, true)
			wantState(f, b, model.Paused)

			f.Check(box.Read(ctx, "/root/file", io.Discard, model.FileRange{}))
			wantState(f, b, model.Running)
			must(b.Stop(ctx, "box"))
			must(snapshot.Hydrate(ctx, a.FS(), "work", f.Tar(files{"new": "x"}), snapshot.HydrateOptions{}))
			f.Equal(must(box.Stat(ctx, "new", model.StatOptions{})).Size, int64(1))
			wantError(f, box.Read(ctx, "/root/file", io.Discard, model.FileRange{}), errcode.WrongState, "is stopped")
			wantError(f, box.Remove(ctx, "new", false), errcode.WrongState, "is stopped")
		})
	}
}
