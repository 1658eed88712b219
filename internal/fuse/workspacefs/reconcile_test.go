package workspacefs

import (
	"bytes"
	"context"
	"path"
	"slices"
	"strings"
	"syscall"
	"testing"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// The kernel has "dir" and "dir/file". Each other workspace gives their inode numbers to other things.
func TestTreeOfAnotherWorkspaceTakesOverNoNode(t *testing.T) {
	for name, paths := range map[string][]string{
		"the same names":         {"dir/", "dir/file"},
		"other names":            {"other/", "other/thing"},
		"the types swapped":      {"dir", "file/"},
		"the names swapped":      {"file/", "dir"},
		"other numbers for them": {"x", "y", "dir/", "dir/file"},
	} {
		t.Run(name, func(t *testing.T) {
			var told [][]byte
			ctx := t.Context()
			k := newKernelWith(t, volume.Options{Create: true}, Options{Notify: func(_ context.Context, messages [][]byte) error {
				told = append(told, messages...)
				return nil
			}})
			const dirNode, fileNode = 2, 3
			_, err := k.fs.Write(ctx, fileNode, 0, []byte("ours"), 0)
			k.check(err)

			other, err := vfs.Open(ctx, k.fs.Store(), "other", vfs.Options{Options: volume.Options{Create: true}})
			k.check(err)
			for _, at := range paths {
				at, isDir := strings.CutSuffix(at, "/")
				parent, err := other.Resolve(ctx, path.Dir(at))
				k.check(err)
				mode := uint32(syscall.S_IFREG | 0o644)
				if isDir {
					mode = syscall.S_IFDIR | 0o755
				}
				n, err := other.Create(ctx, parent.Ino, path.Base(at), vfs.Inode{Mode: mode})
				if k.check(err); !isDir {
					_, err = other.Write(ctx, n.Ino, 0, []byte("else"), 0)
					k.check(err)
				}
			}
			k.check(other.Close(ctx))
			root, release, err := k.fs.Writer().Borrow(ctx, volume.Spec{Workspace: "other"})
			k.check(err)
			defer release()
			k.check(k.fs.Replace(ctx, nil, func(volume.Root) (volume.Root, error) { return root, nil }))

			if h, err := k.fs.Store().ReadHead(ctx, "w"); err != nil || len(h.Log) > 0 {
				t.Errorf("only the log refers to the open file's data, which gc does not see: %v", err)
			}

			top, _, _ := strings.Cut(paths[0], "/")
			for _, link := range []vfs.Link{{Dir: vfs.RootIno, Name: "dir"}, {Dir: dirNode, Name: "file"}, {Dir: vfs.RootIno, Name: top}} {
				if !slices.ContainsFunc(told, func(m []byte) bool { return bytes.Equal(m, fusemsg.InvalidateEntry(link.Dir, link.Name)) }) {
					t.Errorf("the kernel keeps the name %v", link)
				}
			}
			for _, node := range []uint64{dirNode, fileNode} {
				ino, _, err := k.nodes.resolve(node)
				k.check(err)
				n, err := k.fs.Stat(ctx, ino)
				if k.check(err); n.Nlink != 0 || n.IsDir() != (node == dirNode) {
					t.Errorf("node %d now stands for %+v", node, n)
				}
				if got := make([]byte, 4); node == fileNode {
					if _, err := k.fs.Read(ctx, ino, 0, got); err != nil || string(got) != "ours" {
						t.Errorf("the open file has %q, %v", got, err)
					}
				}
				if k.nodes.remember(node) == node {
					t.Errorf("the new inode %d gets the node of the old one", node)
				}
			}
			k.check(k.fs.Check(ctx, func(ino uint64, problem string) { t.Errorf("inode %d: %s", ino, problem) }, func(uint64, pack.Ref) error { return nil }))
		})
	}
}

// Every resume copies the files that have no name, as a hydrate does.
func TestATemporaryFileCanBeNamedAfterTheTreeWasReplaced(t *testing.T) {
	const link, tmpfile, tempNode = 13, 51, 4
	k := newKernel(t)
	k.send(tmpfile, 2, words(syscall.O_RDWR, syscall.S_IFREG|0o600, 0, 0), []byte("/\x00"))
	_, err := k.fs.Write(t.Context(), tempNode, 0, []byte("data"), 0)
	k.check(err)
	k.merge("other")
	status := k.send(link, 2, words(tempNode, 0), []byte("named\x00"))
	k.send(opForget, tempNode, words(2, 0))
	if n, err := k.fs.Resolve(t.Context(), "dir/named"); !status.Ok() || err != nil || n.Size != 4 {
		t.Errorf("got %v, and then %+v and %v", status, n, err)
	}
}

func TestARenameOfAnOutdatedNameNeedsANewLookup(t *testing.T) {
	const lookup, rename = 1, 12
	k := newKernel(t)
	move := func(names string) syscall.Errno { return syscall.Errno(k.send(rename, 2, words(2, 0), []byte(names))) }
	var got []syscall.Errno
	k.opts.Notify = func(context.Context, [][]byte) error {
		got = append(got, move("file\x00moved\x00"))
		k.send(lookup, 2, []byte("file\x00"))
		got = append(got, move("file\x00moved\x00"))
		return nil
	}
	k.merge("dir/file", "dir/other")
	if got = append(got, move("other\x00moved\x00")); !slices.Equal(got, []syscall.Errno{syscall.ESTALE, 0, 0}) {
		t.Errorf("before a lookup, after it, and after the hydrate, renames got %v", got)
	}
}
