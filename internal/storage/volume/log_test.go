package volume

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/testenv"
)

// syncPages writes and syncs each page of [from, to) under a key of its own, and lets the
// background work end after each. It runs within synctest.
func syncPages(t *testing.T, w *Writer, from, to int) {
	t.Helper()
	for n := from; n < to; n++ {
		check(t, w.Update(t.Context(), func(tx *Tx) error {
			tx.Attach(noise(byte(n), PageSize))
			tx.Patch(fmt.Sprint(n), 0, PageSize)
			return nil
		}))
		check(t, w.Sync(t.Context()))
		synctest.Wait()
	}
}

// expectPages checks on a new host that the store has the first pages of syncPages.
func expectPages(t *testing.T, objects objstore.Store, spec Spec, count int) {
	t.Helper()
	s := newHost(t, objects)
	r, err := s.Read(t.Context(), spec)
	check(t, err)
	defer r.Close()
	for n := range count {
		var c Chunk
		got := make([]byte, PageSize)
		check(t, r.View(t.Context(), func(tx *Tx) error { c = tx.Chunk(fmt.Sprint(n), 0, PageSize); return nil }))
		if check(t, c.Read(t.Context(), s, got)); !bytes.Equal(got, noise(byte(n), PageSize)) {
			t.Fatalf("%s lacks page %d", spec, n)
		}
	}
}

func headWithBlobs(t *testing.T, s *Store) *Head {
	t.Helper()
	h, err := s.ReadHead(t.Context(), "w")
	if check(t, err); len(h.LogBlobs) == 0 || h.Format != NewestHead {
		t.Fatalf("the head has %d blobs and format %d", len(h.LogBlobs), h.Format)
	}
	return h
}

func TestSmallSyncsDoNotRepeatTheLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const syncs = 600
		objects := objstore.Count(testenv.NewMemory())
		w := open(t, newHost(t, objects), Options{})
		before := objects.Stats()
		syncPages(t, w, 0, syncs)
		if cost := objects.Stats().Sub(before); cost.BytesUp > syncs*24<<10 || cost.Requests() > syncs*5/4 {
			t.Errorf("%d syncs cost %+v", syncs, cost)
		}
		if h := headWithBlobs(t, w.store); len(h.LogBlobs) > maxLog/usualHead {
			t.Errorf("a reader needs %d blobs", len(h.LogBlobs))
		}
		expectPages(t, objects, Spec{Workspace: "w"}, syncs)
		if check(t, w.Close(t.Context())); formatOf(t, w.store, "w") != FormatVersion {
			t.Error("the head has kept format 2 after its log was committed")
		}
	})
}

func TestSyncsDoNotWaitForBlobsOfTheLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		objects := testenv.WithHooks(testenv.NewMemory())
		w := open(t, newHost(t, objects), Options{})
		uploading, release := stall(objects, "packs/")
		syncPages(t, w, 0, 20)
		<-uploading
		expectPages(t, objects, Spec{Workspace: "w"}, 20)
		release()
		syncPages(t, w, 20, 22)
		headWithBlobs(t, w.store)
		expectPages(t, objects, Spec{Workspace: "w"}, 22)
	})
}

func TestLogInBlobsSpansACommitThatHasNotEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		objects := testenv.WithHooks(testenv.NewMemory())
		w := open(t, newHost(t, objects), Options{})
		syncPages(t, w, 0, 8)
		objects.Before(func(context.Context, testenv.Call) error { return objstore.ErrDenied })
		if w.commit(t.Context(), nil) == nil {
			t.Fatal("the commit has not failed")
		}
		objects.Before(func(context.Context, testenv.Call) error { return nil })
		for n := 8; n < 20; n++ {
			syncPages(t, w, n, n+1)
			expectPages(t, objects, Spec{Workspace: "w"}, n+1)
		}
		both := len(headWithBlobs(t, w.store).LogBlobs)
		check(t, errors.Join(w.commitFrozen(t.Context(), nil), w.Sync(t.Context())))
		if left := len(headWithBlobs(t, w.store).LogBlobs); left >= both {
			t.Errorf("%d of %d blobs are left after the commit", left, both)
		}
		expectPages(t, objects, Spec{Workspace: "w"}, 20)
	})
}

func TestForksAndSuccessorsGetALogThatIsInBlobs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, objects := t.Context(), testenv.NewMemory()
		w := open(t, newHost(t, objects), Options{})
		syncPages(t, w, 0, 12)
		w.Abandon()
		// This successor commits nothing, so it adds to the blobs of the first.
		w = open(t, w.store, Options{HoldBack: true})
		syncPages(t, w, 12, 24)
		check(t, errors.Join(write(ctx, w, "only local", 10), w.store.Fork(ctx, Spec{Workspace: "w"}, "fork")))
		w.Abandon()
		blobs := headWithBlobs(t, w.store).LogBlobs

		// Another host takes the lease, and dies before it has made the takeover snapshot.
		late, err := newHost(t, objects).acquire(ctx, "w", Options{TakeOver: true, Lease: time.Hour})
		check(t, err)
		late.Abandon()
		check(t, w.store.Replay(ctx, "w"))
		check(t, open(t, newHost(t, objects), Options{TakeOver: true}).Close(ctx))

		for _, ref := range blobs {
			check(t, w.store.packs.Delete(ctx, ref.Pack))
		}
		for _, spec := range []Spec{{"w", ""}, {"fork", ""}, {"w", takeoverName(w.Journal())}, {RecoveryName("w", w.Journal()), ""}} {
			expectPages(t, objects, spec, 24)
		}
	})
}

func TestReaderTellsACollectedLogFromADamagedOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, objects := t.Context(), testenv.NewMemory()
		w := open(t, newHost(t, objects), Options{})
		syncPages(t, w, 0, 8)
		check(t, w.store.packs.Delete(ctx, headWithBlobs(t, w.store).LogBlobs[0].Pack))
		if _, err := newHost(t, objects).Resolve(ctx, Spec{Workspace: "w"}); !errors.Is(err, pack.ErrDamaged) {
			t.Errorf("without its log: %v", err)
		}

		hooked, commit := testenv.WithHooks(objects), sync.OnceValue(func() error { return w.Commit(ctx) })
		hooked.Before(func(_ context.Context, c testenv.Call) error {
			if strings.Contains(c.Key, "packs/") {
				return commit()
			}
			return nil
		})
		expectPages(t, hooked, Spec{Workspace: "w"}, 8)
	})
}

func TestOnlyAHeadOfFormat2IsCompressed(t *testing.T) {
	for _, format := range []int{FormatVersion, NewestHead} {
		h := (&Head{}).successor(Live)
		h.Format, h.Log = format, bytes.Repeat([]byte("record"), 1000)
		data, _ := h.encode()
		got, err := decodeHead(data)
		if check(t, err); !bytes.Equal(got.Log, h.Log) || bytes.Contains(data, h.Log) != (format == FormatVersion) {
			t.Errorf("format %d: the head has %d bytes, and its log %d", format, len(data), len(got.Log))
		}
	}
}
