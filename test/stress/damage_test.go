package stress

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"syscall"
	"testing"
	"time"

	"wsfs/fs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
	"wsfs/snapshot"
)

func openFile(t *testing.T, s *volume.Store) (*vfs.FS, uint64) {
	f, err := vfs.Open(deadline(t), s, "w", vfs.Options{Options: volume.Options{CommitInterval: time.Hour}})
	must(t, err)
	t.Cleanup(f.Writer().Abandon)
	n, err := f.Resolve(deadline(t), "file")
	must(t, err)
	return f, n.Ino
}

func TestCopyOfUnpublishedDataSurvivesItsPack(t *testing.T) {
	real, ctx, stateDir := testenv.NewMemory(), deadline(t), t.TempDir()
	content := fill(t, (*fs.Store)(process(t, real, t.TempDir())), "w")
	hooked, merged := testenv.WithHooks(real), make(chan struct{}, 1)
	f, ino := openFile(t, process(t, hooked, stateDir))
	hooked.Before(func(_ context.Context, c testenv.Call) error {
		if c.Op != testenv.OpPut || !strings.Contains(c.Key, "heads/") {
			return nil
		}
		select {
		case merged <- struct{}{}:
		default:
		}
		return objstore.ErrUnreachable
	})
	content = content[1:]
	_, writeErr := f.Write(ctx, ino, 0, content, 0)
	_, sizeErr := f.SetAttr(ctx, ino, vfs.SetSize, vfs.Inode{Size: uint64(len(content))})
	must(t, errors.Join(writeErr, sizeErr))
	go f.Writer().Commit(ctx) //nolint:errcheck // it never succeeds
	<-merged

	dst, err := f.Create(ctx, vfs.RootIno, "copy", vfs.Inode{Mode: syscall.S_IFREG})
	must(t, err)
	_, copyErr := f.CopyRange(ctx, ino, 0, dst.Ino, 0, 1<<20)
	_, renameErr := f.Rename(ctx, vfs.RootIno, "copy", vfs.RootIno, "file", 0)
	must(t, errors.Join(copyErr, renameErr))
	f.Writer().Abandon()

	other := process(t, real, t.TempDir())
	w, err := other.Open(ctx, "w", volume.Options{TakeOver: true})
	must(t, err)
	must(t, w.Close(ctx))
	if result, err := snapshot.GC(ctx, (*fs.Store)(other), snapshot.GCOptions{}); err != nil || result.Deleted == 0 {
		t.Fatalf("the unpublished pack was not collected: %+v, %v", result, err)
	}
	list, err := (*fs.Store)(process(t, real, stateDir)).List(ctx)
	if must(t, err); len(list) != 2 {
		t.Fatalf("workspaces: %+v", list)
	}
	expectFile(t, real, list[1].Name, content)
}

func TestWriteIntoADamagedChunkIsReportedAndCanBeRepaired(t *testing.T) {
	real, ctx := testenv.NewMemory(), deadline(t)
	content := fill(t, (*fs.Store)(process(t, real, t.TempDir())), "w")
	hooked := testenv.WithHooks(real)
	f, ino := openFile(t, process(t, hooked, t.TempDir()).Uncached())
	extents, err := f.Extents(ctx, ino, 0, 2)
	must(t, err)
	f.Writer().Abandon()

	// The first two chunks come back damaged for a while.
	hooked.After(func(_ context.Context, c testenv.Call) error {
		for _, e := range extents {
			if at := int64(e.Stored.Plain().Offset) - c.Range.Offset; c.Op == testenv.OpGet && strings.HasSuffix(c.Key, e.Stored.Plain().Pack.String()) && at >= 0 && at < int64(len(c.Data)) && c.Range.Offset >= 0 {
				c.Data[at]++
			}
		}
		return c.Err
	})
	f, err = vfs.Open(ctx, process(t, hooked, t.TempDir()), "w", vfs.Options{Options: volume.Options{TakeOver: true}})
	must(t, err)
	t.Cleanup(f.Writer().Abandon)
	_, partErr := f.Write(ctx, ino, 10, []byte("new"), 0)
	_, wholeErr := f.Write(ctx, ino, volume.ChunkSize, content[volume.ChunkSize:][:volume.ChunkSize], 0)
	must(t, errors.Join(partErr, wholeErr, f.Writer().Commit(ctx)))
	if err := f.Sync(ctx); !errors.Is(err, pack.ErrDamaged) {
		t.Errorf("the sync after a lost write: %v", err)
	}
	got := make([]byte, 100)
	if _, err := f.Read(ctx, ino, volume.ChunkSize, got); err != nil || !bytes.Equal(got, content[volume.ChunkSize:][:100]) {
		t.Errorf("a chunk that was written again whole: %v", err)
	}
	hooked.After(nil)
	if _, err := f.Read(ctx, ino, 0, got); !errors.Is(err, pack.ErrDamaged) {
		t.Errorf("the bytes from before the write came back: %v", err)
	}
	_, err = f.Write(ctx, ino, 0, content[:volume.ChunkSize], 0)
	must(t, errors.Join(err, f.Close(ctx)))
	expectFile(t, real, "w", content)
}

func TestHugeFilesAreFreedInSteps(t *testing.T) {
	real, ctx := testenv.NewMemory(), deadline(t)
	s := process(t, real, t.TempDir())
	fill(t, (*fs.Store)(s), "w")
	f, ino := openFile(t, s)
	const size, kept = 16 << 30, volume.ChunkSize + 5
	_, err := f.SetAttr(ctx, ino, vfs.SetSize, vfs.Inode{Size: volume.ChunkSize})
	must(t, err)
	for have := uint64(volume.ChunkSize); have < size; {
		n, err := f.CopyRange(ctx, ino, 0, ino, have, have)
		must(t, err)
		have += n
	}
	must(t, f.Writer().Commit(ctx))
	if _, err := f.SetAttr(pack.NoWait, ino, vfs.SetSize, vfs.Inode{}); !errors.Is(err, pack.ErrWouldWait) || f.Usage().Bytes != size {
		t.Fatalf("freeing it all in place: %v, %+v", err, f.Usage())
	}
	const punchHole = 3
	if must(t, f.Fallocate(ctx, ino, 1<<30, 9<<30, punchHole)); f.Usage().Bytes != size-9<<30 {
		t.Errorf("after a hole: %+v", f.Usage())
	}
	if n, err := f.SetAttr(ctx, ino, vfs.SetSize, vfs.Inode{Size: kept}); err != nil || n.Size != kept || f.Usage().Bytes != volume.ChunkSize+vfs.BlockSize {
		t.Errorf("after truncating: size %d, %+v, %v", n.Size, f.Usage(), err)
	}
	must(t, f.Close(ctx))
	fsck(t, real)
}
