package volume

import (
	"errors"
	"os"
	"strings"
	"testing"
	"testing/synctest"

	"golang.org/x/sys/unix"

	"wsfs/internal/storage/journal"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

// patchOf returns the patch that the active layer has for a key.
func patchOf(w *Writer, key string) patch {
	w.mu.RLock()
	defer w.mu.RUnlock()
	c, _ := w.active.cells.Get(key)
	return c.patches[0]
}

// failOneSync makes a sync of the journal fail, at the segment that has key. As on Linux, the next
// system call on that file succeeds.
func failOneSync(t *testing.T, w *Writer, key string) {
	t.Helper()
	fd := int(patchOf(w, key).src.(*os.File).Fd())
	good, err := unix.Dup(fd)
	check(t, err)
	bad, err := unix.Open(os.DevNull, unix.O_RDWR|unix.O_CLOEXEC, 0)
	check(t, errors.Join(err, unix.Dup3(bad, fd, unix.O_CLOEXEC)))
	w.mu.Lock()
	flush := w.journal.Syncer()
	w.mu.Unlock()
	if flush() == nil {
		t.Error("the sync has not failed")
	}
	check(t, errors.Join(unix.Dup3(good, fd, unix.O_CLOEXEC), unix.Close(good), unix.Close(bad)))
}

// storedKeys returns the keys that a new host finds, each of which must have the data of write.
func storedKeys(t *testing.T, objects objstore.Store) (keys string) {
	t.Helper()
	s := newHost(t, objects)
	r, err := s.Read(t.Context(), Spec{Workspace: "w"})
	check(t, err)
	defer r.Close()
	var chunks []Chunk
	check(t, r.View(t.Context(), func(tx *Tx) error {
		keys, chunks = "", nil
		tx.Scan("a", "z", func(key, _ string) bool {
			keys, chunks = keys+key, append(chunks, tx.Chunk(key, 0, PageSize))
			return true
		})
		return nil
	}))
	for i, c := range chunks {
		got := make([]byte, PageSize)
		if check(t, c.Read(t.Context(), s, got)); string(got) != strings.Repeat(keys[i:i+1], PageSize) {
			t.Errorf("%c has wrong bytes", keys[i])
		}
	}
	return keys
}

func TestLocalSyncsWaitForTheStoreAfterOneHasFailed(t *testing.T) {
	for _, restart := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			ctx, objects := t.Context(), testenv.NewMemory()
			w := open(t, newHost(t, objects), Options{HoldBack: true})
			check(t, write(ctx, w, "a", PageSize))
			if failOneSync(t, w, "a"); restart {
				w.Abandon()
				w = open(t, w.store, Options{HoldBack: true})
			}
			check(t, errors.Join(write(ctx, w, "b", PageSize), w.SyncLocal(ctx)))
			if got := storedKeys(t, objects); got != "ab" {
				t.Errorf("restart %v: the store has %q", restart, got)
			}
			synctest.Wait()
			check(t, errors.Join(write(ctx, w, "c", PageSize), w.SyncLocal(ctx)))
			if got := storedKeys(t, objects); got != "ab" {
				t.Errorf("restart %v: with a sound journal again, the store has %q", restart, got)
			}
		})
	}
}

func TestPageThatTheDiskHasDroppedIsNotCommitted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, objects := t.Context(), testenv.NewMemory()
		w := open(t, newHost(t, objects), Options{HoldBack: true, Session: 1})
		for _, key := range []string{"a", "b", "c", "d", "e"} {
			check(t, write(ctx, w, key, ChunkSize)) // too much for a head's log
		}
		failOneSync(t, w, "b")
		dropped := patchOf(w, "b")
		_, err := dropped.src.(*os.File).WriteAt(make([]byte, PageSize), dropped.pos)
		check(t, err)

		for call, err := range map[string]error{"sync": w.SyncLocal(ctx), "write": write(ctx, w, "f", 1), "commit": w.Commit(ctx)} {
			if !errors.Is(err, journal.ErrDropped) {
				t.Errorf("%s: %v", call, err)
			}
		}
		synctest.Wait()
		if err := w.Close(ctx); !errors.Is(err, journal.ErrDropped) {
			t.Errorf("close: %v", err)
		}
		if _, err := w.store.Open(ctx, "w", Options{Session: 1, Rejoin: true}); !errors.Is(err, ErrSessionEnded) {
			t.Errorf("a successor for the same kernel: %v", err)
		}
		check(t, w.store.Replay(ctx, "w"))
		if got := storedKeys(t, objects); got != "a" {
			t.Errorf("the store has %q", got)
		}
	})
}
