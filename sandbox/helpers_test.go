package sandbox_test

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

// These tests run on fake VMs, whose scripts package fakevm describes. Most have one
// sandbox, which is called "box".

func TestMain(m *testing.M) {
	testenv.PreferMemory()
	testenv.Main(m)
}

var ctx = context.Background()

const (
	lease = volume.DefaultLease

	// Parts of keys in the store.
	recordKey = "sandboxes/box"
	vmHeadKey = "heads/_vm"
)

type files = fleet.Files

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func errorOf[T any](_ T, err error) error { return err }

// async starts a call, and returns the function that waits for it.
func async(call func() error) (wait func() error) {
	done := make(chan error, 1)
	go func() { done <- call() }()
	return func() error { return <-done }
}

// create calls the sandbox "box", unless the spec has a name.
func create(d *fleet.Daemon, spec model.Spec) model.Sandbox { return must(tryCreate(d, spec)) }

func tryCreate(d *fleet.Daemon, spec model.Spec) (model.Sandbox, error) {
	spec.Name, spec.Image = cmp.Or(spec.Name, "box"), cmp.Or(spec.Image, fleet.Image)
	return d.Create(ctx, spec)
}

// result is a job with its output.
type result struct {
	model.Job
	stdout, stderr string
}

func (r *result) add(e model.Event) error {
	switch {
	case e.Job != nil:
		r.Job = *e.Job
	case e.Stream == "stderr":
		r.stderr += string(e.Data)
	default:
		r.stdout += string(e.Data)
	}
	return nil
}

func execute(jobs sandbox.Jobs, cmd model.Command) (r result, err error) {
	err = jobs.Exec(ctx, cmd, r.add)
	return r, err
}

// shIn returns the output of a script that must succeed.
func shIn(jobs sandbox.Jobs, script string) string {
	r := must(execute(jobs, model.Command{Script: script}))
	if r.ExitCode != 0 {
		panic(fmt.Sprintf("%s: status %d: %s", script, r.ExitCode, r.stderr))
	}
	return r.stdout
}

func sh(d *fleet.Daemon, script string) string { return shIn(d.Jobs("box"), script) }

// detach starts a script, and lets it run until it waits.
func detach(f *fleet.Fleet, d *fleet.Daemon, script string) model.Job {
	job := must(d.Jobs("box").Detach(ctx, model.Command{Script: script, Stdin: true}))
	f.Pass(0)
	return job
}

// ticker ticks once a second, with the label "job".
const ticker = "loop; tick job; sleep 1"

// wantTicking checks that the ticker makes progress on one host only, and that it has never
// repeated or skipped a count.
func wantTicking(f *fleet.Fleet, host string) {
	f.Helper()
	f.Pass(0) // a tick may be due at this very instant
	before := len(f.Ticks("job"))
	f.Pass(2 * time.Second)
	ticks := f.Ticks("job")
	f.Equal(len(ticks), before+2)
	for i, tick := range ticks {
		if tick.Count != i+1 || i >= before && tick.Host != host {
			f.Fatalf("tick %d is %+v", i+1, tick)
		}
	}
}

func wantNoTicks(f *fleet.Fleet) {
	f.Helper()
	before := len(f.Ticks("job"))
	f.Pass(2 * time.Second)
	f.Equal(len(f.Ticks("job")), before)
}

func wantState(f *fleet.Fleet, d *fleet.Daemon, state model.State) model.Sandbox {
	f.Helper()
	box, err := d.Get(ctx, "box")
	f.Check(err)
	f.Equal(box.State, state)
	return box
}

func wantError(f *fleet.Fleet, err error, code errcode.Code, parts ...string) {
	f.Helper()
	if errcode.Of(err) != code {
		f.Fatalf("got the code %q, want %q: %v", errcode.Of(err), code, err)
	}
	f.Contains(err.Error(), parts...)
}

func wantNotice(f *fleet.Fleet, notices []string, parts ...string) {
	f.Helper()
	f.Contains(strings.Join(notices, "\n"), parts...)
}

// vmDirs returns the directories of VMs in a state directory.
func vmDirs(stateDir string) (dirs []string) {
	for _, path := range must(filepath.Glob(stateDir + "/vms/*/*/*")) {
		if must(os.Stat(path)).IsDir() {
			dirs = append(dirs, path)
		}
	}
	return dirs
}

// wantNothingHere checks that a host has no monitor and no VM's file, and that no workspace
// has a lease.
func wantNothingHere(f *fleet.Fleet, d *fleet.Daemon) {
	f.Helper()
	f.Equal(len(d.Host.Machines()), 0)
	f.Equal(vmDirs(d.StateDir), []string(nil))
	prefix := d.Store.Key("heads/")
	for _, object := range must(f.Objects.List(ctx, prefix)) {
		if head, _ := d.Store.ReadHead(ctx, strings.TrimPrefix(object.Key, prefix)); head.Lease != nil {
			f.Fatalf("%s has a lease", object.Key)
		}
	}
}

// countInternal counts the engine's own workspaces of one kind.
func countInternal(d *fleet.Daemon, purpose string) (count int) {
	for _, name := range must(d.Store.InternalNames(ctx, purpose)) {
		if _, err := d.Store.LiveHead(ctx, name); err == nil {
			count++
		}
	}
	return count
}

func workspaceNames(d *fleet.Daemon) (names []string) {
	for _, w := range must(d.FS().List(ctx)) {
		names = append(names, w.Name)
	}
	return names
}

func snapshotsOf(d *fleet.Daemon, workspace string) []snapshot.Info {
	return must(snapshot.List(ctx, d.FS(), workspace))
}

func hydrate(f *fleet.Fleet, d *fleet.Daemon, workspace string, content files) {
	must(snapshot.Hydrate(ctx, d.FS(), workspace, f.Tar(content), snapshot.HydrateOptions{}))
}

// withPolicy gives a daemon the rules of the namespace "default", in YAML's flow style.
func withPolicy(f *fleet.Fleet, d *fleet.Daemon, rules string) *fleet.Daemon {
	d.Options.Policy = f.Policy("namespaces: {default: {" + rules + "}}").Namespace("default")
	return d
}
