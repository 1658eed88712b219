// Package linediff compares texts by lines, whatever their encoding, in a time that is about linear
// in their length.
//
// The search is that of go-udiff. On its own, that gives up after 100 changed lines and calls all
// the rest replaced. So this package cuts a comparison into pieces that are small enough for it.
package linediff

import (
	"slices"
	"sort"
	"strings"

	"github.com/aymanbagabas/go-udiff/lcs"
)

const (
	// searchDepth is the number of changed lines up to which the library's search is complete.
	searchDepth = 100
	// The searches of one comparison may go through each line maxPasses times, and through
	// spareWork more lines. What is left by then counts as replaced.
	maxPasses = 8
	spareWork = 1 << 20
)

// Edit replaces the old lines [Start, End) by the new lines [NewStart, NewEnd).
type Edit struct{ Start, End, NewStart, NewEnd int }

// Split returns the lines of a text, each with its "\n" if it has one.
func Split(text string) []string {
	return slices.AppendSeq(make([]string, 0, strings.Count(text, "\n")+1), strings.Lines(text))
}

// Diff returns, in order, edits that turn the lines a into b. At least one line is kept between any
// two of them.
func Diff(a, b []string) []Edit {
	numbers := map[string]rune{}
	number := func(lines []string) []rune {
		out := make([]rune, len(lines))
		for i, line := range lines {
			n, known := numbers[line]
			if !known {
				n = rune(len(numbers))
				numbers[line] = n
			}
			out[i] = n
		}
		return out
	}
	x, y := number(a), number(b)
	// A line that only one side has cannot be kept, so the search need not spend its depth on it.
	m := matcher{work: maxPasses*(len(a)+len(b)) + spareWork}
	var placeA, placeB []int
	m.a, placeA = shared(x, y, len(numbers))
	m.b, placeB = shared(y, x, len(numbers))
	var edits []Edit
	var next Edit
	keep := func(i, j int) {
		if next.End, next.NewEnd = i, j; next.Start < i || next.NewStart < j {
			edits = append(edits, next)
		}
		next.Start, next.NewStart = i+1, j+1
	}
	m.keep = func(i, j int) { keep(placeA[i], placeB[j]) }
	m.match(Edit{0, len(m.a), 0, len(m.b)})
	keep(len(a), len(b))
	return slideDown(edits, x, y)
}

// shared returns the lines that the other side has too, and their places.
func shared(lines, other []rune, distinct int) (kept []rune, places []int) {
	inOther := make([]bool, distinct)
	for _, line := range other {
		inOther[line] = true
	}
	for i, line := range lines {
		if inOther[line] {
			kept, places = append(kept, line), append(places, i)
		}
	}
	return kept, places
}

// matcher finds the lines that two sequences have in common, and calls keep for them in order.
type matcher struct {
	a, b []rune
	keep func(i, j int)
	work int // the lines that searches may still go through
}

// match goes through a part of the sequences.
func (m *matcher) match(part Edit) {
	a, b := m.a[part.Start:part.End], m.b[part.NewStart:part.NewEnd]
	if len(a) == 0 || len(b) == 0 || m.work < 0 {
		return
	}
	m.work -= len(a) + len(b)
	gaps, changed := lcs.DiffRunes(a, b), 0
	for _, gap := range gaps {
		changed += gap.End - gap.Start + gap.ReplEnd - gap.ReplStart
	}
	gaveUp := changed > searchDepth
	if gaveUp {
		if between := betweenAnchors(a, b); between != nil {
			gaps = between
		}
	}
	i, j := part.Start, part.NewStart
	for _, gap := range append(gaps, lcs.Diff{Start: len(a), End: len(a), ReplStart: len(b), ReplEnd: len(b)}) {
		inner := Edit{part.Start + gap.Start, part.Start + gap.End, part.NewStart + gap.ReplStart, part.NewStart + gap.ReplEnd}
		for ; i < inner.Start; i, j = i+1, j+1 {
			m.keep(i, j)
		}
		if gaveUp && inner != part {
			m.match(inner)
		}
		i, j = inner.End, inner.NewEnd
	}
}

// betweenAnchors finds the longest series of lines that each side has once, and both have in one
// order. It returns the gaps around them, or nil if there is no such line.
func betweenAnchors(a, b []rune) (gaps []lcs.Diff) {
	type tally struct{ inA, inB, placeB int32 }
	tallies := map[rune]tally{}
	for _, line := range a {
		tallies[line] = tally{inA: tallies[line].inA + 1}
	}
	for j, line := range b {
		tallies[line] = tally{tallies[line].inA, tallies[line].inB + 1, int32(j)}
	}
	type anchor struct {
		i, j   int
		before *anchor
	}
	ends := []*anchor{{i: -1, j: -1}} // for each length, the series that ends earliest in b
	for i, line := range a {
		if t := tallies[line]; t.inA == 1 && t.inB == 1 {
			length := sort.Search(len(ends), func(n int) bool { return ends[n].j > int(t.placeB) })
			if length == len(ends) {
				ends = append(ends, nil)
			}
			ends[length] = &anchor{i, int(t.placeB), ends[length-1]}
		}
	}
	if len(ends) == 1 {
		return nil
	}
	for at := (&anchor{len(a), len(b), ends[len(ends)-1]}); at.before != nil; at = at.before {
		gaps = append(gaps, lcs.Diff{Start: at.before.i + 1, End: at.i, ReplStart: at.before.j + 1, ReplEnd: at.j})
	}
	slices.Reverse(gaps)
	return gaps
}

// slideDown gives an insertion or a deletion among repeated lines the last of its possible places,
// as git does. One change then looks the same whatever else has changed.
func slideDown(edits []Edit, a, b []rune) (slid []Edit) {
	for len(edits) > 0 {
		e, limit := edits[0], len(a)
		if edits = edits[1:]; len(edits) > 0 {
			limit = edits[0].Start
		}
		for e.End < limit && (e.Start == e.End && b[e.NewStart] == b[e.NewEnd] || e.NewStart == e.NewEnd && a[e.Start] == a[e.End]) {
			e = Edit{e.Start + 1, e.End + 1, e.NewStart + 1, e.NewEnd + 1}
		}
		if len(edits) > 0 && e.End == limit {
			edits[0].Start, edits[0].NewStart = e.Start, e.NewStart
		} else {
			slid = append(slid, e)
		}
	}
	return slid
}
