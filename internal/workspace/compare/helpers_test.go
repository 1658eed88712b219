package compare

import (
	"fmt"
	"path"
	"strings"
	"syscall"
	"testing"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/pathfilter"
	"wsfs/internal/workspace/vfs"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// newHost returns a Store that has nothing cached.
func newHost(t *testing.T, objects objstore.Store) *volume.Store {
	s := must(volume.NewStore(objects, "id", volume.Config{StateDir: t.TempDir()}))
	t.Cleanup(s.Close)
	return s
}

// workspace is changed by commands such as "mv a b".
type workspace struct {
	*vfs.FS
	t    *testing.T
	name string
}

func open(t *testing.T, s *volume.Store, name string) workspace {
	tree := must(vfs.Open(t.Context(), s, name, vfs.Options{Options: volume.Options{Create: true}}))
	t.Cleanup(tree.Writer().Abandon)
	return workspace{tree, t, name}
}

func (w workspace) try(verb, at, arg string) (err error) {
	ctx := w.t.Context()
	place := func(at string) (uint64, string) { return must(w.Find(ctx, path.Dir(at))).Ino, path.Base(at) }
	dir, name := place(at)
	n := must(w.Find(ctx, at))
	switch verb {
	case "mkdir":
		_, err = w.Create(ctx, dir, name, vfs.Inode{Mode: syscall.S_IFDIR | 0o755})
	case "mkfifo":
		_, err = w.Create(ctx, dir, name, vfs.Inode{Mode: syscall.S_IFIFO | 0o644})
	case "symlink":
		_, err = w.Create(ctx, dir, name, vfs.Inode{Mode: syscall.S_IFLNK | 0o777, Target: arg})
	case "write":
		if n.Mode == 0 {
			n, _ = w.Create(ctx, dir, name, vfs.Inode{Mode: syscall.S_IFREG | 0o644})
		}
		if _, err = w.SetAttr(ctx, n.Ino, vfs.SetSize, vfs.Inode{}); err == nil && arg != "" {
			_, err = w.Write(ctx, n.Ino, 0, []byte(arg), 0)
		}
	case "enlarge":
		_, err = w.SetAttr(ctx, n.Ino, vfs.SetSize, vfs.Inode{Size: maxText + 1})
	case "touch":
		_, err = w.SetAttr(ctx, n.Ino, vfs.SetMtimeNow, n)
	case "chmod":
		must(fmt.Sscanf(arg, "%o", &n.Mode))
		_, err = w.SetAttr(ctx, n.Ino, vfs.SetPerm, n)
	case "rm": // with all that is beneath
		if n.IsDir() {
			must(0, w.Each(ctx, n.Ino, func(l vfs.Listed) error { return w.try("rm", path.Join(at, l.Name), "") }))
		}
		_, err = w.Remove(ctx, dir, name, n.IsDir())
	case "ln":
		dir, name = place(arg)
		_, err = w.Link(ctx, n.Ino, dir, name)
	case "mv":
		toDir, toName := place(arg)
		_, err = w.Rename(ctx, dir, name, toDir, toName, 0)
	}
	return err
}

// run returns the tree after some commands, which semicolons part.
func (w workspace) run(commands string) *volume.Reader {
	for command := range strings.SplitSeq(commands, "; ") {
		if words := append(strings.SplitN(command, " ", 3), ""); command != "" {
			must(0, w.try(words[0], words[1], words[2]))
		}
	}
	must(0, w.Writer().Commit(w.t.Context()))
	must(0, w.Sync(w.t.Context()))
	return must(w.Store().At(must(w.Store().Resolve(w.t.Context(), volume.Spec{Workspace: w.name}))))
}

func filesOf(t *testing.T, before, after *volume.Reader, filter pathfilter.Filter) (files []File, patch string) {
	var text strings.Builder
	must(0, Files(t.Context(), before, after, filter, true, func(f File) error {
		files = append(files, f)
		text.WriteString(f.Patch)
		return nil
	}))
	return files, text.String()
}
