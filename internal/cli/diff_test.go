package cli

import (
	"bufio"
	"errors"
	"os/exec"
	"strings"
	"testing"

	"wsfs/client"
)

const somePatch = "diff --git a/f b/f\nnew file mode 100644\n--- /dev/null\n+++ b/f\n@@ -0,0 +1,2 @@\n+++ \x1b[2J\tcafé\xe9\u202e\"\r\n+2\n"

func printed(p diffPrinter, failure error) string {
	var out strings.Builder
	p.out = bufio.NewWriter(&out)
	change := client.Change{Path: "f", Kind: "added", Additions: 2}
	if p.opts.Patch {
		change.Patch = somePatch
	}
	_ = errors.Join(p.print(change), p.finish(failure)) // a Builder takes all
	return out.String()
}

func TestDiffForms(t *testing.T) {
	patch := client.DiffOptions{Patch: true}
	const escaped = `+++ \x1b[2J` + "\t" + `café\xe9\u202e"\r`
	for _, c := range []struct {
		printer diffPrinter
		want    string
	}{
		{diffPrinter{}, "added     f\n"},
		{diffPrinter{opts: patch}, somePatch},
		{diffPrinter{opts: client.DiffOptions{Stat: true}}, "+2      -0      added     f\n1 file changed, 2 lines added, 0 removed\n"},
		{diffPrinter{opts: client.DiffOptions{Stat: true, Patch: true}}, "# +2      -0      added     f\n" + somePatch + "# 1 file changed, 2 lines added, 0 removed\n"},
		{diffPrinter{opts: patch, terminal: true}, somePatch[:strings.Index(somePatch, "+++ \x1b")] + escaped + "\n+2\n"},
		{diffPrinter{opts: patch, terminal: true, coloured: true}, "\x1b[1mdiff --git a/f b/f\x1b[m\n\x1b[1mnew file mode 100644\x1b[m\n\x1b[1m--- /dev/null\x1b[m\n" +
			"\x1b[1m+++ b/f\x1b[m\n\x1b[36m@@ -0,0 +1,2 @@\x1b[m\n\x1b[32m" + escaped + "\x1b[m\n\x1b[32m+2\x1b[m\n"},
	} {
		if got := printed(c.printer, nil); got != c.want {
			t.Errorf("%+v:\ngot  %q\nwant %q", c.printer, got, c.want)
		}
	}
}

func TestGitRefusesAPatchThatFailed(t *testing.T) {
	for _, failure := range []error{nil, errors.New("the store is away")} {
		git := exec.CommandContext(t.Context(), "git", "apply", "--check")
		git.Dir, git.Env = t.TempDir(), []string{"GIT_DIR=none"}
		git.Stdin = strings.NewReader(printed(diffPrinter{opts: client.DiffOptions{Patch: true, Stat: true}}, failure))
		if out, err := git.CombinedOutput(); errors.Is(err, exec.ErrNotFound) {
			t.Skip(err)
		} else if (err == nil) != (failure == nil) {
			t.Errorf("after %v, git says %v: %s", failure, err, out)
		}
	}
}
