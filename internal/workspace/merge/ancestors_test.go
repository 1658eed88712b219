package merge_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
	"wsfs/snapshot"
)

func TestANarrowedMergeIsRememberedThoughItsSourceHasMergedOthers(t *testing.T) {
	w := newWorld(t)
	w.edit("main", "write a 0")
	w.fork("main", "other", "trial")
	w.edit("other", "write b 1")
	w.merge("other", "main")
	for _, text := range []string{"1", "2"} {
		w.edit("main", "write a "+text)
		if result, err := w.try("main", "trial", snapshot.MergeOptions{Exclude: []string{".git"}}); err != nil {
			t.Fatal(notes(result.Conflicts))
		}
	}
	w.expect("trial", "a=2 b=1")
}

// With two common ancestors of which neither has the other, one alone would hide what a side took back.
func TestWhatTwoAncestorsDisagreeOnIsAConflict(t *testing.T) {
	for name, relate := range map[string]func(w *world){
		"criss-cross": func(w *world) {
			w.fork("into", "from")
			w.edit("into", "write x 1; write text X,2,3,4,5,")
			w.edit("from", "write y 1")
			must(snapshot.Create(t.Context(), w.fs(), "into", "s", nil))
			w.merge("from", "into")
			w.merge("into@s", "from")
		},
		"both have merged a third": func(w *world) {
			w.fork("into", "third")
			w.edit("third", "write y 1")
			w.edit("into", "write x 1; write text X,2,3,4,5,")
			w.fork("into", "from")
			w.merge("third", "into")
			w.merge("third", "from")
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.edit("into", "write text "+five)
			relate(w)
			w.edit("from", "rm x; rm y; write new 2; write text 1,2,3,4,Y,")
			for _, dryRun := range []bool{true, false} {
				result, err := w.try("from", "into", snapshot.MergeOptions{DryRun: dryRun})
				if !isConflict(err) || result.Conflicts.Count != 3 || !strings.Contains(notes(result.Conflicts), "--base") {
					t.Fatalf("%v: %+v", err, result)
				}
			}
			must(w.try("from", "into", snapshot.MergeOptions{Prefer: "from"}))
			w.expect("into", "new=2 text=1,2,3,4,Y,")
			w.edit("from", "rm new")
			w.merge("from", "into")
			w.expect("into", "text=1,2,3,4,Y,")
			w.expectSound()
		})
	}
}

// Otherwise a writer that replays the journal after a crash takes the fork's first changes for its ancestor's.
func TestAForkStoresItsAncestorBeforeItChanges(t *testing.T) {
	w := newWorld(t)
	w.edit("parent", "write a 0")
	held := must(vfs.Open(t.Context(), w.anotherHost().store, "parent", vfs.Options{Options: volume.Options{HoldBack: true}}))
	defer held.Writer().Abandon()
	w.run(held, "write a 1")
	w.check(held.Sync(t.Context()))
	w.fork("parent", "fork")
	inLog := func() bool {
		return slices.ContainsFunc(must(w.store.LiveHead(t.Context(), "fork")).Ancestors, func(a volume.Ancestor) bool { return a.InLog })
	}
	slow, before := testenv.WithHooks(w.objects), inLog()
	slow.Before(func(context.Context, testenv.Call) error {
		time.Sleep(10 * time.Millisecond)
		return nil
	})
	defer (&world{T: t, objects: slow}).anotherHost().open("fork").Writer().Abandon()
	if !before || inLog() {
		t.Errorf("the ancestor is in the log: at first %v, and now %v", before, inLog())
	}
}

func TestAMergeThatChangesNothingLeavesTheFormat(t *testing.T) {
	w := forked(t, "write a 0", "write a 1", "write a 2")
	w.fork("into", "idle")
	w.merge("idle", "into")
	for _, opts := range []snapshot.MergeOptions{{}, {Paths: []string{"typo"}}} {
		if _, err := w.try("from", "into", opts); err == nil {
			t.Fatal("it merged")
		}
	}
	if !must(w.store.LiveHead(t.Context(), "into")).OpenToFormat1() {
		t.Error("the last release can no longer open the workspace")
	}
}

func TestANarrowedMergeFromAnEmptyBeginning(t *testing.T) {
	w := forked(t, "", "write d/a 1; write b 1", "")
	must(w.try("from", "into", snapshot.MergeOptions{Paths: []string{"d"}}))
	w.edit("into", "rm d")
	w.merge("from", "into")
	w.expect("into", "b=1")
	w.expectSound()
}
