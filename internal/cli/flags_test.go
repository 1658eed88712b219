package cli

import "testing"

func TestSizesAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]Size{
		"0": 0, "1048576": 1 << 20, "100B": 100, "512m": 512 << 20, "10G": 10 << 30, "10GB": 10 << 30, "10Gi": 10 << 30,
		" 10 GiB\r\n": 10 << 30, "10\u00a0GB": 10 << 30, "1.5K": 1536, ".5k": 512, "2T": 2 << 40,
	} {
		var got, again Size
		if err := got.Set(text); err != nil || got != want {
			t.Errorf("%q is %d, %v; want %d", text, got, err, want)
		} else if want != 0 && (again.Set(got.String()) != nil || again != want) {
			t.Errorf("%d is shown as %q", want, got.String())
		}
	}
	for _, text := range []string{"", "G", "-1", "1,5G", "1,000", "1.000", "0.5", "0.0001K", "1e", "1e3", "1i", "10 gigs", "9000P"} {
		if got := new(Size); got.Set(text) == nil {
			t.Errorf("%q was taken for %d", text, *got)
		}
	}
}

func TestPatternsAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]string{"*.log\r\n": "*.log", "\ufeffbuild/": "build/", "!.env": "!.env", "..x": "..x"} {
		var got patterns
		if err := got.Set(text); err != nil || got[0] != want {
			t.Errorf("%q is %q, %v; want %q", text, got, err, want)
		}
	}
	for _, text := range []string{"./build", "!./build", "../x", "*.log\n*.tmp"} {
		if new(patterns).Set(text) == nil {
			t.Errorf("%q was taken, though it would match nothing", text)
		}
	}
}
