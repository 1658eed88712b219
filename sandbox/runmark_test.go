package sandbox

import (
	"os"
	"path/filepath"
	"testing"
)

func FuzzReadMark(f *testing.F) {
	f.Add("b6a1-77 box 0123456789abcdef")
	f.Add("b6a1-77 box 0123456789")
	f.Add("boot ../x 0123456789abcdef")
	f.Fuzz(func(t *testing.T, text string) {
		dir := t.TempDir()
		for _, name := range append([]string{runFile}, diskFiles...) {
			must(0, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
		}
		mark, err := readMark(dir)
		if err != nil {
			return
		}
		must(0, mark.write(dir))
		if again := must(os.ReadFile(filepath.Join(dir, runFile))); string(again) != text || !filepath.IsLocal(mark.name) || len(mark.run) != 16 {
			t.Fatalf("%q was read as %+v, and written as %q", text, mark, again)
		}
	})
}
