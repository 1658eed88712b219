package agent

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestInodesAreBorrowedFromLayersToo(t *testing.T) {
	disk := t.TempDir()
	for i := range overlayInodes {
		if err := os.MkdirAll(fmt.Sprint(disk, "/", layersDir, "/docker/", i), 0o700); err != nil {
			t.Fatal(err)
		}
	}
	if found := findSmallFiles(disk, overlayInodes); len(found) != overlayInodes {
		t.Errorf("found %d files, so a disk that containers have filled would not boot", len(found))
	}
}

func TestBorrowedFilesSurviveACrash(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	disk := t.TempDir()
	upper, list := disk+"/upper", filepath.Join(disk, borrowedList)
	check(os.MkdirAll(upper+"/dir/empty", 0o750))
	check(os.WriteFile(upper+"/dir/not-utf8-\xff", []byte("text"), 0o640))
	check(os.Symlink("dir", upper+"/link"))
	check(os.WriteFile(upper+"/linked", nil, 0o600))
	check(os.Link(upper+"/linked", upper+"/linked-too"))
	describe := func() string {
		var text strings.Builder
		check(filepath.WalkDir(upper, func(path string, entry fs.DirEntry, err error) error {
			check(err)
			info, err := entry.Info()
			check(err)
			data, _ := os.ReadFile(path) // not of a directory
			fmt.Fprintf(&text, "%q %v %v %q\n", path, info.Mode(), info.ModTime(), data)
			return nil
		}))
		return text.String()
	}
	before := describe()

	borrowed := findSmallFiles(disk, overlayInodes)
	if len(borrowed) != 3 {
		t.Fatalf("found %d files, want all but the hard links and their directories", len(borrowed))
	}
	// The guest crashed with one file gone, and another half put back.
	check(saveBorrowed(list, borrowed))
	check(os.Remove(upper + "/link"))
	check(os.Truncate(upper+"/dir/not-utf8-\xff", 1))
	check(withFreeInodes(disk, func(bool) error { return nil }))
	if after := describe(); after != before {
		t.Fatalf("before:\n%safter:\n%s", before, after)
	}

	// Neither a finished list nor one that was cut short brings anything back.
	check(os.Remove(upper + "/link"))
	check(withFreeInodes(disk, func(bool) error { return nil }))
	check(os.WriteFile(list, []byte(`[{"path":`), 0o600))
	check(withFreeInodes(disk, func(bool) error { return nil }))
	if strings.Contains(describe(), `/link"`) {
		t.Fatal("a file that was removed has come back")
	}
}
