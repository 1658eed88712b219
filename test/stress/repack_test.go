package stress

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"wsfs/fs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
	"wsfs/snapshot"
)

// scattered is a store whose workspace "w" has small files. Its tests run in simulated time.
type scattered struct {
	t     *testing.T
	real  *testenv.Memory
	dice  *dice
	f     *vfs.FS // holds "w"
	inos  []uint64
	files map[uint64][]byte
}

func withScattered(t *testing.T, files, commits int, test func(*testing.T, *scattered)) {
	synctest.Test(t, func(t *testing.T) {
		s := &scattered{t: t, real: testenv.NewMemory(), dice: newDice(1, 1), files: map[uint64][]byte{}}
		s.open()
		var dir vfs.Inode
		for i := range files {
			var err error
			if i%10 == 0 {
				dir, err = s.f.Create(t.Context(), vfs.RootIno, fmt.Sprint("d", i), vfs.Inode{Mode: syscall.S_IFDIR | 0o755})
				must(t, err)
			}
			n, err := s.f.Create(t.Context(), dir.Ino, fmt.Sprint("f", i), vfs.Inode{Mode: syscall.S_IFREG | 0o644})
			must(t, err)
			s.inos = append(s.inos, n.Ino)
			s.rewrite(n.Ino)
		}
		must(t, s.f.Writer().Commit(t.Context()))
		s.commit(commits)
		test(t, s)
	})
}

func (s *scattered) process(objects objstore.Store) *volume.Store {
	return process(s.t, objects, s.t.TempDir())
}

func (s *scattered) open() {
	var err error
	s.f, err = vfs.Open(s.t.Context(), s.process(s.real), "w", vfs.Options{Options: volume.Options{Create: true, Lease: 1000 * time.Hour, CommitInterval: time.Hour}})
	must(s.t, err)
	s.t.Cleanup(s.f.Writer().Abandon)
}

func (s *scattered) close() { must(s.t, s.f.Close(s.t.Context())) }

func (s *scattered) rewrite(ino uint64) {
	s.files[ino] = make([]byte, 2500)
	for i := 0; i < len(s.files[ino]); i += 8 {
		copy(s.files[ino][i:], fmt.Sprint(s.dice.n(1<<30)))
	}
	_, err := s.f.Write(s.t.Context(), ino, 0, s.files[ino], 0)
	must(s.t, err)
}

// commit makes commits that each change one file.
func (s *scattered) commit(count int) {
	for range count {
		s.rewrite(pick(s.dice, s.inos))
		must(s.t, s.f.Writer().Commit(s.t.Context()))
	}
}

func (s *scattered) tryCollect(objects objstore.Store, grace time.Duration) (snapshot.Collected, error) {
	store := (*fs.Store)(s.process(objects))
	result, err := snapshot.GC(s.t.Context(), store, snapshot.GCOptions{Grace: grace})
	if grace == 0 && err == nil {
		time.Sleep(time.Millisecond) // garbage must be older than the marking that frees it
		_, err = snapshot.GC(s.t.Context(), store, snapshot.GCOptions{})
	}
	return result, err
}

func (s *scattered) collect(grace time.Duration) snapshot.Collected {
	s.t.Helper()
	result, err := s.tryCollect(s.real, grace)
	must(s.t, err)
	return result
}

func delayed(objects objstore.Store, latency time.Duration) objstore.Store {
	slow := testenv.WithHooks(objects)
	slow.Before(func(context.Context, testenv.Call) error {
		time.Sleep(latency)
		return nil
	})
	return slow
}

// expectIn reads every file, after listing them all as `find` does.
func (s *scattered) expectIn(f *vfs.FS, files map[uint64][]byte) {
	s.t.Helper()
	ctx, got := s.t.Context(), make([]byte, 4096)
	var inos []uint64
	dirs, err := f.ReadDir(ctx, vfs.RootIno, 0, 1000, false)
	must(s.t, err)
	for _, dir := range dirs {
		must(s.t, f.Each(ctx, dir.Ino, func(l vfs.Listed) error {
			inos = append(inos, l.Ino)
			return nil
		}))
	}
	for _, ino := range inos {
		if n, err := f.Read(ctx, ino, 0, got); err != nil || !bytes.Equal(got[:n], files[ino]) {
			s.t.Fatalf("inode %d has changed: %v", ino, err)
		}
	}
	if len(inos) != len(files) {
		s.t.Fatalf("%d files of %d", len(inos), len(files))
	}
}

// unpinned reads a workspace as a reader with read-only keys does.
func (s *scattered) unpinned(objects objstore.Store, name string) *vfs.FS {
	store := s.process(objects)
	p, err := store.Resolve(s.t.Context(), volume.Spec{Workspace: name})
	must(s.t, err)
	return vfs.At(store, p.Root)
}

// coldRead returns what reading every file costs a new host, with 20 ms for each request.
func (s *scattered) coldRead() (requests int64, roundTrips int) {
	s.t.Helper()
	const latency = 20 * time.Millisecond
	counted, began := objstore.Count(delayed(s.real, latency)), time.Now()
	s.expectIn(s.unpinned(counted, "w"), s.files)
	return counted.Stats().Requests(), int(time.Since(began) / latency)
}

func (s *scattered) packs() (plain, gathered []pack.Listed) {
	all, err := s.process(s.real).Packs().List(s.t.Context())
	must(s.t, err)
	for _, p := range all {
		if p.ID.Gathered() {
			gathered = append(gathered, p)
		} else {
			plain = append(plain, p)
		}
	}
	return plain, gathered
}

func (s *scattered) head(name string) *volume.Head {
	h, err := s.process(s.real).ReadHead(s.t.Context(), name)
	must(s.t, err)
	return h
}

const forwardingKey = "ns/default/packs/" + pack.ForwardingName

func TestColdReadAfterManySmallCommits(t *testing.T) {
	files, commits := testenv.Scale(1200, 3346), testenv.Scale(180, 500)
	withScattered(t, files, 0, func(t *testing.T, s *scattered) {
		cost := func(when string, maxRequests int64, maxRoundTrips int) {
			requests, roundTrips := s.coldRead()
			if t.Logf("%s: %d requests, %d round trips", when, requests, roundTrips); requests > maxRequests || roundTrips > maxRoundTrips {
				t.Errorf("want at most %d and %d", maxRequests, maxRoundTrips)
			}
		}
		cost("fresh", 20, 15)
		s.commit(commits)
		cost("after the commits", int64(commits)+20, 40)

		counted := objstore.Count(s.real)
		_, err := s.unpinned(counted, "w").Read(t.Context(), s.inos[files/2], 0, make([]byte, 4096))
		if synctest.Wait(); err != nil || counted.Stats().Requests() > 5 {
			t.Errorf("one file: %+v, %v", counted.Stats(), err)
		}

		before := s.head("w")
		if result := s.collect(time.Hour); result.Repacked < commits*3/4 || result.Deleted > 0 {
			t.Errorf("a first collection: %+v", result)
		}
		cost("after a first collection", 25, 20)
		time.Sleep(time.Hour)
		s.collect(time.Hour)
		cost("after the grace period", 25, 20)
		if plain, gathered := s.packs(); len(plain)+len(gathered) > 4 {
			t.Errorf("%d packs and %d gathered ones are left, although the writer holds the workspace", len(plain), len(gathered))
		}
		if h := s.head("w"); h.ETag != before.ETag {
			t.Errorf("the head has changed: %+v", h)
		}
	})
}

func TestRepackingConvergesAndLeavesNothingBehind(t *testing.T) {
	withScattered(t, 200, 0, func(t *testing.T, s *scattered) {
		ctx := t.Context()
		stale := s.process(s.real).Uncached()
		defer stale.Close()
		for round := range 3 {
			s.commit(40)
			s.close()
			must(t, snapshot.Fork(ctx, (*fs.Store)(s.process(s.real)), "w", fmt.Sprint("fork", round)))
			if result := s.collect(0); result.Repacked == 0 {
				t.Fatalf("round %d: %+v", round, result)
			}
			if plain, gathered := s.packs(); len(plain) > 0 || len(gathered) > round+1 {
				t.Fatalf("round %d: %d packs, %d gathered", round, len(plain), len(gathered))
			}
			s.expectIn(vfs.At(stale, s.head("w").Root), s.files)
			fsck(t, s.real)

			counted := testenv.WithHooks(s.real)
			counted.Before(func(_ context.Context, c testenv.Call) error {
				if c.Op == testenv.OpPut && !strings.Contains(c.Key, "_gc.") {
					t.Errorf("an idle store had %s written", c.Key)
				}
				return nil
			})
			_, err := s.tryCollect(counted, 0)
			must(t, errors.Join(err, snapshot.Remove(ctx, (*fs.Store)(s.process(s.real)), fmt.Sprint("fork", round))))
			s.open()
		}
		s.close()
		must(t, snapshot.Remove(ctx, (*fs.Store)(s.process(s.real)), "w"))
		s.collect(0)
		table, err := stale.Packs().LoadForwarding(ctx)
		if plain, gathered := s.packs(); err != nil || len(plain)+len(gathered)+table.Len() > 0 {
			t.Errorf("left: %v, %v, %+v, %v", plain, gathered, table, err)
		}
	})
}

func TestForwardedPacksStayForProgramsOfFormat1(t *testing.T) {
	withScattered(t, 200, 30, func(t *testing.T, s *scattered) {
		ctx, other := t.Context(), s.process(s.real)
		must(t, snapshot.Fork(ctx, (*fs.Store)(other), "w", "fork"))
		fill(t, (*fs.Store)(other), "unrelated")
		r, err := other.Read(ctx, volume.Spec{Workspace: "w"})
		must(t, err)
		defer r.Close()
		// Such a program knows neither the table nor gathered packs.
		format1 := testenv.WithHooks(s.real)
		format1.Before(func(_ context.Context, c testenv.Call) error {
			if c.Key == forwardingKey {
				return objstore.ErrNotFound
			}
			return nil
		})
		if result := s.collect(0); result.Repacked == 0 || s.head("w").Format != 1 || s.head("fork").Format != 2 {
			t.Fatalf("beside the writer: %+v", result)
		}
		s.expectIn(s.unpinned(format1, "w"), s.files)

		s.close()
		before := s.head("w")
		s.collect(0)
		s.expectIn(s.unpinned(format1, "w"), s.files) // for the pin
		if h := s.head("w"); h.Format != 2 || h.Root != before.Root || !h.Committed.Equal(before.Committed) || s.head("unrelated").Format != 1 {
			t.Fatalf("after the writer: %+v", h)
		}

		r.Close()
		s.collect(0)
		if plain, _ := s.packs(); len(plain) != 1 {
			t.Errorf("%d packs are left", len(plain))
		}
		s.expectIn(s.unpinned(s.real, "fork"), s.files)
	})
}

func TestUnpinnedReadersHaveTheGracePeriodAcrossRepacks(t *testing.T) {
	withScattered(t, 60, 70, func(t *testing.T, s *scattered) {
		var roots []volume.Root
		var states []map[uint64][]byte
		for range 5 {
			roots, states = append(roots, s.head("w").Root), append(states, maps.Clone(s.files))
			s.commit(40)
			if result := s.collect(time.Hour); result.Repacked == 0 {
				t.Fatalf("%+v", result)
			}
			for i := max(0, len(roots)-2); i < len(roots); i++ {
				s.expectIn(vfs.At(s.process(s.real), roots[i]), states[i])
			}
			time.Sleep(40 * time.Minute)
		}
	})
}

func TestRepackingLeavesAWarmCacheWarm(t *testing.T) {
	withScattered(t, 200, 70, func(t *testing.T, s *scattered) {
		counted := objstore.Count(s.real)
		f := s.unpinned(counted, "w")
		s.expectIn(f, s.files)
		s.collect(0)
		_, err := f.Store().Packs().LoadForwarding(t.Context())
		must(t, err)
		before := counted.Stats()
		if s.expectIn(f, s.files); counted.Stats() != before {
			t.Errorf("%+v", counted.Stats().Sub(before))
		}

		// A VM's background fetch, on a host that has yet to learn of the table.
		f = vfs.At(s.process(counted), s.head("w").Root)
		var refs []pack.Ref
		for _, ino := range s.inos {
			blobs, err := s.f.Blobs(t.Context(), ino, vfs.Range{Length: 1})
			must(t, err)
			refs = append(refs, blobs...)
		}
		must(t, f.Store().Packs().Cache(t.Context(), refs, 4))
		for _, ref := range refs {
			must(t, f.Store().Packs().Read(pack.NoWait, ref, make([]byte, ref.Size)))
		}
	})
}

// A collector stops before each of its writes in turn. It either dies there, or goes on once
// another has overtaken it, which may or may not have gathered the same packs.
func TestRepackingSurvivesAStopAtEveryWrite(t *testing.T) {
	withScattered(t, 40, 25, func(t *testing.T, s *scattered) {
		s.close()
		start := s.real
		for step, reached := int64(1), true; reached; step++ {
			for _, fate := range []string{"dies", "is overtaken", "is overtaken by one that gathers nothing"} {
				s.real = start.Clone()
				var writes atomic.Int64
				var stopped atomic.Bool
				hooked, goOn := testenv.WithHooks(s.real), make(chan struct{})
				hooked.Before(func(_ context.Context, c testenv.Call) error {
					counts := c.Op == testenv.OpPut && !strings.Contains(c.Key, "_gc.") || c.Op == testenv.OpDelete && strings.HasSuffix(c.Key, "0000000")
					if counts && writes.Add(1) == step {
						stopped.Store(true)
					}
					if stopped.Load() {
						if <-goOn; fate == "dies" {
							return objstore.ErrDenied
						}
					}
					return nil
				})
				done := make(chan struct{})
				go func() {
					defer close(done)
					_, _ = s.tryCollect(hooked, 0) // it may find that it has lost its lease
				}()
				time.Sleep(2 * volume.DefaultLease)
				reached = stopped.Load()
				other := testenv.WithHooks(s.real)
				other.Before(func(_ context.Context, c testenv.Call) error {
					isWholePack := c.Op == testenv.OpGet && strings.Contains(c.Key, "packs/") && c.Key != forwardingKey && c.Range.Offset == 0 && c.Range.Length == 0
					if isWholePack && strings.HasSuffix(fate, "nothing") {
						return objstore.ErrNotFound
					}
					return nil
				})
				_, err := s.tryCollect(other, 0)
				close(goOn)
				<-done
				must(t, err)
				fsck(t, s.real)
				s.collect(0)
				s.expectIn(s.unpinned(s.real, "w"), s.files)
				if plain, gathered := s.packs(); len(plain) > 0 || len(gathered) != 1 {
					t.Fatalf("it %s at step %d: %v, %v", fate, step, plain, gathered)
				}
			}
			if !reached && step < 5 {
				t.Fatalf("the collector made only %d writes", step-1)
			}
		}
	})
}

func TestRepackingNeverTradesGoodBytesForBad(t *testing.T) {
	withScattered(t, 60, 70, func(t *testing.T, s *scattered) {
		ctx := t.Context()
		s.collect(time.Hour)
		_, gathered := s.packs()
		key := "ns/default/packs/" + gathered[0].ID.String()
		good, _, err := s.real.Get(ctx, key, objstore.Range{})
		must(t, err)
		bad := bytes.Clone(good)
		clear(bad[:len(bad)/2])
		_, err = s.real.Put(ctx, key, bad, objstore.Condition{})
		must(t, err)
		s.collect(0)
		s.expectIn(s.unpinned(s.real, "w"), s.files)

		_, err = s.real.Put(ctx, key, good, objstore.Condition{})
		must(t, err)
		s.collect(0)
		must(t, s.real.Delete(ctx, forwardingKey))
		if _, err := s.tryCollect(s.real, 0); !errors.Is(err, pack.ErrDamaged) || !strings.Contains(err.Error(), forwardingKey) {
			t.Errorf("gc without the table: %v", err)
		}
	})
}

func TestGatheredPacksAreNotTradedForADamagedCopy(t *testing.T) {
	withScattered(t, 60, 70, func(t *testing.T, s *scattered) {
		s.collect(0)
		s.commit(40)
		damaging := testenv.WithHooks(s.real)
		damaging.After(func(ctx context.Context, c testenv.Call) error {
			if c.Op != testenv.OpPut || !strings.HasSuffix(c.Key, ".gathered") {
				return c.Err
			}
			data, _, err := s.real.Get(ctx, c.Key, objstore.Range{})
			must(t, err)
			_, err = s.real.Put(ctx, c.Key, append(make([]byte, len(data)/2), data[len(data)/2:]...), objstore.Condition{})
			return err
		})
		_, err := s.tryCollect(damaging, 0)
		must(t, err)
		s.expectIn(s.unpinned(s.real, "w"), s.files)
	})
}

func TestAutomaticCollectionRunsOnceAPeriod(t *testing.T) {
	withScattered(t, 10, 0, func(t *testing.T, s *scattered) {
		ctx := t.Context()
		try := func(objects objstore.Store) bool {
			_, ran, err := snapshot.AutoGC{Every: time.Hour}.RunIfDue(ctx, (*fs.Store)(s.process(objects)))
			if err != nil {
				t.Error(err)
			}
			return ran
		}
		readOnly := testenv.WithHooks(s.real)
		readOnly.Before(func(_ context.Context, c testenv.Call) error {
			if c.Op == testenv.OpPut || c.Op == testenv.OpDelete {
				return objstore.ErrDenied
			}
			return nil
		})
		if try(readOnly) {
			t.Error("it ran with read-only keys")
		}
		for range 2 {
			var runs atomic.Int64
			var hosts sync.WaitGroup
			for i := range 4 {
				hosts.Go(func() {
					if try(delayed(s.real, time.Millisecond<<(3*i))) {
						runs.Add(1)
					}
				})
			}
			hosts.Wait()
			time.Sleep(50 * time.Minute)
			if counted := objstore.Count(s.real); runs.Load() != 1 || try(counted) || counted.Stats().Requests() != 1 {
				t.Fatalf("%d runs, and then %+v", runs.Load(), counted.Stats())
			}
			time.Sleep(10 * time.Minute)
		}

		// A writer that is silent, and pins a tree.
		_, release, err := s.f.Writer().Borrow(ctx, volume.Spec{Workspace: "w"})
		must(t, err)
		defer release()
		s.f.Writer().Abandon()
		time.Sleep(2000 * time.Hour)
		if before := s.head("w"); !try(s.real) || s.head("w").ETag != before.ETag {
			t.Error("the silent writer was replaced")
		}
		if result := s.collect(0); len(result.Revoked) != 1 {
			t.Errorf("a collection on request: %+v", result)
		}
	})
}

func TestFirstCollectionSaysWhenGarbageGoes(t *testing.T) {
	withScattered(t, 10, 0, func(t *testing.T, s *scattered) {
		s.close()
		must(t, snapshot.Remove(t.Context(), (*fs.Store)(s.process(s.real)), "w"))
		first := s.collect(time.Hour)
		time.Sleep(time.Until(first.WaitingUntil) - time.Second)
		early := s.collect(time.Hour)
		time.Sleep(time.Second)
		if due := s.collect(time.Hour); first.WaitingBytes == 0 || early.FreedBytes > 0 || due.FreedBytes != first.WaitingBytes || !due.WaitingUntil.IsZero() {
			t.Errorf("%+v\n%+v\n%+v", first, early, due)
		}
	})
}
