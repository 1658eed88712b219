package watcher

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/atomicfile"
	"wsfs/internal/guest/agent/fileworker"
	"wsfs/internal/guest/proto"
	"wsfs/internal/testenv"
)

// fixture is a table, and a directory that is the current one.
type fixture struct {
	*testing.T
	*Table
	dir   string
	calls uint64
}

func newFixture(t *testing.T) *fixture {
	names := func() fileworker.Names { return fileworker.Names{Users: map[uint32]string{uint32(os.Getuid()): "me"}} }
	f := &fixture{T: t, Table: NewTable(names, func() {}), dir: t.TempDir()}
	t.Chdir(f.dir)
	t.Cleanup(func() {
		for _, w := range f.all() {
			_ = f.Close(w.ID)
		}
	})
	return f
}

func (f *fixture) check(errs ...error) {
	f.Helper()
	if err := errors.Join(errs...); err != nil {
		f.Fatal(err)
	}
}

func (f *fixture) open(spec proto.Watch) error {
	spec.Path = []byte(f.dir + "/" + string(spec.Path))
	return f.Open(spec)
}

func (f *fixture) read() (changes []proto.Change, err error) {
	f.calls++
	_, lines, err := f.Read(f.calls, proto.WatchRead{Token: f.calls})
	for line := range bytes.Lines(lines) {
		changes = append(changes, proto.Change{})
		f.check(json.Unmarshal(line, &changes[len(changes)-1]))
	}
	return changes, err
}

func (f *fixture) want(want string) {
	f.Helper()
	changes, err := f.read()
	var got []string
	for _, c := range changes {
		got = append(got, fmt.Sprintf("%s %s", c.Kind, c.Name))
	}
	if strings.Join(got, ", ") != want || err != nil {
		f.Fatalf("got %q and %v, want %q", got, err, want)
	}
}

// unseen makes changes of which the watch learns only afterwards.
func (f *fixture) unseen(change func()) {
	tree := f.all()[0].tree
	tree.mu.Lock()
	defer tree.mu.Unlock()
	change()
}

func (f *fixture) wantCode(err error, code string) {
	f.Helper()
	if refused, ok := errors.AsType[*proto.Error](err); !ok || refused.Code != code {
		f.Fatalf("got %v, want the code %s", err, code)
	}
}

// write makes a file with one event of each kind.
func write(name string) error {
	file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE, 0o644)
	if err == nil {
		_, err = file.WriteString("text")
	}
	return errors.Join(err, file.Close())
}

func TestEachKindOfChange(t *testing.T) {
	f := newFixture(t)
	f.check(os.MkdirAll("dir/sub", 0o755), os.Symlink("dir", "link"), f.open(proto.Watch{Path: []byte("link")}))
	f.check(write("dir/#1"))
	f.want("create #1, write #1")
	f.check(os.Chmod("dir/#1", 0o600))
	f.want("chmod #1")
	f.check(os.Rename("dir/#1", "dir/b"), write("dir/sub/deep"), os.Remove("dir/b"), os.Rename("dir", "away"), write("away/late"))
	f.want("rename #1, create b, remove b, rename .")
}

func TestARecursiveWatchFollowsItsDirectories(t *testing.T) {
	f := newFixture(t)
	f.check(os.MkdirAll("in/old", 0o755), os.MkdirAll("out/sub", 0o755), os.Symlink("../out", "in/link"))
	f.check(f.open(proto.Watch{Path: []byte("in"), Recursive: true}))
	f.unseen(func() { f.check(os.MkdirAll("in/a/b", 0o755), write("in/a/b/c"), write("out/x")) })
	f.want("create a, create a/b, create a/b/c, write a/b/c")
	f.unseen(func() { f.check(os.Rename("in/a", "in/old/z"), os.Remove("in/old/z/b/c")) })
	f.want("rename a, create old/z, remove old/z/b/c")
	f.check(os.Rename("in/old", "gone"), write("gone/z/x"), os.Rename("out", "in/new"))
	f.want("rename old, create new")
	f.check(write("in/new/sub/y"))
	f.want("create new/sub/y, write new/sub/y")
	if used := maxDirs - f.dirsLeft.Load(); used != 3 {
		t.Errorf("%d directories are watched", used)
	}
}

func TestAnUploadShowsAsAWriteInPlace(t *testing.T) {
	f := newFixture(t)
	f.check(f.open(proto.Watch{Entries: true}))
	upload := func(begin func(int, string) (*atomicfile.File, error)) {
		file, err := begin(unix.AT_FDCWD, "file")
		f.check(err)
		defer file.Discard()
		_, err = file.WriteString("text")
		f.check(err, file.Commit(0o644, time.Time{}))
	}
	upload(atomicfile.Begin)
	f.want("create file, chmod file, write file")
	upload(atomicfile.BeginReplacement)
	got, err := f.read()
	if len(got) != 1 || got[0].Kind != proto.Written || got[0].Entry.Size != 4 || got[0].Entry.Owner != "me" {
		t.Fatalf("got %+v and %v", got, err)
	}
}

func TestOnlyTheLatestReadTakesChangesAndItsRetryGetsTheSame(t *testing.T) {
	f := newFixture(t)
	f.check(f.open(proto.Watch{}))
	read := func(arrival, token uint64, maxWait time.Duration) string {
		_, lines, _ := f.Read(arrival, proto.WatchRead{Token: token, MaxWait: maxWait})
		return string(lines)
	}
	stale, waiting := make(chan string), make(chan string)
	go func() { stale <- read(1, 1, time.Hour) }()
	go func() { waiting <- read(2, 2, time.Hour) }()
	if got := <-stale; got != "" {
		t.Fatalf("the stale read got %q", got)
	}
	f.check(os.Mkdir("a", 0o755))
	first := <-waiting
	f.check(os.Mkdir("b", 0o755))
	if again := read(3, 2, 0); first == "" || again != first {
		t.Fatalf("got %q, and then %q", first, again)
	}
	f.calls = 3
	f.want("create b")
}

func TestAFullWatchGivesWhatItHasAndThenFails(t *testing.T) {
	f := newFixture(t)
	dir := strings.Repeat(strings.Repeat("d", 250)+"/", 12)
	f.check(os.MkdirAll(dir, 0o755), write(dir+"a"), write(dir+"b"), f.open(proto.Watch{Recursive: true}))
	for i := range proto.WatchBuffer / len(dir) {
		f.check(os.Chmod(dir+"ab"[i%2:][:1], 0o600))
	}
	f.check(os.Mkdir("last", 0o755))
	_ = f.all()[0].tree.drain()
	total := 0
	changes, err := f.read()
	for ; len(changes) > 0; changes, err = f.read() {
		total += len(changes)
	}
	if f.wantCode(err, proto.CodeWatchLimit); total < proto.WatchBuffer/len(dir)/2 {
		t.Errorf("it kept only %d changes", total)
	}
}

func TestWatchesAreBoundedAndFreed(t *testing.T) {
	f := newFixture(t)
	f.check(write("file"), os.Mkdir("sub", 0o755))
	f.wantCode(f.open(proto.Watch{Path: []byte("nothing")}), proto.CodeNoFile)
	f.wantCode(f.open(proto.Watch{Path: []byte("file")}), proto.CodeNotDirectory)
	f.dirsLeft.Add(1 - maxDirs)
	f.wantCode(f.open(proto.Watch{Recursive: true}), proto.CodeWatchLimit)
	f.dirsLeft.Add(maxDirs - 1)

	for i := range proto.MaxWatches {
		f.check(f.open(proto.Watch{ID: fmt.Sprint(i), Attached: i > 0}))
	}
	f.check(f.open(proto.Watch{ID: "0"}))
	f.wantCode(f.open(proto.Watch{}), proto.CodeWatchLimit)
	if f.CloseAttached(); len(f.all()) != 1 {
		t.Fatalf("%d watches are left", len(f.all()))
	}
	f.lifetime = 0
	_, _, _ = f.Read(1, proto.WatchRead{ID: "0"})
	testenv.Eventually(t, "all is freed", func() bool { return !f.Any() && f.dirsLeft.Load() == maxDirs })
}
