package stress

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"wsfs/fs"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
	"wsfs/snapshot"
)

// Collectors with no grace period at all repack, and race each other, writers, forks, deletes, names
// that are used again, and crashes. Any of them may stall at any request, for longer than a lease.
func TestCollectorRacesEveryone(t *testing.T) {
	var freed, compacted, revoked, forked, checked, paged, logs, repacked, forwarded, remade atomic.Int64
	seeds := testenv.Scale(3, 18)
	if testing.Short() {
		seeds = 1
	}
	eachSeed(t, seeds, func(t *testing.T, seed uint64) {
		real := testenv.NewMemory()
		for round := range uint64(testenv.Scale(2, 3)) {
			var actors, collectors sync.WaitGroup
			done := make(chan struct{})
			for i := range uint64(6) {
				a := newActor(t, real, newDice(seed, round<<8|i))
				if i < 2 {
					collectors.Go(func() {
						for running := true; running; {
							result := a.collect()
							freed.Add(int64(result.Deleted))
							compacted.Add(int64(result.Compacted))
							repacked.Add(int64(result.Repacked))
							revoked.Add(int64(len(result.Revoked)))
							select {
							case <-done:
								running = false
							case <-time.After(2 * time.Millisecond):
							}
						}
					})
					continue
				}
				actors.Go(func() {
					for range 12 {
						a.act()
					}
					forked.Add(a.forks)
					paged.Add(a.paged)
					logs.Add(a.logs)
					remade.Add(a.remade)
				})
			}
			actors.Wait()
			close(done)
			collectors.Wait()
			checked.Add(fsck(t, real).Chunks)
			forwarded.Add(packsOnlyGathered(t, real))
		}
		deleteEverything(t, real)
	})
	counts := fmt.Sprintf("%d packs freed, %d compacted, %d writers revoked, %d forks, %d chunks checked, %d paged trees, %d logs in blobs, %d packs gathered, %d read only there, %d names made again", freed.Load(), compacted.Load(), revoked.Load(), forked.Load(), checked.Load(), paged.Load(), logs.Load(), repacked.Load(), forwarded.Load(), remade.Load())
	if t.Log(counts); seeds > 1 && os.Getenv("WSFS_RUNS") == "" && min(freed.Load(), compacted.Load(), revoked.Load(), forked.Load(), checked.Load(), paged.Load(), logs.Load(), repacked.Load(), forwarded.Load(), remade.Load()) == 0 {
		t.Error("the race left something out")
	}
}

// packsOnlyGathered counts the packs that are forwarded and have been deleted.
func packsOnlyGathered(t *testing.T, real *testenv.Memory) int64 {
	ctx, packs := deadline(t), process(t, real, t.TempDir()).Packs()
	listed, listErr := packs.List(ctx)
	table, err := packs.LoadForwarding(ctx)
	must(t, errors.Join(listErr, err))
	gone := maps.Collect(table.All())
	for _, p := range listed {
		delete(gone, p.ID)
	}
	return int64(len(gone))
}

const raceLease = 25 * time.Millisecond

type actor struct {
	t       *testing.T
	ctx     context.Context
	dice    *dice
	objects *testenv.Hooked
	dir     string
	forks   int64
	paged   int64 // writers that ended with paged chunks
	logs    int64 // series of syncs that left blobs in the head
	remade  int64 // workspaces that were made under the name of one just removed
}

func newActor(t *testing.T, real *testenv.Memory, d *dice) *actor {
	a := &actor{t: t, ctx: deadline(t), dice: d, objects: testenv.WithHooks(real), dir: t.TempDir()}
	a.objects.Before(func(context.Context, testenv.Call) error {
		if d.oneIn(25) {
			time.Sleep(time.Duration(d.n(int(3 * raceLease))))
		}
		return nil
	})
	return a
}

// start returns a new process, with nothing in memory that could hide a loss.
func (a *actor) start() *volume.Store {
	_ = os.RemoveAll(a.dir + "/cache")
	return process(a.t, a.objects, a.dir)
}

func (a *actor) collect() snapshot.Collected {
	if a.dice.oneIn(8) { // as if the other collector had stalled past its lease
		_ = a.start().Drop(a.ctx, volume.InternalName("gc", "lease"))
	}
	result, err := snapshot.GC(a.ctx, (*fs.Store)(a.start()), snapshot.GCOptions{})
	if err != nil && !errors.Is(err, fs.ErrInUse) && !errors.Is(err, fs.ErrLeaseLost) {
		a.t.Errorf("gc: %v", err)
	}
	return result
}

func (a *actor) anyName() string { return fmt.Sprint("w", a.dice.n(10)) }

// name is mostly that of a workspace that exists.
func (a *actor) name() string {
	names := []string{a.anyName()}
	heads, _ := a.start().Heads(a.ctx, nil)
	for _, h := range heads {
		if h.State == volume.Live && !volume.IsInternal(h.Name) {
			names = append(names, h.Name)
		}
	}
	return pick(a.dice, names)
}

func (a *actor) spec() string { return a.name() + pick(a.dice, []string{"", "", "", "@s0", "@s1"}) }

// act does one thing. Most fail at times, by meeting somebody else; fsck judges.
func (a *actor) act() {
	s := a.start()
	switch a.dice.n(11) {
	case 10:
		a.merge(s)
	case 0, 1:
		// A move, so that the fork alone holds the data.
		from := a.spec()
		if snapshot.Fork(a.ctx, (*fs.Store)(s), from, a.anyName()) == nil {
			a.forks++
			_ = snapshot.Remove(a.ctx, (*fs.Store)(s), from)
		}
	case 2:
		_ = snapshot.Remove(a.ctx, (*fs.Store)(s), a.spec())
	case 3:
		a.readPinned(s)
	case 4:
		a.scatter(s, a.name())
	case 5:
		a.remake(s)
	default:
		a.write(s)
	}
}

// merge brings new data from a fork into a workspace, while the fork is being removed.
func (a *actor) merge(s *volume.Store) {
	store, into, from := (*fs.Store)(s), a.name(), a.anyName()
	_ = snapshot.Fork(a.ctx, store, into, from)
	a.scatter(s, from)
	other, delay := (*fs.Store)(process(a.t, a.objects, a.t.TempDir())), time.Duration(a.dice.n(int(raceLease)))
	var removal sync.WaitGroup
	defer removal.Wait()
	removal.Go(func() {
		time.Sleep(delay)
		_ = snapshot.Remove(a.ctx, other, from)
	})
	_, _ = snapshot.Merge(a.ctx, store, from, into, snapshot.MergeOptions{Prefer: "from", Exclude: pick(a.dice, [][]string{nil, {"a*"}})})
}

// scatter leaves enough small packs for a collector to gather.
func (a *actor) scatter(s *volume.Store, name string) (created bool) {
	f, err := vfs.Open(a.ctx, s, name, vfs.Options{Options: volume.Options{Create: true, Lease: 4 * raceLease}})
	if err != nil {
		return false
	}
	defer f.Writer().Abandon()
	for i := 0; i < 18 && err == nil; i++ {
		var n vfs.Inode
		if n, err = f.Create(a.ctx, vfs.RootIno, volume.NewToken().String(), vfs.Inode{Mode: syscall.S_IFREG | 0o644}); err == nil {
			_, err = f.Write(a.ctx, n.Ino, 0, fmt.Append(nil, a.dice.n(1000)), 0)
			err = errors.Join(err, f.Writer().Commit(a.ctx))
		}
	}
	_ = f.Close(a.ctx)
	return f.Writer().Created()
}

// remake removes a workspace and uses its name again: for new data, or for the old, which a fork has
// kept under another name meanwhile.
func (a *actor) remake(s *volume.Store) {
	store, name, aside := (*fs.Store)(s), a.name(), a.anyName()
	kept := a.dice.oneIn(2) && snapshot.Fork(a.ctx, store, name, aside) == nil
	switch {
	case snapshot.Remove(a.ctx, store, name) != nil:
	case kept && snapshot.Fork(a.ctx, store, aside, name) == nil:
		a.remade++
		_ = snapshot.Remove(a.ctx, store, aside)
	case a.scatter(s, name):
		a.remade++
	}
}

func (a *actor) readPinned(s *volume.Store) {
	r, err := s.Read(a.ctx, volume.Spec{Workspace: a.name()})
	if errors.Is(err, pack.ErrDamaged) {
		a.t.Errorf("a head cannot be read: %v", err)
	}
	if err != nil {
		return
	}
	defer r.Close()
	time.Sleep(time.Duration(a.dice.n(int(2 * raceLease))))
	if _, err := load(a.ctx, vfs.New(r)); err != nil {
		a.t.Errorf("a pinned tree cannot be read: %v", err)
	}
}

func (a *actor) write(s *volume.Store) {
	opts := volume.Options{Create: true, Lease: raceLease, CommitInterval: pick(a.dice, []time.Duration{3 * time.Millisecond, 3 * time.Millisecond, time.Hour})}
	f, err := vfs.Open(a.ctx, s, a.name(), vfs.Options{Options: opts})
	if err != nil {
		return
	}
	w := f.Writer()
	defer w.Abandon()
	m, err := load(a.ctx, f)
	for steps := a.dice.n(40); steps > 0 && err == nil; steps-- {
		name := fmt.Sprint("s", a.dice.n(2))
		switch a.dice.n(16) {
		case 0:
			_, _ = w.Snapshot(a.ctx, volume.Snapshot{Name: name})
		case 1:
			err = w.RemoveSnapshots(a.ctx, func(all []volume.Snapshot) (names []string, _ error) {
				for _, s := range all {
					names = append(names, s.Name)
				}
				return names, nil
			})
		case 2:
			_ = f.Replace(a.ctx, nil, func(volume.Root) (volume.Root, error) {
				kept, err := w.FindSnapshot(a.ctx, name)
				return kept.Root, err
			})
			m, err = load(a.ctx, f)
		case 3:
			if err = a.rebuild(f, m); err == nil {
				m, err = load(a.ctx, f)
			}
		case 4, 5:
			err = w.Commit(a.ctx)
		case 6:
			if a.dice.oneIn(3) {
				a.borrow(f)
				m, err = load(a.ctx, f)
			}
		case 7:
			for n := 0; n < 6 && err == nil; n++ {
				_, err = m.writeSynced(a.ctx, a.dice, f)
			}
			if h, err := s.ReadHead(a.ctx, w.Name()); err == nil && len(h.LogBlobs) > 0 {
				a.logs++
			}
		default:
			err = m.step(a.ctx, a.dice, f)
		}
	}
	root, release := w.Pin()
	if release(); root.Paged {
		a.paged++
	}
	if !a.dice.oneIn(3) {
		_ = f.Close(a.ctx)
	}
}

// borrow moves the tree of another workspace to f.
func (a *actor) borrow(f *vfs.FS) {
	from, _ := volume.ParseSpec(a.spec())
	root, release, err := f.Writer().Borrow(a.ctx, from)
	if err != nil {
		return
	}
	defer release()
	_ = snapshot.Remove(a.ctx, (*fs.Store)(a.start()), from.String())
	_ = f.Replace(a.ctx, nil, func(volume.Root) (volume.Root, error) { return root, nil })
}

// rebuild is a hydrate that reuses chunks, which the workspace drops meanwhile.
func (a *actor) rebuild(f *vfs.FS, m model) error {
	b, err := f.NewBuilder(a.ctx)
	if err != nil {
		return err
	}
	defer b.Close()
	for _, name := range m.paths(syscall.S_IFREG) {
		n := m[name]
		_, truncateErr := f.SetAttr(a.ctx, n.ino, vfs.SetSize, vfs.Inode{})
		if err := errors.Join(truncateErr, b.Add(name, vfs.Inode{Mode: n.mode, Size: uint64(len(n.data))}, nil), b.Write(0, n.data)); err != nil {
			return err
		}
	}
	if err := f.Writer().Commit(a.ctx); err != nil {
		return err
	}
	time.Sleep(time.Duration(a.dice.n(int(raceLease))))
	return b.Install(nil, false)
}

func deleteEverything(t *testing.T, real *testenv.Memory) {
	ctx, s := deadline(t), process(t, real, t.TempDir())
	heads, err := s.Heads(ctx, nil)
	must(t, err)
	for _, h := range heads {
		switch h.State {
		case volume.Live:
			w, err := s.Open(ctx, h.Name, volume.Options{TakeOver: true})
			must(t, err)
			must(t, w.Delete(ctx))
		case volume.Pending:
			must(t, s.DropPending(ctx, h))
		}
	}
	_, err = snapshot.GC(ctx, (*fs.Store)(s), snapshot.GCOptions{})
	must(t, err)
	left, err := real.List(ctx, "")
	must(t, err)
	if table, err := s.Packs().LoadForwarding(ctx); err != nil || table.Len() > 0 {
		t.Errorf("the forwarding table after everything was deleted: %+v, %v", table, err)
	}
	for _, object := range left {
		if object.Key == forwardingKey {
			continue
		}
		name, isHead := strings.CutPrefix(object.Key, s.Key("heads/"))
		if h, _ := s.ReadHead(ctx, name); !isHead || h.State != volume.Deleted {
			t.Errorf("%s is left after everything was deleted", object.Key)
		}
	}
}

// The orders of events that the race is unlikely to meet, each forced.
func TestCollectorSeesForksMadeWhileItLooks(t *testing.T) {
	for _, moves := range []int{1, 2, 3, 4, 5} { // the fifth is during a watch
		real, ctx := testenv.NewMemory(), deadline(t)
		other := (*fs.Store)(process(t, real, t.TempDir()))
		content := fill(t, other, "w0")

		// Whenever the collector is about to read the head that has the data, the
		// data moves on to a workspace that its listing did not show.
		hooked, at := testenv.WithHooks(real), 0
		var listings int
		var mu sync.Mutex
		hooked.Before(func(_ context.Context, c testenv.Call) error {
			mu.Lock()
			defer mu.Unlock()
			if c.Op == testenv.OpList && strings.HasSuffix(c.Key, "packs/") {
				listings++
			}
			if c.Op != testenv.OpGet || at >= listings*moves || !strings.HasSuffix(c.Key, fmt.Sprint("heads/w", at)) {
				return nil
			}
			at++
			return errors.Join(snapshot.Fork(ctx, other, fmt.Sprint("w", at-1), fmt.Sprint("w", at)), snapshot.Remove(ctx, other, fmt.Sprint("w", at-1)))
		})
		result, err := snapshot.GC(ctx, (*fs.Store)(process(t, hooked, t.TempDir())), snapshot.GCOptions{})
		if must(t, err); at < moves || result.LiveBytes < int64(len(content)) {
			t.Fatalf("after %d moves the collector found %d live bytes", at, result.LiveBytes)
		}
		expectFile(t, real, fmt.Sprint("w", at), content)
	}
}

// The collector reads the borrower before the borrowing, and the source after its removal.
func TestCollectorSeesABorrowingMadeWhileItLooks(t *testing.T) {
	real, ctx := testenv.NewMemory(), deadline(t)
	other := process(t, real, t.TempDir())
	content := fill(t, (*fs.Store)(other), "source")
	f, err := vfs.Open(ctx, other, "borrower", vfs.Options{Options: volume.Options{Create: true, Lease: time.Hour}})
	must(t, err)
	t.Cleanup(f.Writer().Abandon)
	must(t, f.Writer().Commit(ctx))

	hooked, borrowerRead := testenv.WithHooks(real), make(chan struct{})
	var listings atomic.Int64
	marking := func(c testenv.Call, name string) bool {
		return listings.Load() == 1 && c.Op == testenv.OpGet && strings.HasSuffix(c.Key, "heads/"+name)
	}
	noteRead := sync.OnceFunc(func() { close(borrowerRead) })
	hooked.After(func(_ context.Context, c testenv.Call) error {
		if c.Op == testenv.OpList && strings.HasSuffix(c.Key, "packs/") {
			listings.Add(1)
		} else if marking(c, "borrower") {
			noteRead()
		}
		return c.Err
	})
	move := sync.OnceValue(func() error {
		<-borrowerRead
		root, release, err := f.Writer().Borrow(ctx, volume.Spec{Workspace: "source"})
		if err != nil {
			return err
		}
		defer release()
		err = f.Replace(ctx, nil, func(volume.Root) (volume.Root, error) { return root, nil })
		return errors.Join(err, snapshot.Remove(ctx, (*fs.Store)(other), "source"))
	})
	hooked.Before(func(_ context.Context, c testenv.Call) error {
		if marking(c, "source") {
			return move()
		}
		return nil
	})
	result, err := snapshot.GC(ctx, (*fs.Store)(process(t, hooked, t.TempDir())), snapshot.GCOptions{Grace: time.Hour})
	if must(t, err); result.LiveBytes < int64(len(content)) {
		t.Fatalf("the collector found %d live bytes of %d", result.LiveBytes, len(content))
	}
	_, err = snapshot.GC(ctx, (*fs.Store)(other), snapshot.GCOptions{})
	must(t, err)
	expectFile(t, real, "borrower", content)
}

func TestCollectorKeepsTheBlobsOfALogUntilItIsCommitted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, ctx := newMeteredFile(t), t.Context()
		collect := func() {
			_, err := snapshot.GC(ctx, (*fs.Store)(process(t, m.real, t.TempDir())), snapshot.GCOptions{})
			time.Sleep(time.Millisecond) // garbage must be older than the marking that frees it
			_, again := snapshot.GC(ctx, (*fs.Store)(process(t, m.real, t.TempDir())), snapshot.GCOptions{})
			must(t, errors.Join(err, again))
			expectFile(t, m.real, "w", m.model.data)
		}
		for range 8 {
			m.write(len(m.model.data), m.noise(volume.PageSize))
			must(t, m.Sync(ctx))
			synctest.Wait()
		}
		h, err := m.Store().ReadHead(ctx, "w")
		if must(t, err); len(h.LogBlobs) == 0 {
			t.Fatal("the log has no blobs")
		}
		collect()
		fsck(t, m.real)
		must(t, m.Writer().Commit(ctx))
		collect()
		if _, err := m.Store().Packs().Index(ctx, h.LogBlobs[0].Pack); !errors.Is(err, pack.ErrMissing) {
			t.Errorf("the pack of a committed log: %v", err)
		}
	})
}

func TestBorrowingThatStallsPastItsSourceFails(t *testing.T) {
	real, ctx := testenv.NewMemory(), deadline(t)
	other, hooked := (*fs.Store)(process(t, real, t.TempDir())), testenv.WithHooks(real)
	fill(t, other, "source")
	w, err := process(t, hooked, t.TempDir()).Open(ctx, "late", volume.Options{Create: true, Lease: time.Hour})
	must(t, err)
	t.Cleanup(w.Abandon)
	stall := sync.OnceValue(func() error { return snapshot.Remove(ctx, other, "source") })
	hooked.Before(func(_ context.Context, c testenv.Call) error {
		if c.Op == testenv.OpPut {
			return stall()
		}
		return nil
	})
	if _, _, err := w.Borrow(ctx, volume.Spec{Workspace: "source"}); !errors.Is(err, fs.ErrNotFound) {
		t.Fatalf("borrow: %v, want ErrNotFound", err)
	}
}

func TestForkThatStallsPastItsSourceFails(t *testing.T) {
	real, ctx := testenv.NewMemory(), deadline(t)
	other := (*fs.Store)(process(t, real, t.TempDir()))
	fill(t, other, "source")
	hooked := testenv.WithHooks(real)
	stall := sync.OnceValue(func() error {
		err := snapshot.Remove(ctx, other, "source")
		_, gcErr := snapshot.GC(ctx, other, snapshot.GCOptions{})
		return errors.Join(err, gcErr)
	})
	hooked.Before(func(_ context.Context, c testenv.Call) error {
		if c.Op == testenv.OpPut {
			return stall()
		}
		return nil
	})
	if err := snapshot.Fork(ctx, (*fs.Store)(process(t, hooked, t.TempDir())), "source", "late"); !errors.Is(err, fs.ErrNotFound) {
		t.Fatalf("fork: %v, want ErrNotFound", err)
	}
	if list, err := other.List(ctx); err != nil || len(list) > 0 {
		t.Fatalf("workspaces: %v, %v", list, err)
	}
}

// A fork that stalled claims a tree that is gone, until it checks its source.
func TestCollectorDoesNotTakeAStalledForkForDamage(t *testing.T) {
	real, ctx := testenv.NewMemory(), deadline(t)
	other := (*fs.Store)(process(t, real, t.TempDir()))
	fill(t, other, "source")
	collect := func() error {
		_, err := snapshot.GC(ctx, (*fs.Store)(process(t, real, t.TempDir())), snapshot.GCOptions{})
		return err
	}
	hooked, claimed := testenv.WithHooks(real), false
	var meanwhile error
	hooked.Before(func(_ context.Context, c testenv.Call) error {
		if c.Op == testenv.OpPut && !claimed {
			claimed = true
			return errors.Join(snapshot.Remove(ctx, other, "source"), collect())
		} else if claimed && strings.HasSuffix(c.Key, "heads/source") {
			meanwhile = collect()
		}
		return nil
	})
	if err := snapshot.Fork(ctx, (*fs.Store)(process(t, hooked, t.TempDir())), "source", "late"); !errors.Is(err, fs.ErrNotFound) {
		t.Fatalf("fork: %v, want ErrNotFound", err)
	}
	if !errors.Is(meanwhile, fs.ErrInUse) || errors.Is(meanwhile, pack.ErrDamaged) {
		t.Fatalf("gc beside the fork: %v, want ErrInUse", meanwhile)
	}
	must(t, collect())
}

func TestCollectorStopsAtAFailedListing(t *testing.T) {
	real, ctx := testenv.NewMemory(), deadline(t)
	content := fill(t, (*fs.Store)(process(t, real, t.TempDir())), "w")
	for _, broken := range []string{"heads/", "heads/w", "pins/", "packs/"} {
		hooked := testenv.WithHooks(real)
		hooked.Before(func(_ context.Context, c testenv.Call) error {
			if strings.Contains(c.Key, broken) && (c.Op == testenv.OpList || broken != "heads/" && c.Op == testenv.OpGet) {
				return pack.ErrDamaged
			}
			return nil
		})
		if _, err := snapshot.GC(ctx, (*fs.Store)(process(t, hooked, t.TempDir())), snapshot.GCOptions{}); err == nil {
			t.Errorf("gc succeeded without %s", broken)
		}
		expectFile(t, real, "w", content)
	}
}

func fill(t *testing.T, s *fs.Store, name string) []byte {
	ctx := deadline(t)
	content := make([]byte, 300_000)
	for i, d := 0, newDice(1, 1); i < len(content); i++ {
		content[i] = byte(d.n(256))
	}
	f, err := vfs.Open(ctx, (*volume.Store)(s), name, vfs.Options{Options: volume.Options{Create: true}})
	must(t, err)
	n, err := f.Create(ctx, vfs.RootIno, "file", vfs.Inode{Mode: syscall.S_IFREG | 0o644})
	must(t, err)
	_, err = f.Write(ctx, n.Ino, 0, content, 0)
	must(t, errors.Join(err, f.Close(ctx)))
	return content
}

func expectFile(t *testing.T, real *testenv.Memory, name string, want []byte) {
	t.Helper()
	var got bytes.Buffer
	must(t, snapshot.ReadFile(deadline(t), (*fs.Store)(process(t, real, t.TempDir())), name, "file", &got))
	if !bytes.Equal(got.Bytes(), want) {
		t.Fatalf("the file in %s has changed", name)
	}
}
