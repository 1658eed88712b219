package machine

import (
	"bytes"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/vmm"
)

// modelRAM is the memory of a monitor, with a flag for each page.
type modelRAM struct {
	vmm.RAM
	content       []byte
	written, free []bool
	failure       error // of reads in the second half
}

func newModelRAM(pages int) *modelRAM {
	return &modelRAM{content: make([]byte, pages*vmm.PageSize), written: make([]bool, pages), free: make([]bool, pages)}
}

func (r *modelRAM) ReadAt(dst []byte, offset int64) (int, error) {
	if r.failure != nil && offset >= int64(len(r.content)/2) {
		return 0, r.failure
	}
	return copy(dst, r.content[offset:]), nil
}

func (r *modelRAM) Written() ([]vmm.Pages, error) { return runsOf(r.written), nil }

// write gives a page one of a few contents, so that it often gets back an earlier one.
func (r *modelRAM) write(page int, value byte) {
	r.written[page], r.free[page] = true, false
	r.content[page*vmm.PageSize+page] = value
}

func runsOf(flags []bool) (runs []vmm.Pages) {
	for page, set := range flags {
		if set {
			runs = appendPage(runs, int64(page))
		}
	}
	return runs
}

func (r *modelRAM) copyChanges(t *testing.T, tracker *pageTracker, dir string) (list saved.MemoryChanges, pages []byte, err error) {
	if err := tracker.copyChanges(t.Context(), r, int64(len(r.content)), runsOf(r.free), dir); err != nil {
		return list, nil, err
	}
	text, listErr := os.ReadFile(filepath.Join(dir, saved.ChangeListFile))
	pages, pagesErr := os.ReadFile(filepath.Join(dir, saved.ChangedPagesFile))
	if err := errors.Join(listErr, pagesErr, json.Unmarshal(text, &list)); err != nil {
		t.Fatal(err)
	}
	return list, pages, nil
}

func TestTheStoredFileHasEveryPageInUse(t *testing.T) {
	const pages = 2*pagesPerRead + 7
	dir := t.TempDir()
	for seed := range uint64(10) {
		random, ram, tracker := rand.New(rand.NewPCG(seed, 0)), newModelRAM(pages), &pageTracker{}
		stored := slices.Clone(ram.content)
		for round := range 20 {
			for range random.IntN(6) {
				first, frees, value := random.IntN(pages), random.IntN(3) == 0, byte(random.IntN(3))
				for page, end := first, min(pages, first+1+random.IntN(1<<random.IntN(9))); page < end; page++ {
					if ram.free[page] = frees; !frees {
						ram.write(page, value)
					}
				}
			}
			ram.failure = nil
			if random.IntN(10) == 0 {
				ram.failure = errors.New("unreadable")
			}
			list, changed, err := ram.copyChanges(t, tracker, dir)
			if err != nil && !errors.Is(err, ram.failure) {
				t.Fatal(err)
			}
			const refused, replyLost, resumed = 0, 1, 2
			outcome := random.IntN(8)
			if err != nil || outcome == refused {
				continue
			}
			for _, r := range list.Zeroed {
				if r.Offset%volume.ChunkSize != 0 || r.Length%volume.ChunkSize != 0 {
					t.Fatalf("seed %d: %+v is not whole chunks", seed, r)
				}
				clear(stored[r.Offset:r.End()])
			}
			for _, r := range list.Written {
				copy(stored[r.Offset:r.End()], changed[r.Offset:])
			}
			for page, free := range ram.free {
				if at := page * vmm.PageSize; !free && !bytes.Equal(stored[at:][:vmm.PageSize], ram.content[at:][:vmm.PageSize]) {
					t.Fatalf("seed %d, round %d: page %d is stored wrong", seed, round, page)
				}
			}
			if outcome != replyLost {
				tracker.noteStored()
			}
			if outcome == resumed {
				tracker = &pageTracker{}
				copy(ram.content, stored)
				clear(ram.written)
			}
		}
	}
}

func TestOnlyChangedPagesInUseAreCopied(t *testing.T) {
	ram, tracker, dir := newModelRAM(3*pagesPerChunk), &pageTracker{}, t.TempDir()
	expect := func(written []vmm.Pages, zeroed ...vmm.Pages) {
		t.Helper()
		var want saved.MemoryChanges
		for _, run := range written {
			want.Written = appendRange(want.Written, run)
		}
		for _, run := range zeroed {
			want.Zeroed = appendRange(want.Zeroed, run)
		}
		got, _, err := ram.copyChanges(t, tracker, dir)
		if err != nil || !slices.Equal(got.Written, want.Written) || !slices.Equal(got.Zeroed, want.Zeroed) {
			t.Fatalf("got %+v and %v, want %+v", got, err, want)
		}
		tracker.noteStored()
	}
	ram.write(1, 1)
	ram.write(2, 1)
	expect([]vmm.Pages{{First: 1, Count: 2}})
	expect(nil)

	ram.write(1, 1)
	ram.write(2, 2)
	for page := 5; page < 2*pagesPerChunk+5; page++ {
		ram.write(page, 1)
		ram.free[page] = true
	}
	expect([]vmm.Pages{{First: 2, Count: 1}}, vmm.Pages{First: pagesPerChunk, Count: pagesPerChunk})
}
