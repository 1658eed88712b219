package stress

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"wsfs/fs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/snapshot"
)

// eachSeed runs fn for many seeds, several at a time since they mostly wait.
func eachSeed(t *testing.T, runs int, fn func(t *testing.T, seed uint64)) {
	first, _ := strconv.Atoi(os.Getenv("WSFS_SEED"))
	asked, _ := strconv.Atoi(os.Getenv("WSFS_RUNS"))
	slots := make(chan struct{}, 6)
	var running sync.WaitGroup
	for i := range cmp.Or(asked, runs) {
		if slots <- struct{}{}; t.Failed() {
			break
		}
		running.Go(func() {
			defer func() { <-slots }()
			t.Run(fmt.Sprint("seed", first+i), func(t *testing.T) { fn(t, uint64(first+i)) })
		})
	}
	running.Wait()
}

func deadline(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	t.Cleanup(cancel)
	return ctx
}

// dice is a random source that several goroutines may share.
type dice struct {
	mu  sync.Mutex
	rng *rand.Rand
}

func newDice(seed, stream uint64) *dice { return &dice{rng: rand.New(rand.NewPCG(seed, stream))} }

func (d *dice) n(limit int) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.rng.IntN(limit)
}

func (d *dice) oneIn(n int) bool { return d.n(n) == 0 }

func pick[T any](d *dice, from []T) T { return from[d.n(len(from))] }

// bytes returns data that is random, compressible or zero.
func (d *dice) bytes(n int) []byte {
	b := make([]byte, n)
	switch d.n(6) {
	case 0:
	case 1, 2:
		for i, step := 0, d.n(250)+1; i < n; i++ {
			b[i] = byte(i/step + step)
		}
	default:
		_, _ = rand.NewChaCha8([32]byte{byte(d.n(256)), byte(d.n(256)), byte(d.n(256))}).Read(b)
	}
	return b
}

// process is what one program on a host sees of the store.
func process(t *testing.T, objects objstore.Store, stateDir string) *volume.Store {
	t.Helper()
	s, err := volume.NewStore(objects, "store", volume.Config{
		Store: objstore.Config{URL: "s3://memory"}, StateDir: stateDir, CacheSize: volume.MinCacheSize, Log: slog.New(slog.DiscardHandler),
	})
	must(t, err)
	t.Cleanup(s.Close)
	return s
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// fsck checks every chunk of a copy of the store.
func fsck(t *testing.T, objects *testenv.Memory) snapshot.Checked {
	t.Helper()
	result, err := snapshot.Check(deadline(t), (*fs.Store)(process(t, objects.Clone(), t.TempDir())), snapshot.CheckOptions{Data: true})
	if must(t, err); result.Damaged > 0 {
		t.Fatalf("fsck: %+v", result.Problems)
	}
	return result
}
