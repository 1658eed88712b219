package main

import (
	"fmt"
	"html"
	"math"
	"slices"
	"strings"
)

// The chart's layout, in pixels.
const (
	chartWidth  = 1000
	chartTop    = 84
	lineHeight  = 22
	labelLeft   = 88
	targetLine  = 560
	perDoubling = 48
	doublings   = 4 // on each side of the target; longer bars are cut
	figureLeft  = targetLine + doublings*perDoubling + 16
)

const (
	ink         = "#1f2328"
	faintInk    = "#59636e"
	gridColor   = "#d8dee4"
	metColor    = "#2a78b5"
	missedColor = "#c9461d"
)

// chart draws a bar for each target, from the target's line to the result. The
// scale is logarithmic, so a win and a loss by the same factor are equally long.
func (r report) chart() string {
	var b strings.Builder
	text := func(x, y int, color, style, s string) {
		fmt.Fprintf(&b, `<text x="%d" y="%d" fill="%s" %s>%s</text>`+"\n", x, y, color, style, html.EscapeString(s))
	}
	bottom := chartTop
	judged := slices.DeleteFunc(slices.Clone(r.results), func(res *result) bool { return len(res.targets) == 0 && !res.failed })
	for _, res := range judged {
		bottom += max(1, len(res.targets)) * lineHeight
	}
	rule := func(x int, color string) {
		fmt.Fprintf(&b, `<path d="M%d %dV%d" stroke="%s"/>`+"\n", x, chartTop, bottom, color)
	}
	const bold, centred = `font-weight="bold"`, `text-anchor="middle"`

	fmt.Fprintf(&b, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" font-family="sans-serif" font-size="12">`+"\n",
		chartWidth, bottom+16)
	b.WriteString(`<rect width="100%" height="100%" fill="#fff"/>` + "\n")
	text(12, 26, ink, bold+` font-size="16"`, "wsfs against its targets")
	if r.quick {
		text(260, 26, missedColor, bold, quickWarning)
	}
	text(targetLine-16, chartTop-28, missedColor, `text-anchor="end"`, "worse than the target by")
	text(targetLine+16, chartTop-28, metColor, "", "better than the target by")
	text(figureLeft+8, chartTop-8, faintInk, "", "result (target)")
	for i := -doublings; i <= doublings; i++ {
		label := fmt.Sprintf("%d×", 1<<max(i, -i))
		if i == 0 {
			label = "target"
		}
		rule(targetLine+i*perDoubling, gridColor)
		text(targetLine+i*perDoubling, chartTop-8, faintInk, centred, label)
	}

	y := chartTop
	for _, res := range judged {
		const baseline = 15
		fmt.Fprintf(&b, `<path d="M12 %dH%d" stroke="%s"/>`+"\n", y, chartWidth-12, gridColor)
		text(12, y+baseline, ink, bold, res.name)
		if res.failed {
			text(labelLeft, y+baseline, missedColor, bold, "FAILED")
			y += lineHeight
		}
		for _, t := range res.targets {
			text(labelLeft, y+baseline, ink, "", t.label)
			figure, color := t.verdict(), faintInk
			if t.measured && !math.IsNaN(t.margin()) {
				figure, color = fmt.Sprintf("%s (%s)", t.unit.format(t.figure), t.wanted()), metColor
				if !t.met() {
					figure, color = figure+" MISSED", missedColor
				}
				length := perDoubling * max(-doublings, min(doublings, math.Log2(t.margin())))
				fmt.Fprintf(&b, `<rect x="%.1f" y="%d" width="%.1f" height="%d" fill="%s"/>`+"\n",
					targetLine+min(length, 0), y+4, max(math.Abs(length), 2), lineHeight-8, color)
			}
			text(figureLeft+8, y+baseline, color, "", figure)
			y += lineHeight
		}
	}
	rule(targetLine, ink)
	return b.String() + "</svg>\n"
}
