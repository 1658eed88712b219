package sandbox_test

import (
	"context"
	"os"
	"path/filepath"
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
)

// startTicking starts a daemon whose sandbox runs the ticker.
func startTicking(f *fleet.Fleet, spec model.Spec) *fleet.Daemon {
	a := f.Start("a")
	create(a, spec)
	detach(f, a, ticker)
	return a
}

// dieAt runs a call until the daemon makes a request to the store that matches, and kills the
// daemon there. It returns the next daemon, not started yet.
func dieAt(f *fleet.Fleet, d *fleet.Daemon, matches func(testenv.Call) bool, call func() error) *fleet.Daemon {
	var reached atomic.Bool
	dead := make(chan struct{})
	d.Objects.Before(func(_ context.Context, c testenv.Call) error {
		if !matches(c) {
			return nil
		}
		reached.Store(true)
		<-dead
		return fleet.ErrInjected
	})
	go func() { _ = call() }()
	f.Pass(time.Millisecond)
	f.Equal(reached.Load(), true)
	defer close(dead)
	return d.Die()
}

func writesAVMHead(c testenv.Call) bool {
	return c.Op == testenv.OpPut && strings.Contains(c.Key, vmHeadKey)
}

// storesTheVM matches the writes of a VM workspace that follow the save of a pause or stop.
func storesTheVM(d *fleet.Daemon) func(testenv.Call) bool {
	return func(c testenv.Call) bool {
		return writesAVMHead(c) && len(must(filepath.Glob(d.StateDir+"/vms/*/*/*/vm.json"))) > 0
	}
}

func TestTheNextDaemonAdoptsAVMWithItsOpenFiles(t *testing.T) {
	for _, mode := range []model.WorkspaceMode{model.FUSE, model.Bridge} {
		t.Run(string(mode), func(t *testing.T) {
			fleet.Run(t, func(f *fleet.Fleet) {
				a := startTicking(f, model.Spec{Workspace: "work", WorkspaceMode: mode, Mounts: []model.Mount{{Source: "s3://bucket/a", Path: "/workspace/a"}}})
				job := detach(f, a, "open file; open a/file; put before; sleep 1; put meanwhile; sleep 1; put after")
				pid := a.Host.Machine("box").PID()
				a = a.Die()
				f.Pass(2 * lease) // its lease runs out, and nobody takes it
				a.Serve()
				f.Equal(must(a.Jobs("box").Wait(ctx, job.ID, time.Minute)).ExitCode, 0)
				f.Equal(a.Host.Machine("box").PID(), pid)
				wantTicking(f, "a")
				const want = "before\nmeanwhile\nafter\n"
				f.Equal(a.Workspace("work"), files{"file": want})
				f.Equal(f.Bucket.Objects(""), files{"a/file": want})
			})
		})
	}
}

func TestLeaveHandsOverWithoutAPause(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a, b := startTicking(f, model.Spec{Workspace: "work"}), f.Start("b")
		sh(a, "write file 1")
		defer a.AtExit()()
		a.Leave(ctx)
		wantError(f, errorOf(a.Pause(ctx, "box")), errcode.Unavailable, "shutting down")
		f.Equal(b.Workspace("work"), files{"file": "1\n"})
		wantTicking(f, "a")
		f.Equal(sh(a.Die().Serve(), "cat file"), "1\n")
		wantTicking(f, "a")
	})
}

func TestAShutdownThatCannotPauseLeavesTheVMToTheNextDaemon(t *testing.T) {
	for name, hook := range map[string]testenv.Hook{
		"the store refuses": func(context.Context, testenv.Call) error { return fleet.ErrInjected },
		"the store refuses only the last write": func(_ context.Context, c testenv.Call) error {
			if writes(c, model.Paused) {
				return fleet.ErrInjected
			}
			return nil
		},
		"it is given up": func(ctx context.Context, c testenv.Call) error {
			if writesAVMHead(c) {
				<-ctx.Done()
			}
			return ctx.Err()
		},
	} {
		t.Run(name, func(t *testing.T) {
			fleet.RunBothWays(t, func(f *fleet.Fleet) {
				a := startTicking(f, model.Spec{Workspace: "work"})
				defer a.AtExit()()
				a.Objects.Before(hook)
				limited, cancel := context.WithTimeout(ctx, lease/3)
				defer cancel()
				f.Contains(a.ShutDown(limited).Error(), "wait for the next `snapd serve`", "box")
				f.Equal(sh(a.Die().Serve(), "echo adopted"), "adopted\n")
				wantTicking(f, "a")
			})
		})
	}
}

func TestADaemonDiesHalfway(t *testing.T) {
	pause := func(d *fleet.Daemon) func() error { return func() error { return errorOf(d.Pause(ctx, "box")) } }
	for name, test := range map[string]func(*fleet.Fleet, *fleet.Daemon){
		"in a resume, which leaves it paused": func(f *fleet.Fleet, a *fleet.Daemon) {
			must(a.Pause(ctx, "box"))
			a = dieAt(f, a, func(c testenv.Call) bool { return writes(c, model.Running) }, func() error { return errorOf(a.Resume(ctx, "box")) }).Serve()
			wantState(f, a, model.Paused)
			f.Equal(len(a.Host.Machines()), 0)
			must(a.Resume(ctx, "box"))
			wantTicking(f, "a")
		},
		"in a pause, whose VM then runs on": func(f *fleet.Fleet, a *fleet.Daemon) {
			a = dieAt(f, a, storesTheVM(a), pause(a))
			wantNoTicks(f)
			a.Serve()
			f.Equal(sh(a, "echo adopted"), "adopted\n")
			wantTicking(f, "a")
		},
		"with its host after the save, so the next finishes the pause": func(f *fleet.Fleet, a *fleet.Daemon) {
			a = dieAt(f, a, storesTheVM(a), pause(a))
			a.Host.PowerOff()
			wantState(f, a.Serve(), model.Paused)
			must(f.Start("b").Resume(ctx, "box"))
			wantTicking(f, "b")
		},
		"with its host after a pause was undone, which is never taken up": func(f *fleet.Fleet, a *fleet.Daemon) {
			a.Fail(testenv.OpPut, vmHeadKey)
			f.Contains(pause(a)().Error(), "runs on")
			a.Heal()
			sh(a, "write last write")
			a = a.LosePower().Serve()
			wantState(f, a, model.Lost)
			must(a.Start(ctx, "box"))
			f.Equal(sh(a, "cat last"), "write\n")
		},
		"in a create, whose VM goes too": func(f *fleet.Fleet, a *fleet.Daemon) {
			a = dieAt(f, a, writesAVMHead, func() error { return errorOf(tryCreate(a, model.Spec{Name: "new", MemoryMiB: 256})) }).Serve()
			f.Equal([]int{len(a.Host.Machines()), len(vmDirs(a.StateDir))}, []int{1, 1})
			f.Equal(must(a.Get(ctx, "new")).State, model.Lost)
			f.Equal(must(a.Start(ctx, "new")).State, model.Running)
		},
	} {
		t.Run(name, func(t *testing.T) {
			fleet.RunBothWays(t, func(f *fleet.Fleet) { test(f, startTicking(f, model.Spec{Workspace: "work"})) })
		})
	}
}

func TestNoTroubleOfADaemonEndsItsVM(t *testing.T) {
	editRecord := func(f *fleet.Fleet, edit func(string) string) (undo func()) {
		const key = "ns/default/" + recordKey
		before, _, err := f.Objects.Get(ctx, key, objstore.Range{})
		f.Check(err)
		must(f.Objects.Put(ctx, key, []byte(edit(string(before))), objstore.Condition{}))
		return func() { must(f.Objects.Put(ctx, key, before, objstore.Condition{})) }
	}
	markOf := func(d *fleet.Daemon) string { return filepath.Join(vmDirs(d.StateDir)[0], "run") }

	// Each gets the daemon that follows a dead one, and returns one that is started.
	for name, trouble := range map[string]func(*fleet.Fleet, *fleet.Daemon) *fleet.Daemon{
		"a damaged run mark": func(f *fleet.Fleet, a *fleet.Daemon) *fleet.Daemon {
			f.Check(os.WriteFile(markOf(a), []byte("\x00\x00"), 0o600))
			return a.Serve()
		},
		"a missing run mark": func(f *fleet.Fleet, a *fleet.Daemon) *fleet.Daemon {
			f.Check(os.Remove(markOf(a)))
			return a.Serve()
		},
		"a damaged record": func(f *fleet.Fleet, a *fleet.Daemon) *fleet.Daemon {
			defer editRecord(f, func(text string) string { return text[:20] })()
			a.Serve()
			f.Pass(lease)
			f.Equal(must(a.List(ctx))[0].State, model.Unreadable)
			return a
		},
		"another driver's record": func(f *fleet.Fleet, a *fleet.Daemon) *fleet.Daemon {
			defer editRecord(f, strings.NewReplacer(`"driver":"fake"`, `"driver":"other"`).Replace)()
			a.Serve()
			wantError(f, errorOf(a.Start(ctx, "box")), errcode.Busy, "may still have a VM", "--driver other", "kill process")
			return a
		},
		"a store that is away at the start": func(f *fleet.Fleet, a *fleet.Daemon) *fleet.Daemon {
			a.Fail("", "")
			defer a.Heal()
			a.Serve()
			f.Pass(3 * lease)
			f.Contains(a.Ready().Error(), "the store does not answer")
			return a
		},
		"a workspace that cannot be taken for a while": func(f *fleet.Fleet, a *fleet.Daemon) *fleet.Daemon {
			a.Fail("", "heads/work")
			defer a.Heal()
			a.Serve()
			f.Pass(lease)
			return a
		},
		"a late renewal by the dead daemon": func(f *fleet.Fleet, a *fleet.Daemon) *fleet.Daemon {
			var arrived atomic.Bool
			a.Objects.Before(func(_ context.Context, c testenv.Call) error {
				if writes(c, model.Running) && !arrived.Swap(true) {
					editRecord(f, strings.NewReplacer(`"seq":`, `"seq":1`).Replace)
				}
				return nil
			})
			a.Serve()
			f.Equal(arrived.Load(), true)
			return a
		},
		"an exit right after the adoption": func(_ *fleet.Fleet, a *fleet.Daemon) *fleet.Daemon {
			return a.Serve().Die().Serve()
		},
		"a start that is given up": func(f *fleet.Fleet, a *fleet.Daemon) *fleet.Daemon {
			cancelled, cancel := context.WithCancel(ctx)
			cancel()
			wantError(f, a.Open(cancelled), errcode.Interrupted)
			return a.Successor().Serve()
		},
	} {
		t.Run(name, func(t *testing.T) {
			fleet.Run(t, func(f *fleet.Fleet) {
				a := trouble(f, startTicking(f, model.Spec{Workspace: "work"}).Die())
				f.Pass(lease)
				f.Equal(sh(a, "write file 1; cat file"), "1\n")
				wantTicking(f, "a")
			})
		})
	}
}

func TestAGuestThatCannotBeAdoptedIsLostWithItsDisk(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a := startTicking(f, model.Spec{})
		sh(a, "write /file kept; sync")
		a = a.Die()
		a.Host.Machine("box").Hang()
		a.Serve()
		f.Pass(2 * time.Minute)
		f.Contains(wantState(f, a, model.Lost).Reason, "could not be adopted", "did not answer")
		wantNothingHere(f, a)
		must(a.Start(ctx, "box"))
		f.Equal(sh(a, "cat /file"), "kept\n")
	})
}

func TestAnAdoptedVMThatThePolicyForbids(t *testing.T) {
	adopt := func(f *fleet.Fleet, saveErr error) *fleet.Daemon {
		a := withPolicy(f, startTicking(f, model.Spec{Egress: []string{f.Bucket.Address()}}).Die(), "").WithAudit()
		a.Host.Refuse(fakevm.Save, saveErr)
		a.Serve()
		f.Pass(time.Second)
		return a
	}
	t.Run("is paused", func(t *testing.T) {
		fleet.Run(t, func(f *fleet.Fleet) {
			a := adopt(f, nil)
			wantError(f, errorOf(a.Resume(ctx, "box")), errcode.Forbidden, "egress")
			wantState(f, a, model.Paused)
		})
	})
	t.Run("or else runs on without egress", func(t *testing.T) {
		fleet.Run(t, func(f *fleet.Fleet) {
			a := adopt(f, fleet.ErrInjected)
			wantTicking(f, "a")
			r := must(execute(a.Jobs("box"), model.Command{Script: "connect " + strings.Replace(f.Bucket.Address(), ":", " ", 1)}))
			f.Contains(r.stderr, "not allowed")
			entry := a.Audited("connect")[0]
			f.Equal([]string{entry.Actor, entry.Target, entry.Outcome}, []string{"guest", f.Bucket.Address(), "denied"})
		})
	})
}

func TestACrashedVMIsLostAndStartsAnywhereOnWhatItSynced(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a, b := startTicking(f, model.Spec{}), f.Start("b")
		waiter := async(func() error {
			return errorOf(execute(a.Jobs("box"), model.Command{Script: "write /tmp/synced 1; sync; write /tmp/cached 2; write file 3; sleep 10"}))
		})
		f.Pass(time.Second)
		a.Host.Machine("box").Crash("Kernel panic: out of luck\n")
		wantError(f, waiter(), errcode.WrongState, "has ended", "out of luck")
		f.Pass(time.Second)
		f.Contains(wantState(f, b, model.Lost).Reason, "its VM ended (console: Kernel panic: out of luck)")
		f.Contains(must(b.CheckHealth(ctx, "box", time.Second)).Problem, "it is lost: its VM ended")
		wantNothingHere(f, a)
		f.Equal(len(must(b.Start(ctx, "box")).Notices), 0)
		f.Equal(sh(b, "ls /tmp; cat file"), "synced\n3\n")
	})
}

func TestAStartOnItsOwnHostDoesNotWaitForTheUpload(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		f.WholeFiles = true // otherwise a start needs the store to have the last seconds of the disk
		a := startTicking(f, model.Spec{})
		sh(a, "write /file kept; sync")
		a.Objects.Before(func(ctx context.Context, c testenv.Call) error {
			if writesAVMHead(c) {
				<-ctx.Done()
			}
			return ctx.Err()
		})
		a.Host.PowerOff()
		f.Pass(time.Second)
		a.Host.Refuse(fakevm.Boot, fleet.ErrInjected)
		f.Contains(errorOf(a.Start(ctx, "box")).Error(), "injected")
		wantState(f, a, model.Lost)
		a.Host.SetHook(nil)
		must(a.Start(ctx, "box"))
		f.Equal(sh(a, "cat /file"), "kept\n")
	})
}

// loseHost leaves box lost, with its newest disk on a host that is away. It returns that
// host's next daemon, and one that is started elsewhere.
func loseHost(f *fleet.Fleet, spec model.Spec) (a, b *fleet.Daemon) {
	a, b = f.Start("a"), f.Start("b")
	create(a, spec)
	sh(a, "write /file stored; write file committed")
	must(a.Stop(ctx, "box"))
	must(a.Start(ctx, "box"))
	a.Fail(testenv.OpPut, vmHeadKey) // or a commit in the background may store that write
	sh(a, "write /file left; sync")
	a = a.LosePower()
	wantError(f, errorOf(b.Start(ctx, "box")), errcode.Busy, `running on host "a"`)
	f.Pass(lease + time.Second)
	f.Contains(wantState(f, b, model.Lost).Reason, "its daemon on a ended")
	return a, b
}

func TestAHostThatComesBackInTimeStoresTheDisk(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a, b := loseHost(f, model.Spec{})
		a.Serve()
		f.Pass(time.Second)
		wantNothingHere(f, a)
		f.Equal(len(must(b.Start(ctx, "box")).Notices), 0)
		f.Equal(sh(b, "cat /file"), "left\n")
	})
}

func TestADiskThatWasLeftBehindBecomesASandbox(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a, b := loseHost(f, model.Spec{Labels: map[string]string{"team": "red"}})
		notices := must(b.Start(ctx, "box")).Notices
		f.Equal(sh(b, "cat /file file"), "stored\ncommitted\n")

		a.Fail(testenv.OpPut, vmHeadKey)
		a.Serve()
		f.Pass(time.Second)
		kept := must(b.List(ctx))[1]
		wantNotice(f, notices, "the root disk that was stored at", `host "a"`, "keeps it as the sandbox "+kept.Name)
		f.Pass(3 * lease)
		wantError(f, errorOf(b.Start(ctx, kept.Name)), errcode.Busy)

		a.Heal()
		f.Pass(2 * lease)
		f.Equal(vmDirs(a.StateDir), []string(nil))
		kept = must(b.Start(ctx, kept.Name))
		f.Equal(len(kept.Labels), 0)
		wantNotice(f, kept.Notices, `the root disk that sandbox box left on host "a"`)
		f.Equal(shIn(b.Jobs(kept.Name), "cat /file file"), "left\ncommitted\n")
		f.Equal(len(must(b.Delete(ctx, "box", model.DeleteOptions{})).Notices), 0)
	})
}

func TestRemovingALostSandboxGivesUpItsDisk(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a, b := loseHost(f, model.Spec{})
		wantNotice(f, must(b.Delete(ctx, "box", model.DeleteOptions{})).Notices, `only host "a" has is given up`)
		a.Serve()
		f.Pass(time.Second)
		wantNothingHere(f, a)
		f.Equal(len(must(b.List(ctx))), 0)
	})
}

func TestAnOrphanedVMIsEndedOnceItsSandboxRunsElsewhere(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a, b := startTicking(f, model.Spec{}).Die(), f.Start("b")
		f.Pass(lease + time.Second)
		disk := map[bool]string{true: "the new root disk", false: "the root disk that was stored at"}[f.WholeFiles]
		wantNotice(f, must(b.Start(ctx, "box")).Notices, disk)
		a.Serve()
		f.Equal(len(a.Host.Machines()), 0)
		f.Equal(wantState(f, a, model.Running).Host, "b")
	})
}

func TestJobsAreFrozenWhileTheLeaseIsInDoubt(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a, b := startTicking(f, model.Spec{}), f.Start("b")
		a.Fail("", "")
		f.Pass(lease * 3 / 4)
		wantNoTicks(f)
		a.Heal()
		f.Pass(lease / 4)
		wantTicking(f, "a")

		a.Fail("", "")
		f.Pass(lease + time.Second)
		ticks := len(f.Ticks("job"))
		must(b.Start(ctx, "box"))
		a.Heal()
		f.Pass(lease)
		f.Equal([]int{len(f.Ticks("job")), len(a.Host.Machines()), a.Running()}, []int{ticks, 0, 0})
		f.Equal(wantState(f, a, model.Running).Host, "b")
	})
}

func TestAResumeThatCannotThawIsLost(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := startTicking(f, model.Spec{})
		must(a.Pause(ctx, "box"))
		a.Host.Refuse(string(proto.OpThaw), fleet.ErrInjected)
		f.Contains(errorOf(a.Resume(ctx, "box")).Error(), "is lost", "thaw the jobs")
		f.Equal(wantState(f, a, model.Lost).Reason, "it could not be thawed")
	})
}
