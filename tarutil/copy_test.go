package tarutil_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"wsfs/tarutil"
)

func TestUnpackStaysWithinWhatWasAskedFor(t *testing.T) {
	file := func(name string) *tar.Header { return &tar.Header{Name: name, Mode: 0o4755} }
	link := func(kind byte, name, to string) *tar.Header {
		return &tar.Header{Typeflag: kind, Name: name, Linkname: to}
	}
	for name, members := range map[string][]*tar.Header{
		"a sibling":             {file("top/f"), file("topmost")},
		"a parent":              {file("top/../../f")},
		"through its own link":  {link(tar.TypeSymlink, "top/up", ".."), file("top/up/f")},
		"a link to what exists": {link(tar.TypeLink, "top/f", "kept")},
	} {
		t.Run(name, func(t *testing.T) {
			var archive bytes.Buffer
			w, dir := tar.NewWriter(&archive), t.TempDir()
			err := os.WriteFile(dir+"/kept", nil, 0o600)
			for _, member := range members {
				err = errors.Join(err, w.WriteHeader(member))
			}
			if err = errors.Join(err, w.Close()); err != nil {
				t.Fatal(err)
			}
			_, err = tarutil.Unpack(t.Context(), &archive, dir, "top")
			if _, refused := errors.AsType[*tarutil.Error](err); !refused {
				t.Fatalf("got %v, want a refusal", err)
			}
			names, _ := filepath.Glob(dir + "/*")
			if names = slices.DeleteFunc(names, func(n string) bool { return n == dir+"/top" }); len(names) != 1 {
				t.Fatalf("beside the target: %q", names)
			}
		})
	}
}

func TestACopyKeepsHardLinksAndLeavesNoPartOfAFile(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	var archive bytes.Buffer
	err := errors.Join(os.WriteFile(from+"/a", bytes.Repeat([]byte("x"), 1<<20), 0o400), os.Link(from+"/a", from+"/b"))
	if _, packed := tarutil.Pack(t.Context(), &archive, from, "."); errors.Join(err, packed) != nil {
		t.Fatal(err, packed)
	}
	_, err = tarutil.Unpack(t.Context(), bytes.NewReader(archive.Bytes()[:900_000]), to, ".")
	if left, _ := os.ReadDir(to); err == nil || len(left) > 0 {
		t.Fatalf("half an archive gave %v, and left %v", err, left)
	}
	for range 2 {
		if s, err := tarutil.Unpack(t.Context(), bytes.NewReader(archive.Bytes()), to, "."); err != nil || s.LeftOut.Count > 0 {
			t.Fatal(err, s.LeftOut)
		}
	}
	a, _ := os.Stat(to + "/a")
	b, _ := os.Stat(to + "/b")
	if left, _ := os.ReadDir(to); !os.SameFile(a, b) || a.Mode() != 0o400 || len(left) != 2 {
		t.Fatalf("the copy is %v, %v among %v", a, b, left)
	}
}
