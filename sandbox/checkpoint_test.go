package sandbox_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv/fakevm"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

// remembering is a job that keeps a word in its memory, and prints it with a line of its stdin.
const remembering = "set word kept; read line; echo $word $line"

func checkpoint(d *fleet.Daemon, spec model.CheckpointSpec) model.Checkpoint {
	return must(d.Checkpoints().Create(ctx, "box", spec))
}

func createFrom(d *fleet.Daemon, spec model.Spec) (model.Sandbox, error) {
	spec.Name, spec.From = "copy", "saved"
	return d.Create(ctx, spec)
}

// checkpointsOf returns the names of the checkpoints of one kind.
func checkpointsOf(d *fleet.Daemon, kind model.CheckpointKind) (names []string) {
	for _, c := range must(d.Checkpoints().List(ctx)) {
		if c.Kind == kind {
			names = append(names, c.Name)
		}
	}
	return names
}

// wantRemembered ends the job remembering.
func wantRemembered(f *fleet.Fleet, d *fleet.Daemon, name string, job model.Job) {
	f.Helper()
	jobs := d.Jobs(name)
	f.Check(jobs.WriteStdin(ctx, job.ID, strings.NewReader(name), true))
	must(jobs.Wait(ctx, job.ID, time.Minute))
	var out result
	f.Check(jobs.Logs(ctx, model.LogOptions{Job: job.ID}, out.add))
	f.Equal(out.stdout, "kept "+name+"\n")
}

func TestACheckpointOutlivesItsSourceAndStartsMany(t *testing.T) {
	for _, mode := range []model.WorkspaceMode{model.FUSE, model.Bridge} {
		t.Run(string(mode), func(t *testing.T) {
			fleet.Run(t, func(f *fleet.Fleet) {
				a, b := f.Start("a"), f.Start("b")
				create(a, model.Spec{WorkspaceMode: mode, Labels: map[string]string{"of": "source"}, Lifetime: model.Lifetime{TTL: time.Hour}})
				sh(a, "write file then; write /root/file then")
				job := detach(f, a, remembering)
				detach(f, a, ticker)
				made := checkpoint(a, model.CheckpointSpec{Name: "saved", Labels: map[string]string{"stage": "one"}})
				f.Equal([]any{made.Kind, made.Cold, made.Sandbox, made.Problem}, []any{model.KindUser, false, "box", ""})
				wantTicking(f, "a")
				f.Equal(wantState(f, a, model.Running).LastCheckpoint, "saved")

				sh(a, "write file later; write /root/file later")
				must(a.Delete(ctx, "box", model.DeleteOptions{}))
				must(snapshot.GC(ctx, a.FS(), snapshot.GCOptions{}))
				f.Equal(must(b.Checkpoints().List(ctx, "stage=one")), []model.Checkpoint{made})
				for _, name := range []string{"one", "two"} {
					s := must(b.Create(ctx, model.Spec{Name: name, From: "saved"}))
					f.Equal([]any{s.State, s.From, s.WorkspaceMode, len(s.Labels), s.TTL}, []any{model.Running, "saved", mode, 0, time.Duration(0)})
					f.Equal(shIn(b.Jobs(name), "cat file /root/file; hostname; write file "+name), "then\nthen\n"+name+"\n")
					wantRemembered(f, b, name, job)
				}

				f.Check(b.Checkpoints().Remove(ctx, "saved"))
				wantError(f, b.Checkpoints().Remove(ctx, "saved"), errcode.NotFound, "no checkpoint saved")
				must(b.Pause(ctx, "one"))
				must(snapshot.GC(ctx, a.FS(), snapshot.GCOptions{}))
				must(a.Resume(ctx, "one"))
				f.Equal(shIn(a.Jobs("one"), "cat file /root/file"), "one\nthen\n")
				f.Equal([]int{countInternal(a, "vm"), countInternal(a, "private")}, []int{2, 2})
			})
		})
	}
}

func TestACheckpointIsColdIfAskedOrIfThereIsNoMemory(t *testing.T) {
	for name, test := range map[string]struct {
		leave      func(*fleet.Daemon)
		ask, wants bool
	}{
		"running":       {func(*fleet.Daemon) {}, true, true},
		"paused":        {func(d *fleet.Daemon) { must(d.Pause(ctx, "box")) }, false, false},
		"paused, asked": {func(d *fleet.Daemon) { must(d.Pause(ctx, "box")) }, true, true},
		"stopped":       {func(d *fleet.Daemon) { must(d.Stop(ctx, "box")) }, false, true},
	} {
		t.Run(name, func(t *testing.T) {
			fleet.Run(t, func(f *fleet.Fleet) {
				a := f.Start("a")
				create(a, model.Spec{Workspace: "work"})
				sh(a, "write file one; write /root/file two")
				detach(f, a, remembering)
				test.leave(a)
				f.Equal(checkpoint(a, model.CheckpointSpec{Name: "saved", Cold: test.ask}).Cold, test.wants)
				must(createFrom(a, model.Spec{}))
				f.Equal(len(must(a.Jobs("copy").List(ctx))) == 0, test.wants)
				f.Equal(shIn(a.Jobs("copy"), "cat file /root/file"), "one\ntwo\n")
			})
		})
	}
}

func TestAWarmStartNeedsWhatItsMemoryMayHold(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a")
		a.Options.Policy = f.Policy(fmt.Sprintf("secrets: {token: {file: %q, as: TOKEN}}", f.File("hush"))).Namespace("default")
		a.Serve()
		env, secrets := map[string]string{"KEY": "sesame"}, []string{"token"}
		create(a, model.Spec{Env: env, Secrets: secrets, Egress: []string{"example.com"}})
		checkpoint(a, model.CheckpointSpec{Name: "saved"})
		for hint, spec := range map[string]model.Spec{
			"--env KEY, --secret token": {},
			"of --env KEY,":             {Env: map[string]string{"KEY": "other"}, Secrets: secrets},
			"of --secret token,":        {Env: env},
			"--memory":                  {Env: env, Secrets: secrets, MemoryMiB: 1024},
			"--cpus":                    {Env: env, Secrets: secrets, CPUs: 2},
			"--user":                    {Env: env, Secrets: secrets, User: "1000"},
			"its own mounts":            {Env: env, Secrets: secrets, Mounts: []model.Mount{{Source: "s3://bucket/data", Path: "/data"}}},
			"--workspace-mode":          {Env: env, Secrets: secrets, WorkspaceMode: model.Bridge},
		} {
			_, err := createFrom(a, spec)
			wantError(f, err, errcode.Invalid, hint, "--cold")
			f.Equal(strings.Contains(err.Error(), "sesame"), false)
			spec.Cold = true
			s := must(createFrom(a, spec))
			f.Equal([]int{len(s.EnvNames), len(s.Secrets), len(s.Egress)}, []int{len(spec.Env), len(spec.Secrets), 0})
			must(a.Delete(ctx, "copy", model.DeleteOptions{}))
		}
		wantError(f, errorOf(createFrom(a, model.Spec{Cold: true, Image: "other"})), errcode.Invalid, "--image")
		wantError(f, errorOf(createFrom(a, model.Spec{Cold: true, DiskBytes: 1 << 30})), errcode.Invalid, "--disk")

		other := f.NewDaemon("other")
		other.Options.Policy, other.Host.CPU = a.Options.Policy, "another"
		wantError(f, errorOf(createFrom(other.Serve(), model.Spec{Env: env, Secrets: secrets})), errcode.Incompatible, "--cold")
		f.Equal(must(createFrom(a, model.Spec{Env: env, Secrets: secrets})).State, model.Running)
	})
}

func TestACopyWritesToTheSameBucketOnlyIfAllowed(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{Mounts: []model.Mount{{Source: "s3://bucket/data", Path: "/data"}}})
		detach(f, a, "open /data/half; put written; read line")
		checkpoint(a, model.CheckpointSpec{Name: "saved"})
		for _, cold := range []bool{false, true} {
			wantError(f, errorOf(createFrom(a, model.Spec{Cold: cold})), errcode.Invalid, "--share-mounts")
		}
		must(createFrom(a, model.Spec{ShareMounts: true}))
		shIn(a.Jobs("copy"), "write /data/file copy; sync /data/file")
		f.Equal(f.Bucket.Objects("data/file"), files{"data/file": "copy\n"})
	})
}

func TestACopyTakesTheWorkspaceThatIsNamed(t *testing.T) {
	for given, want := range map[string]string{"new": "source\n", "mine": "edited\n", "mine@first": "first\n"} {
		for _, cold := range []bool{false, true} {
			t.Run(fmt.Sprint(given, " ", cold), func(t *testing.T) {
				fleet.Run(t, func(f *fleet.Fleet) {
					a := f.Start("a")
					create(a, model.Spec{})
					sh(a, "write file source")
					checkpoint(a, model.CheckpointSpec{Name: "saved"})
					hydrate(f, a, "mine", files{"file": "first\n"})
					must(snapshot.Create(ctx, a.FS(), "mine", "first", nil))
					hydrate(f, a, "mine", files{"file": "edited\n"})
					before := len(snapshotsOf(a, "mine"))

					must(createFrom(a, model.Spec{Workspace: given, Cold: cold}))
					f.Equal(shIn(a.Jobs("copy"), "cat file; append file more"), want)
					must(a.Delete(ctx, "copy", model.DeleteOptions{}))
					f.Equal(len(snapshotsOf(a, "mine")), before)
					if !strings.Contains(given, "@") {
						f.Equal(a.Workspace(given), files{"file": want + "more\n"})
					}
				})
			})
		}
	}
}

func TestAForkTakesTheSettingsThatAreGiven(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{Env: map[string]string{"A": "1"}, Labels: map[string]string{"team": "x"}, Egress: []string{"example.com"}})
		sh(a, "write /root/file disk")
		s := must(a.Fork(ctx, "box", model.Spec{Name: "more", Env: map[string]string{"B": "2"}, Egress: []string{}, Lifetime: model.Lifetime{TTL: time.Hour}}))
		f.Equal([]any{s.Labels["team"], len(s.Egress), s.TTL, shIn(a.Jobs("more"), "echo $A $B")}, []any{"x", 0, time.Hour, "1 2\n"})

		bigger := model.Spec{Name: "bigger", MemoryMiB: 1024, Env: map[string]string{"A": "3"}}
		wantError(f, errorOf(a.Fork(ctx, "box", bigger)), errcode.Invalid, "--cold")
		bigger.Cold = true
		s = must(a.Fork(ctx, "box", bigger))
		f.Equal([]any{s.MemoryMiB, s.Egress, shIn(a.Jobs("bigger"), "echo $A; cat /root/file")}, []any{1024, []string{"example.com"}, "3\ndisk\n"})
	})
}

func TestACheckpointThatIsRefusedOrFailsLeavesNothing(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{Workspace: "work"})
		detach(f, a, ticker)
		try := func(spec model.CheckpointSpec) error { return errorOf(a.Checkpoints().Create(ctx, "box", spec)) }
		checkpoint(a, model.CheckpointSpec{Name: "taken"})
		wantError(f, try(model.CheckpointSpec{Name: "taken"}), errcode.Exists, "snapd checkpoint rm taken")
		wantError(f, try(model.CheckpointSpec{Name: "a/b"}), errcode.Invalid, "checkpoint name")
		wantError(f, try(model.CheckpointSpec{Name: checkpointsOf(a, model.KindTemplate)[0]}), errcode.Invalid, "templates")
		wantError(f, try(model.CheckpointSpec{Name: "new", Kind: model.KindPeriodic}), errcode.Invalid)
		wantError(f, try(model.CheckpointSpec{Name: "new", Config: &model.ImageConfig{}}), errcode.Invalid, "cold")
		wantError(f, errorOf(a.Checkpoints().Create(ctx, "nobody", model.CheckpointSpec{Name: "new"})), errcode.NotFound)

		a.Host.Refuse(fakevm.Save, fleet.ErrInjected)
		f.Contains(try(model.CheckpointSpec{Name: "new"}).Error(), "was not checkpointed, and runs on")
		a.Heal()
		f.Equal(checkpointsOf(a, model.KindUser), []string{"taken"})
		f.Equal([]int{countInternal(a, "vm"), len(snapshotsOf(a, "work"))}, []int{2, 0})
		wantTicking(f, "a")
	})
}

func TestACheckpointThatWasCutShortIsNamedAndReplaced(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(a, model.Spec{})
		must(a.Pause(ctx, "box"))
		a.SetStoreDelay("heads/_private", 10*time.Second)
		wait := async(func() error { return errorOf(a.Checkpoints().Create(ctx, "box", model.CheckpointSpec{Name: "saved"})) })
		f.Pass(time.Second)
		wantError(f, errorOf(createFrom(b, model.Spec{})), errcode.WrongState, "still being made")
		wantError(f, b.Checkpoints().Remove(ctx, "saved"), errcode.Busy)
		a.Die()
		f.Equal(wait() != nil, true)
		f.Pass(2 * lease)
		f.Contains(must(b.Checkpoints().Get(ctx, "saved")).Problem, "cut short")

		checkpoint(b, model.CheckpointSpec{Name: "saved"})
		f.Equal(countInternal(b, "vm"), 2)
		must(createFrom(b, model.Spec{}))
	})
}

func TestTemplatesAreListedAndGoWithTheirImage(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		must(a.Images().Load(ctx, f.ImageArchive("local/app:1", v1.Config{}), ""))
		create(a, model.Spec{Image: "local/app:1", MemoryMiB: 256})
		create(a, model.Spec{Name: "plain"})
		byImage := map[string]model.Checkpoint{}
		for _, c := range must(a.Checkpoints().List(ctx)) {
			byImage[c.Image] = c
		}
		app := byImage["local/app:1"]
		f.Equal([]any{len(byImage), app.Kind, app.MemoryMiB, must(a.Checkpoints().Get(ctx, app.Name))}, []any{2, model.KindTemplate, 256, app})
		wantError(f, errorOf(a.Create(ctx, model.Spec{Name: "copy", From: app.Name})), errcode.Invalid, "is a template")

		f.Check(a.Images().Remove(ctx, "local/app:1"))
		f.Equal(checkpointsOf(a, model.KindTemplate), []string{byImage[fleet.Image].Name})
		f.Check(a.Checkpoints().Remove(ctx, byImage[fleet.Image].Name))
		f.Equal(countInternal(a, "template"), 0)
		must(a.Pause(ctx, "box"))
		must(snapshot.GC(ctx, a.FS(), snapshot.GCOptions{}))
		must(a.Resume(ctx, "box"))
	})
}

func TestOldStepsOfBuildsAreCollected(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a")

		f.Check(a.Open(ctx))
		create(a, model.Spec{})
		config := model.ImageConfig{Env: []string{"FROM=build"}, WorkDir: "/root"}
		checkpoint(a, model.CheckpointSpec{Name: "saved", Cold: true, Config: &config})
		checkpoint(a, model.CheckpointSpec{Name: "step", Cold: true, Kind: model.KindStep})
		must(createFrom(a, model.Spec{}))
		f.Equal(shIn(a.Jobs("copy"), "echo $FROM; pwd"), "build\n/root\n")
		f.Check(a.ShutDown(ctx))

		f.Pass(15 * 24 * time.Hour)
		b := f.NewDaemon("b")
		b.Options.GCEvery = time.Minute
		b.Serve()
		f.Pass(time.Minute + time.Second)
		all := must(b.Checkpoints().List(ctx))
		f.Equal([]any{len(all), all[0].Name}, []any{1, "saved"})
	})
}

func TestACheckpointThatCannotBeReadHidesNoOther(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{Cold: true})
		checkpoint(a, model.CheckpointSpec{Name: "saved"})
		must(f.Objects.Put(ctx, a.Store.Key("checkpoints/newer"), []byte(`{"format":99}`), objstore.Condition{}))
		all := must(a.Checkpoints().List(ctx))
		f.Equal(len(all), 2)
		f.Contains(all[0].Problem, "checkpoint newer", "upgrade snapd")
	})
}
