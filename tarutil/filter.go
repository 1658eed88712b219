package tarutil

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxExcludeFile bounds what ReadExcludes reads.
const maxExcludeFile = 1 << 20

// ReadExcludes returns the patterns of a file in the format of .gitignore, for
// [WriteOptions.Exclude]. The file is UTF-16 if its byte order mark says so.
// A line that [CheckPattern] refuses is an error.
func ReadExcludes(src io.Reader) (patterns []string, err error) {
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(src, unicode.BOMOverride(transform.Nop)), maxExcludeFile+1))
	switch {
	case err != nil:
		return nil, err
	case bytes.IndexByte(text, 0) >= 0:
		return nil, errors.New("it contains a NUL byte: save it as UTF-8 text, with one pattern per line")
	case len(text) > maxExcludeFile:
		return nil, fmt.Errorf("it is larger than %d bytes", maxExcludeFile)
	case bytes.IndexByte(text, '\n') < 0 && bytes.ContainsRune(bytes.TrimRight(text, "\r"), '\r'):
		return nil, errors.New("its lines end in CR alone: save it with LF or CRLF")
	}
	for i, line := range strings.Split(string(text), "\n") {
		// Concatenated files may have byte order marks in the middle.
		line = strings.TrimPrefix(line, "\ufeff")
		if p, err := checkedPattern(line); err != nil {
			return nil, fmt.Errorf("line %d, %s: %w", i+1, quote(p.text), err)
		} else if len(p.segments) > 0 {
			patterns = append(patterns, line)
		}
	}
	return patterns, nil
}

// filter decides which paths a Writer was asked to leave out. It is immutable.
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

// reason returns why path is excluded, or "" if it is not. It does not check ancestors.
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

// excludes reports whether path, or a directory above it, is excluded.
func (f *filter) excludes(path string, isDir bool) bool {
	for ; path != "."; isDir = true {
		if f.reason(path, isDir) != "" {
			return true
		}
		path, _ = splitPath(path)
	}
	return false
}

// Excluder returns a function that reports whether a [Writer] with these patterns would leave out a
// clean, relative path. A pattern that [CheckPattern] refuses is an error.
func Excluder(patterns []string) (func(path string, isDir bool) bool, error) {
	for _, line := range patterns {
		if err := CheckPattern(line); err != nil {
			return nil, fmt.Errorf("exclude pattern %s: %w", quote(line), err)
		}
	}
	f, err := newFilter(patterns, nil)
	return f.excludes, err
}

// unmatched is the part of a filter that no path has matched so far.
type unmatched filter

func newUnmatched(f *filter) unmatched {
	return unmatched{slices.Clone(f.patterns), maps.Clone(f.skip)}
}

// see removes every pattern that matches path, even if another pattern overrides it. Beneath an
// omitted directory a "!" pattern has no effect, so it does not count as a match.
func (u *unmatched) see(path string, isDir, beneathOmitted bool) {
	delete(u.skip, path)
	if len(u.patterns) == 0 {
		return
	}
	parts := strings.Split(path, "/")
	u.patterns = slices.DeleteFunc(u.patterns, func(p pattern) bool {
		return (!p.negated || !beneathOmitted) && p.matches(parts, isDir)
	})
}

func (u *unmatched) report() (r Report) {
	for _, p := range u.patterns {
		r.add(p.text, 0, "the pattern matched nothing")
	}
	for _, path := range slices.Sorted(maps.Keys(u.skip)) {
		r.add(path, 0, "there is no such path to skip")
	}
	return r
}
