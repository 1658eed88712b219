package merge_test

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"wsfs/fs"
	"wsfs/internal/base/acl"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
	"wsfs/snapshot"
	"wsfs/tarutil"
)

// world is a store in memory.
type world struct {
	*testing.T
	objects objstore.Store
	store   *volume.Store
}

func newWorld(t *testing.T) *world { return (&world{T: t, objects: testenv.NewMemory()}).anotherHost() }

// anotherHost returns the same store with empty caches.
func (w *world) anotherHost() *world { return w.process(w.TempDir()) }

func (w *world) process(stateDir string) *world {
	s, err := volume.NewStore(w.objects, "store", volume.Config{
		Store: objstore.Config{URL: "s3://memory"}, StateDir: stateDir, Log: slog.New(slog.DiscardHandler),
	})
	w.check(err)
	w.Cleanup(s.Close)
	return &world{w.T, w.objects, s}
}

func (w *world) fs() *fs.Store { return (*fs.Store)(w.store) }

func (w *world) check(err error) {
	if w.Helper(); err != nil {
		w.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (w *world) open(name string) *vfs.FS {
	return must(vfs.Open(w.Context(), w.store, name, vfs.Options{Options: volume.Options{Create: true}}))
}

// edit runs a script on a workspace, which it makes if there is none.
func (w *world) edit(name, script string) {
	w.Helper()
	f := w.open(name)
	w.run(f, script)
	w.check(f.Close(w.Context()))
}

// run runs commands, which semicolons separate. In a file's text, a comma stands for a line break.
func (w *world) run(f *vfs.FS, script string) {
	for command := range strings.SplitSeq(script, ";") {
		if words := strings.Fields(strings.ReplaceAll(command, ",", "\x01")); len(words) > 0 {
			words = append(words, "")
			w.do(f, words[0], words[1], strings.ReplaceAll(words[2], "\x01", "\n"))
		}
	}
}

func (w *world) dir(f *vfs.FS, at string) uint64 {
	n := must(f.Find(w.Context(), at))
	if n.Mode == 0 {
		n = must(f.Create(w.Context(), w.dir(f, path.Dir(at)), path.Base(at), vfs.Inode{Mode: syscall.S_IFDIR | 0o755}))
	}
	return n.Ino
}

func (w *world) do(f *vfs.FS, verb, at, arg string) {
	ctx, dir, name := w.Context(), w.dir(f, path.Dir(at)), path.Base(at)
	n := must(f.Find(ctx, at))
	switch verb {
	case "replace": // as an editor does
		w.do(f, "rm", at, "")
		w.do(f, "write", at, arg)
		w.do(f, "chmod", at, strconv.FormatUint(uint64(n.Mode&0o777), 8))
	case "write":
		if n.Mode == 0 {
			n = must(f.Create(ctx, dir, name, vfs.Inode{Mode: syscall.S_IFREG | 0o644}))
		}
		must(f.SetAttr(ctx, n.Ino, vfs.SetSize, vfs.Inode{}))
		for offset := 0; offset < len(arg); offset += vfs.MaxWrite {
			must(f.Write(ctx, n.Ino, uint64(offset), []byte(arg[offset:min(len(arg), offset+vfs.MaxWrite)]), 0))
		}
	case "mkdir":
		w.dir(f, at)
	case "rm":
		if n.IsDir() {
			for _, child := range must(f.Names(ctx, n.Ino, "", 1000)) {
				w.do(f, "rm", path.Join(at, child), "")
			}
		}
		must(f.Remove(ctx, dir, name, n.IsDir()))
	case "mv":
		must(f.Rename(ctx, dir, name, w.dir(f, path.Dir(arg)), path.Base(arg), 0))
	case "whiteout": // as an overlay renames
		must(f.Rename(ctx, dir, name, w.dir(f, path.Dir(arg)), path.Base(arg), unix.RENAME_WHITEOUT))
	case "acl":
		w.check(f.SetACL(ctx, n.Ino, acl.Access, must(acl.ParseText(arg, nil)), false))
	case "ln":
		must(f.Link(ctx, n.Ino, w.dir(f, path.Dir(arg)), path.Base(arg)))
	case "symlink":
		must(f.Create(ctx, dir, name, vfs.Inode{Mode: syscall.S_IFLNK, Target: arg}))
	case "chmod":
		must(f.SetAttr(ctx, n.Ino, vfs.SetPerm, vfs.Inode{Mode: uint32(must(strconv.ParseUint(arg, 8, 32)))}))
	case "touch":
		must(f.SetAttr(ctx, n.Ino, vfs.SetMtime, vfs.Inode{Mtime: vfs.Time{Sec: must(strconv.ParseInt(arg, 10, 64))}}))
	case "xattr":
		key, value, _ := strings.Cut(arg, "=")
		w.check(f.SetXattr(ctx, n.Ino, key, value, 0))
	default:
		w.Fatalf("no command %q", verb)
	}
	w.check(f.Sweep(ctx))
}

// walk calls fn for all that a spec has beneath its root, with the content of each regular file.
func (w *world) walk(spec string, fn func(at string, n vfs.Inode, data string, xattrs []vfs.Xattr)) {
	r := must(w.store.Read(w.Context(), must(volume.ParseSpec(spec))))
	defer r.Close()
	f := vfs.New(r)
	var visit func(at string, dir uint64)
	visit = func(at string, dir uint64) {
		w.check(f.Each(w.Context(), dir, func(l vfs.Listed) error {
			var data []byte
			if l.Inode.IsRegular() {
				data = make([]byte, l.Inode.Size)
				must(f.Read(w.Context(), l.Ino, 0, data))
			}
			if fn(path.Join(at, l.Name), l.Inode, string(data), must(f.Xattrs(w.Context(), l.Ino))); l.Inode.IsDir() {
				visit(path.Join(at, l.Name), l.Ino)
			}
			return nil
		}))
	}
	visit(".", vfs.RootIno)
}

// tree describes a spec: each file, and each empty directory.
func (w *world) tree(spec string) string {
	var all []string
	first := map[uint64]string{}
	w.walk(spec, func(at string, n vfs.Inode, data string, xattrs []vfs.Xattr) {
		text := at + "=" + strings.ReplaceAll(data, "\n", ",")
		switch {
		case n.IsDir() && n.Size > 0 && n.Mode&0o777 == 0o755:
			return
		case n.IsDir():
			text = at + "/"
		case first[n.Ino] != "":
			text = at + "==" + first[n.Ino]
		case n.Target != "":
			text = at + "->" + n.Target
		}
		if usual := map[uint32]uint32{syscall.S_IFREG: 0o644, syscall.S_IFDIR: 0o755, syscall.S_IFLNK: 0o777}[n.Type()]; n.Mode&0o777 != usual {
			text += fmt.Sprintf("(%o)", n.Mode&0o777)
		}
		for _, x := range xattrs {
			text += "[" + x.Name + "=" + x.Value + "]"
		}
		first[n.Ino], all = at, append(all, text)
	})
	return strings.Join(all, " ")
}

func (w *world) expect(spec, want string) {
	if w.Helper(); w.tree(spec) != want {
		w.Fatalf("%s has\n\t%q, want\n\t%q", spec, w.tree(spec), want)
	}
}

func (w *world) fork(from string, names ...string) {
	for _, name := range names {
		w.check(snapshot.Fork(w.Context(), w.fs(), from, name))
	}
}

func (w *world) try(from, into string, opts snapshot.MergeOptions) (snapshot.Merged, error) {
	return snapshot.Merge(w.Context(), w.fs(), from, into, opts)
}

func (w *world) merge(from, into string) snapshot.Merged {
	w.Helper()
	result, err := w.try(from, into, snapshot.MergeOptions{})
	if err != nil {
		w.Fatalf("merge %s into %s: %v: %v", from, into, err, result.Conflicts.First)
	}
	return result
}

func (w *world) restore(spec string) { must(snapshot.Restore(w.Context(), w.fs(), spec)) }

func (w *world) collect() snapshot.Collected {
	return must(snapshot.GC(w.Context(), w.fs(), snapshot.GCOptions{}))
}

func (w *world) expectSound() {
	w.Helper()
	if result := must(snapshot.Check(w.Context(), w.fs(), snapshot.CheckOptions{Data: true})); result.Damaged > 0 {
		w.Fatalf("fsck: %+v", result.Problems)
	}
}

func notes(r tarutil.Report) string {
	var all []string
	for _, note := range r.First {
		all = append(all, strings.TrimSuffix(note.Path+": "+note.Reason, ": "))
	}
	return strings.Join(all, "; ")
}

func isConflict(err error) bool { return errors.Is(err, snapshot.ErrMergeConflict) }

func sortedKeys[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }

// files is like tree, but does not tell hard links from copies.
func (w *world) files(spec string) (all string) {
	w.walk(spec, func(at string, n vfs.Inode, data string, _ []vfs.Xattr) {
		all += fmt.Sprintf("%s(%o)=%q ", at, n.Mode, data)
	})
	return all
}
