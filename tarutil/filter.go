package tarutil

import (
	"fmt"
	"slices"
	"strings"
)

// filter decides which paths a Writer was asked to leave out. It never changes.
type filter struct {
	patterns []pattern
	skip     map[string]bool
}

func newFilter(exclude, skip []string) (*filter, error) {
	f := &filter{skip: map[string]bool{}}
	for _, line := range exclude {
		p, err := parsePattern(line)
		if err != nil {
			return nil, fmt.Errorf("exclude pattern %s: %w", quote(line), err)
		}
		if len(p.segments) > 0 {
			f.patterns = append(f.patterns, p)
		}
	}
	for _, name := range skip {
		path, err := cleanName(name, 0)
		if err != nil || path == "." {
			return nil, fmt.Errorf("cannot skip %s: give a path beneath the root and relative to it, such as build/cache", quote(name))
		}
		f.skip[path] = true
	}
	return f, nil
}

// reason says why path is removed, or returns "". It does not look at ancestors.
func (f *filter) reason(path string, isDir bool) string {
	if f.skip[path] {
		return "skipped"
	}
	if len(f.patterns) == 0 {
		return ""
	}
	parts := strings.Split(path, "/")
	for _, p := range slices.Backward(f.patterns) {
		if !p.matches(parts, isDir) {
			continue
		}
		if p.negated {
			return ""
		}
		return "matches " + quote(p.text)
	}
	return ""
}
