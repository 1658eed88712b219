package repl

import (
	"bytes"
	"slices"
	"strings"
	"testing"
)

const testBegin, testEnd = "\x1ebegin 7\n", "\x1eend 7\n"

func newCapture() *capture { return &capture{begin: []byte(testBegin), end: []byte(testEnd)} }

func FuzzCapture(f *testing.F) {
	f.Add("earlier\x1eend 6\n", "no newline", uint8(0))
	f.Add("\x1ebegin ", "\x1eend 8\n\x1eend 7", uint8(3))
	f.Fuzz(func(t *testing.T, around, output string, size uint8) {
		if strings.Contains(around+output, "7\n") || len(output) > MaxOutput {
			t.Skip()
		}
		c := newCapture()
		for piece := range slices.Chunk([]byte(around+testBegin+output+testEnd+around), int(size)+1) {
			c.add(piece)
		}
		if string(c.kept) != output || !c.ended || c.truncated {
			t.Fatalf("got %+v, want %q", c, output)
		}
	})
}

func TestAFloodIsCutEvenIfItsFirstMarkIsLost(t *testing.T) {
	c := newCapture()
	c.skip()
	for range 3 {
		c.add(bytes.Repeat([]byte("x"), MaxOutput))
	}
	c.add([]byte(testEnd))
	if len(c.kept) != MaxOutput || !c.ended || !c.truncated {
		t.Fatalf("kept %d bytes; ended %v, truncated %v", len(c.kept), c.ended, c.truncated)
	}
}
