package volume

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/testenv"
)

// patchedChunk returns a writer on a host with an empty cache, which has written
// to part of a stored chunk and not yet committed.
func patchedChunk(t *testing.T) (*Writer, *testenv.Hooked) {
	objects := testenv.WithHooks(testenv.NewMemory())
	w := open(t, newHost(t, objects), Options{})
	check(t, errors.Join(write(t.Context(), w, "chunk", ChunkSize), w.Commit(t.Context())))
	// A second commit moves the tree out of the chunk's pack.
	check(t, errors.Join(write(t.Context(), w, "other", 10), w.Close(t.Context())))
	w = open(t, newHost(t, objects), Options{})
	patchChunk(t, w)
	return w, objects
}

func patchChunk(t *testing.T, w *Writer) {
	check(t, w.Update(t.Context(), func(tx *Tx) error {
		tx.Attach([]byte("new"))
		tx.Patch("chunk", 0, 3)
		return nil
	}))
}

// replaceChunk replaces the tree, as a hydrate does, by one with a new chunk at key.
func replaceChunk(t *testing.T, w *Writer, key string) error {
	return w.Replace(t.Context(), nil, func(old Root) (Root, error) {
		draft := w.NewDraft(t.Context(), old)
		t.Cleanup(draft.Close)
		ref, err := draft.StoreChunk([]byte("repaired"), Stored{})
		check(t, err)
		check(t, draft.Update(t.Context(), func(tx *Tx) error { tx.PutChunk(key, ref); return nil }))
		return draft.Root()
	})
}

const firstPack = "-00000000"

// answer404 hides the objects whose keys have part in them, for a time.
func answer404(objects *testenv.Hooked, part string, d time.Duration) {
	until := time.Now().Add(d)
	objects.Before(func(_ context.Context, c testenv.Call) error {
		switch {
		case !strings.Contains(c.Key, part) || time.Now().After(until):
		case c.Op == testenv.OpGet:
			return objstore.ErrNotFound
		case c.Condition.ETag != "":
			return objstore.ErrConflict // as the S3 store reports a 404 to If-Match
		}
		return nil
	})
}

func readChunk(t *testing.T, w *Writer) (string, error) {
	check(t, w.Commit(t.Context()))
	var chunk Chunk
	check(t, w.View(t.Context(), func(tx *Tx) error { chunk = tx.Chunk("chunk", 0, 10); return nil }))
	got := make([]byte, 10)
	err := chunk.Read(t.Context(), w.store, got)
	return string(got), err
}

func wantLoss(t *testing.T, what string, err error) {
	t.Helper()
	if !errors.Is(err, pack.ErrDamaged) {
		t.Errorf("%s did not report the lost write: %v", what, err)
	}
}

func TestPassing404LosesNothing(t *testing.T) {
	for name, outage := range map[string]struct {
		part string
		time time.Duration
	}{"one pack": {firstPack, 20 * time.Second}, "the whole store": {"", time.Hour}} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w, objects := patchedChunk(t)
				// With the tree in memory, only the chunk needs the store.
				check(t, w.View(t.Context(), func(tx *Tx) error { tx.Get("chunk"); return nil }))
				answer404(objects, outage.part, outage.time)
				w.commitNow.send()
				time.Sleep(outage.time + time.Second)
				check(t, errors.Join(w.Commit(t.Context()), w.Sync(t.Context())))
				if got, err := readChunk(t, w); got != "newnkchunk" || err != nil {
					t.Errorf("read %q, %v", got, err)
				}
				check(t, w.Close(t.Context()))
			})
		})
	}
}

func TestHeadThatIsListedButAnswers404IsNotDeleted(t *testing.T) {
	w, objects := patchedChunk(t)
	answer404(objects, "heads/", time.Hour)
	if heads, err := w.store.Heads(t.Context(), nil); err == nil {
		t.Errorf("a collector would free the data of a workspace that it takes for %s", heads[0].State)
	}
}

func TestReplayDuringA404KeepsTheJournal(t *testing.T) {
	w, objects := patchedChunk(t)
	w.Abandon()
	answer404(objects, "heads/", time.Hour)
	_ = w.store.Replay(t.Context(), "w") // only the outcome below matters
	objects.Before(nil)
	if got, err := readChunk(t, open(t, w.store, Options{TakeOver: true})); got != "newnkchunk" || err != nil {
		t.Errorf("read %q, %v", got, err)
	}
}

func TestLostWriteIsReported(t *testing.T) {
	snapshot := func(t *testing.T, w *Writer, name string, kind Kind) error {
		_, err := w.Snapshot(t.Context(), Snapshot{Name: name, Kind: kind})
		return err
	}
	for name, test := range map[string]func(*testing.T, *Writer){
		"by an unmount, which completes": func(t *testing.T, w *Writer) {
			wantLoss(t, "Close", w.Close(t.Context()))
			check(t, open(t, newHost(t, w.store.objects), Options{}).Close(t.Context()))
		},
		"once by each kind of command": func(t *testing.T, w *Writer) {
			check(t, errors.Join(w.Commit(t.Context()), snapshot(t, w, "auto", KindScheduled)))
			wantLoss(t, "Sync", w.Sync(t.Context()))
			wantLoss(t, "Snapshot", snapshot(t, w, "one", ""))
			check(t, errors.Join(w.Sync(t.Context()), snapshot(t, w, "two", "")))
			wantLoss(t, "Close", w.Close(t.Context()))
		},
		"by the first pause only": func(t *testing.T, w *Writer) {
			pause := func(name string) error {
				return errors.Join(w.Sync(t.Context()), snapshot(t, w, name, KindPause))
			}
			wantLoss(t, "a pause", pause("one"))
			check(t, errors.Join(pause("two"), w.Close(t.Context())))
		},
		"after a crash and a replay": func(t *testing.T, w *Writer) {
			w.Abandon()
			check(t, w.store.Replay(t.Context(), "w"))
			wantLoss(t, "Close on another host", open(t, newHost(t, w.store.objects), Options{}).Close(t.Context()))
		},
		"until a new tree has another chunk": func(t *testing.T, w *Writer) {
			check(t, replaceChunk(t, w, "chunk"))
			check(t, errors.Join(w.Sync(t.Context()), w.Close(t.Context())))
		},
		"while a new tree has the same chunk": func(t *testing.T, w *Writer) {
			check(t, replaceChunk(t, w, "another"))
			wantLoss(t, "Sync", w.Sync(t.Context()))
		},
		"after a restore of the damaged chunk": func(t *testing.T, w *Writer) {
			before := w.base
			check(t, w.Replace(t.Context(), nil, func(Root) (Root, error) { return before, nil }))
			wantLoss(t, "Sync", w.Sync(t.Context()))
		},
		"until a new tree lacks the chunk": func(t *testing.T, w *Writer) {
			check(t, w.Replace(t.Context(), nil, func(Root) (Root, error) { return Root{}, nil }))
			check(t, w.Sync(t.Context()))
		},
		"without a second wait for the same pack": func(t *testing.T, w *Writer) {
			check(t, w.Commit(t.Context()))
			wantLoss(t, "the first Sync", w.Sync(t.Context()))
			patchChunk(t, w)
			start := time.Now() // on the simulated clock
			check(t, w.Commit(t.Context()))
			if waited := time.Since(start); waited >= missingTimeout {
				t.Errorf("the second commit waited for %s", waited)
			}
			wantLoss(t, "the second Sync", w.Sync(t.Context()))
		},
		"until the chunk is written again": func(t *testing.T, w *Writer) {
			check(t, errors.Join(w.Commit(t.Context()), write(t.Context(), w, "chunk", ChunkSize), w.Close(t.Context())))
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w, objects := patchedChunk(t)
				var ref pack.Ref
				check(t, w.View(t.Context(), func(tx *Tx) error { ref = tx.Chunk("chunk", 0, 10).Stored.base; return nil }))
				check(t, objects.Delete(t.Context(), w.store.Key("packs/"+ref.Pack.String())))
				test(t, w)
			})
		})
	}
}
