package mcp

import (
	"fmt"
	"strings"
)

// What a result has of each stream of a job. Errors and summaries tend to come last.
const (
	maxHead = 4 << 10
	maxTail = 12 << 10
)

// excerpt keeps the start and the end of a stream.
type excerpt struct {
	head, tail []byte
	lost       int64 // before head
	skipped    int64 // between head and tail
}

// excerptOf returns the excerpt of a stretch of a stream, of which data is the part that the guest still had.
func excerptOf(data []byte, length int64) *excerpt {
	e := &excerpt{lost: max(0, length-int64(len(data)))}
	_, _ = e.Write(data) // never fails
	return e
}

func (e *excerpt) Write(b []byte) (int, error) {
	fits := min(len(b), maxHead-len(e.head))
	e.head, e.tail = append(e.head, b[:fits]...), append(e.tail, b[fits:]...)
	if over := len(e.tail) - maxTail; over > 0 {
		e.tail, e.skipped = e.tail[over:], e.skipped+int64(over)
	}
	return len(b), nil
}

func (e *excerpt) omitted() int64 { return e.lost + e.skipped }

func (e *excerpt) String() string {
	var before, between string
	if e.lost > 0 {
		before = fmt.Sprintf("[%d earlier bytes are no longer kept]\n", e.lost)
	}
	if e.skipped > 0 {
		between = fmt.Sprintf("\n[%d bytes left out]\n", e.skipped)
	}
	return validText(before + string(e.head) + between + string(e.tail))
}

// validText marks the bytes that JSON cannot carry.
func validText(raw string) string { return strings.ToValidUTF8(raw, "\uFFFD") }
