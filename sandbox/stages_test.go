package sandbox

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"wsfs/fs"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/vmimage/boot"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/host"
	"wsfs/sandbox/model"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// rig is a manager with one sandbox, whose stages can be made to fail.
type rig struct {
	*testing.T
	*Manager
	ctx context.Context
	env *testenv.Env

	mu      sync.Mutex
	failing []string
	late    bool // a stage does its work before it fails
	stages  []string
}

func newRig(t *testing.T) *rig {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	t.Cleanup(cancel)
	r := &rig{T: t, ctx: ctx, env: testenv.S3(t)}
	store := must(volume.OpenStore(ctx, volume.Config{Store: r.env.Config, StateDir: t.TempDir(), Log: slog.New(slog.DiscardHandler)}))
	t.Cleanup(store.Close)
	machine := must(host.Open(ctx, host.Options{Agent: testenv.Binary(t, "snapd-guest"), Accelerator: "tcg"}))
	r.Manager = must(Open(ctx, (*fs.Store)(store), machine, Options{}))
	r.aroundStage = r.runStage
	t.Cleanup(func() {
		for _, v := range r.registry.all() {
			_, _ = r.Kill(ctx, v.name)
		}
		must(0, r.Close(ctx))
	})
	return r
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
	_, err := change(r.ctx, "box")
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failing = nil
	return r.stages, err
}

func (r *rig) sh(script string) string {
	r.Helper()
	var out strings.Builder
	var job model.Job
	must(0, r.Jobs("box").Exec(r.ctx, model.Command{Argv: []string{"sh", "-ec", script}}, func(e model.Event) error {
		if out.Write(e.Data); e.Job != nil {
			job = *e.Job
		}
		return nil
	}))
	if job.ExitCode != 0 {
		r.Fatalf("%s: status %d: %s", script, job.ExitCode, &out)
	}
	return out.String()
}

func (r *rig) expect(state model.State, err error, inOrder ...string) {
	r.Helper()
	if got := must(r.Get(r.ctx, "box")).State; got != state {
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

// echoer adds each line from a FIFO to a file in every mount, which it keeps open.
const echoer = `mkfifo /tmp/in /tmp/out; exec 3>>file 4>>a/file 5>>a/b/file
while :; do read line </tmp/in; echo $line >&3; echo $line >&4; echo $line >&5; echo >/tmp/out; done`

func TestEachStageFailsInTurn(t *testing.T) {
	r := newRig(t)
	const outer, middle, inner = "/workspace", "/workspace/a", "/workspace/a/b"
	must(r.Create(r.ctx, model.Spec{Name: "box", Image: boot.BusyboxHost, Workspace: "work", MemoryMiB: 256, Mounts: []model.Mount{
		{Source: r.env.URL("b"), Path: inner}, {Source: r.env.URL("a"), Path: middle},
	}}))
	must(r.Jobs("box").Detach(r.ctx, model.Command{Argv: []string{"sh", "-ec", echoer}}))
	r.sh("until [ -e a/b/file ]; do sleep 0.1; done")
	written := ""
	writesOn := func(line string) {
		r.Helper()
		written += line + "\n"
		if got := r.sh("echo " + line + " >/tmp/in; read done </tmp/out; cat file a/file a/b/file"); got != strings.Repeat(written, 3) {
			r.Fatalf("after %q the files hold %q", line, got)
		}
	}

	pause := slices.Concat([]string{"freeze the jobs"}, each("collect", outer, middle, inner), []string{"flush the guest", "commit the workspace"},
		each("unmount", inner, middle, outer), []string{"save the VM", "store the VM"})
	undoOf := map[string][]string{
		"unmount " + inner:  each("remount", inner),
		"unmount " + middle: each("remount", middle, inner),
		"unmount " + outer:  each("remount", outer, middle, inner),
		"save the VM":       append([]string{"continue the VM"}, each("remount", outer, middle, inner)...),
	}
	undoOf["store the VM"] = undoOf["save the VM"]
	for i, stage := range pause {
		for _, late := range []bool{false, true} {
			stages, err := r.trace(r.Pause, late, stage)
			r.expectStages(stages, pause[:i+1], undoOf[stage], []string{"thaw the jobs"})
			r.expect(model.Running, err, "runs on", stage+": injected")
		}
		writesOn(stage)
	}
	if snapshots := must(r.workspaces.Snapshots(r.ctx, "work")); len(snapshots) > 0 {
		t.Fatalf("failed pauses left %v", snapshots)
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
		if left := must(filepath.Glob(r.dir.Path + "/*/*")); len(left) > 0 || must(r.store.ReadHead(r.ctx, "work")).Lease != nil {
			t.Fatalf("a resume that failed at %q left a lease, or %q", stage, left)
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
	must(r.Start(r.ctx, "box"))
	_, err = r.trace(r.Pause, false, "save the VM", "remount "+outer, "remount "+inner)
	r.expect(model.Lost, err, "is lost", "remount "+outer+": injected", "remount "+inner+": injected", "save the VM: injected")
	must(r.Start(r.ctx, "box"))
	if got := r.sh("cat file"); got != written {
		t.Fatalf("after two losses the workspace's file holds %q", got)
	}

	// Once it is recorded as running, the pause no longer stands.
	must(r.Pause(r.ctx, "box"))
	_, err = r.trace(r.Resume, false, "thaw the jobs")
	r.expect(model.Lost, err, "is lost", "thaw the jobs: injected")
}

func (r *rig) changeWorkspace() {
	files := must(vfs.Open(r.ctx, r.store, "work", vfs.Options{}))
	must(files.Create(r.ctx, vfs.RootIno, "from-outside", vfs.Inode{Mode: syscall.S_IFDIR | 0o755}))
	must(0, files.Close(r.ctx))
}
