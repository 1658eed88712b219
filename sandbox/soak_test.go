package sandbox_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/fs"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/build"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

// soakLimit is what the bucket may hold once all sandboxes and checkpoints are removed.
const soakLimit = 1 << 20

// soakKinds is how many kinds of life soakLife knows.
const soakKinds = 6

// soakLife takes one sandbox from its creation on one daemon to its removal on the other.
func soakLife(f *fleet.Fleet, here, there *fleet.Daemon, number int) {
	name := fmt.Sprint("life-", number)
	spec, other := model.Spec{Name: name, Image: fleet.Image, Lifetime: model.Lifetime{ExpirePaused: 24 * time.Hour}}, name+"-other"
	kind := number % soakKinds
	switch kind {
	case 0:
		spec.CheckpointEvery, spec.Recover = time.Second, true
	case 1:
		dockerfile := fmt.Sprintf("FROM busybox:host\nRUN write /first 1\nRUN write /second %d", number)
		builder := build.New(here.Manager, f.TempDir())
		must(builder.Build(ctx, build.Spec{Spec: model.Spec{Name: other}, Dockerfile: dockerfile}, nil, func(build.Event) error { return nil }))
		spec.From = other
	case 2:
		spec.WorkspaceMode = model.Bridge
	}
	must(here.Create(ctx, spec))
	shIn(here.Jobs(name), "dirty 16; write file "+name+"; write /file "+name+"; sync")
	switch kind {
	case 0:
		time.Sleep(5500 * time.Millisecond)
	case 2, 3:
		must(here.Fork(ctx, name, model.Spec{Name: other}))
		remove(here, other)
	case 4:
		must(here.Checkpoints().Create(ctx, name, model.CheckpointSpec{Name: name}))
		shIn(here.Jobs(name), "write file undone")
		must(here.Rollback(ctx, name, name, model.RollbackOptions{}))
	case 5:
		must(here.Checkpoints().Create(ctx, name, model.CheckpointSpec{Name: name}))
		must(there.Create(ctx, model.Spec{Name: other, From: name}))
		remove(there, other)
	}
	must(here.Pause(ctx, name))
	must(there.Resume(ctx, name))
	if got := shIn(there.Jobs(name), "touch; cat file /file"); got != name+"\n"+name+"\n" {
		f.Errorf("%s has %q", name, got)
	}
	remove(there, name)
}

// runSoak leaves only what a user need not remove: templates, and the steps of builds.
func runSoak(f *fleet.Fleet, a, b *fleet.Daemon, lives int) {
	var group errgroup.Group
	group.SetLimit(soakKinds)
	for i := range lives {
		group.Go(func() error {
			pair := []*fleet.Daemon{a, b, a}[i/soakKinds%2:]
			soakLife(f, pair[0], pair[1], i)
			return nil
		})
	}
	f.Check(group.Wait())
	for _, c := range must(a.Checkpoints().List(ctx)) {
		if c.Kind == model.KindUser || c.Kind == model.KindReplaced {
			f.Check(a.Checkpoints().Remove(ctx, c.Name))
		}
	}
}

// lasting matches what a state directory may keep: the caches, and a daemon's own few files.
var lasting = regexp.MustCompile(`^(cache|images)(/|$)|^(\.|holders|run|(workspaces|vms)(/store(/default)?)?|vms/store/default/(daemon|ports))$`)

func wantEmptyStateDir(f *fleet.Fleet, d *fleet.Daemon) {
	f.Check(filepath.WalkDir(d.StateDir, func(path string, _ os.DirEntry, err error) error {
		if name := must(filepath.Rel(d.StateDir, path)); !lasting.MatchString(name) {
			f.Errorf("host %s has %s", d.Host.Name, name)
		}
		return err
	}))
}

func TestManyLivesLeaveOnlyTombstones(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := startCollecting(f, "a")
		f.WholeFiles = true
		b := startCollecting(f, "b")
		runSoak(f, a, b, testenv.Scale(soakKinds, 300))
		f.Pass(unusedLife + aFewPeriods)

		left := testenv.Usage{}
		for _, object := range must(f.Objects.List(ctx, "")) {
			left.Add(object.Key, object.Size)
		}
		f.Log(left)
		f.Equal([]any{left.Bytes() < soakLimit, len(left["packs"]), len(left["due"]), len(left["used"])}, []any{true, 0, 0, 0})
		f.Equal(must(a.Store.HeadNames(ctx)), []string(nil))
		wantEmptyStateDir(f, a)
		wantEmptyStateDir(f, b)
	})
}

func TestManyLivesLeaveLittleInAVersionedBucket(t *testing.T) {
	testenv.Long(t)
	env, f := testenv.S3(t), fleet.New(t)
	f.Check(env.Client.EnableVersioning(ctx, env.Bucket))
	objects := env.Open(t)
	start := func(host string) *fleet.Daemon {
		d := f.NewDaemon(host)
		d.Objects, d.Options.GCGrace = testenv.WithHooks(objects), 2*time.Second
		return d.Serve()
	}
	a, b := start("a"), start("b")
	runSoak(f, a, b, testenv.Setting(t, "WSFS_LIVES", 300))
	testenv.Eventually(t, "the daemons have freed all data", func() bool { return len(must(objects.List(ctx, a.Store.Key("packs/")))) == 0 })
	f.Check(errors.Join(a.ShutDown(ctx), b.ShutDown(ctx)))
	// A shutdown can cut the taking of the collector's lease short. The next daemon replays that journal.
	lease := volume.InternalName("gc", "lease")
	f.Check(errors.Join(a.Store.Replay(ctx, lease), b.Store.Replay(ctx, lease)))
	wantEmptyStateDir(f, a)
	wantEmptyStateDir(f, b)

	current, before := env.Usage(t, false), env.Usage(t, true)
	store := must(volume.OpenStore(ctx, volume.Config{Store: env.Config, StateDir: t.TempDir()}))
	defer store.Close()
	must(snapshot.GC(ctx, (*fs.Store)(store), snapshot.GCOptions{Grace: snapshot.DefaultGrace, PurgeVersions: true}))
	purged := env.Usage(t, true)
	t.Logf("\ncurrent: %v\nwith versions: %v\npurged: %v", current, before, purged)
	f.Equal([]any{current.Bytes() < soakLimit, purged.Bytes() < soakLimit, len(purged["used"]) + len(purged["due"])}, []any{true, true, 0})
}
