package csi

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
)

// After a reboot the plugin may well be up before the store is, and each of the
// store's writes may take longer than a repair's limit.
func TestAJournalIsStoredOnceTheStoreAnswers(t *testing.T) {
	objects := testenv.WithHooks(testenv.NewMemory())
	s, err := volume.NewStore(objects, "id", volume.Config{StateDir: t.TempDir(), Log: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	w, err := s.Open(t.Context(), "v", volume.Options{Create: true})
	if err != nil {
		t.Fatal(err)
	}
	w.Abandon()
	n := &node{store: s}
	if err := n.save(&staged{Volume: "v", Path: t.TempDir()}); err != nil {
		t.Fatal(err)
	}

	const refusals = 3
	var requests atomic.Int32
	const limit = 100 * time.Millisecond
	objects.Before(func(ctx context.Context, call testenv.Call) error {
		if requests.Add(1) <= refusals {
			return errors.New("not yet")
		}
		for start := time.Now(); call.Op == testenv.OpPut && time.Since(start) < 2*limit; time.Sleep(time.Millisecond) {
			objstore.Report(ctx, objstore.Moved)
		}
		return ctx.Err()
	})
	var watching sync.WaitGroup
	defer watching.Wait()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	watching.Go(func() { n.watch(ctx, time.Millisecond, limit) })
	testenv.Eventually(t, "the journal to be stored, and the lease released", func() bool {
		if requests.Load() <= refusals {
			return false
		}
		h, err := s.LiveHead(ctx, "v")
		return err == nil && h.Lease == nil
	})
}

func TestABareStagingPathIsNotPublished(t *testing.T) {
	testenv.RequireRoot(t)
	v, target := &staged{Volume: "v", Path: t.TempDir()}, filepath.Join(t.TempDir(), "pod")
	if err := v.bind(target); status.Code(err) != codes.Unavailable {
		t.Errorf("got %v, want Unavailable", err)
	}
	if unix.Unmount(target, unix.MNT_DETACH) == nil {
		t.Error("the pod got the node's disk")
	}
}
