package sandbox_test

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fakevm"
	"wsfs/internal/testenv/fleet"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
	"wsfs/sandbox/vmm"
	"wsfs/snapshot"
)

// These tests are about VMs whose files are served. A fake guest fails its test if its memory and
// disks do not fit each other, or if its memory cannot be read.

const (
	packKey = "packs/"

	// fillMemory writes heapBytes, which is several times what one request fetches.
	fillMemory, heapBytes = "dirty 512", 512 * vmm.PageSize

	// longOutage is longer than any call to a guest may take.
	longOutage = 10 * time.Minute
)

// countUploads counts the bytes that a daemon writes from now on to VM workspaces and packs.
func countUploads(d *fleet.Daemon) *atomic.Int64 {
	var count atomic.Int64
	d.Objects.Before(func(_ context.Context, c testenv.Call) error {
		if writesAVMHead(c) || c.Op == testenv.OpPut && strings.Contains(c.Key, packKey) {
			count.Add(int64(len(c.Data)))
		}
		return nil
	})
	return &count
}

func withoutCache(f *fleet.Fleet, d *fleet.Daemon) *fleet.Daemon {
	f.Check(os.RemoveAll(filepath.Join(d.StateDir, "cache")))
	return d
}

// diskOf returns the start of the disk in the current tree of a sandbox's or checkpoint's VM workspace.
func diskOf(d *fleet.Daemon, id string) []byte {
	reader := must(d.Store.Read(ctx, volume.Spec{Workspace: volume.InternalName("vm", id)}))
	defer reader.Close()
	tree, start := vfs.New(reader), make([]byte, vmm.PageSize)
	must(tree.Read(ctx, must(tree.Resolve(ctx, vmm.DiskFile)).Ino, 0, start))
	return start
}

// collect runs the collector with no grace, and returns how many bytes it has freed.
func collect(f *fleet.Fleet, d *fleet.Daemon) int64 {
	freed := must(snapshot.GC(ctx, d.FS(), snapshot.GCOptions{})).FreedBytes
	f.Pass(time.Millisecond) // it frees only what it has found at an earlier time
	return freed + must(snapshot.GC(ctx, d.FS(), snapshot.GCOptions{})).FreedBytes
}

func vmSnapshots(d *fleet.Daemon, id string) int {
	head := must(d.Store.LiveHead(ctx, volume.InternalName("vm", id)))
	return len(must(d.Store.Snapshots(ctx, head.Snapshots)))
}

func vmJournals(d *fleet.Daemon) []string {
	return must(filepath.Glob(d.StateDir + "/workspaces/*/*/_vm.*/journal-*"))
}

func TestTheRootDiskIsInTheStoreWithinSeconds(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(a, model.Spec{})
		detach(f, a, "loop; tick job; write /count $ticks; sync; sleep 0.25") // the disk is never quiet
		f.Pass(time.Minute)
		a.LosePower()
		f.Pass(lease + time.Second)
		wantNotice(f, must(b.Start(ctx, "box")).Notices, "the root disk that was stored at")
		const mostLost = 4 * 6
		if kept := must(strconv.Atoi(strings.TrimSpace(sh(b, "cat /count")))); kept < len(f.Ticks("job"))-mostLost {
			f.Fatalf("the disk has %d of %d writes", kept, len(f.Ticks("job")))
		}
	})
}

func TestAnIdleGuestAndALocalDiskUploadNothing(t *testing.T) {
	for name, local := range map[string]bool{"idle": false, "local": true} {
		t.Run(name, func(t *testing.T) {
			fleet.Run(t, func(f *fleet.Fleet) {
				a := f.Start("a")
				create(a, model.Spec{LocalDisk: local})
				f.Equal(a.Host.Machine("box").Served(), true)
				f.Pass(10 * time.Second)
				uploaded := countUploads(a)
				if local {
					noise := make([]byte, 2000)
					must(rand.NewChaCha8([32]byte{}).Read(noise))
					sh(a, fmt.Sprintf("write /file %x; sync", noise))
				}
				f.Pass(10 * time.Minute)
				f.Equal(uploaded.Load(), int64(0))
				must(a.Delete(ctx, "box", model.DeleteOptions{}))
				f.Equal(uploaded.Load() < 1000, true) // a table of snapshots, but not the file
				wantNothingHere(f, a)
			})
		})
	}
}

func TestALocalDiskOutlivesItsDaemonAndItsHost(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(a, model.Spec{LocalDisk: true})
		sh(a, "append /file 1; sync")
		a = a.Die().Serve()
		sh(a, "append /file 2; sync")
		a.LosePower().Serve()
		f.Pass(2 * lease)
		f.Equal(must(b.Start(ctx, "box")).Notices, []string(nil))
		f.Equal(sh(b, "cat /file"), "1\n2\n")
	})
}

func TestASaveStoresOnlyWhatHasChanged(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(a, model.Spec{})
		wantUpload := func(d *fleet.Daemon, least, most int64, save func()) {
			f.Helper()
			uploaded := countUploads(d)
			if save(); uploaded.Load() < least || uploaded.Load() > most {
				f.Fatalf("a save has uploaded %d bytes, want %d to %d", uploaded.Load(), least, most)
			}
		}
		sh(a, fillMemory)
		wantUpload(a, heapBytes, 2*heapBytes, func() { checkpoint(a, model.CheckpointSpec{Name: "first"}) })
		sh(a, "dirty 1")
		wantUpload(a, vmm.PageSize, heapBytes/8, func() { checkpoint(a, model.CheckpointSpec{Name: "second"}) })
		a = a.Die().Serve() // this daemon does not know what the last has stored
		sh(a, "dirty 2")
		wantUpload(a, vmm.PageSize, heapBytes/8, func() { must(a.Pause(ctx, "box")) })
		must(b.Resume(ctx, "box"))
		sh(b, "touch; dirty 3")
		wantUpload(b, vmm.PageSize, heapBytes/8, func() { must(b.Pause(ctx, "box")) })
		must(a.Resume(ctx, "box"))
		sh(a, "touch")
	})
}

func TestWhatAGuestWritesDoesNotCountUnlessItComesUp(t *testing.T) {
	for _, state := range []model.State{model.Paused, model.Stopped} {
		t.Run(string(state), func(t *testing.T) {
			fleet.RunBothWays(t, func(f *fleet.Fleet) {
				a, b := startTicking(f, model.Spec{}), f.NewDaemon("b")
				b.Host.WholeFiles = false
				b.Serve()
				down, up := a.Pause, (*sandbox.Manager).Resume
				if state == model.Stopped {
					down, up = a.Stop, (*sandbox.Manager).Start
				}
				id := must(down(ctx, "box")).ID
				before := diskOf(a, id)
				b.Objects.Before(func(_ context.Context, c testenv.Call) error {
					if writes(c, model.Running) {
						return fleet.ErrInjected
					}
					return nil
				})
				f.Contains(errorOf(up(b.Manager, ctx, "box")).Error(), "injected")
				f.Equal(bytes.Equal(diskOf(a, id), before), false) // the guest has written

				f.Equal(diskOf(a, checkpoint(a, model.CheckpointSpec{Name: "after"}).ID), before)
				must(up(a.Manager, ctx, "box"))
				if state == model.Paused {
					wantTicking(f, "a")
				}
			})
		})
	}
}

func TestAStalledResumeDoesNotChangeTheDiskThatAnotherHostFetches(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		f.WholeFiles = true
		a := startTicking(f, model.Spec{Workspace: "s3://bucket/data"}) // which has no lease to wait for
		must(a.Pause(ctx, "box"))
		f.WholeFiles = false
		b := f.Start("b")

		// B has checked its claim, and stalls until A has looked for the snapshot of the pause.
		looked := make(chan struct{})
		b.Objects.Before(func(_ context.Context, c testenv.Call) error {
			if c.Op == testenv.OpPut && strings.Contains(c.Key, packKey) {
				b.Fail(testenv.OpPut, recordKey)
				<-looked
			}
			return nil
		})
		stalled := async(func() error { return errorOf(b.Resume(ctx, "box")) })
		f.Pass(lease + time.Second)
		var once sync.Once
		a.Objects.After(func(_ context.Context, c testenv.Call) error {
			if c.Op == testenv.OpGet && strings.Contains(c.Key, vmHeadKey) {
				once.Do(func() {
					close(looked)
					time.Sleep(time.Second)
				})
			}
			return nil
		})
		must(a.Resume(ctx, "box"))
		f.Contains(stalled().Error(), "stays paused")
		wantTicking(f, "a")
	})
}

// resumeWithoutItsHeap returns a daemon that cannot fetch any more packs. Its guest has yet to
// read most of its memory.
func resumeWithoutItsHeap(f *fleet.Fleet) *fleet.Daemon {
	a, b := startTicking(f, model.Spec{}), f.Start("b")
	sh(a, fillMemory)
	must(a.Pause(ctx, "box"))
	must(a.Resume(ctx, "box"))
	f.Pass(time.Second) // with a working set, the next resume fetches the rest only after a while
	must(a.Pause(ctx, "box"))
	must(b.Resume(ctx, "box"))
	b.Fail(testenv.OpGet, packKey)
	return b
}

// touchBefore makes a guest read all its memory when its monitor or agent is next asked for op.
func touchBefore(d *fleet.Daemon, op string) {
	var once sync.Once
	d.Host.SetHook(func(called string, m *fakevm.Machine) error {
		if called == op {
			once.Do(m.Touch)
		}
		return nil
	})
}

func TestAGuestWaitsOutAnOutage(t *testing.T) {
	pause := func(d *fleet.Daemon) error { return errorOf(d.Pause(ctx, "box")) }
	take := func(d *fleet.Daemon) error {
		return errorOf(d.Checkpoints().Create(ctx, "box", model.CheckpointSpec{Name: "c"}))
	}
	for name, test := range map[string]struct {
		stallsAt string
		call     func(*fleet.Daemon) error
	}{
		"in a job":                     {"", func(d *fleet.Daemon) error { return errorOf(execute(d.Jobs("box"), model.Command{Script: "touch"})) }},
		"in a pause":                   {string(proto.OpFlush), pause},
		"as a checkpoint begins":       {string(proto.OpFreeze), take},
		"as it runs on after the save": {fakevm.Continue, take},
	} {
		t.Run(name, func(t *testing.T) {
			fleet.Run(t, func(f *fleet.Fleet) {
				b := resumeWithoutItsHeap(f)
				touchBefore(b, test.stallsAt)
				wait := async(func() error { return test.call(b) })
				f.Pass(longOutage)
				wantNoTicks(f)
				wantNotice(f, wantState(f, b, model.Running).Problems, "waiting for the store")
				b.Heal()
				if err := wait(); err != nil {
					f.Contains(err.Error(), "runs on", "waiting for the store")
				}
				f.Pass(lease)
				sh(b, "touch")
				wantTicking(f, "b")
			})
		})
	}
}

func TestAnAdoptionWaitsOutAnOutage(t *testing.T) {
	for name, strike := range map[string]func(*fleet.Daemon){
		"for which its guest waits": func(d *fleet.Daemon) {
			d.Host.SetHook(func(op string, m *fakevm.Machine) error {
				if op == fakevm.Adopt {
					d.Fail(testenv.OpGet, packKey)
					m.Touch()
				}
				return nil
			})
		},
		"that begins once it has the root disk": func(d *fleet.Daemon) {
			d.Objects.After(func(_ context.Context, c testenv.Call) error {
				if writesAVMHead(c) {
					d.Fail(testenv.OpPut, recordKey)
				}
				return nil
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			fleet.Run(t, func(f *fleet.Fleet) {
				b := withoutCache(f, resumeWithoutItsHeap(f).Die())
				strike(b)
				b.Serve()
				f.Pass(longOutage)
				wantNoTicks(f)
				b.Heal()
				f.Pass(lease)
				sh(b, "touch")
				wantTicking(f, "b")
			})
		})
	}
}

func TestAResumeInAnOutageDoesNotAdviseGivingUpTheMemory(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := startTicking(f, model.Spec{}), f.Start("b")
		must(a.Pause(ctx, "box"))
		var outage atomic.Bool
		b.Host.SetHook(func(op string, _ *fakevm.Machine) error {
			outage.CompareAndSwap(false, op == fakevm.Restore)
			return nil
		})
		b.Objects.Before(func(_ context.Context, c testenv.Call) error {
			if c.Op == testenv.OpGet && strings.Contains(c.Key, packKey) {
				time.Sleep(time.Millisecond) // or the memory might be fetched ahead at the instant at which the outage begins
				if outage.Load() {
					return fleet.ErrInjected
				}
			}
			return nil
		})
		err := errorOf(b.Resume(ctx, "box"))
		f.Contains(err.Error(), "stays paused", "waiting for the store")
		f.Equal(errcode.Of(err) == errcode.Incompatible, false)
		b.Heal()
		must(b.Resume(ctx, "box"))
		wantTicking(f, "b")
	})
}

func TestAVMOutlivesAllThatItCameFrom(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		must(a.Images().Load(ctx, f.ImageArchive("local/app:1", v1.Config{}), ""))
		create(a, model.Spec{Image: "local/app:1"})
		sh(a, fillMemory+"; write /file kept; sync")
		checkpoint(a, model.CheckpointSpec{Name: "source"})
		must(b.Create(ctx, model.Spec{Name: "copy", From: "source"}))
		create(b, model.Spec{Name: "new", Image: "local/app:1"}) // from the template
		// A save replaces the memory in its workspace, and the guest still has the first mapped.
		shIn(b.Jobs("copy"), "dirty 400")
		f.Check(b.Checkpoints().Remove(ctx, must(b.Checkpoints().Create(ctx, "copy", model.CheckpointSpec{Name: "later"})).Name))
		b = withoutCache(f, b.Die())

		sh(a, fillMemory) // for the collector to find
		must(a.Pause(ctx, "box"))
		must(a.Delete(ctx, "box", model.DeleteOptions{}))
		f.Check(a.Checkpoints().Remove(ctx, "source"))
		f.Check(a.Images().Remove(ctx, "local/app:1"))
		f.Equal([]int{countInternal(a, "template"), countInternal(a, "image")}, []int{0, 0})
		f.Pass(longOutage)
		f.Equal(collect(f, a) > heapBytes, true)

		b.Serve()
		f.Equal(shIn(b.Jobs("copy"), "touch; sync; cat /file"), "kept\n")
		shIn(b.Jobs("new"), "touch; sync")
	})
}

func TestAPauseThatIsFinishedBuildsOnAnEarlierSave(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := startTicking(f, model.Spec{})
		sh(a, fillMemory)
		checkpoint(a, model.CheckpointSpec{Name: "earlier"})
		sh(a, "dirty 3; write /file last")
		a = dieAt(f, a, storesTheVM(a), func() error { return errorOf(a.Pause(ctx, "box")) })
		a.Host.PowerOff()
		id := wantState(f, a.Serve(), model.Paused).ID
		wantNothingHere(f, a)
		f.Equal(vmSnapshots(a, id), 1)
		b := f.Start("b")
		must(b.Resume(ctx, "box"))
		f.Equal(sh(b, "touch; cat /file"), "last\n")
	})
}

func TestTheUnsentWritesOfALeftDiskAreKeptAndThenNothingElse(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := loseHost(f, model.Spec{})
		id := must(b.Start(ctx, "box")).ID
		f.Equal(sh(b, "cat /file"), "stored\n")
		must(b.Pause(ctx, "box")) // no save removes what the journal goes on from
		must(b.Resume(ctx, "box"))
		collect(f, b)

		// A command on that host is at work on the journal.
		journal := must(os.Open(vmJournals(a)[0]))
		f.Check(syscall.Flock(int(journal.Fd()), syscall.LOCK_EX))
		withoutCache(f, a).Serve()
		f.Pass(lease)
		f.Check(journal.Close())
		f.Pass(2 * lease)
		kept := must(b.List(ctx))[1].Name
		must(b.Start(ctx, kept))
		f.Equal(shIn(b.Jobs(kept), "cat /file"), "left\n")

		must(b.Pause(ctx, "box"))
		f.Equal([]int{vmSnapshots(b, id), countInternal(b, "vm"), len(vmJournals(a))}, []int{1, 2, 0})
	})
}

func TestAVMWorkspaceKeepsNothingThatIsOfNoMoreUse(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		id := create(a, model.Spec{}).ID
		for _, name := range []string{"first", "second"} {
			must(a.Pause(ctx, "box"))
			must(a.Resume(ctx, "box"))
			f.Check(a.Checkpoints().Remove(ctx, checkpoint(a, model.CheckpointSpec{Name: name, Cold: name == "first"}).Name))
			f.Equal(vmSnapshots(a, id), 1)
		}
		must(a.Pause(ctx, "box"))

		// A resume is cut short after its guest has written, and the sandbox goes on elsewhere.
		a = dieAt(f, a, func(c testenv.Call) bool { return writes(c, model.Running) }, func() error { return errorOf(a.Resume(ctx, "box")) })
		f.Equal(len(vmJournals(a)), 1)
		f.Pass(lease + time.Second)
		must(b.Resume(ctx, "box"))
		a.Fail("", vmHeadKey)
		a.Serve().Heal()
		f.Pass(lease)
		f.Equal([]int{vmSnapshots(b, id), countInternal(b, "vm"), len(vmJournals(a))}, []int{1, 1, 0})

		must(b.Delete(ctx, "box", model.DeleteOptions{}))
		f.Equal([]int{countInternal(b, "vm"), len(b.Store.LocalNames())}, []int{0, 0})
	})
}

func TestAStalledCopyLeavesNothingOnceItIsRemoved(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(a, model.Spec{})
		must(a.Pause(ctx, "box"))
		var stalled atomic.Bool
		removed := make(chan struct{})
		a.Objects.Before(func(_ context.Context, c testenv.Call) error {
			if writesAVMHead(c) || stalled.Load() {
				stalled.Store(true)
				<-removed
			}
			return nil
		})
		wait := async(func() error { return errorOf(a.Checkpoints().Create(ctx, "box", model.CheckpointSpec{Name: "c"})) })
		f.Pass(lease + time.Second)
		f.Check(b.Checkpoints().Remove(ctx, "c"))
		close(removed)
		f.Contains(wait().Error(), "another daemon")
		f.Equal([]int{countInternal(b, "vm"), countInternal(b, "private")}, []int{1, 1})
	})
}

func TestAnAdoptionOffersNoMemoryUnderTheNameOfAnother(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		f.WholeFiles = true
		a := f.Start("a")
		create(a, model.Spec{Lifetime: model.Lifetime{ExpirePaused: time.Hour}})
		checkpoint(a, model.CheckpointSpec{Name: "first"})
		// The record goes on naming that save, and the store gets a later one.
		sh(a, "write /file later")
		a.Fail(testenv.OpPut, "due/")
		f.Contains(errorOf(a.Pause(ctx, "box")).Error(), "runs on")
		a.LosePower()
		f.Pass(lease + time.Second)

		f.WholeFiles = false
		b := f.Start("b")
		must(b.Start(ctx, "box"))
		b = b.Die().Serve()
		sh(b, "sync")
		must(b.Create(ctx, model.Spec{Name: "copy", From: "first"}))
		shIn(b.Jobs("copy"), "touch")
	})
}

func TestASandboxGetsBackTheWritesOfAWriterThatTheCollectorReplaced(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		id := create(a, model.Spec{}).ID
		sh(a, "write /file unsent; sync")
		a = a.Die()
		f.Pass(2 * time.Hour)
		f.Check(must(b.Store.Open(ctx, volume.InternalName("vm", id), volume.Options{Purpose: "gc", KeepsTree: true})).Close(ctx))

		a.Serve()
		f.Pass(lease)
		f.Contains(wantState(f, b, model.Lost).Reason, "could not be adopted")
		f.Equal([]int{countInternal(b, "vm"), len(vmJournals(a)), len(must(b.Start(ctx, "box")).Notices)}, []int{1, 0, 0})
		f.Equal(sh(b, "cat /file"), "unsent\n")
	})
}
