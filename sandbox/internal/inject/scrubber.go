package inject

import (
	"cmp"
	"maps"
	"net/http"
	"slices"
	"strings"
	"unicode/utf8"
)

// scrubber replaces texts, in either case, and however a server has escaped each of their
// characters. It is never changed.
type scrubber struct {
	version  int
	patterns []*pattern // the longest first
	starts   pairSet    // has the first two bytes of every match

	reach      int  // no match is longer
	wholeLines bool // a match may have bytes that no word has
}

// pairSet is a set of pairs of bytes, which does not tell their cases apart.
type pairSet [1 << 16 / 64]uint64

func pairIndex(a, b byte) uint16 { return uint16(a)<<8 | uint16(b) | 0x2020 }

func (s *pairSet) add(a, b byte) { s[pairIndex(a, b)/64] |= 1 << (pairIndex(a, b) % 64) }

func (s *pairSet) has(a, b byte) bool { return s[pairIndex(a, b)/64]&(1<<(pairIndex(a, b)%64)) != 0 }

// addStartsOf adds the pairs that a match of text may begin with.
func (s *pairSet) addStartsOf(text string) {
	first, _ := utf8.DecodeRuneInString(text)
	for _, spelled := range spellingsOf(first) {
		s.add(spelled.text[0], spelled.text[1])
	}
	for next := range 256 {
		if b := byte(next); len(text) == 1 || isSame(b, text[1]) || startsEscape(b) {
			s.add(text[0], b)
		}
	}
}

type pattern struct {
	text, replacement string
	// readings are the sets of escapes to try. A text that has no character which begins an escape needs one.
	readings []escapes
}

func newScrubber(version int, replacements map[string]string) *scrubber {
	s := &scrubber{version: version}
	longestFirst := func(a, b string) int { return cmp.Or(len(b)-len(a), strings.Compare(a, b)) }
	for _, text := range slices.SortedFunc(maps.Keys(replacements), longestFirst) {
		if text == "" {
			continue
		}
		p := &pattern{text, replacements[text], []escapes{allEscapes}}
		if strings.ContainsAny(text, escapeStarts) {
			p.readings = append(p.readings, allEscapes&^twice, backslash|twice, backslash, percent|twice, percent, entity, 0)
		}
		s.patterns = append(s.patterns, p)
		s.starts.addStartsOf(text)
		s.reach = max(s.reach, maxSpelling*len(text))
		s.wholeLines = s.wholeLines || strings.ContainsFunc(text, func(r rune) bool { return !isInWord(r) })
	}
	return s
}

// scrub appends text to out, with the replacements made. Unless final is set, it stops at an end
// of text that may be the start of a match, and returns that as held.
func (s *scrubber) scrub(out, text []byte, final bool) (_, held []byte) {
	done := 0
	for i := 0; i < len(text); i++ {
		if i+1 < len(text) && !s.starts.has(text[i], text[i+1]) {
			continue
		}
		for _, p := range s.patterns {
			size := p.match(text[i:], final)
			if size == needsMore {
				return append(out, text[done:i]...), text[i:]
			} else if size > 0 {
				out = append(append(out, text[done:i]...), p.replacement...)
				done, i = i+size, i+size-1
				break
			}
		}
	}
	return append(out, text[done:]...), nil
}

// scrubHeader scrubs the values, and drops a field whose name has an echo.
func (s *scrubber) scrubHeader(header http.Header) {
	scrubbed := func(text string) string {
		out, _ := s.scrub(nil, []byte(text), true)
		return string(out)
	}
	for name, values := range header {
		for i := range values {
			values[i] = scrubbed(values[i])
		}
		if scrubbed(name) != name {
			delete(header, name)
		}
	}
}

// needsMore is returned in place of a size, if that depends on what follows the text.
const needsMore = -1

// match returns the size of the match that text begins with, or 0.
func (p *pattern) match(text []byte, final bool) int {
	for _, allowed := range p.readings {
		if size := matchWith(allowed, p.text, text, final); size != 0 {
			return size
		}
	}
	return 0
}

func matchWith(allowed escapes, want string, text []byte, final bool) (size int) {
	for want != "" {
		if size == len(text) {
			return needsMoreUnless(final)
		}
		if startsEscape(text[size]) {
			if used, char := matchEscape(allowed, want, text[size:], final); used == needsMore {
				return needsMore
			} else if used > 0 {
				size, want = size+used, want[char:]
				continue
			}
		}
		if !isSame(text[size], want[0]) {
			return 0
		}
		size, want = size+1, want[1:]
	}
	return size
}

func needsMoreUnless(final bool) int {
	if final {
		return 0
	}
	return needsMore
}

// isSame ignores case, and takes a plus for a space, as a form does.
func isSame(got, want byte) bool {
	letter := want | 0x20
	return got == want || got|0x20 == letter && 'a' <= letter && letter <= 'z' || got == '+' && want == ' '
}
