package volume

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/testenv"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newHost(t *testing.T, objects objstore.Store) *Store {
	s, err := NewStore(objects, "id", Config{StateDir: t.TempDir(), CacheSize: MinCacheSize, Log: slog.New(slog.DiscardHandler)})
	check(t, err)
	t.Cleanup(s.Close)
	return s
}

func open(t *testing.T, s *Store, opts Options) *Writer {
	opts.Create, opts.CommitInterval = true, time.Hour
	w, err := s.Open(t.Context(), "w", opts)
	check(t, err)
	t.Cleanup(w.Abandon)
	return w
}

func write(ctx context.Context, w *Writer, key string, size int) error {
	return w.Update(ctx, func(tx *Tx) error {
		tx.Attach([]byte(strings.Repeat(key, size)[:size]))
		tx.Patch(key, 0, size)
		return nil
	})
}

// stall makes the PUTs of matching keys wait until release is called.
func stall(objects *testenv.Hooked, part string) (entered <-chan struct{}, release func()) {
	arrived, gate := make(chan struct{}, 1000), make(chan struct{})
	objects.Before(func(ctx context.Context, c testenv.Call) error {
		if c.Op != testenv.OpPut || !strings.Contains(c.Key, part) {
			return nil
		}
		arrived <- struct{}{}
		select {
		case <-gate:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	return arrived, func() { close(gate) }
}

func TestSmallSyncIsOnePutThatOtherHostsSee(t *testing.T) {
	objects := objstore.Count(testenv.NewMemory())
	w := open(t, newHost(t, objects), Options{Lease: time.Hour})
	check(t, write(t.Context(), w, "key", 4096))
	before := objects.Stats()
	check(t, errors.Join(w.Sync(t.Context()), w.Sync(pack.NoWait)))
	if cost := objects.Stats().Sub(before); cost.Requests() != 1 {
		t.Errorf("a small sync cost %+v", cost)
	}
	other := newHost(t, objects)
	r, err := other.Read(t.Context(), Spec{Workspace: "w"})
	check(t, err)
	defer r.Close()
	got := make([]byte, 3)
	check(t, r.View(t.Context(), func(tx *Tx) error { return tx.Chunk("key", 3, 3).Read(t.Context(), other, got) }))
	if string(got) != "key" {
		t.Errorf("read %q", got)
	}
}

func TestSyncsAtOneTimeShareAPut(t *testing.T) {
	objects := testenv.WithHooks(testenv.NewMemory())
	counted := objstore.Count(objects)
	w := open(t, newHost(t, counted), Options{Lease: time.Hour})
	before := counted.Stats()
	_, release := stall(objects, "heads/")
	var syncs sync.WaitGroup
	for i := range 16 {
		check(t, write(t.Context(), w, fmt.Sprint(i), 100))
		syncs.Go(func() {
			if err := w.Sync(t.Context()); err != nil {
				t.Error(err)
			}
		})
	}
	release()
	syncs.Wait()
	if puts := counted.Stats().Sub(before).Puts; puts > 2 {
		t.Errorf("16 syncs cost %d PUTs", puts)
	}
}

func TestWritersWaitAtTheBudgetAndReadersDoNot(t *testing.T) {
	objects := testenv.WithHooks(testenv.NewMemory())
	s := newHost(t, objects)
	w := open(t, s, Options{})
	uploading, release := stall(objects, "packs/")
	written := 0
	fill := func() {
		for ; write(pack.NoWait, w, fmt.Sprint("k", written), ChunkSize) == nil; written++ {
		}
	}
	fill()
	<-uploading
	fill()
	if size := w.Status().UncommittedBytes; size > s.journalBudget() || size < s.journalBudget()*3/4 {
		t.Errorf("the journal stopped at %d bytes of %d", size, s.journalBudget())
	}
	listed := 0
	check(t, w.View(pack.NoWait, func(tx *Tx) error {
		tx.Scan("", "z", func(_, _ string) bool { listed++; return true })
		return nil
	}))
	if listed != written {
		t.Errorf("listed %d of %d", listed, written)
	}
	check(t, w.Update(pack.NoWait, func(tx *Tx) error { tx.Put("no data", ""); return nil }))
	release()
	check(t, errors.Join(write(t.Context(), w, "last", ChunkSize), w.Close(t.Context())))
}

func TestOneOfManyOpenersWins(t *testing.T) {
	objects := testenv.NewMemory()
	for range 20 {
		var winner atomic.Pointer[Writer]
		var racers sync.WaitGroup
		for range 6 {
			s := newHost(t, objects)
			racers.Go(func() {
				w, err := s.Open(t.Context(), "w", Options{Create: true})
				if _, busy := errors.AsType[*BusyError](err); !busy && (err != nil || winner.Swap(w) != nil) {
					t.Errorf("a second winner, or an error: %v", err)
				}
			})
		}
		racers.Wait()
		check(t, winner.Load().Close(t.Context()))
	}
}

func TestLostReplyToTakingTheLeaseIsNoConflict(t *testing.T) {
	objects := testenv.WithHooks(testenv.NewMemory())
	var lost atomic.Bool
	objects.After(func(_ context.Context, c testenv.Call) error {
		if c.Op == testenv.OpPut && lost.CompareAndSwap(false, true) {
			return objstore.ErrUnavailable
		}
		return c.Err
	})
	w := open(t, newHost(t, objstore.Retry(objects, objstore.Backoff{})), Options{})
	if snapshots, err := w.Snapshots(t.Context()); err != nil || len(snapshots) > 0 || !w.Created() {
		t.Errorf("it took over from itself: %v, %v", snapshots, err)
	}
}

func TestUpdatesWaitUntilAReplacedTreeIsPublished(t *testing.T) {
	objects := testenv.WithHooks(testenv.NewMemory())
	w := open(t, newHost(t, objects), Options{})
	check(t, errors.Join(write(t.Context(), w, "key", 10), w.Commit(t.Context())))
	_, release := stall(objects, "heads/")
	check(t, w.Replace(t.Context(), nil, func(Root) (Root, error) { return Root{}, nil }))
	if err := write(pack.NoWait, w, "key", 10); !errors.Is(err, pack.ErrWouldWait) {
		t.Errorf("an update on a tree that a crash would undo: %v", err)
	}
	release()
	check(t, write(t.Context(), w, "key", 10))
}
