package s3io

import (
	"fmt"
	"net/http"
	"syscall"
	"testing"
)

func TestAttributesOfOtherTools(t *testing.T) {
	for text, want := range map[string]string{
		"33188": "100644", "16877": "40755", "41471": "120777", "493": "100755", "36333": "100755", "8630": "100666", // s3fs
		"100644": "100644", "40755": "40755", "41777": "40777", "120777": "120777", "644": "100644", "104755": "100755", "60660": "100660", // rclone
		"0100600": "100600", "0": "100000", "": "none", "-1": "none", "rwx": "none", "99999": "none", "0x1ff": "none",
	} {
		a, got := ParseAttributes(http.Header{modeHeader: {text}}), "none"
		if a.HasPerm {
			got = fmt.Sprintf("%o", a.Type|a.Perm)
		}
		if got != want {
			t.Errorf("the mode %q is read as %s, want %s", text, got, want)
		}
	}
	for text, want := range map[string]int64{
		"1577836800": 1577836800e9, "1.5": 15e8, "1.0000000019": 1e9 + 1, "-1.25": -125e7, "0": 0, "2020-01-01T01:00:00.5+01:00": 15778368005e8,
	} {
		if got := ParseAttributes(http.Header{mtimeHeader: {text}}).Mtime; got.IsZero() || got.UnixNano() != want {
			t.Errorf("the time %q is read as %v", text, got)
		}
	}
	bad := http.Header{mtimeHeader: {"1e9"}, uidHeader: {"4294967295"}, gidHeader: {"staff"}, "Content-Type": {DirectoryType + "; charset=UTF-8"}}
	if got := ParseAttributes(bad); got != (Attributes{Type: syscall.S_IFDIR}) {
		t.Errorf("%v is read as %+v", bad, got)
	}
}

func FuzzAttributes(f *testing.F) {
	f.Add("36333", "-1.25", "1000")
	f.Add("40755", "2020-01-01T00:00:00Z", "-1")
	f.Fuzz(func(t *testing.T, mode, mtime, id string) {
		a := ParseAttributes(http.Header{modeHeader: {mode}, mtimeHeader: {mtime}, uidHeader: {id}, gidHeader: {id}})
		if a.Perm > 0o777 || a.Type != syscall.S_IFREG && a.Type != syscall.S_IFDIR && a.Type != syscall.S_IFLNK {
			t.Fatalf("it grants %o", a.Type|a.Perm)
		}
		written, header := map[string]string{}, http.Header{}
		a.AddTo(written)
		for name, value := range written {
			header.Set(name, value)
		}
		if again := ParseAttributes(header); again != a && !a.Mtime.IsZero() {
			t.Fatalf("%+v is written as %v, which is read as %+v", a, written, again)
		}
	})
}
