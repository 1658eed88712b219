package inject

import (
	"fmt"
	"sync"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// escapes is a set of the ways in which servers escape a character.
type escapes uint8

const (
	backslash escapes = 1 << iota // JSON, and the strings of most languages
	percent                       // URLs and forms
	entity                        // HTML and XML
	twice                         // JSON within JSON, or a URL within a URL

	allEscapes = backslash | percent | entity | twice

	escapeStarts = `\%&`

	// maxSpelling is the most bytes that one byte becomes.
	maxSpelling = len(`\\u0000`)
)

func startsEscape(b byte) bool { return b == '\\' || b == '%' || b == '&' }

type spelling struct {
	text  string
	needs escapes
}

var entityNames = map[rune]string{'&': "&amp;", '<': "&lt;", '>': "&gt;", '"': "&quot;", '\'': "&apos;"}

// spellingsOf returns the escaped forms of a character. Where one begins with another, the longer comes first.
func spellingsOf(r rune) []spelling {
	each := func(format string) (text string) {
		for _, b := range []byte(string(r)) {
			text += fmt.Sprintf(format, b)
		}
		return text
	}
	var units, unitsTwice string
	for _, unit := range utf16.AppendRune(nil, r) {
		units, unitsTwice = units+fmt.Sprintf(`\u%04x`, unit), unitsTwice+fmt.Sprintf(`\\u%04x`, unit)
	}
	all := []spelling{
		{unitsTwice, backslash | twice}, {units, backslash}, {each(`\x%02x`), backslash},
		{each("%%25%02x"), percent | twice}, {each("%%%02x"), percent},
		{fmt.Sprintf("&#%d;", r), entity}, {fmt.Sprintf("&#0%d;", r), entity}, {fmt.Sprintf("&#x%x;", r), entity},
	}
	if r < utf8.RuneSelf && !unicode.IsLetter(r) && !unicode.IsDigit(r) {
		all = append(all, spelling{`\\\` + string(r), backslash | twice}, spelling{`\` + string(r), backslash})
	}
	if name := entityNames[r]; name != "" {
		all = append(all, spelling{name, entity})
	}
	return all
}

var asciiSpellings = sync.OnceValue(func() *[utf8.RuneSelf][]spelling {
	var table [utf8.RuneSelf][]spelling
	for r := range table {
		table[r] = spellingsOf(rune(r))
	}
	return &table
})

// matchEscape returns how many bytes at the start of text are an escape of want's first character,
// which may be 0 or needsMore, and the size of that character.
func matchEscape(allowed escapes, want string, text []byte, final bool) (used, char int) {
	r, char := utf8.DecodeRuneInString(want)
	var spellings []spelling
	if r < utf8.RuneSelf {
		spellings = asciiSpellings()[r]
	} else {
		spellings = spellingsOf(r)
	}
	for _, s := range spellings {
		if s.needs&^allowed != 0 {
			continue
		}
		n := 0
		for n < len(s.text) && n < len(text) && isSame(text[n], s.text[n]) {
			n++
		}
		if n == len(s.text) {
			return n, char
		} else if n == len(text) && !final {
			return needsMore, 0
		}
	}
	return 0, 0
}
