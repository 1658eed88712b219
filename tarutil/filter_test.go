package tarutil

import (
	"fmt"
	"io"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

func TestExcludeFilesAsEditorsSaveThem(t *testing.T) {
	t.Parallel()
	src := tree(t, `mkdir é; touch a.log keep.log 'b ' b é/f "$(printf 'Icon\r')" Icon`)
	const text = "*.log\n# comment\n\n!keep.log\nb\\ \né/\nIcon[\r]\ntypo\n"
	crlf := strings.ReplaceAll(text, "\n", "\r\n")
	utf16 := func(order unicode.Endianness) string {
		encoded, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(crlf)
		must(t, err)
		return encoded
	}
	for form, file := range map[string]string{
		"plain": text, "no last line break": strings.TrimSpace(text), "CRLF": crlf, "BOM": "\ufeff" + text,
		"two files joined": "\ufeff# first\n\ufeff" + text, "UTF-16LE": utf16(unicode.LittleEndian), "UTF-16BE": utf16(unicode.BigEndian),
		"trailing spaces": strings.ReplaceAll(text, "\n", "  \r\n"),
	} {
		patterns, err := ReadExcludes(strings.NewReader(file))
		must(t, err)
		_, s := persist(t, src, WriteOptions{Exclude: patterns})
		wantEqual(t, form, paths(s.Excluded), "Icon\r a.log b  é")
		wantEqual(t, form, strings.TrimRight(paths(s.Unmatched), " "), "typo")
	}
	for file, cause := range map[string]string{
		"a\r\n./build\r\n": `line 2, "./build": a gitignore pattern cannot start with ./`, "a\n\n[b\n": "line 3",
		"a\x00\n\x00": "UTF-8", "# first\ra\r": "CR alone", strings.Repeat("a\n", maxExcludeFile): "larger than",
	} {
		_, err := ReadExcludes(strings.NewReader(file))
		wantFailure(t, err, cause)
	}
}

func FuzzExcludeFile(f *testing.F) {
	f.Add("\xff\xfea\x00\r\x00\n\x00")
	f.Add("# a\n!/b/**/[c-d]  \r\n")
	f.Fuzz(func(t *testing.T, file string) {
		patterns, err := ReadExcludes(strings.NewReader(file))
		if err != nil {
			return
		}
		w, err := NewWriter(io.Discard, WriteOptions{Exclude: patterns, Compression: Plain})
		must(t, err)
		s, err := w.Close()
		must(t, err)
		wantEqual(t, fmt.Sprintf("of %q, unmatched in an empty tree", patterns), s.Unmatched.Count, int64(len(patterns)))
	})
}

func TestWhatMatchedNothingIsReported(t *testing.T) {
	t.Parallel()
	src := tree(t, "mkdir -p cache/deep; touch a.log keep.log file cache/x.pyc cache/wanted")
	_, s := persist(t, src, WriteOptions{
		Exclude: []string{"# comment", "", "a.*", "*.log", "!keep.log", "cache/", "*.pyc", "!wanted", "file/", "node_module"},
		Skip:    []string{"./cache/deep/", "typo"},
	})
	wantEqual(t, "unmatched", paths(s.Unmatched), "!wanted file/ node_module typo")
}
