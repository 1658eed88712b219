package compare

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/pathfilter"
	"wsfs/internal/workspace/vfs"
)

func TestThePatchReadsAsGitsDoes(t *testing.T) {
	w := open(t, newHost(t, testenv.NewMemory()), "w")
	before := w.run("write code func a\n1\n2\n3\n4\n5\n6\n7\n8\n9\n10\n11\n12\n13; write pic \x00; write té x\n; symlink link code")
	after := w.run("write code func a\n1\n2\n3\n4\nfive\n6\n7\n8\n9\n10\n11\n12\n13\n; chmod code 755; write pic \x001; mv pic logo; " +
		"mv té tea; rm link; write link")
	const want = `diff --git a/code b/code
old mode 100644
new mode 100755
--- a/code
+++ b/code
@@ -3,7 +3,7 @@ func a
 2
 3
 4
-5
+five
 6
 7
 8
@@ -11,4 +11,4 @@ func a
 10
 11
 12
-13
\ No newline at end of file
+13
diff --git a/link b/link
deleted file mode 120000
--- a/link
+++ /dev/null
@@ -1 +0,0 @@
-code
\ No newline at end of file
diff --git a/link b/link
new file mode 100644
diff --git a/pic b/logo
rename from pic
rename to logo
# left out: the change to logo (binary content)
diff --git "a/t\303\251" b/tea
similarity index 100%
rename from "t\303\251"
rename to tea
`
	if files, got := filesOf(t, before, after, pathfilter.Filter{}); got != want || files[0].Additions != 2 || files[0].Deletions != 2 {
		t.Errorf("got %d and %d lines of code, in\n%s", files[0].Additions, files[0].Deletions, got)
	}
}

func describe(d vfs.Difference) string {
	switch {
	case d.From != "":
		return d.From + ">" + d.Path
	case d.Before.Mode == 0:
		return "+" + d.Path
	case d.After.Mode == 0:
		return "-" + d.Path
	}
	return d.Path
}

func TestWhatAPatchHas(t *testing.T) {
	const start = "mkdir d; write d/f 1; mkdir d/sub; write d/sub/g 2; write t 3; write bin \x00; mkdir .git; write .git/HEAD 4; symlink ln d"
	for _, c := range []struct{ edits, paths, exclude, list, patch string }{
		{edits: "mv d e; mkdir d", list: "d>e", patch: "d/f>e/f d/sub/g>e/sub/g"},
		{edits: "mv d e; write e/f 5", paths: "e/sub/g", list: "d>e", patch: "+e/sub/g"},
		{edits: "mv d e; write t 5", paths: "d", list: "d>e", patch: "-d/f -d/sub/g"},
		{edits: "mv t t.log; write x.log", exclude: "*.log", list: "t>t.log", patch: "-t"},
		{edits: "mv t x; mv d/f t; mv x d/f", list: "t>d/f d/f>t", patch: "d/f t"},
		{edits: "ln bin link; mv bin moved", list: "bin>link +moved", patch: "bin>link +moved:binary"},
		{edits: "touch t; chmod d/f 600; mkdir empty; mkfifo p", list: "d/f +empty +p t", patch: "d/f:attributes +empty:empty_directory +p:special"},
		{edits: "rm bin; mkdir bin; write bin/x", list: "bin +bin/x", patch: "-bin:binary +bin/x:blocked"},
		{edits: "mv ln moved; mkdir ln; write ln/f", list: "ln +ln/f ln>moved", patch: "+ln/f ln>moved"},
		{edits: "rm d; write d", exclude: "g", list: "d -d/f -d/sub", patch: "+d:blocked -d/f"},
		{edits: "write t " + strings.Repeat("\n", maxLines+1) + "; write u; enlarge u", list: "t +u", patch: "t:large +u:large"},
		{edits: "write .git/HEAD 5; mv t .git/t", list: ".git/HEAD t>.git/t", patch: ".git:git -t"},
		{edits: "write .git/HEAD 5", exclude: ".git"},
		{edits: "write .git/HEAD 5", paths: ".git", list: ".git/HEAD", patch: ".git/HEAD"},
	} {
		w := open(t, newHost(t, testenv.NewMemory()), "w")
		before, after := w.run(start), w.run(c.edits)
		filter := must(pathfilter.New(strings.Fields(c.paths), strings.Fields(c.exclude)))
		var list, patch []string
		must(0, List(t.Context(), before, after, filter, func(d vfs.Difference) error {
			list = append(list, describe(d))
			return nil
		}))
		files, _ := filesOf(t, before, after, filter)
		for _, f := range files {
			patch = append(patch, strings.TrimSuffix(describe(f.Difference)+":"+string(f.Omitted), ":"))
		}
		if strings.Join(list, " ") != c.list || strings.Join(patch, " ") != c.patch {
			t.Errorf("%.50q: the list is %s and the patch %s, want [%s] and [%s]", c.edits, list, patch, c.list, c.patch)
		} else if c.paths != ".git" {
			checkApplies(t, before, after, filter)
		}
	}
}

func TestFilesAreFetchedSideBySide(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const files, roundTrip = 2 * maxReading, time.Second
		objects := testenv.WithHooks(testenv.NewMemory())
		w := open(t, newHost(t, objects), "w")
		before, after := w.run(""), w.run("")
		for i := range files { // each in a pack of its own
			after = w.run(fmt.Sprintf("write %d %s", i, strings.Repeat(fmt.Sprintln(i), 2000)))
		}
		objects.Before(func(context.Context, testenv.Call) error {
			time.Sleep(roundTrip)
			return nil
		})
		cold, began := newHost(t, objects), time.Now()
		got, _ := filesOf(t, must(cold.At(before.Point())), must(cold.At(after.Point())), pathfilter.Filter{})
		if trips := time.Since(began) / roundTrip; len(got) != files || trips > files/5 {
			t.Errorf("%d files took %d round trips", len(got), trips)
		}

		// The trees are cached by now, so only the content can fail.
		cold = newHost(t, objects)
		before, after = must(cold.At(before.Point())), must(cold.At(after.Point()))
		must(0, List(t.Context(), before, after, pathfilter.Filter{}, func(vfs.Difference) error { return nil }))
		objects.Before(func(context.Context, testenv.Call) error { return objstore.ErrDenied })
		if err := Files(t.Context(), before, after, pathfilter.Filter{}, true, func(File) error { return nil }); !errors.Is(err, objstore.ErrDenied) {
			t.Errorf("with a store that refuses: %v", err)
		}
	})
}

func TestChanging(t *testing.T) {
	objects := testenv.NewMemory()
	w := open(t, newHost(t, objects), "w")
	many := func(dir string) string {
		var commands strings.Builder
		for i := range 2 * smallDirectory {
			fmt.Fprintf(&commands, "; write %s/%d", dir, i)
		}
		return "mkdir " + dir + commands.String()
	}
	var all []volume.Snapshot
	for i, edits := range []string{
		"mkdir d; write d/f 1", "", "write g 1; touch d/f", "write d/f 2", many("big"), "chmod d/f 755", "write big/999 1", "mv d e",
		"rm g; write g 1", "rm g", "mv big/1 big/one",
	} {
		all = append(all, volume.Snapshot{Name: fmt.Sprint(i), Root: w.run(edits).Point().Root})
	}
	now := w.run("write new")
	for paths, want := range map[string]string{
		"d/f": "0 3 5 7", "./d/": "0 3 5 7", "e/f": "7", "g": "2 9", "big": "4 6 10", "g e": "2 7 9", "new": "", ".": "0 2 3 4 5 6 7 9 10",
	} {
		var got []string
		for _, s := range must(Changing(t.Context(), now, all, strings.Fields(paths))) {
			got = append(got, s.Name)
		}
		if strings.Join(got, " ") != want {
			t.Errorf("%s changed in %s, want [%s]", paths, got, want)
		}
	}
	if _, err := Changing(t.Context(), now, all, []string{"g", "typo"}); errcode.Of(err) != errcode.NotFound {
		t.Errorf("a path that never was: %v", err)
	}
}

func TestChangingCostsNothingForChangesElsewhere(t *testing.T) {
	allocations := func(others int) float64 {
		w := open(t, newHost(t, testenv.NewMemory()), "w")
		now := w.run("mkdir d; write d/f 1")
		all := []volume.Snapshot{{Root: now.Point().Root}}
		for step := range 3 {
			var commands strings.Builder
			for i := range others {
				fmt.Fprintf(&commands, "; write %d-%d", step, i)
			}
			now = w.run(commands.String())
			all = append(all, volume.Snapshot{Root: now.Point().Root})
		}
		return testing.AllocsPerRun(1, func() { must(Changing(t.Context(), now, all, []string{"d"})) })
	}
	if few, many := allocations(1), allocations(1000); many > 2*few {
		t.Errorf("%v allocations beside 3 changes, and %v beside 3,000", few, many)
	}
}
