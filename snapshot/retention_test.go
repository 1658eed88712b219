package snapshot_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"wsfs/fs"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/snapshot"
)

func TestPruneNeverTakesANamedSnapshot(t *testing.T) {
	for _, held := range []bool{false, true} {
		s := newHost(t, testenv.MinIO(t))
		hydrateMembers(t, s, "ws", false, archives.File("f", ""))
		if held {
			hold(t, s, "ws")
		}
		var want []string
		var replaced, scheduled string
		for i := range 3 {
			replaced = hydrateMembers(t, s, "ws", false, archives.File("f", fmt.Sprint(i))).Kept
			info, err := snapshot.CreateScheduled(t.Context(), s, "ws")
			if err != nil || info == nil || info.Kind != "scheduled" {
				t.Fatalf("after a change: %+v, %v", info, err)
			}
			if again, err := snapshot.CreateScheduled(t.Context(), s, "ws"); again != nil || err != nil {
				t.Fatalf("with no change: %+v, %v", again, err)
			}
			// A user's name may look just like a generated one.
			scheduled, want = info.Name, append(want, info.Name+"0")
			_, err = snapshot.Create(t.Context(), s, "ws", info.Name+"0", nil)
			noError(t, err)
		}
		for _, rule := range []snapshot.Retention{{}, {Last: -1}} {
			if _, err := snapshot.Prune(t.Context(), s, "ws", rule); !errors.Is(err, fs.ErrInvalid) {
				t.Errorf("rule %+v: %v", rule, err)
			}
		}
		for _, step := range []struct {
			rule    snapshot.Retention
			removed int
		}{{snapshot.Retention{Within: time.Hour}, 0}, {snapshot.Retention{Last: 2}, 2}, {snapshot.Retention{Last: 1}, 2}} {
			if removed, err := snapshot.Prune(t.Context(), s, "ws", step.rule); err != nil || len(removed) != step.removed {
				t.Errorf("rule %+v removed %q, %v", step.rule, removed, err)
			}
		}
		list, err := snapshot.List(t.Context(), s, "ws")
		noError(t, err)
		var got []string
		for _, info := range list {
			got = append(got, info.Name)
		}
		if want = slices.Insert(want, 2, replaced, scheduled); !slices.Equal(got, want) {
			t.Errorf("left %q, want %q", got, want)
		}
	}
}
