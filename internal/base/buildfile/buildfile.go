// Package buildfile reads the text files that describe a build. The client and the daemon share it.
package buildfile

import (
	"fmt"
	"io"
	"strings"
	"unicode/utf8"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"wsfs/internal/base/errcode"
)

const (
	// IgnoreName is the file of a build's context that says what to leave out of it.
	IgnoreName = ".dockerignore"

	// MaxBytes bounds a Dockerfile, and an ignore file.
	MaxBytes = 1 << 20
)

// Text returns the text of a file, with each line ended by LF. The file is UTF-16 if its byte
// order mark says so. name is for errors.
func Text(name string, src io.Reader) (string, error) {
	data, err := io.ReadAll(io.LimitReader(transform.NewReader(src, unicode.BOMOverride(transform.Nop)), MaxBytes+1))
	if err != nil {
		return "", fmt.Errorf("read %s: %w", name, err)
	} else if len(data) > MaxBytes {
		return "", errcode.Errorf(errcode.Invalid, "%s has more than %d bytes", name, MaxBytes)
	}
	lineEnds := strings.NewReplacer("\r\r\n", "\n", "\r\n", "\n", "\r", "\n")
	lines := strings.Split(lineEnds.Replace(string(data)), "\n")
	for i, line := range lines {
		if !utf8.ValidString(line) || strings.Contains(line, "\x00") {
			return "", errcode.Errorf(errcode.Invalid, "%s, line %d: this is not UTF-8 text; save the file as UTF-8", name, i+1)
		}
		lines[i] = strings.TrimLeft(line, "\ufeff") // files that were joined have marks in the middle
	}
	return strings.Join(lines, "\n"), nil
}

// Ignore is the patterns of an ignore file. It is not safe for concurrent use.
type Ignore struct {
	patterns *patternmatcher.PatternMatcher
}

// ParseIgnore parses the result of Text.
func ParseIgnore(text string) (Ignore, error) {
	var all []string
	for i, line := range strings.Split(text, "\n") {
		patterns, err := ignorefile.ReadAll(strings.NewReader(line))
		if err == nil && len(patterns) > 0 {
			_, err = patternmatcher.New(patterns)
		}
		if err == nil && len(patterns) > 0 { // some mistakes show only in use
			_, err = patternmatcher.MatchesOrParentMatches("name", []string{strings.TrimLeft(patterns[0], "!")})
		}
		if err != nil {
			return Ignore{}, errcode.Errorf(errcode.Invalid, "%s, line %d: %v", IgnoreName, i+1, err)
		}
		all = append(all, patterns...)
	}
	patterns, err := patternmatcher.New(all)
	return Ignore{patterns}, err
}

// Has reports whether a clean, relative path is left out.
func (i Ignore) Has(name string) (bool, error) {
	if name == "." {
		return false, nil
	}
	ignored, err := i.patterns.MatchesOrParentMatches(name)
	if err != nil {
		return false, errcode.Errorf(errcode.Invalid, "%s: %v", IgnoreName, err)
	}
	return ignored, nil
}

// MayKeepBeneath reports whether a pattern with "!" may keep something in a directory that is left out.
func (i Ignore) MayKeepBeneath(dir string) bool {
	for _, pattern := range i.patterns.Patterns() {
		fixed := pattern.String()
		if end := strings.IndexAny(fixed, `*?[\`); end >= 0 {
			fixed = fixed[:end]
		}
		if pattern.Exclusion() && (strings.HasPrefix(fixed, dir+"/") || strings.HasPrefix(dir+"/", fixed)) {
			return true
		}
	}
	return false
}
