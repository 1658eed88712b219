package stress

import (
	"errors"
	"log/slog"
	"math/rand/v2"
	"syscall"
	"testing"
	"time"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// slowTimeout is a fraction of what one pack takes on the links of these tests.
const slowTimeout = 1500 * time.Millisecond

// openThrough opens the workspace "w" on a new host, and returns its file "file".
func openThrough(t *testing.T, env *testenv.Env) (*vfs.FS, uint64) {
	ctx := deadline(t)
	s, err := volume.OpenStore(ctx, volume.Config{Store: env.Config, StateDir: t.TempDir(), Log: slog.New(slog.DiscardHandler)})
	must(t, err)
	t.Cleanup(s.Close)
	f, err := vfs.Open(ctx, s, "w", vfs.Options{Options: volume.Options{Create: true, SyncTimeout: slowTimeout, CommitInterval: time.Hour}})
	must(t, err)
	t.Cleanup(f.Writer().Abandon)
	n, err := f.Resolve(ctx, "file")
	if errors.Is(err, syscall.ENOENT) {
		n, err = f.Create(ctx, vfs.RootIno, "file", vfs.Inode{Mode: syscall.S_IFREG})
	}
	must(t, err)
	return f, n.Ino
}

func writeNoise(t *testing.T, f *vfs.FS, ino uint64, size int) {
	t.Helper()
	source, piece := rand.NewChaCha8([32]byte{}), make([]byte, 64<<10)
	for offset := 0; offset < size; offset += len(piece) {
		_, _ = source.Read(piece) // never fails
		_, err := f.Write(deadline(t), ino, uint64(offset), piece, 0)
		must(t, err)
	}
}

func TestCommitWaitsForASlowDownload(t *testing.T) {
	t.Parallel()
	p := testenv.S3(t).Proxy(t)
	f, ino := openThrough(t, p.Env)
	writeNoise(t, f, ino, 1<<20)
	must(t, f.Close(deadline(t)))

	// A commit must fetch the rest of a chunk that was written in part.
	f, ino = openThrough(t, p.Env)
	_, err := f.Write(deadline(t), ino, 1, []byte("new"), 0)
	must(t, err)
	p.Set(testenv.Fault{Method: "GET", BytesPerSecond: 200 << 10})
	must(t, f.Close(deadline(t)))
}

func TestSyncEndsIfSlowUploadsAreAllRefused(t *testing.T) {
	t.Parallel()
	p := testenv.S3(t).Proxy(t)
	f, ino := openThrough(t, p.Env)
	writeNoise(t, f, ino, 1<<20)
	p.Set(testenv.Fault{Path: "/packs/", BytesPerSecond: 2 << 20, Status: 403})
	ctx := deadline(t)
	if err := f.Sync(ctx); !errors.As(err, new(*volume.NotDurableError)) || ctx.Err() != nil {
		t.Errorf("got %v", err)
	}
}
