package wsfs_test

import (
	"testing"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
	"wsfs/snapshot"
)

func TestMergeBetweenMounts(t *testing.T) {
	testenv.RequireMount(t)
	h := hosts.New(t, testenv.Dir(t))
	work := h.Mount("work")
	h.Shell(work.Dir, "seq 5 >a; echo 0 >b; mkdir d; echo 0 >d/c; git init -q --template=; git add .")
	h.Run("fork", "work", "trial")
	trial := h.Mount("trial")
	h.Shell(trial.Dir, "sed -i s/1/one/ a; echo 1 >b; mv d e; git add .")
	h.Shell(work.Dir, "sed -i s/5/five/ a; echo 2 >b; echo 2 >d/c; git add .")

	refused := h.Try("merge", "trial", "work")
	if refused.Code != 1 {
		t.Fatal(refused)
	}
	expect(t, "the conflicts", refused.Stdout, "conflict  .git: both sides changed this git repository; merge the working tree alone with --exclude .git\n"+
		"conflict  b: both sides changed the same lines, at line 1\n")
	expectIn(t, refused.Stderr, "2 conflicts", "--prefer")
	expect(t, "a dry run", h.Run("merge", "trial", "work", "--exclude", ".git", "--prefer", "into", "--dry-run"),
		"modified  a: has lines of both sides\nrenamed   e: was \"d\"\nsettled   b: both sides changed the same lines, at line 1\nthis was a dry run, and changed nothing\n")
	var merged snapshot.Merged
	h.JSON(&merged, "merge", "trial", "work", "--exclude", ".git", "--prefer", "from")
	expect(t, "the merged files", h.Shell(work.Dir, "echo $(ls) $(cat a b e/c)"), "a b e one 2 3 4 five 1 2\n")
	expect(t, "a second merge", h.Run("merge", "trial", "work", "--exclude", ".git"), "work is up to date\n")

	expectIn(t, h.Run("restore", "work@"+merged.Kept, "--path", "b"), "modified  b\nto undo this, restore work@before-restore-")
	expect(t, "one file restored", h.Shell(work.Dir, "echo $(cat a b)"), "one 2 3 4 five 2\n")
	fails(t, h, 2, "invalid_argument", "merge", "trial", "work", "--prefer", "ours")
	h.Run("fork", "--unrelated", "work", "copy")
	expectIn(t, h.Try("merge", "copy", "work").Stderr, "--base")

	h.Shell(work.Dir, "head -c 2M /dev/urandom >large")
	h.Run("fork", "work", "lean")
	lean := h.Mount("lean")
	h.Shell(lean.Dir, "rm large "+work.Dir+"/large")
	h.Run("snapshot", "work", "s")
	h.Run("snapshot", "lean", "s")
	expectIn(t, h.Run("du"), "lean keeps 2.0 MiB only for merges; `wsfs rm lean --ancestors`")
	expect(t, "rm --ancestors", h.Run("rm", "lean", "--ancestors"), "removed the ancestors of lean\n")
	expectIn(t, h.Try("merge", "lean", "work").Stderr, "--base")
}
