package merge_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"path"
	"strings"
	"testing"

	"wsfs/internal/testenv"
	"wsfs/snapshot"
)

// scramble makes random edits, among them those that git has no words for: hard links, empty
// directories and renamed ones. It returns them as a script.
func (w *world) scramble(name string, dice *rand.Rand, steps int) string {
	f, script := w.open(name), ""
	pick := func(exists bool) string { // a path that is there, or a free one in a directory
		for range 30 {
			at := "."
			for range 1 + dice.IntN(3) {
				at = path.Join(at, string(rune('a'+dice.IntN(3))))
			}
			if dir := must(f.Find(w.Context(), path.Dir(at))); dir.IsDir() && (must(f.Find(w.Context(), at)).Mode != 0) == exists {
				return at
			}
		}
		return ""
	}
	for range steps {
		old, free, command := pick(true), pick(false), ""
		lines := strings.Split(five, ",")
		lines[2*dice.IntN(3)] = fmt.Sprint(dice.Uint32())
		n := must(f.Find(w.Context(), cmp.Or(old, ".")))
		switch choice, text := dice.IntN(10), strings.Join(lines, ","); {
		case free == "" && old != "" || old != "" && choice == 0:
			command = "rm " + old
		case free == "":
		case choice < 3:
			command = "mkdir " + free
		case choice < 5 || old == "":
			command = "write " + free + " " + text
		case choice < 8 && !strings.HasPrefix(free, old+"/"):
			if command = "mv " + old + " " + free; !n.IsDir() && dice.IntN(2) == 0 {
				command = "ln " + old + " " + free
			}
		case n.IsDir():
			command = "chmod " + old + " 700"
		default:
			command = []string{"write ", "replace "}[dice.IntN(2)] + old + " " + text
		}
		w.run(f, command)
		script += command + "; "
	}
	w.check(f.Close(w.Context()))
	return script
}

func TestWhatHoldsForEveryMerge(t *testing.T) {
	first, runs := testenv.Setting(t, "WSFS_SEED", 1), testenv.Setting(t, "WSFS_RUNS", testenv.Scale(10, 300))
	for seed := first; seed < first+runs; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			w, dice := newWorld(t), rand.New(rand.NewPCG(uint64(seed), 0))
			t.Log("base:", w.scramble("into", dice, 12))
			w.fork("into", "from", "idle", "parts")
			t.Log("FROM:", w.scramble("from", dice, 1+dice.IntN(6)))
			t.Log("INTO:", w.scramble("into", dice, 1+dice.IntN(6)))
			same := func(what, a, b string) {
				if t.Helper(); w.files(a) != w.files(b) {
					t.Fatalf("%s: %s has\n\t%s, and %s\n\t%s", what, a, w.files(a), b, w.files(b))
				}
			}
			w.merge("from", "idle")
			same("a merge into a fork that has changed nothing", "idle", "from")

			prefer := snapshot.MergeOptions{Prefer: []string{"from", "into"}[seed%2]}
			narrowed := prefer
			narrowed.Exclude = []string{[]string{"a", "/b", "c/", "/a/b"}[dice.IntN(4)]}
			t.Logf("%+v", narrowed)
			// What is left out can be in the way of a file of FROM's. A conflict that INTO has won stays settled.
			firstPart := must(w.try("from", "parts", narrowed))
			if w.merge("from", "parts"); firstPart.Settled.Count == 0 || prefer.Prefer == "from" {
				same("a merge in two parts", "parts", "from")
			}

			must(snapshot.Create(t.Context(), w.fs(), "into", "before", nil))
			if dice.IntN(2) == 0 {
				must(w.try("from", "into", narrowed))
			}
			must(w.try("from", "into", prefer))
			if again := w.merge("from", "into"); again.Kept != "" {
				t.Errorf("a second merge did %+v", again)
			}
			w.merge("into", "from")
			same("a merge there and back", "from", "into")

			must(snapshot.RestorePaths(t.Context(), w.fs(), "into@before", []string{"."}))
			same("a restore of all paths", "into", "into@before")
			w.expectSound()
		})
	}
}
