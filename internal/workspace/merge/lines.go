package merge

import (
	"slices"
	"strings"

	"wsfs/internal/base/linediff"
)

// Bounds on a file that is merged by lines.
const (
	maxText  = 8 << 20
	maxLines = 500_000
)

// joinLines applies the edits of both sides to the base. Edits that overlap or touch clash, unless they
// have the same result, and then those of the winner count. clash is the number that INTO gives the
// first such line, or zero.
func joinLines(texts [3]string, winner Side) (joined string, clash int) {
	var lines [3][]string
	var edits [3][]linediff.Edit
	lines[Base] = linediff.Split(texts[Base])
	for _, side := range changingSides {
		lines[side] = linediff.Split(texts[side])
		edits[side] = linediff.Diff(lines[Base], lines[side])
	}
	var out []string
	done := 0 // lines of the base
	for len(edits[From])+len(edits[Into]) > 0 {
		start, end, taken := nextRegion(edits)
		var now [3][]string // the region on each side
		intoStart := 0
		for _, side := range changingSides {
			if taken[side] > 0 {
				first, last := edits[side][0], edits[side][taken[side]-1]
				intoStart = first.NewStart - (first.Start - start) // Into comes last
				now[side], edits[side] = lines[side][intoStart:last.NewEnd+end-last.End], edits[side][taken[side]:]
			}
		}
		side := winner
		switch {
		case taken[From] == 0:
			side = Into
		case taken[Into] == 0:
			side = From
		case clash == 0 && !slices.Equal(now[From], now[Into]):
			clash = intoStart + 1
		}
		out, done = append(append(out, lines[Base][done:start]...), now[side]...), end
	}
	return strings.Join(append(out, lines[Base][done:]...), ""), clash
}

// nextRegion returns the lines of the base that the first edit covers, with all the edits that it
// overlaps or touches in turn, and how many of those each side has.
func nextRegion(edits [3][]linediff.Edit) (start, end int, taken [3]int) {
	start = maxLines + 1
	for _, side := range changingSides {
		if len(edits[side]) > 0 {
			start = min(start, edits[side][0].Start)
		}
	}
	end = start
	for grew := true; grew; {
		grew = false
		for _, side := range changingSides {
			if rest := edits[side][taken[side]:]; len(rest) > 0 && rest[0].Start <= end {
				end, taken[side], grew = max(end, rest[0].End), taken[side]+1, true
			}
		}
	}
	return start, end, taken
}
