package sandbox_test

import (
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"wsfs/internal/guest/proto"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fakevm"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

// mirrorTime is the longest that a small change waits for the mirror.
const mirrorTime = 4 * time.Second

func TestABridgeIsMirroredWithinSeconds(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(a, bridged)
		for _, before := range []func(){
			func() {},
			func() { must(a.Pause(ctx, "box")); must(a.Resume(ctx, "box")) },
			func() { must(a.Checkpoints().Create(ctx, "box", model.CheckpointSpec{Name: "saved"})) },
			func() { a = a.Die().Serve() },
			func() { must(a.Stop(ctx, "box")); must(a.Start(ctx, "box")) },
		} {
			before()
			content := sh(a, "append file more; cat file")
			f.Pass(mirrorTime)
			f.Equal(b.Workspace("work"), files{"file": content})
		}

		var calls atomic.Int64
		a.Host.SetHook(func(string, *fakevm.Machine) error {
			calls.Add(1)
			return nil
		})
		f.Pass(time.Hour)
		f.Equal(calls.Load(), int64(0))
	})
}

func TestTheMirrorGoesOnAfterAFailure(t *testing.T) {
	for name, fail := range map[string]func(*fleet.Daemon){
		"of an upload":        func(a *fleet.Daemon) { a.Fail(testenv.OpPut, packKey) },
		"to tell the guest":   func(a *fleet.Daemon) { a.Host.Refuse(string(proto.OpBridgeMark), fleet.ErrInjected) },
		"in mid-transfer":     func(a *fleet.Daemon) { a.Host.Refuse(string(proto.OpPipeRead), fleet.ErrInjected) },
		"to write the record": func(a *fleet.Daemon) { a.Fail(testenv.OpPut, recordKey) },
	} {
		for _, dies := range []bool{false, true} {
			t.Run(name, func(t *testing.T) {
				fleet.Run(t, func(f *fleet.Fleet) {
					a := f.Start("a")
					create(a, bridged)
					sh(a, "write first 1")
					fail(a)
					f.Pass(mirrorTime)
					if a.Heal(); dies {
						a = a.Die().Serve()
					}
					sh(a, "write second 2")
					f.Pass(time.Minute)
					f.Equal(f.Start("b").Workspace("work"), files{"first": "1\n", "second": "2\n"})
					f.Equal(workspaceNames(a), []string{"work"})
				})
			})
		}
	}
}

func TestTheMirrorSaysWhenItIsOverTheQuota(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a")
		a.Options.WorkspaceQuota = 1 << 16
		create(a.Serve(), bridged)
		must(a.Files("box", "").Write(ctx, "large", strings.NewReader(strings.Repeat("x", 1<<17)), model.WriteFileOptions{}))
		f.Pass(lease)
		sh(a, "rm large; write small 1")
		f.Pass(time.Minute)
		f.Equal(f.Start("b").Workspace("work"), files{"small": "1\n"})
		wantNotice(f, must(a.Stop(ctx, "box")).Notices, "only on the sandbox's disk", "quota")
	})
}

func TestStatusSaysWhileTheMirrorIsBehind(t *testing.T) {
	for cause, holdUp := range map[string]func(*fleet.Daemon){
		fleet.ErrInjected.Error(): func(a *fleet.Daemon) { a.Host.Refuse(string(proto.OpPipeRead), fleet.ErrInjected) },
		"has not ended":           func(a *fleet.Daemon) { a.SetStoreDelay(packKey, 3*time.Minute) },
	} {
		t.Run(cause, func(t *testing.T) {
			fleet.Run(t, func(f *fleet.Fleet) {
				a := f.Start("a")
				create(a, bridged)
				sh(a, "write file 1")
				holdUp(a)
				f.Pass(time.Minute)
				f.Equal(len(must(a.Get(ctx, "box")).Notices), 0)
				f.Pass(time.Minute)
				wantNotice(f, must(a.Get(ctx, "box")).Notices, "only on the sandbox's disk", cause)
				a.Heal()
				f.Pass(5 * time.Minute)
				notices := must(a.Get(ctx, "box")).Notices
				wantNotice(f, notices[len(notices)-1:], "has caught up")
			})
		})
	}
}

func TestALostHostCostsABridgeOnlySeconds(t *testing.T) {
	// After each of these, the stored disk is in use, and knows of no transfer to the present daemon.
	for name, change := range map[string]func(*fleet.Fleet, *fleet.Daemon) *fleet.Daemon{
		"resumed": func(f *fleet.Fleet, a *fleet.Daemon) *fleet.Daemon {
			must(a.Pause(ctx, "box"))
			must(a.Resume(ctx, "box"))
			f.Pass(20 * time.Second)
			a.Fail(testenv.OpPut, vmHeadKey)
			return a
		},
		"adopted": func(_ *fleet.Fleet, a *fleet.Daemon) *fleet.Daemon {
			a = a.Die().Serve()
			sh(a, "ls") // which waits for the adoption
			a.Fail(testenv.OpPut, vmHeadKey)
			return a
		},
	} {
		t.Run(name, func(t *testing.T) {
			fleet.RunBothWays(t, func(f *fleet.Fleet) {
				a, b := f.Start("a"), f.Start("b")
				create(a, bridged)
				sh(a, "write file stored; sync")
				f.Pass(20 * time.Second)
				a = change(f, a)
				sh(a, "write file mirrored")
				f.Pass(mirrorTime)
				a.LosePower()
				f.Pass(2 * lease)
				must(b.Start(ctx, "box"))
				f.Equal(sh(b, "cat file"), "mirrored\n")
				f.Equal(workspaceNames(b), []string{"work"})
			})
		})
	}
}

func TestADiskThatWasRolledBackIsNotTakenForAnOlderOne(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, bridged)
		must(a.Checkpoints().Create(ctx, "box", model.CheckpointSpec{Name: "saved"}))
		sh(a, "write file later")
		f.Pass(mirrorTime)
		must(snapshot.Create(ctx, a.FS(), "work", "later", nil))
		must(a.Rollback(ctx, "box", "saved", model.RollbackOptions{}))
		sh(a, "write file other; sync")
		must(a.Kill(ctx, "box"))
		must(snapshot.Restore(ctx, a.FS(), "work@later"))
		notices := must(a.Start(ctx, "box")).Notices
		f.Equal(sh(a, "cat file"), "later\n")
		wantNotice(f, notices, "box-unpersisted-")
		f.Equal(a.Workspace(workspaceNames(a)[0]), files{"file": "other\n"})
	})
}

func TestAfterALostHostTheNewerOfDiskAndWorkspaceCounts(t *testing.T) {
	// The stored disk gets no further than "stored", and the mirror gets to "mirrored".
	diskLags := func(f *fleet.Fleet, a *fleet.Daemon) {
		sh(a, "write file stored; sync")
		must(a.Kill(ctx, "box"))
		must(a.Start(ctx, "box"))
		sh(a, "write file stored too; sync")
		f.Pass(20 * time.Second)
		a.Fail(testenv.OpPut, vmHeadKey)
		sh(a, "write file mirrored")
		f.Pass(mirrorTime)
	}
	for name, c := range map[string]struct {
		work       func(*fleet.Fleet, *fleet.Daemon)
		edit       bool
		want, kept string
	}{
		"the workspace": {work: diskLags, want: "mirrored\n"},
		"the disk": {want: "stored\n", work: func(f *fleet.Fleet, a *fleet.Daemon) {
			sh(a, "write file mirrored")
			f.Pass(mirrorTime)
			a.Host.Refuse(string(proto.OpPipeOpen), fleet.ErrInjected)
			sh(a, "write file stored; sync")
			f.Pass(20 * time.Second)
		}},
		"if that is unknown, both are kept": {work: diskLags, edit: true, want: "edited\n", kept: "stored too\n"},
	} {
		t.Run(name, func(t *testing.T) {
			fleet.Run(t, func(f *fleet.Fleet) {
				a, b := f.Start("a"), f.Start("b")
				create(a, bridged)
				c.work(f, a)
				a.LosePower()
				f.Pass(2 * lease)
				if c.edit {
					hydrate(f, b, "work", files{"file": "edited\n"})
				}
				notices := must(b.Start(ctx, "box")).Notices
				f.Equal(sh(b, "cat file"), c.want)
				f.Equal(b.Workspace("work"), files{"file": c.want})
				if kept := workspaceNames(b)[0]; c.kept == "" {
					f.Equal(kept, "work")
				} else {
					wantNotice(f, notices, kept)
					f.Equal(b.Workspace(kept), files{"file": c.kept})
				}
			})
		})
	}
}

func TestABridgeTakesOnlyWhatItLacks(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, large := f.Start("a"), strings.Repeat("x", 1<<17)
		hydrate(f, a, "work", files{"large": large, "gone": ""})
		must(snapshot.Create(ctx, a.FS(), "work", "s", nil))
		create(a, bridged)
		create(a, model.Spec{Name: "reader", Workspace: "work@s", WorkspaceMode: model.Bridge, ReadOnly: true})
		a.Host.Hydrated.Store(0)
		stay := func() (model.Sandbox, error) { return model.Sandbox{}, nil }
		for name, around := range map[string][2]func() (model.Sandbox, error){
			"running": {stay, stay},
			"paused":  {func() (model.Sandbox, error) { return a.Pause(ctx, "box") }, func() (model.Sandbox, error) { return a.Resume(ctx, "box") }},
			"stopped": {func() (model.Sandbox, error) { return a.Stop(ctx, "box") }, func() (model.Sandbox, error) { return a.Start(ctx, "box") }},
		} {
			must(around[0]())
			hydrate(f, a, "work", files{"large": large, name: name})
			must(around[1]())
			f.Equal(sh(a, "ls; cat "+name), "large\n"+name+"\n"+name)
		}
		must(a.Stop(ctx, "reader"))
		must(a.Start(ctx, "reader"))
		if taken := a.Host.Hydrated.Load(); taken > int64(len(large)) {
			f.Errorf("the disks took %d bytes", taken)
		}
	})
}

func TestAnAgentThatDoesNotMirrorGoesOnWorking(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.NewDaemon("a"), f.Start("b")
		a.Host.NoMirror = true
		create(a.Serve(), bridged)
		sh(a, "write file 1")
		wantNotice(f, must(a.Pause(ctx, "box")).Notices, "only at a snapshot", "stop and start")
		f.Equal(b.Workspace("work"), files{"file": "1\n"})
		hydrate(f, b, "work", files{"file": "2\n"})
		must(b.Resume(ctx, "box"))
		f.Equal(sh(b, "cat file; write file 3"), "2\n")
		must(b.Stop(ctx, "box"))
		must(b.Start(ctx, "box"))
		sh(b, "append file 4")
		f.Pass(mirrorTime)
		f.Equal(a.Workspace("work"), files{"file": "3\n4\n"})
	})
}
