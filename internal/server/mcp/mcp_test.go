package mcp

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"unicode/utf8"

	"wsfs/client"
)

// The tools are tested as a whole in package api, on fake VMs.

func TestReplaceOnce(t *testing.T) {
	for _, c := range []struct{ file, old, new, want string }{
		{"a\nb\nc\n", "b", "x\ny", "2 a\nx\ny\nc\n"},
		{"a\r\nb\r\nc", "a\nb\n", "x\n", "1 x\r\nc"},
		{"a\r\nb\r\nc", "\r\nb", "\ny\r\nz", "1 a\r\ny\r\nz\r\nc"},
		{"a\r\nb", "b", "b\nc", "2 a\r\nb\r\nc"},
		{"a\r\nb\nc\r\n", "b", "x\ny", "2 a\r\nx\ny\nc\r\n"},
		{"\uFEFFa\n", "a", "b", "1 \uFEFFb\n"},
		{"\uFEFFa\n", "\uFEFFa", "b", "1 \uFEFFb\n"},
		{"caf\xe9 a", " a", "", "1 caf\xe9"},
		{"a", "", "b", "old_text is empty"},
		{"a", "a", "a", "old_text and new_text are the same"},
		{"aaa", "aa", "b", "old_text occurs more than once, as at lines 1, 1,"},
		{"a\r\nb\r\na\r\n", "a\n", "", "old_text occurs more than once, as at lines 1, 3,"},
		{"a\n\tif x {\n", "    if x {", "", "old_text is not in the file, so nothing was changed. Its first line is at line 2,"},
		{"a", "b", "c", "old_text is not in the file, so nothing was changed. Call read"},
	} {
		got, line, err := replaceOnce(c.file, c.old, c.new)
		if got = fmt.Sprint(line, " ", got); err == nil && got != c.want || err != nil && !strings.HasPrefix(err.Error(), c.want) {
			t.Errorf("%q with %q for %q: got %q and %v, want %q", c.file, c.new, c.old, got, err, c.want)
		}
	}
}

func FuzzReplaceOnce(f *testing.F) {
	f.Add("a\r\n\r\r\nb\n", "\nb", "c\n")
	f.Add("\uFEFFa\r", "a", "\n")
	f.Fuzz(func(t *testing.T, file, old, replacement string) {
		got, _, err := replaceOnce(file, old, replacement)
		bare := strings.NewReplacer("\r", "").Replace
		if err != nil || strings.Contains(old+replacement, byteOrderMark) || !utf8.ValidString(old) {
			return
		}
		if want := strings.Replace(withLF(file), withLF(old), replacement, 1); bare(got) != bare(want) {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}

func TestAnExcerptIsTheSameHoweverItArrives(t *testing.T) {
	stream := strings.Repeat("h", maxHead) + strings.Repeat("m", 5000) + strings.Repeat("t", maxTail-1) + "\xff"
	for _, piece := range []int{1, 4095, len(stream)} {
		var e excerpt
		for at := 0; at < len(stream); at += piece {
			fmt.Fprint(&e, stream[at:min(at+piece, len(stream))])
		}
		if want := strings.Repeat("h", maxHead) + "\n[5000 bytes left out]\n" + strings.Repeat("t", maxTail-1) + "\uFFFD"; e.String() != want {
			t.Errorf("in pieces of %d: got %d bytes, with %d left out", piece, len(e.String()), e.omitted())
		}
	}
	if got := excerptOf([]byte("end"), 10).String(); got != "[7 earlier bytes are no longer kept]\nend" {
		t.Errorf("got %q", got)
	}
}

func TestWindow(t *testing.T) {
	long := strings.Repeat("x", maxText)
	for _, c := range []struct {
		file         string
		first, count int
		want         readResult
	}{
		{"\uFEFFa\r\nb", 1, 0, readResult{Text: "a\r\nb", FirstLine: 1, LastLine: 2}},
		{"a\nb\nc\n", 2, 1, readResult{Text: "b\n", FirstLine: 2, LastLine: 2, NextLine: 3}},
		{"a\nb\nc\n", 2, 2, readResult{Text: "b\nc\n", FirstLine: 2, LastLine: 3}},
		{"a\n" + long, 1, 0, readResult{Text: "a\n", FirstLine: 1, LastLine: 1, NextLine: 2}},
		{"a\n" + long, 2, 0, readResult{Text: long, FirstLine: 2, LastLine: 2}},
		{long + "x\nb", 1, 0, readResult{Text: long, FirstLine: 1, LastLine: 1, NextLine: 2, Note: "This line is too long"}},
		{long + "x\nb", 2, 0, readResult{Text: "b", FirstLine: 2, LastLine: 2}},
		{"\xe9", 1, 0, readResult{Text: "\uFFFD", FirstLine: 1, LastLine: 1, Note: "Bytes that are not UTF-8"}},
		{"", 1, 0, readResult{Note: "It is empty"}},
	} {
		w := window{first: c.first, count: c.count}
		for at := 0; at < len(c.file); at += 3 {
			if _, err := w.Write([]byte(c.file[at:min(at+3, len(c.file))])); err != nil {
				break
			}
		}
		got := w.fill(readResult{})
		if c.want.Note != "" && strings.HasPrefix(got.Note, c.want.Note) {
			got.Note = c.want.Note
		}
		if got != c.want {
			t.Errorf("%.20q from line %d: got %.40v, want %.40v", c.file, c.first, got, c.want)
		}
	}
}

func TestErrorsNameToolsAndNotCommands(t *testing.T) {
	for _, c := range []struct {
		err  error
		want string
	}{
		{&client.Error{Code: client.CodeWrongState, Message: "sandbox a is paused; run `snapd resume a`"}, "sandbox a is paused\nTry again"},
		{&client.Error{Code: client.CodeLimit, Message: "it is full; raise --disk; or wait"}, "it is full; or wait\nAsk for less"},
		{&client.Error{Code: client.CodeLimit, Message: "take parts, with --path or --exclude"}, "take parts, with the argument paths or the argument exclude\n"},
		{&client.Error{Code: client.CodeNoFile, Message: `"a; --b --exclude" is missing`}, `"a; --b --exclude" is missing` + "\nCall read"},
		{&client.Error{Code: client.CodeInvalid, Message: `"a\"; --b --base" is no "label"; use --c`}, `"a\"; --b --base" is no "label"` + "\nCorrect"},
		{&client.Error{Code: client.CodeBusy, Message: "it is partly removed; run `snapd rm a` again: no answer"}, "it is partly removed: no answer\nTry"},
		{errors.New("no answer"), "no answer\nIt may have taken effect"},
	} {
		if got := (Caller{}).explain(c.err); !strings.HasPrefix(got, c.want) {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}
