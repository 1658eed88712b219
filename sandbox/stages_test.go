package sandbox_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"wsfs/fs"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fleet"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox"
	"wsfs/sandbox/host"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

func TestEachStageFailsInTurn(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		r := &rig{T: f.T, Manager: a.Manager, store: a.Store}
		r.failEachStage("s3://bucket/", "open file; open a/file; open a/b/file; loop; read line; put $line; echo")
	})
}

func TestEachStageFailsInTurnOnARealVM(t *testing.T) {
	testenv.Long(t)
	testenv.RequireVM(t)
	env := testenv.S3(t)
	store := must(volume.OpenStore(ctx, volume.Config{Store: env.Config, StateDir: t.TempDir(), Log: slog.New(slog.DiscardHandler)}))
	t.Cleanup(store.Close)
	machine := must(host.Open(ctx, host.Options{Agent: testenv.Binary(t, "snapd-guest"), Accelerator: "tcg"}))
	r := &rig{T: t, Manager: must(sandbox.Open(ctx, (*fs.Store)(store), machine, sandbox.Options{})), store: store}
	t.Cleanup(func() {
		_, _ = r.Kill(ctx, "box") // it is lost, unless the test has failed
		must(0, r.Close(ctx))
	})
	r.failEachStage(env.URL(""), `exec 3>>file 4>>a/file 5>>a/b/file
while read line; do echo $line >&3; echo $line >&4; echo $line >&5; echo; done`)
}

// rig is a manager with one sandbox, whose stages can be made to fail.
type rig struct {
	*testing.T
	*sandbox.Manager
	store *volume.Store

	mu      sync.Mutex
	failing []string
	late    bool // a stage does its work before it fails
	stages  []string
}

func (r *rig) runStage(name string, run func() error) error {
	r.mu.Lock()
	r.stages = append(r.stages, name)
	fails, late := slices.Contains(r.failing, name), r.late
	r.mu.Unlock()
	if !fails {
		return run()
	} else if late {
		must(0, run())
	}
	return errors.New("injected")
}

// trace runs a change with some stages failing, and returns all that were begun.
func (r *rig) trace(change func(context.Context, string) (model.Sandbox, error), late bool, failing ...string) ([]string, error) {
	r.mu.Lock()
	r.failing, r.late, r.stages = failing, late, nil
	r.mu.Unlock()
	_, err := change(ctx, "box")
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failing = nil
	return r.stages, err
}

func (r *rig) sh(script string) string { return shIn(r.Jobs("box"), script) }

func (r *rig) expect(state model.State, err error, inOrder ...string) {
	r.Helper()
	if got := must(r.Get(ctx, "box")).State; got != state {
		r.Fatalf("the sandbox is %s, want %s, after %v", got, state, err)
	}
	rest := fmt.Sprint(err)
	for _, part := range inOrder {
		var found bool
		if _, rest, found = strings.Cut(rest, part); !found {
			r.Fatalf("got the error %q, want in it, in this order, %q", err, inOrder)
		}
	}
}

func (r *rig) expectStages(got []string, want ...[]string) {
	r.Helper()
	if !slices.Equal(got, slices.Concat(want...)) {
		r.Fatalf("got the stages\n%q, want\n%q", got, slices.Concat(want...))
	}
}

func each(verb string, paths ...string) (stages []string) {
	for _, path := range paths {
		stages = append(stages, verb+" "+path)
	}
	return stages
}

// failEachStage needs an echoer: a script that keeps a file open in every mount, adds each
// line of its stdin to them all, and then prints an empty line.
func (r *rig) failEachStage(bucketURL, echoer string) {
	const outer, middle, inner = "/workspace", "/workspace/a", "/workspace/a/b"
	r.SetAroundStage(r.runStage)
	must(r.Create(ctx, model.Spec{Name: "box", Image: fleet.Image, Workspace: "work", MemoryMiB: 256, Mounts: []model.Mount{
		{Source: bucketURL + "b", Path: inner}, {Source: bucketURL + "a", Path: middle},
	}}))
	jobs := r.Jobs("box")
	job := must(jobs.Detach(ctx, model.Command{Script: echoer, Stdin: true}))
	written := ""
	writesOn := func(line string) {
		r.Helper()
		must(0, jobs.WriteStdin(ctx, job.ID, strings.NewReader(line+"\n"), false))
		must(jobs.ReadOutput(ctx, job.ID, [2]int64{int64(strings.Count(written, "\n"))}, time.Minute))
		written += line + "\n"
		if got := r.sh("cat file a/file a/b/file"); got != strings.Repeat(written, 3) {
			r.Fatalf("after %q the files hold %q", line, got)
		}
	}
	writesOn("created")

	pause := slices.Concat([]string{"commit the root disk", "freeze the jobs"}, each("collect", outer, middle, inner),
		[]string{"flush the guest", "list the jobs", "drop the guest's caches", "commit the workspace"},
		each("unmount", inner, middle, outer), []string{"save the VM", "store the VM"})
	undoOf := map[string][]string{
		"unmount " + inner:  each("remount", inner),
		"unmount " + middle: each("remount", middle, inner),
		"unmount " + outer:  each("remount", outer, middle, inner),
		"save the VM":       append([]string{"continue the VM"}, each("remount", outer, middle, inner)...),
	}
	undoOf["store the VM"] = undoOf["save the VM"]
	if r.WholeFiles() != nil {
		pause = slices.DeleteFunc(pause, func(stage string) bool { return stage == "drop the guest's caches" })
	}
	for i, stage := range pause {
		for _, late := range []bool{false, true} {
			stages, err := r.trace(r.Pause, late, stage)
			r.expectStages(stages, pause[:i+1], undoOf[stage], []string{"thaw the jobs"})
			r.expect(model.Running, err, "runs on", stage+": injected")
		}
		writesOn(stage)
	}
	if snapshots := must(snapshot.List(ctx, (*fs.Store)(r.store), "work")); len(snapshots) > 0 {
		r.Fatalf("failed pauses left %v", snapshots)
	}

	stages, err := r.trace(r.Pause, false)
	r.expectStages(stages, pause)
	r.expect(model.Paused, err, "<nil>")
	// A change from outside has the nested mounts come off while the guest is told.
	r.changeWorkspace()
	resume := slices.Concat([]string{"take the workspace", "reach the buckets", "fetch the VM", "restore the VM"},
		each("remount", outer, middle, inner), each("update", outer), each("take off", inner, middle), each("put back", middle, inner),
		each("update", middle, inner), []string{"check the mounts", "set the clock", "connect the network", "record the state"})
	for i, stage := range resume {
		stages, err := r.trace(r.Resume, !strings.HasPrefix(stage, "update"), stage)
		r.expectStages(stages[:i+1], resume[:i+1])
		r.expect(model.Paused, err, "stays paused", stage+": injected")
		if left := vmDirs(r.store.Config().StateDir); len(left) > 0 || must(r.store.ReadHead(ctx, "work")).Lease != nil {
			r.Fatalf("a resume that failed at %q left a lease, or %q", stage, left)
		}
	}
	stages, err = r.trace(r.Resume, false)
	r.expectStages(stages, resume, []string{"thaw the jobs"})
	r.expect(model.Running, err, "<nil>")
	writesOn("resumed")

	// A mount that does not come back matters most, and the others are still tried.
	stages, err = r.trace(r.Pause, false, "unmount "+outer, "remount "+middle)
	r.expectStages(stages, pause[:len(pause)-2], each("remount", outer, middle, inner))
	r.expect(model.Lost, err, "is lost", "remount "+middle+": injected", "unmount "+outer+": injected")
	must(r.Start(ctx, "box"))
	_, err = r.trace(r.Pause, false, "save the VM", "remount "+outer, "remount "+inner)
	r.expect(model.Lost, err, "is lost", "remount "+outer+": injected", "remount "+inner+": injected", "save the VM: injected")
	must(r.Start(ctx, "box"))
	if got := r.sh("cat file"); got != written {
		r.Fatalf("after two losses the workspace's file holds %q", got)
	}

	// Once it is recorded as running, the pause no longer stands.
	must(r.Pause(ctx, "box"))
	_, err = r.trace(r.Resume, false, "thaw the jobs")
	r.expect(model.Lost, err, "is lost", "thaw the jobs: injected")
}

func (r *rig) changeWorkspace() {
	files := must(vfs.Open(ctx, r.store, "work", vfs.Options{}))
	must(files.Create(ctx, vfs.RootIno, "from-outside", vfs.Inode{Mode: syscall.S_IFDIR | 0o755}))
	must(0, files.Close(ctx))
}
