package trees

import (
	"os/exec"
	"strings"
	"testing"
)

func TestSeedDecidesTheTree(t *testing.T) {
	generate := func(seed uint64) Tree {
		dir := TempDir(t)
		Generate(t, dir, seed, Options{Entries: 40})
		return Scan(t, dir)
	}
	if diff := Diff(generate(1), generate(1), 0); len(diff) > 0 {
		t.Errorf("one seed gave two trees: %q", diff)
	}
	if len(Diff(generate(1), generate(2), 0)) == 0 {
		t.Error("two seeds gave one tree")
	}
}

func TestDiffSeesEachChange(t *testing.T) {
	for want, change := range map[string]string{
		"missing":    "rm f",
		"unexpected": "touch new",
		"type":       "rm s; mkfifo s",
		"size":       "truncate -s 3M f",
		"content":    "printf x | dd of=f bs=1 seek=1500000 conv=notrunc",
		"target":     "ln -sfn other s",
		"mode":       "chmod u+s f",
		"hard link":  "cp -p f copy; mv copy g",
		"xattrs":     `python3 -c 'import os; os.setxattr("f", "user.a", b"")'`,
		"mtime":      "touch -d @1.000000001 f",
	} {
		dir := t.TempDir()
		sh := func(script string) {
			cmd := exec.Command("sh", "-ec", script)
			cmd.Dir = dir
			if out, err := cmd.CombinedOutput(); err != nil {
				t.Fatalf("%s: %v\n%s", script, err, out)
			}
		}
		sh("truncate -s 2M f; touch -d @1 f; ln f g; ln -s f s")
		before := Scan(t, dir)
		sh(change)
		if diff := strings.Join(Diff(before, Scan(t, dir), Root), "\n"); !strings.Contains(diff, want) {
			t.Errorf("after %q the diff does not say %q:\n%s", change, want, diff)
		}
	}
}
