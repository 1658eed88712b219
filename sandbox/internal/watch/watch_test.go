package watch

import (
	"context"
	"path"
	"strings"
	"syscall"
	"testing"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

var ctx = context.Background()

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func open(t *testing.T) *vfs.FS {
	store := must(volume.NewStore(testenv.NewMemory(), "store", volume.Config{StateDir: t.TempDir()}))
	t.Cleanup(store.Close)
	fs := must(vfs.Open(ctx, store, "work", vfs.Options{Options: volume.Options{Create: true}}))
	t.Cleanup(func() { must(0, fs.Close(ctx)) })
	return fs
}

// edit runs commands that are separated by ";", and returns the resulting tree.
func edit(fs *vfs.FS, script string) volume.Root {
	at := func(name string) uint64 { return must(fs.Resolve(ctx, name)).Ino }
	for command := range strings.SplitSeq(script, ";") {
		words := strings.Fields(command)
		dir, name := at(path.Dir(words[1])), path.Base(words[1])
		switch words[0] {
		case "mkdir":
			must(fs.Create(ctx, dir, name, vfs.Inode{Mode: syscall.S_IFDIR | 0o755}))
		case "touch":
			must(fs.Create(ctx, dir, name, vfs.Inode{Mode: syscall.S_IFREG | 0o644}))
		case "write":
			must(fs.Write(ctx, at(words[1]), 0, []byte("text"), 0))
		case "chmod":
			must(fs.SetAttr(ctx, at(words[1]), vfs.SetPerm, vfs.Inode{Mode: 0o600}))
		case "rm":
			must(fs.Remove(ctx, dir, name, false))
		case "mv":
			must(fs.Rename(ctx, dir, name, at(path.Dir(words[2])), path.Base(words[2]), 0))
		}
	}
	must(0, fs.Writer().Commit(ctx))
	return must(fs.Writer().AwaitNewTree(ctx, volume.Root{}, 0))
}

// watch returns what a watch emits on its way through some trees, with and without the cursors.
func watch(fs *vfs.FS, opts model.WatchOptions, trees ...volume.Root) (texts, cursors []string) {
	w := must(New(fs.Store(), record.Record{ID: "id"}, opts, func(c model.FileChange) error {
		if c.Type != model.EventPosition {
			texts, cursors = append(texts, strings.Join(strings.Fields(string(c.Type)+" "+c.From+" "+c.Path), " ")), append(cursors, c.Cursor)
		}
		return nil
	}))
	for _, tree := range trees {
		must(0, w.MoveTo(ctx, tree))
	}
	return texts, cursors
}

func TestChanges(t *testing.T) {
	for _, c := range []struct{ path, script, want string }{
		{"", "touch new; write top; chmod a/f; rm a/b/f", "remove a/b/f; mode a/f; create new; write top"},
		{"", "mv a z; write z/f", "rename a z; write z/f"},
		{"", "rm top; mkdir top", "remove top; create top"},
		{"", "touch temp; write temp; mv temp top", "write top"},
		{"", "mv top old; touch top", "rename top old; create top; write top"},
		{"/workspace/a/", "write top; touch ab; write a/f", "write a/f"},
		{"a", "mv top a/in; mv a/f out", "create a/in; remove a/f"},
		{"a/b/f", "mv a z", "remove a/b/f"},
		{"z/b", "mv a z", "create z/b"},
		{"z/none", "mv a z", ""},
	} {
		fs := open(t)
		before := edit(fs, "mkdir a; mkdir a/b; touch a/f; touch a/b/f; touch top")
		if got, _ := watch(fs, model.WatchOptions{Path: c.path}, before, edit(fs, c.script)); strings.Join(got, "; ") != c.want {
			t.Errorf("%q after %s: got %q, want %s", c.path, c.script, got, c.want)
		}
	}
}

func TestEachCursorGoesOnRightAfterItsChange(t *testing.T) {
	fs := open(t)
	first, second, third := edit(fs, "touch a"), edit(fs, "write a; chmod a; touch b; touch c"), edit(fs, "rm b")
	all, cursors := watch(fs, model.WatchOptions{}, first, second, third)
	if len(all) != 5 {
		t.Fatalf("got %q", all)
	}
	for i, text := range cursors {
		if rest, _ := watch(fs, model.WatchOptions{Cursor: text}, third); strings.Join(rest, ";") != strings.Join(all[i+1:], ";") {
			t.Errorf("%q is followed by %q", all[i], rest)
		}
	}
}

func TestBadOptionsAreRefusedWithTheirCause(t *testing.T) {
	fs := open(t)
	_, cursors := watch(fs, model.WatchOptions{}, edit(fs, "touch a"), edit(fs, "touch b"))
	good := cursors[0]
	for _, c := range []struct {
		r           record.Record
		path, after string
		cause       string
	}{
		{record.Record{ID: "id"}, "", good[:len(good)-2], "not a cursor"},
		{record.Record{ID: "id"}, "b", good, "another path"},
		{record.Record{ID: "other"}, "", good, "another sandbox"},
		{record.Record{}, "/workspaces", "", "not in the workspace"},
		{record.Record{}, "a/../..", "", "not in the workspace"},
		{record.Record{ReadOnly: true}, "", "", "read-only"},
		{record.Record{Workspace: "s3://bucket"}, "", "", "has a bucket"},
	} {
		_, err := New(fs.Store(), c.r, model.WatchOptions{Path: c.path, Cursor: c.after}, nil)
		if errcode.Of(err) != errcode.Invalid || !strings.Contains(err.Error(), c.cause) {
			t.Errorf("got %v, want %q", err, c.cause)
		}
	}
}

func FuzzParseCursor(f *testing.F) {
	tree := volume.Root{Ref: pack.Ref{Size: 1, Stored: 1}}
	f.Add(cursor{scope: 1, tree: tree}.String())
	f.Add(cursor{scope: 1, told: 2, next: tree}.String())
	f.Fuzz(func(t *testing.T, text string) {
		if c, err := parseCursor(text); err == nil && c.String() != text || err != nil && errcode.Of(err) != errcode.Invalid {
			t.Fatalf("got %v, %v", c, err)
		}
	})
}
