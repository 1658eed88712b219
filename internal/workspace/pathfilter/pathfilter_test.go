package pathfilter

import (
	"slices"
	"testing"

	"wsfs/internal/base/errcode"
)

func TestFilter(t *testing.T) {
	f, err := New([]string{"./src/", "/src/lib", "docs//api/../guide", "src-old"}, []string{"*.log", "!keep.log", "build/"})
	if err != nil {
		t.Fatal(err)
	}
	if got, want := f.Roots(), []string{"docs/guide", "src", "src-old"}; !slices.Equal(got, want) {
		t.Errorf("the roots are %q, want %q", got, want)
	}
	for at, want := range map[string]bool{
		"src": true, "src/a": true, "src2": false, "docs": false, "docs/guide/a": true, ".": false,
		"src/a.log": false, "src/keep.log": true, "src/build": true, "src/build/keep.log": false,
	} {
		if f.Takes(at, false) != want {
			t.Errorf("Takes(%q) is not %v", at, want)
		}
	}
	for dir, want := range map[string]bool{".": true, "docs": true, "doc": false, "docs/api": false, "src/x": true, "src/build": false} {
		if f.Enters(dir) != want {
			t.Errorf("Enters(%q) is not %v", dir, want)
		}
	}
	if all := (Filter{}); f.TakesAll() || !all.TakesAll() || !all.Takes("a/b", false) || !all.Enters("a") {
		t.Error("only the zero Filter takes all")
	}
}

func TestSlipsAreRefused(t *testing.T) {
	for _, c := range [][2][]string{{{""}, nil}, {{"../a"}, nil}, {{"/a/../.."}, nil}, {nil, {"./a"}}, {nil, {"[a"}}} {
		if _, err := New(c[0], c[1]); errcode.Of(err) != errcode.Invalid {
			t.Errorf("%q: %v", c, err)
		}
	}
}

func TestMountedAt(t *testing.T) {
	got, err := MountedAt("/workspace", []string{"/workspace", "/workspace/a/", "workspace/b"})
	if want := []string{".", "a", "workspace/b"}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %q, %v, want %q", got, err, want)
	}
	for _, outside := range []string{"/workspace2", "/workspace/../etc", "/"} {
		if _, err := MountedAt("/workspace", []string{outside}); errcode.Of(err) != errcode.Invalid {
			t.Errorf("%s: %v", outside, err)
		}
	}
}
