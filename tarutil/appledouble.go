package tarutil

import (
	"errors"
	"io"
	"strings"
)

const (
	appleDoublePrefix = "._"
	appleDoubleMagic  = "\x00\x05\x16\x07\x00\x02\x00\x00"
	// maxAppleDouble bounds the data that is buffered in order to look at the next member.
	maxAppleDouble = 16 << 20
	// ownFileComment marks a "._" file as a real file of the tree, and not macOS metadata. It is
	// the value of the PAX record "comment", which other programs ignore.
	ownFileComment = "wsfs:file"
)

// isAppleDouble reports whether m is the metadata that macOS tar writes before a member: a file
// "._NAME" in AppleDouble format, directly followed by NAME. It may leave the data of m in
// r.buffered and the next member in r.ahead.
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
	r.buffered = make([]byte, 0, m.Size)
	for len(r.buffered) < cap(r.buffered) {
		p, err := r.scan.take(m.Size - int64(len(r.buffered)))
		if err != nil {
			return false, err
		}
		r.buffered = append(r.buffered, p...)
	}
	if len(r.buffered) < len(appleDoubleMagic) || string(r.buffered[:len(appleDoubleMagic)]) != appleDoubleMagic {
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

// validPath cleans a name without stripping components. It only reports an invalid name, which the
// policy refuses later.
func (r *Reader) validPath(name string) (string, bool) {
	path, err := cleanName(name, 0)
	return path, err == nil && len(name) <= r.policy.limits.NameLength+maxComponent
}
