package tarutil

import (
	"errors"
	"io"
	"strings"
)

const (
	appleDoublePrefix = "._"
	appleDoubleMagic  = "\x00\x05\x16\x07\x00\x02\x00\x00"
	// maxAppleDouble bounds what is held in memory to look at the next member.
	maxAppleDouble = 16 << 20
	// ownFileComment marks a "._" file that really is in the tree. It is the
	// value of the PAX record "comment", which other programs ignore.
	ownFileComment = "wsfs:file"
)

// isAppleDouble reports whether m is the metadata that macOS tar writes in
// front of a member: a file "._NAME" in AppleDouble format, directly followed by
// NAME. It may leave the data of m in r.held and the next member in r.ahead.
func (r *Reader) isAppleDouble(m *member) (bool, error) {
	if m.Type != File || m.ownFile || m.Size > maxAppleDouble || m.Size != m.stored ||
		!strings.Contains(m.Path, appleDoublePrefix) {
		return false, nil
	}
	path, valid := r.validPath(m.Path)
	parent, name := splitPath(path)
	name, prefixed := strings.CutPrefix(name, appleDoublePrefix)
	if !valid || !prefixed {
		return false, nil
	}
	r.held = make([]byte, 0, m.Size)
	for len(r.held) < cap(r.held) {
		p, err := r.scan.take(m.Size - int64(len(r.held)))
		if err != nil {
			return false, err
		}
		r.held = append(r.held, p...)
	}
	if len(r.held) < len(appleDoubleMagic) || string(r.held[:len(appleDoubleMagic)]) != appleDoubleMagic {
		return false, nil
	}
	var err error
	if r.ahead, err = r.nextMember(); errors.Is(err, io.EOF) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	next, valid := r.validPath(r.ahead.Path)
	return valid && (next == joinPath(parent, name) || name == "." && next == parent), nil
}

// validPath cleans a name without stripping it. A member with an invalid name is
// left for the policy to refuse.
func (r *Reader) validPath(name string) (string, bool) {
	path, err := cleanName(name, 0)
	return path, err == nil && len(name) <= r.policy.limits.NameLength+maxComponent
}
