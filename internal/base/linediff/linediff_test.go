package linediff

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// changedLines checks that the edits turn a into b.
func changedLines(t *testing.T, a, b []string) (changed int) {
	t.Helper()
	var got []string
	done := 0
	for i, e := range Diff(a, b) {
		if i > 0 && e.Start <= done || e.Start == e.End && e.NewStart == e.NewEnd {
			t.Fatalf("edit %d, %v, is empty or touches the one before", i, e)
		}
		if got = append(got, a[done:e.Start]...); len(got) != e.NewStart {
			t.Fatalf("edit %d, %v, is at line %d", i, e, len(got))
		}
		got, done = append(got, b[e.NewStart:e.NewEnd]...), e.End
		changed += e.End - e.Start + e.NewEnd - e.NewStart
	}
	if !slices.Equal(append(got, a[done:]...), b) {
		t.Fatal("the edits give another text")
	}
	return changed
}

func FuzzDiff(f *testing.F) {
	f.Add("abcabba", "cbabac")
	f.Add("", "\xff\xfe")
	f.Add(strings.Repeat("ab", 200), strings.Repeat("aabb", 90))
	f.Fuzz(func(t *testing.T, a, b string) { changedLines(t, strings.Split(a, ""), strings.Split(b, "")) })
}

func TestManyEditsStaySmall(t *testing.T) {
	for seed := range uint64(40) {
		r := rand.New(rand.NewPCG(seed, 0))
		distinct := []int{2, 20, 500, 1 << 30}[seed%4]
		line := func() string { return fmt.Sprintln(r.IntN(distinct)) }
		var a, b []string
		made := 0
		for range 3000 {
			a = append(a, line())
			switch r.IntN(20) {
			case 0:
				made++
			case 1:
				b, made = append(b, line(), a[len(a)-1]), made+1
			default:
				b = append(b, a[len(a)-1])
			}
		}
		if changed := changedLines(t, a, b); changed > made*5/4 {
			t.Errorf("seed %d: %d lines were changed, and the diff has %d", seed, made, changed)
		}
	}
}

func TestAMovedBlockIsTwoEdits(t *testing.T) {
	var a []string
	for i := range 1000 {
		a = append(a, fmt.Sprintln("func", i), "}\n", "\n")
	}
	if changed := changedLines(t, a, slices.Concat(a[300:], a[:300])); changed != 600 {
		t.Errorf("the diff has %d lines", changed)
	}
}

func TestAnInsertionTakesItsLastPlace(t *testing.T) {
	got := Diff(Split("x\nk\na\n\nz"), Split("y\nk\na\n\na\n\nz"))
	if want := []Edit{{0, 1, 0, 1}, {4, 4, 4, 6}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
