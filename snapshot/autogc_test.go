package snapshot_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/snapshot"
)

var (
	daemonGC = snapshot.AutoGC{Every: time.Hour}
	mountGC  = snapshot.AutoGC{Every: time.Hour, MaxMemory: 128 << 10}
)

// expectRun passes some time, and then checks whether a collection runs, and how it ends.
func expectRun(t *testing.T, objects objstore.Store, after time.Duration, gc snapshot.AutoGC, want string) snapshot.Collected {
	t.Helper()
	time.Sleep(after)
	result, ran, err := gc.RunIfDue(t.Context(), hostOn(t, objects))
	if got := fmt.Sprint(ran, " ", err); !strings.HasPrefix(got, want) {
		t.Fatalf("ran: %s, want %s", got, want)
	}
	return result
}

func TestFailedCollectionIsRepeatedSoon(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		objects := testenv.NewMemory()
		failing := testenv.WithHooks(objects)
		failing.Before(func(_ context.Context, c testenv.Call) error {
			if c.Op == testenv.OpList {
				return objstore.ErrUnavailable
			}
			return nil
		})
		expectRun(t, failing, 0, daemonGC, "true "+objstore.ErrUnavailable.Error())
		expectRun(t, objects, 14*time.Minute, daemonGC, "false <nil>")
		expectRun(t, objects, time.Minute, mountGC, "false <nil>")
		expectRun(t, objects, 0, daemonGC, "true <nil>")
		expectRun(t, objects, 59*time.Minute, daemonGC, "false <nil>")
	})
}

func TestCollectionStaysWithinItsMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		objects := testenv.NewMemory()
		s := hostOn(t, objects)
		add := func(workspace string, count int) {
			files := make([]archives.Member, count)
			for i := range files {
				files[i] = archives.File(fmt.Sprint(i), fmt.Sprint(workspace, i))
			}
			hydrateMembers(t, s, workspace, false, files...)
		}
		// The blobs of a pack that is well used cost little, and are still counted once each.
		add("large", 4000)
		noError(t, snapshot.Fork(t.Context(), s, "large", "fork"))
		hydrateMembers(t, s, "fork", true, archives.File("one more", "text"))
		live := expectRun(t, objects, 0, mountGC, "true <nil>").LiveBytes
		packs, err := (*volume.Store)(s).Packs().List(t.Context())
		noError(t, err)
		for _, p := range packs {
			live -= p.Size - pack.FooterSize
		}
		if live > 0 || live < -20_000 {
			t.Errorf("the live bytes differ from the packs' by %d", live)
		}

		for i := range 6 {
			add(fmt.Sprint("small", i), 400)
		}
		makeGarbage(t, s)
		if r := expectRun(t, objects, time.Hour, mountGC, "true the namespace is too large"); r.Deleted > 0 {
			t.Errorf("%+v", r)
		}
		expectRun(t, objects, 23*time.Hour, mountGC, "false <nil>")
		expectRun(t, objects, time.Hour, mountGC, "true the namespace is too large")
		expectRun(t, objects, 15*time.Minute, daemonGC, "true <nil>")
		expectRun(t, objects, time.Hour, mountGC, "false <nil>")
		expectSound(t, s)
	})
}
