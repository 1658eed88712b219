package workspacefs

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"syscall"
	"testing"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
)

func (k *kernel) archive(size int, names ...string) *bytes.Buffer {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, name := range names {
		k.check(w.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(size)}))
		_, err := w.Write(bytes.Repeat([]byte("x"), size))
		k.check(err)
	}
	k.check(w.Close())
	return &archive
}

func numbered(count int) (names []string) {
	for i := range count {
		names = append(names, fmt.Sprint("new/", i))
	}
	return names
}

// unpack copies into node 2 as root, and returns how often programs had to be idle.
func (k *kernel) unpack(archive io.Reader) (batches int, err error) {
	_, err = k.Unpack(k.t.Context(), User{}, 2, archive, ".", func(add func(context.Context) error) error {
		batches++
		return add(k.t.Context())
	})
	return batches, err
}

func (k *kernel) recordNotifications() *[][]byte {
	var sent [][]byte
	k.opts.Notify = func(_ context.Context, messages [][]byte) error {
		sent = append(sent, messages...)
		return nil
	}
	return &sent
}

func TestANewTreeCostsTheKernelOneName(t *testing.T) {
	k := newKernel(t)
	sent := k.recordNotifications()
	batches, err := k.unpack(k.archive(1, numbered(5000)...))
	k.check(err)
	want := [][]byte{fusemsg.InvalidateEntry(2, "new"), fusemsg.InvalidateInode(2, true)}
	if usage := k.fs.Usage(); batches != 2 || !slices.EqualFunc(*sent, want, bytes.Equal) || usage.Inodes != 5004 || usage.Unlinked != 0 {
		t.Errorf("%d batches sent %q, and left %+v", batches, *sent, usage)
	}
}

func TestASuccessorTellsTheKernelOfACopy(t *testing.T) {
	for name, failure := range map[string]error{"the server dies": errors.New("died"), "the server lets go of the kernel": nil} {
		t.Run(name, func(t *testing.T) {
			m := newMortal(t)
			inTouch, letGo := context.WithCancel(t.Context())
			defer letGo()
			m.opts.Notify = func(context.Context, [][]byte) error {
				if failure == nil {
					letGo()
				}
				return failure
			}
			_, err := m.Unpack(t.Context(), User{}, 2, m.archive(1, "file"), ".", func(add func(context.Context) error) error { return add(inTouch) })
			if err == nil {
				t.Fatal("the kernel was not told, and the copy succeeded")
			}
			m.check(m.die(nothing))
			sent := m.recordNotifications()
			m.check(m.Invalidate(t.Context()))
			for _, want := range [][]byte{fusemsg.InvalidateEntry(2, "file"), fusemsg.InvalidateInode(2, true), fusemsg.InvalidateInode(3, false)} {
				if !slices.ContainsFunc(*sent, func(got []byte) bool { return bytes.Equal(got, want) }) {
					t.Errorf("%q is not among %q", want, *sent)
				}
			}
			*sent = nil
			if m.check(m.Invalidate(t.Context())); len(*sent) > 0 {
				t.Errorf("sent again: %q", *sent)
			}
		})
	}
}

func TestABrokenArchiveLeavesItsWholeFiles(t *testing.T) {
	k := newKernel(t)
	_, err := k.unpack(io.LimitReader(k.archive(10_000, numbered(3)...), 25_000))
	dir, _ := k.fs.Resolve(t.Context(), "dir/new")
	if err == nil || dir.Size != 2 || k.fs.Usage().Unlinked != 0 {
		t.Errorf("got %v, with %d files and %+v", err, dir.Size, k.fs.Usage())
	}
}

func TestACopyNeedsRoomForOnlyOneFileMore(t *testing.T) {
	const size = 100 * vfs.BlockSize
	k := newKernel(t)
	store := k.fs.Store()
	k.Close()
	k.check(k.fs.Close(t.Context()))
	fs, err := vfs.Open(t.Context(), store, "w", vfs.Options{Quota: 5 * size})
	k.check(err)
	defer fs.Writer().Abandon()
	k.Conn, err = New(t.Context(), fs, quiet)
	k.check(err)
	k.nodes.remember(2)
	for range 2 {
		_, err = k.unpack(k.archive(size, numbered(4)...))
		k.check(err)
	}
	_, err = k.unpack(k.archive(size, numbered(7)...))
	if usage := fs.Usage(); !errors.Is(err, syscall.ENOSPC) || usage.Bytes != 5*size || usage.Unlinked != 0 {
		t.Errorf("got %v, and %+v", err, usage)
	}
}

// merge replaces the tree by one that also has new files.
func (k *kernel) merge(names ...string) {
	_, err := ops.Workspace{FS: k.fs}.Hydrate(k.t.Context(), k.archive(1, names...), ops.HydrateOptions{Merge: true})
	k.check(err)
}

func TestACopyOutlastsAHydrate(t *testing.T) {
	k := newKernel(t)
	_, err := k.Unpack(t.Context(), User{}, 2, k.archive(10, "staged"), ".", func(add func(context.Context) error) error {
		k.merge("first")
		k.merge("second")
		return add(t.Context())
	})
	k.check(err)
	if n, err := k.fs.Resolve(t.Context(), "dir/staged"); err != nil || n.Size != 10 || k.fs.Usage().Unlinked != 0 {
		t.Errorf("got %+v and %v, in %+v", n, err, k.fs.Usage())
	}
}

func TestCopiedFilesAreTheUsersAlthoughAHydrateChangesTheOwnerOfTheRoot(t *testing.T) {
	user, newOwner, opts := User{Owner: vfs.Owner{UID: 1000, GID: 1000}}, vfs.Owner{UID: 7, GID: 7}, quiet
	opts.Owner = &user.Owner
	k := newKernelWith(t, volume.Options{Create: true}, opts)
	_, err := k.Unpack(t.Context(), user, vfs.RootIno, k.archive(1, "staged"), ".", func(add func(context.Context) error) error {
		_, err := k.fs.SetAttr(t.Context(), vfs.RootIno, vfs.SetUID|vfs.SetGID, vfs.Inode{Owner: newOwner})
		k.check(err)
		k.merge("other")
		return add(t.Context())
	})
	k.check(err)
	if n, err := k.fs.Resolve(t.Context(), "staged"); err != nil || n.Owner != newOwner {
		t.Errorf("got %+v and %v", n, err)
	}
}

func TestALargeDirectoryIsPackedInParts(t *testing.T) {
	const count = 2 * namesAtOnce
	k := newKernel(t)
	_, err := k.unpack(k.archive(1, numbered(count)...))
	k.check(err)
	root, err := (&copier{k.Conn, t.Context(), User{}}).openNode(2)
	k.check(err)
	dir, err := source{root}.OpenDir("new")
	k.check(err)
	if names, more, err := dir.Names(""); err != nil || len(names) != namesAtOnce || !more {
		t.Errorf("got %d names, %t and %v", len(names), more, err)
	}
	if summary, err := k.Pack(t.Context(), User{}, 2, io.Discard, "."); err != nil || summary.Bytes != count {
		t.Errorf("got %+v and %v", summary, err)
	}
}

type writerFunc func([]byte) (int, error)

func (w writerFunc) Write(p []byte) (int, error) { return w(p) }

func TestAFileThatIsRemovedWhileItIsPackedStaysWhole(t *testing.T) {
	const size, unlink = 8 << 20, 10
	k := newKernel(t)
	_, err := k.unpack(k.archive(size, "large"))
	k.check(err)
	var unlinkedMeanwhile int64
	summary, err := k.Pack(t.Context(), User{}, 2, writerFunc(func(p []byte) (int, error) {
		k.send(unlink, 2, []byte("large\x00"))
		unlinkedMeanwhile = max(unlinkedMeanwhile, k.fs.Usage().Unlinked)
		return len(p), nil
	}), ".")
	if err != nil || summary.Bytes != size || unlinkedMeanwhile != 1 || k.fs.Usage().Unlinked != 0 {
		t.Errorf("got %+v and %v, with %d unlinked files and then %+v", summary, err, unlinkedMeanwhile, k.fs.Usage())
	}
}
