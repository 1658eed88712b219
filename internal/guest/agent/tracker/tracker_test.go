package tracker

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/changes"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/churn"
	"wsfs/internal/testenv/trees"
	"wsfs/internal/workspace/mirror"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

func TestMain(m *testing.M) {
	testenv.PreferMemory()
	testenv.Main(m)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

var exactly = ops.PersistOptions{WriteOptions: tarutil.WriteOptions{Compression: tarutil.Plain, AllLinks: true}}

// newDisk mounts an ext4 of the test's own, so that it has no other events, and is quick to sync.
func newDisk(t *testing.T) string {
	testenv.RequireRoot(t)
	testenv.RequireMount(t)
	dir := t.TempDir()
	script := "truncate -s 256M image; mkdir disk; mke2fs -q -t ext4 -b 4096 -I 256 -J size=4 image; mount -o loop,noatime image disk"
	sh(t, dir, script)
	t.Cleanup(func() { must(0, unix.Unmount(dir+"/disk", unix.MNT_DETACH)) })
	return dir + "/disk"
}

func sh(t *testing.T, dir, script string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "sh", "-ec", script)
	cmd.Dir = dir
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", script, err, out)
	}
}

// bridge joins a directory and a workspace, as a daemon and its agent do.
type bridge struct {
	*testing.T
	*Tracker
	ctx    context.Context
	path   string
	fs     *vfs.FS
	owners vfs.OwnerMap
}

func newBridge(t *testing.T, disk string) *bridge {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	t.Cleanup(cancel)
	store := must(volume.OpenStore(ctx, volume.Config{Store: testenv.Dir(t).Config, StateDir: t.TempDir()}))
	t.Cleanup(store.Close)
	b := &bridge{T: t, ctx: ctx, path: must(os.MkdirTemp(disk, "")), owners: vfs.OwnerMap{Stored: vfs.Owner{UID: 1, GID: 2}}}
	b.fs = must(vfs.Open(ctx, store, "work", vfs.Options{Options: volume.Options{Create: true}}))
	must(0, b.fs.Writer().Commit(ctx))
	b.Tracker = New(must(os.Open(b.path)), func() []string { return []string{"/proc/self"} })
	t.Cleanup(func() {
		b.Close()
		must(0, errors.Join(b.dir.Close(), b.fs.Close(ctx), os.RemoveAll(b.path)))
	})
	b.teach(false)
	return b
}

func (b *bridge) tree() volume.Root {
	root, release := b.fs.Writer().Pin()
	b.Cleanup(release)
	return root
}

func (b *bridge) shown() *vfs.FS { return b.fs.Showing(b.owners) }

func (b *bridge) listing() *bytes.Buffer {
	var listing bytes.Buffer
	must(0, mirror.List(b.ctx, b.shown(), &listing))
	return &listing
}

func (b *bridge) teach(trusted bool) { must(0, b.Learn(b.listing(), trusted)) }

// persist returns the size of the stream.
func (b *bridge) persist(jobs Jobs) int {
	b.Helper()
	var stream bytes.Buffer
	must(b.Send(b.ctx, &stream, jobs))
	size, revision := stream.Len(), b.fs.Revise(b.ctx, b.tree())
	defer revision.Close()
	if _, err := mirror.Receive(revision, &stream, b.owners, tarutil.Limits{}); err != nil {
		b.Fatal(err)
	}
	must(0, revision.Install())
	b.Confirm()
	return size
}

// restore gives the workspace another tree, and the directory a patch. It returns the size of that.
func (b *bridge) restore(root volume.Root, byContent bool) int {
	before := b.tree()
	must(0, b.fs.Replace(b.ctx, nil, func(volume.Root) (volume.Root, error) { return root, nil }))
	var stream bytes.Buffer
	paths := must(mirror.Between(b.ctx, b.fs.Store(), before, root))
	if byContent {
		must(0, b.Compare(b.ctx, b.listing(), &stream))
		paths = must(mirror.ReadPaths(&stream))
	}
	must(paths.WritePatch(b.ctx, b.shown(), &stream, exactly))
	size := stream.Len()
	must(b.Update(b.ctx, &stream, true, nil))
	if byContent {
		b.teach(true)
		b.wantNoChanges()
	}
	return size
}

func (b *bridge) wantNoChanges() {
	b.Helper()
	if size := b.persist(nil); size > 1 {
		b.Fatalf("it sent %d bytes, although nothing has changed", size)
	}
}

func (b *bridge) wantWorkspace(want trees.Tree) {
	b.Helper()
	var archive bytes.Buffer
	dir := b.TempDir()
	must(ops.Persist(b.ctx, b.shown(), &archive, exactly))
	must(tarutil.ExtractDir(b.ctx, &archive, dir, tarutil.ExtractOptions{}))
	want.Check(b, dir, 0)
	must(0, os.RemoveAll(dir))
	fault := func(ino uint64, problem string) { b.Errorf("inode %d: %s", ino, problem) }
	if must(0, b.fs.Check(b.ctx, fault, func(uint64, pack.Ref) error { return nil })); b.Failed() || b.fs.Usage().Unlinked > 0 {
		b.Fatalf("the workspace has %+v", b.fs.Usage())
	}
}

func (b *bridge) wantSame() {
	b.Helper()
	b.wantWorkspace(trees.Scan(b, b.path))
}

// busyJob works all the time, unless it is frozen. It notes the tree at each freeze.
type busyJob struct {
	b      *bridge
	mu     sync.Mutex
	frozen trees.Tree
}

func (j *busyJob) Freeze() (func(), bool, error) {
	j.mu.Lock()
	j.frozen = trees.Scan(j.b, j.b.path)
	return j.mu.Unlock, true, nil
}

func (*busyJob) NeedCPU() bool { return true }

func (b *bridge) persistBeside(w *churn.Worker) {
	job := &busyJob{b: b}
	ctx, stop := context.WithCancel(b.ctx)
	var working sync.WaitGroup
	working.Go(func() {
		for steps := 0; ctx.Err() == nil && steps < 300; steps++ {
			job.mu.Lock()
			w.Work(1)
			job.mu.Unlock()
		}
	})
	defer working.Wait()
	defer stop()
	b.persist(job)
	b.wantWorkspace(job.frozen)
}

// loseEvents runs do after an overflow.
func (b *bridge) loseEvents(w *churn.Worker, do func()) {
	b.watcher.mu.Lock()
	defer b.watcher.mu.Unlock()
	must(0, w.Flood())
	do()
	if b.watcher.read(); !b.watcher.events.overflowed {
		b.Fatal("the events did not overflow")
	}
}

func TestTheMirrorFollowsRandomWork(t *testing.T) {
	disk := newDisk(t)
	for seed := range testenv.Scale[uint64](4, 100) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			b, random := newBridge(t, disk), rand.New(rand.NewPCG(seed, 1))
			w := churn.New(b.path, seed)
			defer w.Close()
			var earlier []volume.Root
			for round := range 24 {
				w.Work(random.IntN(80))
				switch kind := random.IntN(9); {
				case round == 12:
					b.persist(nil)
					time.Sleep(clockTick) // so that change times are relied on
					b.persist(nil)
					b.loseEvents(w, func() { w.Work(30) })
				case kind == 0: // the host refuses it
					must(b.Send(b.ctx, io.Discard, nil))
					w.Work(20)
				case kind == 1: // a start after a crash
					b.teach(false)
				case kind == 2:
					b.persist(nil)
					w.WriteMapped()
				case kind <= 4 && len(earlier) > 0:
					b.persist(nil)
					b.restore(earlier[random.IntN(len(earlier))], kind == 4)
					b.wantSame()
					w.Work(20)
				case kind <= 7:
					b.persistBeside(w)
					continue
				}
				b.persist(nil)
				b.wantSame()
				earlier = append(earlier, b.tree())
			}
			if files := len(trees.Scan(t, b.path)); b.persist(nil) > 0 && len(b.nodes) > files {
				t.Errorf("the index has %d files, and the disk %d", len(b.nodes), files)
			}
		})
	}
}

func TestOnlyTheDifferenceIsSent(t *testing.T) {
	b := newBridge(t, newDisk(t))
	sh(t, b.path, "mkdir -p a/b; cd a/b; seq 200000 > large; for n in $(seq 200); do seq 1000 > $n; done; truncate -s 1T sparse")
	b.persist(nil)
	first := b.tree()
	const few = 500
	for _, c := range []struct {
		script string
		most   int
	}{
		{"mv a c", few},
		{"mv c/b/large moved; ln moved link", few},
		{"printf x | dd of=link bs=1 seek=500000 conv=notrunc", changes.ChunkSize + few},
		{"echo more >> moved", changes.ChunkSize},
		{"echo end >> c/b/sparse", few},
		{"echo new > c/b/7; mv c a; mv moved a/b/large; rm link", few},
	} {
		sh(t, b.path, c.script)
		if size := b.persist(nil); size > c.most {
			t.Errorf("%s: sent %d bytes, want at most %d", c.script, size, c.most)
		}
	}
	b.wantSame()
	sh(t, b.path, "rm a/b/sparse")
	b.persist(nil)
	before := b.tree()
	for _, trusted := range []bool{true, false} {
		b.teach(trusted)
		b.wantNoChanges()
	}
	sh(t, b.path, "chmod 644 a/b/1; touch -r a/b/2 ../time; seq 1000 > a/b/2; touch -r ../time a/b/2")
	if b.persist(nil); b.tree() != before || first == before {
		t.Error("the tree has changed, although its files have not")
	}

	sh(t, b.path, "echo other > a/b/8; rm a/b/9")
	for _, byContent := range []bool{false, true} {
		b.persist(nil)
		edited := b.tree()
		if size := b.restore(before, byContent); size > 20<<10 {
			t.Errorf("a patch for two files has %d bytes", size)
		}
		b.wantSame()
		before = edited
	}
}

func TestAStartComparesMoreThanTimes(t *testing.T) {
	b := newBridge(t, newDisk(t))
	const level = "; touch -h -d @1000 *"
	sh(t, b.path, "echo 1 > file; ln -s 1 link; ln link linked; echo 1 > joined; cp joined joined2"+level)
	b.persist(nil)
	sh(t, b.path, "echo 2 > file; ln -sf 2 link; ln -f link linked; ln -f joined joined2"+level)
	b.teach(false)
	b.persist(nil)
	b.wantSame()
}

func TestTrustEndsWithTheListing(t *testing.T) {
	b := newBridge(t, newDisk(t))
	sh(t, b.path, "echo 1 > file; touch -d @1000 file")
	b.persist(nil)
	b.teach(true)
	sh(t, b.path, "echo 2 > file; touch -d @1000 file") // the host has failed to ask for a Send, and has thawed the jobs
	b.persist(nil)
	b.wantSame()
}

func TestWaitEndsForChangesThatTheHostDidNotTake(t *testing.T) {
	b := newBridge(t, newDisk(t))
	b.persist(nil)
	sh(t, b.path, "echo 1 > file")
	must(b.Send(b.ctx, io.Discard, nil))
	if changed, _, _, err := b.peek(true); !changed {
		t.Errorf("it would wait for another change (error: %v)", err)
	}
}

func TestWaitEndsOnlyForAChange(t *testing.T) {
	t.Parallel()
	b := newBridge(t, newDisk(t))
	wantQuiet := func(wantPoll bool) {
		t.Helper()
		changed, poll, _, err := b.peek(true)
		if changed || poll != wantPoll || err != nil {
			t.Fatalf("changed: %v, polling: %v, error: %v", changed, poll, err)
		}
	}
	b.persist(nil)
	sh(t, filepath.Dir(b.path), "echo elsewhere > file")
	wantQuiet(false)

	w := churn.New(b.path, 0)
	defer w.Close()
	must(0, w.Map("file"))
	w.WriteMapped()
	must(0, b.Wait(b.ctx))
	time.Sleep(clockTick)
	b.persist(nil)
	wantQuiet(true)
	w.WriteMapped()
	must(0, b.Wait(b.ctx))
	b.persist(nil)
	b.wantSame()
}

// slowHost takes no data until the jobs that it has seen frozen are thawed.
type slowHost struct {
	b       *bridge
	thawed  chan struct{}
	freezes int
}

func (h *slowHost) Freeze() (func(), bool, error) {
	if h.freezes++; h.freezes == 1 {
		must(0, os.WriteFile(h.b.path+"/file", bytes.Repeat([]byte("x"), 2*changes.Buffer), 0o644))
	}
	thawed := make(chan struct{})
	h.thawed = thawed
	return func() { close(thawed) }, true, nil
}

func (*slowHost) NeedCPU() bool { return false }

func (h *slowHost) Write(data []byte) (int, error) {
	<-h.thawed
	return len(data), nil
}

func TestASlowHostDoesNotKeepTheJobsFrozen(t *testing.T) {
	t.Parallel()
	b := newBridge(t, newDisk(t))
	host := &slowHost{b: b}
	if must(b.Send(b.ctx, host, host)); host.freezes < 2 {
		t.Error("it took a pass for one point in time, although the jobs ran during it")
	}
}

func TestWithoutEventsAllIsCompared(t *testing.T) {
	b := newBridge(t, newDisk(t))
	b.Close()
	b.watcher, b.noEvents = nil, errors.New("none")
	for _, script := range []string{"mkdir d; echo 1 > d/file; mknod d/device c 1 3", "echo 2 > d/file"} {
		sh(t, b.path, script)
		if omitted := must(b.Send(b.ctx, io.Discard, nil)); omitted.Count != 1 || !strings.Contains(omitted.First[0], "d/device") {
			t.Errorf("it left out %+v", omitted)
		}
	}
	sh(t, b.path, "rm d/device")
	b.persist(nil)
	b.wantSame()
	if err := b.Wait(b.ctx); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("Wait returned %v", err)
	}
}
