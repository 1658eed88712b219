package buildfile

import (
	"strings"
	"testing"
)

func TestTextReadsWhatEditorsSave(t *testing.T) {
	for _, saved := range []string{
		"é\nb", "\ufeffé\r\nb", "é\rb", "é\r\r\n\ufeffb", "\xff\xfe\xe9\x00\r\x00\n\x00b\x00", "\xfe\xff\x00\xe9\x00\n\x00b",
	} {
		if got, err := Text("f", strings.NewReader(saved)); got != "é\nb" || err != nil {
			t.Errorf("%q: got %q, %v", saved, got, err)
		}
	}
	for saved, want := range map[string]string{
		"a\n\xe9": "f, line 2: this is not UTF-8", "a\x00\n\x00": "f, line 1: this is not UTF-8", strings.Repeat("a", MaxBytes+1): "more than",
	} {
		if _, err := Text("f", strings.NewReader(saved)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.20q: got %v, want %q", saved, err, want)
		}
	}
}

func TestIgnoreNamesTheLineOfAMistake(t *testing.T) {
	for _, bad := range []string{"[a", "!", "[z-a]"} {
		if _, err := ParseIgnore("# fine\n" + bad); err == nil || !strings.Contains(err.Error(), "line 2") {
			t.Errorf("%q: %v", bad, err)
		}
	}
}

// A walk skips a directory only if all in it is left out.
func FuzzIgnore(f *testing.F) {
	for _, text := range []string{"a", "a\n!a/b", "*\n!**/b", "a\n!a/?", "*\n!a*/b"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		ignore, err := ParseIgnore(text)
		if err != nil {
			return
		}
		dir, _ := ignore.Has("a")
		if file, err := ignore.Has("a/b"); err == nil && dir && !file && !ignore.MayKeepBeneath("a") {
			t.Fatalf("%q keeps a/b, which a walk would miss", text)
		}
	})
}
