package tarutil

import (
	"errors"
	"strings"
)

// pattern is one line of a .gitignore file. Like git, it matches bytes and not
// characters. A blank line or a comment has no segments.
type pattern struct {
	text             string
	negated, dirOnly bool
	anchored         bool // matches the whole path, not just its last component
	segments         []segment
}

// segment matches one component of a path or, if nil, any number of them.
type segment []*byteSet

// byteSet matches one byte or, if nil, any number of them.
type byteSet [256]bool

func (s *byteSet) addRange(low, high byte) *byteSet {
	for c := int(low); c <= int(high); c++ {
		s[c] = true
	}
	return s
}

// literals has, for each byte, the set that contains only that byte.
var literals = func() (sets [256]byteSet) {
	for c := range sets {
		sets[c][c] = true
	}
	return sets
}()

// namedClasses gives the ranges of each [:name:] as pairs of bytes.
var namedClasses = map[string]string{
	"alnum": "09AZaz", "alpha": "AZaz", "blank": "  \t\t", "cntrl": "\x00\x1f\x7f\x7f",
	"digit": "09", "graph": "!~", "lower": "az", "print": " ~", "punct": "!/:@[`{~",
	"space": "  \t\n\r\r", "upper": "AZ", "xdigit": "09AFaf",
}

var errOpenBracket = errors.New(`a "[" is not closed; write \[ to match one`)

// parsePattern fails for the malformed patterns that git never matches.
func parsePattern(line string) (pattern, error) {
	line = strings.TrimSuffix(line, "\r")
	p := pattern{text: line}
	if strings.HasPrefix(line, "#") {
		return p, nil
	}
	line = trimTrailingSpaces(line)
	line, p.negated = strings.CutPrefix(line, "!")
	line, p.dirOnly = strings.CutSuffix(line, "/")
	p.anchored = strings.Contains(line, "/")
	line = strings.TrimPrefix(line, "/")
	if line == "" {
		return p, nil
	}
	for more := true; more; {
		seg, rest, err := parseSegment(line)
		if err != nil {
			return p, err
		}
		line, more = strings.CutPrefix(rest, "/")
		if p.anchored && len(seg) > 1 && onlyStars(seg) {
			seg = nil
			if !more {
				// A final "**" matches what is inside a directory, but not the directory.
				p.segments = append(p.segments, segment{nil})
			}
		}
		p.segments = append(p.segments, seg)
	}
	return p, nil
}

// CheckPattern validates a pattern that a person wrote. Besides what a [Writer] refuses, it rejects
// a leading "./", which is usual with tar and the shell. In a .gitignore such a pattern matches
// nothing, so the archive would contain files that were meant to be excluded.
func CheckPattern(line string) error {
	_, err := checkedPattern(line)
	return err
}

func checkedPattern(line string) (pattern, error) {
	p, err := parsePattern(line)
	if body := strings.TrimPrefix(line, "!"); strings.HasPrefix(body, "./") || strings.HasPrefix(body, "../") {
		err = errors.New("a gitignore pattern cannot start with ./ or ../: write /NAME for a name at the root")
	}
	return p, err
}

func onlyStars(seg segment) bool {
	for _, set := range seg {
		if set != nil {
			return false
		}
	}
	return true
}

func trimTrailingSpaces(line string) string {
	end := 0
	for i := 0; i < len(line); i++ {
		if line[i] == '\\' {
			i++
		} else if line[i] == ' ' {
			continue
		}
		end = min(i+1, len(line))
	}
	return line[:end]
}

// parseSegment reads up to the next slash outside brackets.
func parseSegment(s string) (seg segment, rest string, err error) {
	seg = segment{}
	for s != "" && s[0] != '/' {
		var set *byteSet
		c := s[0]
		s = s[1:]
		switch c {
		case '*':
		case '?':
			set = new(byteSet).addRange(0, 255)
		case '[':
			if set, s, err = parseBracket(s); err != nil {
				return nil, "", err
			}
		case '\\':
			if s == "" {
				return nil, "", errors.New(`it ends in a backslash; write \\ to match one`)
			} else if s[0] == '/' {
				return seg, s, nil
			}
			c, s = s[0], s[1:]
			fallthrough
		default:
			set = &literals[c]
		}
		seg = append(seg, set)
	}
	return seg, s, nil
}

// parseBracket reads what follows a "[".
func parseBracket(s string) (set *byteSet, rest string, err error) {
	set = new(byteSet)
	negated := s != "" && (s[0] == '!' || s[0] == '^')
	if negated {
		s = s[1:]
	}
	literal := func() byte {
		if s[0] == '\\' && len(s) > 1 {
			s = s[1:]
		}
		c := s[0]
		s = s[1:]
		return c
	}
	for first := true; s != ""; first = false {
		if s[0] == ']' && !first {
			for c := range set {
				set[c] = set[c] != negated
			}
			return set, s[1:], nil
		}
		if inner, after, _ := strings.Cut(s, "]"); len(inner) > 2 && inner[:2] == "[:" && inner[len(inner)-1] == ':' {
			ranges, ok := namedClasses[inner[2:len(inner)-1]]
			if !ok {
				return nil, "", errors.New("it names an unknown character class")
			}
			for ; ranges != ""; ranges = ranges[2:] {
				set.addRange(ranges[0], ranges[1])
			}
			s = after
			continue
		}
		low := literal()
		set[low] = true
		if len(s) > 1 && s[0] == '-' && s[1] != ']' {
			s = s[1:]
			set.addRange(low, literal())
		}
	}
	return nil, "", errOpenBracket
}

func (p *pattern) matches(parts []string, isDir bool) bool {
	if p.dirOnly && !isDir {
		return false
	}
	if !p.anchored {
		parts = parts[len(parts)-1:]
	}
	return wildcard(len(p.segments), len(parts),
		func(i int) bool { return p.segments[i] == nil },
		func(i, j int) bool { return p.segments[i].matches(parts[j]) })
}

func (seg segment) matches(name string) bool {
	return wildcard(len(seg), len(name),
		func(i int) bool { return seg[i] == nil },
		func(i, j int) bool { return seg[i][name[j]] })
}

// wildcard matches n items against m tokens, each of which is a star or a test of one item. It
// backtracks only to the last star, so it takes at most m*n steps.
func wildcard(m, n int, isStar func(token int) bool, accepts func(token, item int) bool) bool {
	star, resume := -1, 0
	for token, item := 0, 0; token < m || item < n; {
		switch {
		case token < m && isStar(token):
			star, resume = token, item
			token++
		case token < m && item < n && accepts(token, item):
			token, item = token+1, item+1
		case star >= 0 && resume < n:
			resume++
			token, item = star+1, resume
		default:
			return false
		}
	}
	return true
}
