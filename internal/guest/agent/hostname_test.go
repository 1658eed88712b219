package agent

import (
	"os"
	"strings"
	"syscall"
	"testing"
)

func TestTheHostsFileKeepsOtherLines(t *testing.T) {
	const own, local = "127.0.0.1 box # this sandbox\n", "127.0.0.1 localhost\n::1 localhost\n"
	for old, want := range map[string]string{
		"":                        local + own,
		"# 127.0.0.1 localhost\n": "# 127.0.0.1 localhost\n" + local + own,
		local + "10.0.0.1 db":     local + "10.0.0.1 db\n" + own,
		local + "127.0.0.1\told # this sandbox\n10.0.0.1 db\n":       local + own + "10.0.0.1 db\n",
		local + "127.0.0.1 a # this sandbox\n" + own:                 local + own,
		local + "127.0.0.1 old alias # this sandbox\n127.0.0.1 me\n": local + "127.0.0.1 old alias # this sandbox\n127.0.0.1 me\n" + own,
	} {
		if got := strings.ReplaceAll(withOwnName(old, "box"), strings.Repeat(" ", 60), ""); got != want {
			t.Errorf("%q: got %q, want %q", old, got, want)
		}
	}
}

func FuzzWithOwnName(f *testing.F) {
	f.Add("127.0.0.1 localhost\n127.0.0.1 old # this sandbox\r\n10.0.0.1 db")
	f.Fuzz(func(t *testing.T, hosts string) {
		first := withOwnName(hosts, "a")
		renamed := withOwnName(first, "another")
		if len(renamed) != len(first) || withOwnName(renamed, "a") != first {
			t.Fatalf("%q became %q", first, renamed)
		}
		for line := range strings.Lines(hosts) {
			if !strings.Contains(line, ownLineMark) && !strings.Contains(first, line) {
				t.Fatalf("%q lacks %q", first, line)
			}
		}
	})
}

func TestAFileIsEditedInPlace(t *testing.T) {
	t.Chdir(t.TempDir())
	if err := os.Symlink("file", "link"); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{"made", "made longer", "short", "equal"} {
		err := editFile("link", func(string) string { return want })
		if got, _ := os.ReadFile("file"); err != nil || string(got) != want {
			t.Errorf("got %q and %v, want %q", got, err, want)
		}
	}
	if err := syscall.Mkfifo("pipe", 0o600); err != nil {
		t.Fatal(err)
	}
	if editFile("pipe", strings.ToUpper) == nil {
		t.Error("a FIFO was edited")
	}
}
