package merge_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"wsfs/fs"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
	"wsfs/snapshot"
)

const five = "1,2,3,4,5,"

// forked makes the workspaces "into" and "from".
func forked(t *testing.T, base, from, into string) *world {
	w := newWorld(t)
	w.edit("into", base)
	w.fork("into", "from")
	w.edit("from", from)
	w.edit("into", into)
	return w
}

func TestCleanMerges(t *testing.T) {
	for name, c := range map[string]struct{ base, from, into, want, paths, exclude string }{
		"new files with the same inode numbers": {"", "write a 1; write d/x 3", "write b 2; write d/y 4", "a=1 b=2 d/x=3 d/y=4", "", ""},
		"separate lines":                        {"write a " + five, "write a X,2,3,4,5,", "replace a 1,2,3,4,Y", "a=X,2,3,4,Y", "", ""},
		"the same change":                       {"write a 1; write b 1", "write a 2; rm b; write c 3", "write a 2; rm b; write c 3", "a=2 c=3", "", ""},
		"times alone":                           {"write a 1; write b 1", "touch a 5; touch b 5", "touch a 6; rm b", "a=1", "", ""},
		"a rename and an edit":                  {"write a 1", "mv a d/b", "replace a 2", "d/b=2", "", ""},
		"an edit and a rename":                  {"write a 1", "write a 2", "mv a b", "b=2", "", ""},
		"a rename by an editor":                 {"write a " + five, "mv a b; replace b X,2,3,4,5,", "write a 1,2,3,4,Y,", "b=X,2,3,4,Y,", "", ""},
		"a backup by an editor":                 {"write a " + five, "mv a a~; write a X,2,3,4,5,", "write a 1,2,3,4,Y,", "a=X,2,3,4,Y, a~=" + five, "", ""},
		"a renamed directory":                   {"write d/a 1; write d/b 1", "mv d e/f", "write d/a 2; write d/c 3; rm d/b", "e/f/a=2 e/f/c=3", "", ""},
		"into a renamed directory":              {"write d/a 1", "write d/a 2; write d/c 3", "mv d e", "e/a=2 e/c=3", "", ""},
		"a directory turned inside out":         {"write a/b/x 1", "mv a/b b; mv a b/a", "write a/y 2; write a/b/x 3", "b/a/y=2 b/x=3", "", ""},
		"swapped names":                         {"write a 1; write b 2; write d/x 3; write e/y 4", "mv a t; mv b a; mv t b; mv d t; mv e d; mv t e", "write e/y 5", "a=2 b=1 d/y=5 e/x=3", "", ""},
		"a removed directory that was added to": {"write d/e/a 1", "rm d", "write d/e/b 2", "d/e/b=2", "", ""},
		"adding to a removed directory":         {"write d/e/a 1", "write d/e/b 2", "rm d", "d/e/b=2", "", ""},
		"files for directories":                 {"write d/a 1; write f 2", "rm d; write d 3; rm f; write f/a 4", "write g 5", "d=3 f/a=4 g=5", "", ""},
		"modes and attributes":                  {"write a 1; mkdir d", "chmod a 755; xattr a user.a=1; chmod d 700", "write a 2; xattr a user.b=2", "a=2(755)[user.a=1][user.b=2] d/(700)", "", ""},
		"symbolic links":                        {"symlink l a; write f 1", "rm l; symlink l b; rm f; symlink f c", "mv l m", "f->c m->b", "", ""},
		"new hard links":                        {"write a 1", "ln a b; write c 2; ln c d", "write e 3", "a=1 b==a c=2 d==c e=3", "", ""},
		"an edit through hard links":            {"write a " + five + "; ln a b", "write a X,2,3,4,5,", "write b 1,2,3,4,Y,", "a=X,2,3,4,Y, b==a", "", ""},
		"a broken hard link":                    {"write a 1; ln a b", "replace a 2", "", "a=2 b=1", "", ""},
		"a repository of one side":              {"write .git/HEAD 1; write a 1", "write .git/HEAD 2; write .git/objects/x 3", "write a 2", ".git/HEAD=2 .git/objects/x=3 a=2", "", ""},
		"the working tree alone":                {"write .git/HEAD 1; write a 1", "write .git/x 2; write a 2", "write .git/y 3", ".git/HEAD=1 .git/y=3 a=2", "", ".git"},
		"a database that one side only read":    {"write db \x001", "write db-wal 2; write db-shm 2", "write db-wal; write db-shm 3", "db=\x001 db-shm=2 db-wal=2", "", ""},
		"a text with a companion's name":        {"write my 1; write my-journal 1", "write my 2", "write my-journal 2", "my=2 my-journal=2", "", ""},
		"a path":                                {"write d/a 1; write b 1", "rm d; write b 2; write e/f/x 3; write e/y 4", "", "b=1 d/a=1 e/f/x=3", "e/f", ""},
		"a database by its path":                {"write db \x001", "write db \x002; write db-wal 2", "", "db=\x002 db-wal=2", "db", ""},
		"no pattern splits a database":          {"write db/CURRENT 1; write db/LOCK; write db/1.log 1", "rm db/1.log; write db/2.log 2; write db/x.log/y 3; write a.log 4", "", "db/2.log=2 db/CURRENT=1 db/LOCK= db/x.log/y=3", "", "*.log"},
		"a repository without its hooks":        {"write .git/HEAD 1", "write .git/HEAD 2; write .git/hooks/x 3", "", ".git/HEAD=2", "", ".git/hooks"},
		"excluded files keep their directory":   {"write d/a 1; write d/a.o 1", "rm d", "", "d/a.o=1", "", "*.o"},
	} {
		t.Run(name, func(t *testing.T) {
			w := forked(t, c.base, c.from, c.into)
			before, opts := w.tree("into"), snapshot.MergeOptions{Paths: strings.Fields(c.paths), Exclude: strings.Fields(c.exclude), DryRun: true}
			planned, err := w.try("from", "into", opts)
			if err != nil {
				t.Fatal(err, planned.Conflicts)
			}
			w.expect("into", before)
			opts.DryRun = false
			result := must(w.try("from", "into", opts))
			w.expect("into", c.want)
			if planned.DryRun, planned.Kept = false, result.Kept; !reflect.DeepEqual(planned, result) {
				t.Errorf("the dry run said %+v, and the merge %+v", planned, result)
			}
			if again := must(w.try("from", "into", opts)); again.Kept != "" {
				t.Errorf("a second merge did %+v", again)
			}
			w.expectSound()
		})
	}
}

func TestConflicts(t *testing.T) {
	for name, c := range map[string]struct{ base, from, into, conflict, ifFrom, ifInto string }{
		"lines":               {"write a " + five, "write a X,2,F,4,5,", "write a 1,2,I,4,Y,", "a: both sides changed the same lines, at line 3", "a=X,2,F,4,Y,", "a=X,2,I,4,Y,"},
		"binary":              {"write a 1,2,\x00,4,5", "write a X,2,\x00,4,5", "write a 1,2,\x00,4,Y", "a: both sides changed this binary file", "a=X,2,\x00,4,5", "a=1,2,\x00,4,Y"},
		"added twice":         {"", "write a 1; write b 1", "write a 2", "a: both sides added it", "a=1 b=1", "a=2 b=1"},
		"removed and changed": {"write d/a 1; write d/b 2", "write d/a 3", "rm d", "d/a: INTO removed it, and FROM changed it", "d/a=3", ""},
		"removed and renamed": {"write a 1", "rm a", "mv a b", "b: FROM removed it, and INTO renamed it", "", "b=1"},
		"a removed directory": {"write d/a 1", "mv d e", "rm d", "e/a: INTO removed it, and FROM renamed it", "e/a=1", ""},
		"renamed twice":       {"write a 1", "mv a b", "mv a c", `a: FROM renamed it to "b", and INTO to "c"`, "b=1", "c=1"},
		"one name for two":    {"write a 1; write b 2", "mv a c", "mv b c", "c: each side gave this name", "b=2 c=1", "a=1 c=2"},
		"file and directory":  {"write a 1", "write x/y 2; mv a x/a", "write x 3", "x: it is a directory on one side only", "x/a=1 x/y=2", "a=1 x=3"},
		"a cycle":             {"write a/x 1; write b/y 2", "mv a b/a", "mv b a/b", "a: the two sides' renames", "b/a/x=1 b/y=2", "a/b/y=2 a/x=1"},
		"types":               {"write a 1", "rm a; symlink a t", "write a 2", "a: both sides changed it, and one made it another type", "a->t", "a=2"},
		"symbolic links":      {"symlink a 1", "rm a; symlink a 2", "rm a; symlink a 3", "a: both sides changed this symbolic link", "a->2", "a->3"},
		"attributes":          {"write a 1", "xattr a user.a=1", "xattr a user.a=2", `a: both sides changed its attribute "user.a"`, "a=1[user.a=1]", "a=1[user.a=2]"},
		"a repository": {"write s/.git/HEAD 1", "write s/.git/x 2; write s/a 4", "write s/.git/y 3",
			"s/.git: both sides changed this git repository; merge the working tree alone with --exclude .git", "s/.git/HEAD=1 s/.git/x=2 s/a=4", "s/.git/HEAD=1 s/.git/y=3 s/a=4"},
		"a database":             {"write db \x001", "write db-wal 2", "write db \x003", "db: both sides changed this database", "db=\x001 db-wal=2", "db=\x003"},
		"a database's directory": {"write p/PG_VERSION 1", "write p/x 2", "write p/y 3", "p: both sides changed this database", "p/PG_VERSION=1 p/x=2", "p/PG_VERSION=1 p/y=3"},
	} {
		t.Run(name, func(t *testing.T) {
			w := forked(t, c.base, c.from, c.into)
			before := w.tree("into")
			result, err := w.try("from", "into", snapshot.MergeOptions{})
			if !isConflict(err) || result.Conflicts.Count != 1 || !strings.HasPrefix(notes(result.Conflicts), c.conflict) {
				t.Fatalf("%v: %s", err, notes(result.Conflicts))
			}
			if w.expect("into", before); len(must(snapshot.List(t.Context(), w.fs(), "into"))) > 0 {
				t.Error("the conflict left a snapshot")
			}
			for prefer, want := range map[string]string{"from": c.ifFrom, "into": c.ifInto} {
				result := must(w.try("from", "into", snapshot.MergeOptions{Prefer: prefer}))
				if w.expect("into", want); result.Settled.Count != 1 {
					t.Errorf("--prefer %s settled %s", prefer, notes(result.Settled))
				}
				w.merge("from", "into") // a settled conflict stays settled
				w.expectSound()
				w.restore("into@" + result.Kept)
			}
		})
	}
}

func TestAHiddenFileThatIsInTheWayIsAConflict(t *testing.T) {
	w := forked(t, "", "write a/b 1", "write a 2")
	if result, err := w.try("from", "into", snapshot.MergeOptions{Paths: []string{"a/b"}}); !isConflict(err) {
		t.Fatalf("%+v, %v", result, err)
	}
}

func TestASecondMergeBringsOnlyWhatIsNew(t *testing.T) {
	w := forked(t, "write a 0", "write a 1; write b 1", "")
	w.merge("from", "into")
	w.edit("into", "rm b")
	w.edit("from", "write a 2")
	w.collect()
	if result := w.anotherHost().merge("from", "into"); notes(result.Modified) != "a" {
		t.Errorf("%+v", result)
	}
	w.expect("into", "a=2")
	w.edit("into", "write a 3")
	w.merge("into", "from")
	w.edit("from", "write a 4")
	w.merge("from", "into")
	w.expect("into", "a=4")
}

func TestAnUndoneMergeCanBeMadeAgain(t *testing.T) {
	for _, mergeBack := range []bool{false, true} {
		w := forked(t, "write a 0", "write a 1", "write b 1")
		kept := w.merge("from", "into").Kept
		if mergeBack {
			w.merge("into", "from")
		}
		w.restore("into@" + kept)
		w.expect("into", "a=0 b=1")
		w.collect()
		w.anotherHost().merge("from", "into")
		w.expect("into", "a=1 b=1")
	}
}

func TestANarrowedMergeRemembersJustItsPart(t *testing.T) {
	w := forked(t, "write a 0; write b 0", "write a 1; write b 1", "")
	for _, text := range []string{"2", "3"} {
		must(w.try("from", "into", snapshot.MergeOptions{Exclude: []string{"b"}}))
		w.edit("from", "write a "+text)
		w.collect()
	}
	w.expect("into", "a=2 b=0")
	w.anotherHost().merge("from", "into")
	w.expect("into", "a=3 b=1")
}

func TestRelatives(t *testing.T) {
	w := newWorld(t)
	w.edit("parent", "write p 0")
	must(snapshot.Create(t.Context(), w.fs(), "parent", "first", nil))
	w.edit("parent", "write p 1")
	w.fork("parent", "a")
	w.fork("parent@first", "old")
	w.edit("parent", "write p 2")
	w.fork("parent", "b")
	w.edit("a", "write a 1")
	w.fork("a", "child")
	w.edit("a", "write a 2")
	w.edit("child", "write c 1")
	w.edit("parent", "write p 3")
	w.merge("parent", "old")
	w.expect("old", "p=3")
	w.check(snapshot.Remove(t.Context(), w.fs(), "parent"))
	w.collect()
	w = w.anotherHost()
	w.merge("child", "b")
	w.expect("b", "a=1 c=1 p=2")
	w.merge("a", "b")
	w.merge("b", "child")
	w.expect("child", "a=2 c=1 p=2")
	w.merge("child", "old")
	w.expect("old", "a=2 c=1 p=3")
	if list := must(snapshot.List(t.Context(), w.fs(), "a")); len(list) > 0 {
		t.Errorf("a fork lists %v", list)
	}
}

func TestWithoutAnAncestorTheBaseIsNamed(t *testing.T) {
	w := newWorld(t)
	w.edit("into", "write a "+five)
	must(snapshot.Create(t.Context(), w.fs(), "into", "start", nil))
	w.check(snapshot.ForkUnrelated(t.Context(), w.fs(), "into", "from"))
	w.edit("from", "write a X,2,3,4,5,")
	for _, dryRun := range []bool{true, false} {
		if _, err := w.try("from", "into", snapshot.MergeOptions{DryRun: dryRun}); !errors.Is(err, fs.ErrInvalid) || !strings.Contains(err.Error(), "--base") {
			t.Fatal(err)
		}
	}
	must(w.try("from", "into", snapshot.MergeOptions{Base: "into@start"}))
	w.edit("from", "write a Y,2,3,4,5,")
	w.merge("from", "into")
	w.expect("into", "a=Y,2,3,4,5,")
}

func TestBadOptions(t *testing.T) {
	w := forked(t, "write a 1", "write a 2", "")
	for want, opts := range map[string]snapshot.MergeOptions{
		`"from" or "into"`: {Prefer: "ours"}, "matches nothing": {Paths: []string{"b"}}, "leads out": {Paths: []string{".."}}, "into@no": {Base: "into@no"},
	} {
		if _, err := w.try("from", "into", opts); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: %v", opts, err)
		}
	}
	if _, err := w.try("into", "into", snapshot.MergeOptions{}); !errors.Is(err, fs.ErrInvalid) {
		t.Error(err)
	}
}

// Another host holds the source, whose last changes are only in its head's log.
func TestASourceThatIsHeldElsewhere(t *testing.T) {
	w := newWorld(t)
	w.edit("parent", "write a 0")
	held := must(vfs.Open(t.Context(), w.anotherHost().store, "parent", vfs.Options{Options: volume.Options{HoldBack: true}}))
	defer held.Writer().Abandon()
	write := func(script string) {
		w.run(held, script)
		if w.check(held.Sync(t.Context())); !must(w.store.LiveHead(t.Context(), "parent")).HasLog() {
			t.Fatal("the head has no log")
		}
	}
	write("write a 1")
	w.fork("parent", "fork", "idle")
	w.edit("fork", "write a 2")
	write("write b 1")
	for _, dryRun := range []bool{true, false} {
		must(w.try("idle", "fork", snapshot.MergeOptions{DryRun: dryRun}))
		must(w.try("parent", "fork", snapshot.MergeOptions{DryRun: dryRun}))
	}
	write("write b 2")
	w.collect()
	w.anotherHost().merge("parent", "fork")
	w.expect("fork", "a=2 b=2")
}

func TestWritesDuringAMergeAreKept(t *testing.T) {
	w := forked(t, "write a 0", "write a 1", "")
	held := w.open("into")
	server := must(control.Serve(held, volume.Spec{Workspace: "into"}, control.Hooks{}))
	written, done := make(chan int), make(chan struct{})
	go func() {
		for i := 0; ; i++ {
			select {
			case <-done:
				written <- i
				return
			default:
				w.run(held, fmt.Sprint("write log/", i, " x"))
			}
		}
	}()
	// A second Store on the same state directory goes through the socket.
	caller := must(volume.NewStore(w.objects, "store", w.store.Config()))
	defer caller.Close()
	result, err := snapshot.Merge(t.Context(), (*fs.Store)(caller), "from", "into", snapshot.MergeOptions{})
	close(done)
	count := <-written
	server.Close()
	w.check(errors.Join(err, held.Close(t.Context())))
	if tree := w.tree("into"); notes(result.Modified) != "a" || !strings.HasPrefix(tree, "a=1") || strings.Count(tree, "=x") != count {
		t.Errorf("after %d writes and %+v: %s", count, result, tree)
	}
}

func TestTheQuotaRefusesAMerge(t *testing.T) {
	w := forked(t, "", "write a "+strings.Repeat("x", 100_000), "")
	into := must(vfs.Open(t.Context(), w.store, "into", vfs.Options{Quota: 50_000}))
	_, err := ops.Workspace{FS: into}.Merge(t.Context(), ops.MergeOptions{From: volume.Spec{Workspace: "from"}})
	if w.check(into.Close(t.Context())); !errors.Is(err, syscall.ENOSPC) || !strings.Contains(err.Error(), "quota") {
		t.Fatal(err)
	}
	w.merge("from", "into")
	if w.tree("into") == "" {
		t.Error("the refused merge was remembered")
	}
}

func TestMergedFilesGetNewTimesInTheirOldOrder(t *testing.T) {
	w := forked(t, "write a.c 1; write same 1; touch same 7", "write a.o 2; touch a.o 100; write a.c 2; touch a.c 200; touch same 8", "")
	before, times := time.Now(), map[string]time.Time{}
	w.merge("from", "into")
	w.walk("into", func(at string, n vfs.Inode, _ string, _ []vfs.Xattr) { times[at] = n.Mtime.Time() })
	if times["a.o"].Before(before) || !times["a.c"].After(times["a.o"]) || times["same"].Unix() != 7 {
		t.Errorf("merged at %v: %v", before, times)
	}
}

func TestALongTextIsJoined(t *testing.T) {
	var lines strings.Builder
	for i := range 40_000 {
		fmt.Fprint(&lines, "line", i, ",")
	}
	text := lines.String()
	w := forked(t, "write a "+text, "write a "+text[6:], "write a "+text+"end")
	if w.merge("from", "into"); w.tree("into") != "a="+text[6:]+"end" {
		t.Error("the text is wrong")
	}
	w.expectSound()
}

func TestRestorePaths(t *testing.T) {
	w := newWorld(t)
	w.edit("w", "write d/a 1; write d/b 2; ln d/b d/l; write e/f/c 3; write other 4; write x/y 5")
	must(snapshot.Create(t.Context(), w.fs(), "w", "s", nil))
	w.edit("w", "mv d/a moved; rm d/l; chmod d/b 600; write d/new 5; rm e; write other 6; rm x; write x 7")
	before := w.tree("w")
	result := must(snapshot.RestorePaths(t.Context(), w.fs(), "w@s", []string{"d", "/e/f/c", "x/y"}))
	w.expect("w", "d/a=1 d/b=2 d/l==d/b e/f/c=3 moved=1 other=6 x/y=5")
	w.expect("w@"+result.Kept, before)
	if _, err := snapshot.RestorePaths(t.Context(), w.fs(), "w@s", []string{"typo"}); err == nil {
		t.Error("a path that matches nothing was restored")
	}
	must(snapshot.RestorePaths(t.Context(), w.fs(), "w@s", []string{"."}))
	w.expect("w", w.tree("w@s"))
	w.expectSound()
}

func noise(size int) string {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return string(data)
}

// cost is what some work asks of the store.
type cost struct{ requests, roundTrips, uploaded int64 }

// count returns the cost of fn on a host with empty caches.
func (w *world) count(fn func(*world)) cost { return w.countIn(w.TempDir(), fn) }

// countIn is count for a new process with a state directory.
func (w *world) countIn(stateDir string, fn func(*world)) (c cost) {
	synctest.Test(w.T, func(t *testing.T) {
		var calls, bytes atomic.Int64
		hooked, began := testenv.WithHooks(w.objects), time.Now()
		hooked.Before(func(_ context.Context, c testenv.Call) error {
			calls.Add(1)
			bytes.Add(int64(len(c.Data)))
			time.Sleep(time.Millisecond)
			return nil
		})
		fn((&world{T: t, objects: hooked}).process(stateDir))
		c = cost{calls.Load(), time.Since(began).Milliseconds(), bytes.Load()}
	})
	return c
}

func TestAMergeCopiesNoDataAndOutlivesItsSource(t *testing.T) {
	w, data := forked(t, "write a 1", "", ""), noise(2<<20)
	from := w.open("from")
	w.do(from, "write", "large", data)
	w.check(from.Close(t.Context()))
	if uploaded := w.count(func(w *world) { w.merge("from", "into") }).uploaded; uploaded > 32<<10 {
		t.Errorf("the merge uploaded %d bytes", uploaded)
	}
	w.check(snapshot.Remove(t.Context(), w.fs(), "from"))
	w.collect()
	w.anotherHost().expect("into", "a=1 large="+strings.ReplaceAll(data, "\n", ","))
	w.check(snapshot.Remove(t.Context(), w.fs(), "into"))
	if live := w.collect().LiveBytes; live > 0 {
		t.Errorf("%d bytes outlive the workspaces", live)
	}
}

func TestAncestorsAreBoundedAndAccountedFor(t *testing.T) {
	w := newWorld(t)
	origin := w.open("origin")
	w.do(origin, "write", "large", noise(1<<20))
	w.check(origin.Close(t.Context()))
	related := w.count(func(w *world) { w.fork("origin", "main") }).requests
	if unrelated := w.count(func(w *world) { w.check(snapshot.ForkUnrelated(t.Context(), w.fs(), "origin", "copy")) }).requests; related != unrelated {
		t.Errorf("a fork makes %d requests, and %d without an ancestor", related, unrelated)
	}
	w.edit("main", "rm large")
	for i := range volume.MaxAncestors + 2 {
		name := fmt.Sprint("try", i)
		w.fork("main", name)
		w.edit(name, fmt.Sprint("write a ", i))
		kept := w.merge(name, "main").Kept
		w.check(errors.Join(snapshot.Remove(t.Context(), w.fs(), name), snapshot.Remove(t.Context(), w.fs(), "main@"+kept)))
	}
	if ancestors := must(w.store.LiveHead(t.Context(), "main")).Ancestors; len(ancestors) != volume.MaxAncestors {
		t.Errorf("%d ancestors", len(ancestors))
	}
	must(w.try("main", "origin", snapshot.MergeOptions{DryRun: true})) // the fork's own ancestor has stayed
	w.check(errors.Join(snapshot.Remove(t.Context(), w.fs(), "origin"), snapshot.Remove(t.Context(), w.fs(), "copy")))
	parts := must(snapshot.Usage(t.Context(), w.fs(), snapshot.UsageOptions{Name: "main"})).Owners[0].Parts
	if parts[0].Kind != "ancestors" || parts[0].ExclusiveBytes < 1<<20 {
		t.Errorf("du: %+v", parts)
	}
	taken := must(snapshot.Create(t.Context(), w.fs(), "main", "s", nil))
	w.check(snapshot.RemoveAncestors(t.Context(), w.fs(), "main"))
	if live := w.collect().LiveBytes; live > 16<<10 {
		t.Errorf("%d bytes stay without ancestors", live)
	}
	if list := must(snapshot.List(t.Context(), w.fs(), "main")); len(list) != 1 || !list[0].Created.Equal(taken.Created) {
		t.Errorf("the snapshots are now %+v", list)
	}
	w.anotherHost().expect("main@s", fmt.Sprint("a=", volume.MaxAncestors+1))
	w.expectSound()
}

func TestRequestsFollowTheChanges(t *testing.T) {
	cases := []struct {
		cached, scattered bool
		more, moreTrips   int64
	}{
		{cached: true, scattered: true},
		{more: 3, moreTrips: 3},
		{scattered: true, more: int64(testenv.Scale(9, 18)), moreTrips: 4}, // each file's leaf must be fetched, and the node above it
	}
	requests := func(files int) (counts []cost) {
		w := newWorld(t)
		name := func(i int) string { return fmt.Sprintf("d%d/f%d", i/100, i) }
		f := must(vfs.Open(t.Context(), w.store, "into", vfs.Options{Options: volume.Options{Create: true, HoldBack: true}}))
		for i, dir := 0, uint64(0); i < files; i++ {
			if i%100 == 0 {
				dir = w.dir(f, fmt.Sprint("d", i/100))
			}
			n := must(f.Create(t.Context(), dir, fmt.Sprint("f", i), vfs.Inode{Mode: syscall.S_IFREG | 0o644}))
			must(f.Write(t.Context(), n.Ino, 0, fmt.Append(nil, "1\n2\n3\n", i), 0))
		}
		w.check(f.Close(t.Context()))
		for i, c := range cases {
			from, into, script := fmt.Sprint("from", i), fmt.Sprint("into", i), ""
			w.fork("into", from, into)
			step := 1
			if c.scattered {
				step = files / 10
			}
			for n := 0; n < 10*step; n += step {
				script += fmt.Sprintf("write %s X,2,3,%d;", name(n), n)
			}
			w.edit(from, script)
			w.edit(into, "write "+name(0)+" 1,2,3,Y")
			stateDir := t.TempDir()
			if c.cached {
				stateDir = w.store.Config().StateDir
			}
			count := w.countIn(stateDir, func(w *world) {
				if result := w.merge(from, into); result.Modified.Count != 10 {
					t.Errorf("%+v", result)
				}
			})
			counts = append(counts, count)
		}
		return counts
	}
	files := testenv.Scale(40_000, 100_000)
	few, many := requests(100), requests(files)
	for i, c := range cases {
		t.Logf("%+v: %+v with 100 files, and %+v with %d", c, few[i], many[i], files)
		if many[i].requests > few[i].requests+c.more || many[i].roundTrips > few[i].roundTrips+c.moreTrips {
			t.Error("the requests follow the size of the tree")
		}
	}
}

func TestFsckFindsADamagedAncestor(t *testing.T) {
	w := newWorld(t)
	w.edit("origin", "write a 1")
	packs := must(w.objects.List(t.Context(), w.store.Key("packs/")))
	w.fork("origin", "fork")
	w.edit("fork", "rm a")
	w.check(snapshot.Remove(t.Context(), w.fs(), "origin"))
	for _, p := range packs {
		w.check(w.objects.Delete(t.Context(), p.Key))
	}
	problems := must(snapshot.Check(t.Context(), w.fs(), snapshot.CheckOptions{})).Problems
	if len(problems) != 1 || !strings.Contains(problems[0].Problem, "ancestor") {
		t.Fatalf("%+v", problems)
	}
	w.check(snapshot.RemoveAncestors(t.Context(), w.fs(), "fork"))
	w.expectSound()
}

func TestAFileWithManyNamesIsComparedOnce(t *testing.T) {
	allocations := func(chunks uint64) float64 {
		w := newWorld(t)
		w.edit("into", "write a 0")
		w.fork("into", "from")
		for _, name := range []string{"from", "into"} {
			f := w.open(name)
			w.run(f, "write large")
			for i, ino := uint64(0), must(f.Find(t.Context(), "large")).Ino; i < chunks; i++ {
				must(f.Write(t.Context(), ino, i*volume.ChunkSize, []byte{1}, 0))
			}
			for i := range 100 {
				w.run(f, fmt.Sprint("ln large link", i))
			}
			w.check(f.Close(t.Context()))
		}
		return testing.AllocsPerRun(1, func() { must(w.try("from", "into", snapshot.MergeOptions{DryRun: true})) })
	}
	if small, large := allocations(1), allocations(300); large > 2*small {
		t.Errorf("%v allocations with a small file, and %v with a large one", small, large)
	}
}
