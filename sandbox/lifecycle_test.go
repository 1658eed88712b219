package sandbox_test

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fakevm"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

func TestCreateFillsInDefaultsAndKeepsNamesApart(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		box := create(a, model.Spec{Labels: map[string]string{"team": "red"}, Env: map[string]string{"GREETING": "hi"}})
		f.Equal([]any{box.State, box.Host, box.MemoryMiB, box.CPUs, box.DiskBytes, box.WorkspaceMode, box.EnvNames, box.Platform.Driver},
			[]any{model.Running, "a", 512, 1, int64(10 << 30), model.FUSE, []string{"GREETING"}, "fake"})
		f.Equal(sh(a, "hostname; pwd; echo $GREETING"), "box\n/workspace\nhi\n")

		wantError(f, errorOf(tryCreate(b, model.Spec{})), errcode.Exists, "snapd rm box")
		f.Equal(create(b, model.Spec{IfAbsent: true}).ID, box.ID)
		create(b, model.Spec{Name: "other", Labels: map[string]string{"team": "blue"}})
		for label, want := range map[string]int{"team": 2, "team=red": 1, "size": 0} {
			f.Equal(len(must(b.List(ctx, label))), want)
		}
	})
}

func TestABadSpecLeavesNothing(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		mount := func(m model.Mount) []model.Mount {
			m.Source = "s3://bucket/data"
			return []model.Mount{m}
		}
		for message, spec := range map[string]model.Spec{
			"sandbox":             {Name: "a/b"},
			"memory":              {MemoryMiB: 1},
			"CPUs":                {CPUs: 65},
			"disk":                {DiskBytes: 1},
			"fuse or bridge":      {WorkspaceMode: "nfs"},
			"only a snapshot":     {Workspace: "work", ReadOnly: true},
			"cannot be bridged":   {Workspace: "s3://bucket/data", WorkspaceMode: model.Bridge},
			"ten years":           {Lifetime: model.Lifetime{TTL: time.Millisecond}},
			"label needs a name":  {Labels: map[string]string{"": "x"}},
			"bytes together":      {Labels: map[string]string{"x": strings.Repeat("x", 1<<16)}},
			"without '='":         {Env: map[string]string{"A=B": ""}},
			"absolute path":       {WorkspacePath: "work"},
			"read-only path":      {ReadOnlyPaths: []string{"../x"}},
			"the guest needs":     {Mounts: mount(model.Mount{Path: "/proc/x"})},
			"two things":          {Workspace: "work", Mounts: mount(model.Mount{Path: "/workspace"})},
			"needs a profile too": {Mounts: mount(model.Mount{Path: "/data", Endpoint: f.Bucket.Address()})},
			"takes no profile":    {Mounts: mount(model.Mount{Path: "/data", Anonymous: true, Profile: "p"})},
			"one short word":      {Mounts: mount(model.Mount{Path: "/data", Region: "a.test/"})},
			"has no user":         {User: "stranger"}, // which only the guest can tell
		} {
			wantError(f, errorOf(tryCreate(a, spec)), errcode.Invalid, message)
		}
		f.Equal(len(must(a.List(ctx))), 0)
		wantNothingHere(f, a)
	})
}

func TestAFailedCreateLeavesNothing(t *testing.T) {
	for _, op := range []string{fakevm.Boot, fakevm.Continue, string(proto.OpConfigure), string(proto.OpMount)} {
		t.Run(op, func(t *testing.T) {
			fleet.Run(t, func(f *fleet.Fleet) {
				a := f.Start("a")
				a.Host.Refuse(op, fleet.ErrInjected)
				wantError(f, errorOf(tryCreate(a, model.Spec{})), errcode.Failed, "start sandbox box", "injected")
				wantError(f, errorOf(a.Get(ctx, "box")), errcode.NotFound)
				wantNothingHere(f, a)
				a.Heal()
				f.Equal(create(a, model.Spec{}).State, model.Running)
			})
		})
	}
}

func TestAGuestThatDiesWhileItBootsIsQuoted(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		a.Host.SetHook(func(_ string, m *fakevm.Machine) error {
			if m != nil {
				m.Crash("booting\nKernel panic: no init\nregisters")
			}
			return nil
		})
		wantError(f, errorOf(tryCreate(a, model.Spec{})), errcode.Failed, "VM", "ended", "(console: Kernel panic: no init)")
	})
}

func TestStopKeepsTheDiskAndTheWorkspaceForAnyHost(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(a, model.Spec{})
		sh(a, "write /on-disk 1; write in-workspace 2")
		detach(f, a, "trap; "+ticker)
		for range 2 {
			f.Equal(must(a.Stop(ctx, "box")).State, model.Stopped)
		}
		wantNothingHere(f, a)
		for range 2 {
			f.Equal(must(b.Start(ctx, "box")).Host, "b")
		}
		wantNoTicks(f)
		f.Equal(sh(b, "cat /on-disk in-workspace"), "1\n2\n")
	})
}

func TestEachStateRefusesTheCallsThatDoNotFitIt(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		calls := func(d *fleet.Daemon) map[string]func() error {
			return map[string]func() error{
				"start":  func() error { return errorOf(d.Start(ctx, "box")) },
				"stop":   func() error { return errorOf(d.Stop(ctx, "box")) },
				"kill":   func() error { return errorOf(d.Kill(ctx, "box")) },
				"pause":  func() error { return errorOf(d.Pause(ctx, "box")) },
				"resume": func() error { return errorOf(d.Resume(ctx, "box")) },
				"cold":   func() error { return errorOf(d.ResumeCold(ctx, "box")) },
				"check":  func() error { return d.CheckResume(ctx, "box") },
				"fork":   func() error { return errorOf(d.Fork(ctx, "box", model.Spec{Name: "copy"})) },
				"rm":     func() error { return errorOf(d.Delete(ctx, "box", model.DeleteOptions{})) },
				"exec":   func() error { return errorOf(execute(d.Jobs("box"), model.Command{Script: ":"})) },
				"screen": func() error { return errorOf(d.Console(ctx, "box")) },
			}
		}
		for _, call := range calls(a) {
			wantError(f, call(), errcode.NotFound, "there is no sandbox box")
		}

		create(a, model.Spec{})
		for name, call := range calls(b) {
			if held, ok := errors.AsType[*model.HeldElsewhereError](call()); !ok || held.Host != "a" || held.Daemon != a.ID() {
				f.Fatalf("%s on another daemon: %+v", name, held)
			}
		}

		must(a.Pause(ctx, "box"))
		for _, name := range []string{"start", "exec", "screen"} {
			wantError(f, calls(b)[name](), errcode.WrongState, "is paused; run `snapd resume box`")
		}
		must(b.Stop(ctx, "box"))
		for _, name := range []string{"pause", "resume", "cold", "check", "fork", "exec", "screen"} {
			wantError(f, calls(b)[name](), errcode.WrongState, "is stopped; run `snapd start box`")
		}
	})
}

func TestAFailedStartLeavesItStopped(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{Workspace: "work"})
		sh(a, "write /file kept")
		must(a.Stop(ctx, "box"))

		create(a, model.Spec{Name: "rival", Workspace: "work"})
		wantError(f, errorOf(a.Start(ctx, "box")), errcode.Busy, "its workspace is held by", "sandbox rival")
		must(a.Delete(ctx, "rival", model.DeleteOptions{}))
		a.Host.Refuse(fakevm.Boot, fleet.ErrInjected)
		wantError(f, errorOf(a.Start(ctx, "box")), errcode.Failed, "injected")
		wantState(f, a, model.Stopped)
		wantNothingHere(f, a)

		a.Heal()
		must(a.Start(ctx, "box"))
		f.Equal(sh(a, "cat /file"), "kept\n")
	})
}

func TestAStopThatCannotBeStoredKeepsTheDiskOnItsHost(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(a, model.Spec{})
		sh(a, "write /file kept")
		a.Fail(testenv.OpPut, vmHeadKey)
		f.Contains(errorOf(a.Stop(ctx, "box")).Error(), "is lost, and its disk stays on this host")
		f.Pass(2 * lease)
		wantError(f, errorOf(b.Start(ctx, "box")), errcode.Busy, `lost on host "a"`)
		a.Heal()
		f.Pass(lease)
		must(b.Start(ctx, "box"))
		f.Equal(sh(b, "cat /file"), "kept\n")
	})
}

func TestKillDoesNotWaitForTheGuest(t *testing.T) {
	for name, duringPause := range map[string]bool{"alone": false, "during a stuck pause": true} {
		t.Run(name, func(t *testing.T) {
			fleet.Run(t, func(f *fleet.Fleet) {
				a := f.Start("a")
				create(a, model.Spec{Workspace: "work"})
				sh(a, "write acknowledged 1")
				a.Host.Machine("box").Hang()
				waiter := async(func() error { return errorOf(a.Jobs("box").List(ctx)) })
				if duringPause {
					pause := async(func() error { return errorOf(a.Pause(ctx, "box")) })
					defer func() { f.Contains(pause().Error(), "not paused") }()
				}
				f.Pass(time.Second)
				began := time.Now()
				f.Equal(must(a.Kill(ctx, "box")).State, model.Stopped)
				f.Equal(time.Since(began) < time.Second, true)
				wantError(f, waiter(), errcode.WrongState, "is stopped")
				wantNothingHere(f, a)
				f.Equal(a.Workspace("work"), files{"acknowledged": "1\n"})
			})
		})
	}
}

func TestSilentGuestsHoldUpNothing(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a")
		a.Options.GuestTimeout = 5 * time.Second
		a.Serve()
		for _, name := range []string{"box", "stopped", "removed", "sound"} {
			create(a, model.Spec{Name: name, Workspace: name})
			if name != "sound" {
				a.Host.Machine(name).Hang()
			}
		}
		began := time.Now()
		pause := async(func() error { return errorOf(a.Pause(ctx, "box")) })
		stop := async(func() error { return errorOf(a.Stop(ctx, "stopped")) })
		remove := async(func() error { return errorOf(a.Delete(ctx, "removed", model.DeleteOptions{})) })
		f.Pass(time.Second)
		shutDown := async(func() error { return a.ShutDown(ctx) })
		f.Pass(time.Second)
		f.Equal(must(a.Get(ctx, "sound")).State, model.Paused)

		f.Contains(pause().Error(), "is lost", "did not answer in time")
		f.Contains(stop().Error(), "is stopped, but", "may be lost")
		f.Contains(remove().Error(), "is removed, but", "may be lost")
		f.Check(shutDown())
		f.Equal(time.Since(began) < 3*a.Options.GuestTimeout, true)
		wantState(f, a, model.Lost)
		wantNothingHere(f, a)
	})
}

func TestDeleteKeepsOnlyANamedWorkspace(t *testing.T) {
	for _, state := range []model.State{model.Running, model.Paused, model.Stopped} {
		t.Run(string(state), func(t *testing.T) {
			fleet.Run(t, func(f *fleet.Fleet) {
				a := f.Start("a")
				for name, workspace := range map[string]string{"box": "work", "private": ""} {
					labels := map[string]string{"of": name}
					box := create(a, model.Spec{Name: name, Workspace: workspace, Labels: labels})
					shIn(a.Jobs(name), "write file 1")
					switch state {
					case model.Paused:
						must(a.Pause(ctx, name))
					case model.Stopped:
						must(a.Stop(ctx, name))
					}
					wantError(f, errorOf(a.Delete(ctx, name, model.DeleteOptions{ID: "another"})), errcode.NotFound, "another ID")
					f.Equal(must(a.Delete(ctx, name, model.DeleteOptions{ID: box.ID})), model.Removal{Labels: labels})
				}
				wantNothingHere(f, a)
				f.Equal(a.Workspace("work"), files{"file": "1\n"})
				f.Equal(len(snapshotsOf(a, "work")), 0)
				for _, purpose := range []string{"vm", "private"} {
					f.Equal(countInternal(a, purpose), 0)
				}
			})
		})
	}
}

func TestARemovalThatFailsHalfwayCanBeRepeated(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{})
		a.Fail("", recordKey)
		f.Contains(errorOf(a.Delete(ctx, "box", model.DeleteOptions{})).Error(), "injected")
		f.Equal(sh(a, "echo untouched"), "untouched\n")

		a.Fail("", vmHeadKey)
		f.Contains(errorOf(a.Delete(ctx, "box", model.DeleteOptions{})).Error(), "only partly removed")
		wantError(f, errorOf(a.Start(ctx, "box")), errcode.WrongState, "is removing; run `snapd rm box`")
		a.Heal()
		must(a.Delete(ctx, "box", model.DeleteOptions{}))
		wantError(f, errorOf(a.Get(ctx, "box")), errcode.NotFound)
	})
}

func TestATemplateSparesTheBoot(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b, newer := f.Start("a"), f.Start("b"), f.NewDaemon("newer")
		newer.Host.Kernel = "newer"
		newer.Serve()
		count := 0
		boots := func(d *fleet.Daemon, spec model.Spec, restoreErr error) bool {
			var booted atomic.Bool
			d.Host.SetHook(func(op string, _ *fakevm.Machine) error {
				booted.CompareAndSwap(false, op == fakevm.Boot)
				if op == fakevm.Restore {
					return restoreErr
				}
				return nil
			})
			count++
			spec.Name = "box" + strconv.Itoa(count)
			create(d, spec)
			// Nothing of an earlier sandbox comes along.
			f.Equal(shIn(d.Jobs(spec.Name), "hostname; ls /tmp; write /tmp/file 1"), spec.Name+"\n")
			return booted.Load()
		}
		f.Equal(boots(a, model.Spec{}, nil), true)
		f.Equal(boots(b, model.Spec{Workspace: "work"}, nil), false)
		f.Equal(boots(b, model.Spec{Cold: true}, nil), true)
		f.Equal(boots(b, model.Spec{MemoryMiB: 256}, nil), true)
		f.Equal(boots(newer, model.Spec{}, nil), true)
		f.Equal(boots(b, model.Spec{}, fleet.ErrInjected), true)
	})
}

func TestTheSchedulerSnapshotsPrunesAndCollects(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a")
		a.Options.SnapshotEvery, a.Options.SnapshotKeep = time.Minute, 2
		a.Serve()
		create(a, model.Spec{Workspace: "work"})
		create(a, model.Spec{Name: "private"})
		for i := range 3 {
			sh(a, "write file "+strconv.Itoa(i))
			f.Pass(2 * time.Minute) // the second look finds no change
		}
		kept := snapshotsOf(a, "work")
		f.Equal(len(kept), 2)
		f.Equal(a.Workspace("work@"+kept[0].Name), files{"file": "1\n"})
		f.Check(a.ShutDown(ctx))

		// Two weeks on, the template goes, and sandboxes that came from it do not need it.
		f.Pass(15 * 24 * time.Hour)
		a = a.Successor()
		a.Options.GCEvery, a.Options.GCGrace = time.Minute, time.Second
		a.Serve()
		packs := len(must(f.Objects.List(ctx, a.Store.Key("packs/"))))
		f.Pass(3 * time.Minute)
		f.Equal(countInternal(a, "template"), 0)
		f.Equal(len(must(f.Objects.List(ctx, a.Store.Key("packs/")))) < packs, true)
		must(a.Resume(ctx, "box"))
		f.Equal(sh(a, "cat file"), "2\n")
	})
}

func TestAWorkspaceThatCannotListenGivesANotice(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a")
		a.Options.NoControlSocket = false
		f.Check(os.WriteFile(filepath.Join(a.StateDir, "run"), nil, 0o600)) // where the sockets' directory belongs
		a.Serve()
		const notice = "wsfs commands on its host cannot reach its workspace"
		wantNotice(f, create(a, model.Spec{Workspace: "work"}).Notices, notice)

		// The sandbox works, and so do this process's own commands.
		sh(a, "write file 1")
		must(snapshot.Create(ctx, a.FS(), "work", "s", nil))
		f.Equal(a.Workspace("work@s"), files{"file": "1\n"})

		// One result carries the notice. After that it is only in the description.
		wantNotice(f, must(a.Pause(ctx, "box")).Notices, notice)
		f.Equal(len(must(a.Pause(ctx, "box")).Notices), 0)
		wantNotice(f, wantState(f, a, model.Paused).Notices, "2000-01-01T", notice)
		wantNotice(f, must(a.Resume(ctx, "box")).Notices, notice)
	})
}

func TestOneStateDirectoryServesOneManager(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		f.Contains(a.Successor().Open(ctx).Error(), "another snapd serves this store")
		f.Check(a.ShutDown(ctx))
		wantError(f, errorOf(tryCreate(a, model.Spec{})), errcode.Unavailable, "shutting down")
		f.Equal(a.Successor().Serve().ID(), a.ID())
	})
}

func TestTenSandboxesAtOnceLeaveNothing(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		descriptors := func() int { return len(must(os.ReadDir("/proc/self/fd"))) }
		before := descriptors()
		a := f.Start("a")
		var waits []func() error
		for i := range 10 {
			waits = append(waits, async(func() error { return liveALife(a.Manager, "box"+strconv.Itoa(i), i%2 == 0) }))
		}
		for _, wait := range waits {
			f.Check(wait())
		}
		wantNothingHere(f, a)
		f.Check(a.ShutDown(ctx))
		a.Store.Close()
		if after := descriptors(); after > before {
			f.Fatalf("%d descriptors were open before, and %d are now", before, after)
		}
	})
}

func liveALife(m *sandbox.Manager, name string, bridged bool) error {
	spec := model.Spec{Name: name, Image: fleet.Image}
	if bridged {
		spec.WorkspaceMode = model.Bridge
	}
	must(m.Create(ctx, spec))
	must(m.Jobs(name).Detach(ctx, model.Command{Script: "open log; loop; put line; sleep 0.01"}))
	must(m.Files(name, "").Write(ctx, "file", strings.NewReader(name), model.WriteFileOptions{}))
	must(m.Fork(ctx, name, model.Spec{Name: name + "-copy"}))
	must(m.Pause(ctx, name))
	must(m.Resume(ctx, name))
	must(m.Stop(ctx, name))
	must(m.Start(ctx, name))
	for _, each := range []string{name, name + "-copy"} {
		if got := shIn(m.Jobs(each), "cat file"); got != name {
			return errors.New(each + " has " + got)
		}
		must(m.Delete(ctx, each, model.DeleteOptions{}))
	}
	return nil
}
