package machine

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/vmm"
)

// touchingRAM touches one more batch of pages before each look, and ends after the last.
type touchingRAM struct {
	vmm.RAM
	batches [][]int
	touched []bool
}

func (r *touchingRAM) Touched() ([]vmm.Pages, error) {
	if len(r.batches) == 0 {
		return nil, errors.New("the monitor has ended")
	}
	for _, page := range r.batches[0] {
		r.touched[page] = true
	}
	r.batches = r.batches[1:]
	return runsOf(r.touched), nil
}

func TestAWorkingSetHasTheFirstChunksOfThisRunAndThenTheEarlierOnes(t *testing.T) {
	const pages = 2 * maxWorkingSet * pagesPerChunk
	ctx, dir := t.Context(), t.TempDir()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	store, err := volume.OpenStore(ctx, volume.Config{Store: testenv.Dir(t).Config, StateDir: t.TempDir()})
	check(err)
	defer store.Close()
	tree, err := vfs.Open(ctx, store, "vm", vfs.Options{Options: volume.Options{Create: true}})
	check(err)
	defer func() { check(tree.Close(ctx)) }()

	var want []uint32
	for seed := range uint64(12) {
		var w workingSet
		check(w.load(ctx, tree))
		if !slices.Equal(w.earlier, want) {
			t.Fatalf("seed %d: loaded %v, want %v", seed, w.earlier, want)
		}
		random, ram := rand.New(rand.NewPCG(seed, 0)), &touchingRAM{touched: make([]bool, pages)}
		var order []uint32
		for range random.IntN(5) {
			batch := random.Perm(pages)[:random.IntN(1<<seed)]
			slices.Sort(batch)
			for _, page := range batch {
				order = append(order, uint32(page/pagesPerChunk))
			}
			ram.batches = append(ram.batches, batch)
		}
		want = nil
		for _, chunk := range append(order, w.earlier...) {
			if len(want) < maxWorkingSet && !slices.Contains(want, chunk) {
				want = append(want, chunk)
			}
		}
		synctest.Test(t, func(t *testing.T) { w.record(t.Context(), ram) })
		check(w.write(dir))
		file, err := os.Open(filepath.Join(dir, saved.WorkingSetFile))
		check(err)
		base, release, err := saved.Committed(ctx, tree)
		check(err)
		change := vfs.NewContent(saved.WorkingSetFile, file, uint64(4*len(want)))
		check(errors.Join(tree.EditFiles(ctx, base, vfs.FilesEdit{Changes: []vfs.FileChange{change}}), file.Close()))
		release()
	}
	if len(want) != maxWorkingSet {
		t.Fatalf("the runs reached only %d chunks", len(want))
	}
}

func TestRecordingEndsByItselfOrWithItsContext(t *testing.T) {
	for limit, looks := range map[time.Duration]int{time.Hour: 7, 3 * firstSample: 2} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), limit)
			defer cancel()
			ram := &touchingRAM{batches: make([][]int, 100)}
			new(workingSet).record(ctx, ram)
			if got := 100 - len(ram.batches); got != looks {
				t.Errorf("within %v it looked %d times, want %d", limit, got, looks)
			}
		})
	}
}
