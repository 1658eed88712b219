package volume

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/testenv"
)

func allHeads(t *testing.T, s *Store) []*Head {
	t.Helper()
	heads, err := s.Heads(t.Context(), nil)
	check(t, err)
	return heads
}

func TestOnlyTombstonesHaveTheirSize(t *testing.T) {
	h := (&Head{}).successor(Live)
	h.Format, h.Seq, h.Origin, h.Log = NewestHead, 1<<63, "source", []byte("log")
	h.bury()
	data, err := h.encode()
	check(t, err)
	if got, err := decodeHead(data); err != nil || len(data) != tombstoneSize || got.Format != FormatVersion || got.ID != h.ID || !got.isVersion(h) {
		t.Errorf("%q reads as %+v, %v", data, got, err)
	}
	if shortest, _ := (&Head{State: Live}).encode(); len(shortest) <= 2*tombstoneSize {
		t.Errorf("a live head can have as few as %d bytes", len(shortest))
	}
}

func TestEachLifeOfANameLeavesAnotherTombstone(t *testing.T) {
	for name, objects := range map[string]objstore.Store{"directory": testenv.Dir(t).Open(t), "memory": testenv.NewMemory()} {
		counted := objstore.Count(objects)
		s, seen := newHost(t, counted), map[Token]bool{}
		for life := range 4 {
			w := open(t, s, Options{})
			if life%2 == 0 {
				check(t, w.Delete(t.Context()))
			} else {
				check(t, errors.Join(w.Close(t.Context()), s.Drop(t.Context(), "w")))
			}
			before := counted.Stats()
			h, again := allHeads(t, s)[0], allHeads(t, s)[0]
			names, err := s.HeadNames(t.Context())
			if cost := counted.Stats().Sub(before); cost.Gets > 0 || h.State != Deleted || seen[h.ID] || again.ID != h.ID || len(names) > 0 || err != nil {
				t.Errorf("%s, life %d: %+v for %+v; names %q, %v", name, life, h, cost, names, err)
			}
			seen[h.ID] = true
		}
	}
}

func TestHeadThatWasCutShortIsNoTombstone(t *testing.T) {
	s := newHost(t, testenv.NewMemory())
	data, _ := (&Head{}).successor(Live).encode()
	for _, size := range []int{0, tombstoneSize - 1, tombstoneSize + 1} {
		_, err := s.objects.Put(t.Context(), s.Key("heads/w"), data[:size], objstore.Condition{})
		check(t, err)
		if _, err := s.Heads(t.Context(), nil); !errors.Is(err, pack.ErrDamaged) {
			t.Errorf("%d bytes: %v", size, err)
		}
	}
}

func TestDeleteWhoseReplyWasLostSucceeds(t *testing.T) {
	objects := testenv.WithHooks(testenv.NewMemory())
	w := open(t, newHost(t, objects), Options{})
	objects.After(func(_ context.Context, c testenv.Call) error {
		if c.Op == testenv.OpPut && len(c.Data) == tombstoneSize {
			return objstore.ErrConflict // as a retry gets
		}
		return c.Err
	})
	check(t, w.Delete(t.Context()))
	if w.Status().Lost {
		t.Error("the writer took its own tombstone for another's")
	}
}

func TestLongTombstonesShrinkOnceAndNeverOverALiveHead(t *testing.T) {
	objects := objstore.Count(testenv.NewMemory())
	s := newHost(t, objects)
	for _, name := range []string{"old", "w"} {
		line, _ := json.Marshal((&Head{}).successor(Deleted))
		_, err := objects.Put(t.Context(), s.Key("heads/"+name), withChecksum(append(line, '\n')), objstore.Condition{})
		check(t, err)
	}
	stale := allHeads(t, s)
	check(t, open(t, s, Options{}).Close(t.Context()))
	check(t, s.TidyRemoved(t.Context(), stale))

	before := objects.Stats()
	heads := allHeads(t, s)
	check(t, s.TidyRemoved(t.Context(), heads))
	if cost := objects.Stats().Sub(before); cost.Gets != 1 || cost.Puts != 0 || heads[0].State != Deleted || heads[1].State != Live {
		t.Errorf("%s and %s, for %+v", heads[0].State, heads[1].State, cost)
	}
}

func TestClosedAndRemovedWorkspacesLeaveNoDirectory(t *testing.T) {
	ctx, objects := t.Context(), testenv.NewMemory()
	here, there := newHost(t, objects), newHost(t, objects)
	expect := func(when string, names ...string) {
		t.Helper()
		if got := here.LocalNames(); !slices.Equal(got, names) {
			t.Errorf("%s this host has %q", when, got)
		}
	}
	if _, err := here.Open(ctx, "typo", Options{}); !errors.Is(err, ErrNotFound) {
		t.Fatal(err)
	}
	w := open(t, here, Options{})
	check(t, errors.Join(write(ctx, w, "key", 10), w.Close(ctx)))
	expect("after a close")

	crashAndRemove := func(w *Writer) {
		w.Abandon()
		check(t, open(t, there, Options{TakeOver: true}).Delete(ctx))
		check(t, here.TidyRemoved(ctx, allHeads(t, here)))
	}
	crashAndRemove(open(t, here, Options{}))
	expect("after a crash with nothing to store")

	w = open(t, here, Options{HoldBack: true})
	check(t, write(ctx, w, "unstored", 10))
	crashAndRemove(w)
	if expect("after a crash with changes", "w"); len(here.Stranded()) != 1 {
		t.Errorf("stranded: %q", here.Stranded())
	}
}

func TestRemovingEmptyDirectoriesFailsNoOpen(t *testing.T) {
	s := newHost(t, testenv.NewMemory())
	ctx, stop := context.WithCancel(t.Context())
	var others sync.WaitGroup
	defer others.Wait()
	defer stop()
	others.Go(func() {
		for sleep(ctx, 1) == nil {
			s.HasDeadJournal(ctx, "w")
		}
	})
	for n := range 20 {
		w := open(t, s, Options{})
		check(t, errors.Join(write(ctx, w, fmt.Sprint(n), 10), w.Close(ctx)))
	}
}

func TestDamagedWorkspaceCanBeRemoved(t *testing.T) {
	for _, lost := range []string{"log", "snapshots"} {
		synctest.Test(t, func(t *testing.T) {
			ctx := t.Context()
			s := newHost(t, testenv.NewMemory())
			w := open(t, s, Options{})
			if lost == "log" {
				syncPages(t, w, 0, 20)
				headWithBlobs(t, s)
			} else {
				_, err := w.Snapshot(ctx, Snapshot{Name: "s"})
				check(t, err)
			}
			packs, err := s.packs.List(ctx)
			check(t, err)
			for _, p := range packs {
				check(t, s.packs.Delete(ctx, p.ID))
			}
			cold := s.Uncached()
			defer cold.Close()
			if _, busy := errors.AsType[*BusyError](cold.Remove(ctx, "w")); !busy {
				t.Fatal("a workspace was removed under its writer")
			}
			w.Abandon()
			check(t, cold.Remove(ctx, "w"))
			if h := allHeads(t, s)[0]; h.State != Deleted || len(s.LocalNames()) > 0 {
				t.Errorf("without its %s the workspace is %s, and this host has %q", lost, h.State, s.LocalNames())
			}
		})
	}
}
