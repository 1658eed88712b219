package statedir

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"
)

func TestTrimDisks(t *testing.T) {
	dir := t.TempDir()
	for i, name := range []string{"boot.used", "boot.old", "boot.new", "earlier.newest"} {
		path, when := filepath.Join(dir, name), time.Unix(int64(i+1), 0)
		if err := errors.Join(os.WriteFile(path, make([]byte, 10), 0o600), os.Chtimes(path, when, when)); err != nil {
			t.Fatal(err)
		}
	}
	if err := os.Link(filepath.Join(dir, "boot.used"), filepath.Join(t.TempDir(), "vm")); err != nil {
		t.Fatal(err)
	}
	trimDisks(dir, "boot", 20)
	left, err := filepath.Glob(dir + "/*")
	if want := []string{dir + "/boot.new", dir + "/boot.used"}; err != nil || !slices.Equal(left, want) {
		t.Fatalf("%q are left, want %q: %v", left, want, err)
	}
}
