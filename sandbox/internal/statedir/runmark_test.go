package statedir

import (
	"os"
	"path/filepath"
	"testing"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func FuzzReadMark(f *testing.F) {
	f.Add("b6a1-77 box 0123456789abcdef")
	f.Add("b6a1-77 box 0123456789")
	f.Add("boot ../x 0123456789abcdef")
	f.Fuzz(func(t *testing.T, text string) {
		dir := t.TempDir()
		d := &Dir{Path: dir}
		for _, name := range append([]string{markFile}, DiskFiles...) {
			must(0, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
		}
		mark, err := d.ReadMark(".")
		if err != nil {
			return
		}
		must(0, d.WriteMark(".", mark))
		if again := must(os.ReadFile(filepath.Join(dir, markFile))); string(again) != text || !filepath.IsLocal(mark.Sandbox) || len(mark.Run) != 16 {
			t.Fatalf("%q was read as %+v, and written as %q", text, mark, again)
		}
	})
}
