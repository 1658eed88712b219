package mcp

import (
	"bytes"
	"errors"
	"strings"
	"unicode/utf8"
)

const (
	// maxText bounds what a result has of a file, a directory or a patch.
	maxText = 32 << 10
	// sniffed is how much of a file's start tells its kind.
	sniffed = 8 << 10
)

var errEnough = errors.New("the rest is not needed")

// window keeps a range of a stream's lines. It fails with errEnough once it has more than it can show.
type window struct {
	first int // counted from 1
	count int // 0 for as many as fit

	start  []byte // of the stream
	passed int    // whole lines before kept
	before int64  // bytes before kept
	inLine bool   // those end within a line
	kept   []byte
}

func (w *window) Write(b []byte) (int, error) {
	w.start = append(w.start, b[:min(len(b), sniffed-len(w.start))]...)
	rest := b
	for len(rest) > 0 && w.passed < w.first-1 {
		_, after, whole := bytes.Cut(rest, []byte("\n"))
		if w.inLine = !whole; whole {
			w.passed++
		}
		rest, w.before = after, w.before+int64(len(rest)-len(after))
	}
	w.kept = append(w.kept, rest[:min(len(rest), maxText+1-len(w.kept))]...)
	if len(w.kept) > maxText || w.binary() {
		return len(b), errEnough
	}
	return len(b), nil
}

func (w *window) binary() bool { return bytes.IndexByte(w.start, 0) >= 0 }

// total returns the number of lines of a stream that has ended before the window.
func (w *window) total() int {
	if w.inLine {
		return w.passed + 1
	}
	return w.passed
}

// fill puts the lines into a result.
func (w *window) fill(r readResult) readResult {
	kept, size, lines := string(w.kept), 0, 0
	for line := range strings.Lines(kept) {
		if size+len(line) > maxText || w.count > 0 && lines == w.count {
			break
		}
		size, lines = size+len(line), lines+1
	}
	switch {
	case kept == "":
		r.Note = "It is empty."
		return r
	case lines == 0:
		size, lines, r.Note = maxText, 1, "This line is too long, and is cut. Use run with cut -c or grep -o for the rest of it."
	case !utf8.ValidString(kept[:size]):
		r.Note = "Bytes that are not UTF-8 are shown as \uFFFD. Keep those out of an edit's old_text."
	}
	r.Text, r.FirstLine, r.LastLine = validText(kept[:size]), w.first, w.first+lines-1
	if w.first == 1 {
		r.Text = strings.TrimPrefix(r.Text, byteOrderMark)
	}
	if size < len(kept) {
		r.NextLine = r.LastLine + 1
	}
	return r
}
