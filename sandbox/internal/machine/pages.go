package machine

import (
	"bytes"
	"context"
	"encoding/json"
	"hash/maphash"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/vmm"
)

const (
	pagesPerChunk = volume.ChunkSize / vmm.PageSize
	pagesPerRead  = 128
)

var zeroPage [vmm.PageSize]byte

// pageTracker finds the pages of a VM's memory that differ from the file in its VM workspace.
//
// The monitor can only tell which pages it has written since it started. To tell which of those
// have changed since the last save, the tracker keeps a hash of each. The hashes are keyed, so a
// guest cannot make two pages collide.
type pageTracker struct {
	seed maphash.Seed
	sums []uint64 // by page, of the content at the last copy; zero if that is not known
	// unstored is set while the store may lack the last copy. All the sums are then worthless.
	unstored bool
}

// noteStored says that the store has what the last copyChanges wrote.
func (t *pageTracker) noteStored() { t.unstored = false }

// copyChanges writes saved.ChangedPagesFile and saved.ChangeListFile for a VM that is stopped.
func (t *pageTracker) copyChanges(ctx context.Context, ram vmm.RAM, size int64, free []vmm.Pages, dir string) error {
	if t.sums == nil || t.unstored {
		t.seed, t.sums = maphash.MakeSeed(), make([]uint64, size/vmm.PageSize)
	}
	t.unstored = true
	written, err := ram.Written()
	if err != nil {
		return err
	}
	file, err := os.OpenFile(filepath.Join(dir, saved.ChangedPagesFile), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := file.Truncate(size); err != nil {
		return err
	}

	reads := split(without(written, free), pagesPerRead)
	changed, workers := make([][]vmm.Pages, len(reads)), runtime.NumCPU()
	group, ctx := errgroup.WithContext(ctx)
	for worker := range min(workers, len(reads)) {
		group.Go(func() (err error) {
			buf := make([]byte, pagesPerRead*vmm.PageSize)
			for i := worker; i < len(reads) && err == nil; i += workers {
				if err = context.Cause(ctx); err == nil {
					changed[i], err = t.copyRun(ram, reads[i], buf, file)
				}
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}

	list := saved.MemoryChanges{Size: uint64(size)}
	for _, runs := range changed {
		for _, run := range runs {
			list.Written = appendRange(list.Written, run)
		}
	}
	// A free page within a chunk that is in use keeps whatever the store has.
	for _, run := range free {
		if chunks := wholeChunks(run); chunks.Count > 0 {
			clear(t.sums[chunks.First:][:chunks.Count])
			list.Zeroed = appendRange(list.Zeroed, chunks)
		}
	}
	text, err := json.Marshal(list)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, saved.ChangeListFile), text, 0o600)
}

// copyRun writes the changed pages of a run to file, and returns them.
func (t *pageTracker) copyRun(ram vmm.RAM, run vmm.Pages, buf []byte, file *os.File) (changed []vmm.Pages, _ error) {
	if _, err := ram.ReadAt(buf[:run.Count*vmm.PageSize], run.First*vmm.PageSize); err != nil {
		return nil, err
	}
	var nonZero []vmm.Pages
	for i := range run.Count {
		page, content := run.First+i, buf[i*vmm.PageSize:][:vmm.PageSize]
		sum := maphash.Bytes(t.seed, content)
		if sum == t.sums[page] && sum != 0 {
			continue
		}
		t.sums[page], changed = sum, appendPage(changed, page)
		if !bytes.Equal(content, zeroPage[:]) {
			nonZero = appendPage(nonZero, page)
		}
	}
	for _, p := range nonZero {
		if _, err := file.WriteAt(buf[(p.First-run.First)*vmm.PageSize:][:p.Count*vmm.PageSize], p.First*vmm.PageSize); err != nil {
			return nil, err
		}
	}
	return changed, nil
}

func end(run vmm.Pages) int64 { return run.First + run.Count }

func appendPage(runs []vmm.Pages, page int64) []vmm.Pages {
	if last := len(runs) - 1; last >= 0 && end(runs[last]) == page {
		runs[last].Count++
		return runs
	}
	return append(runs, vmm.Pages{First: page, Count: 1})
}

func appendRange(ranges []vfs.Range, run vmm.Pages) []vfs.Range {
	r := vfs.Range{Offset: uint64(run.First) * vmm.PageSize, Length: uint64(run.Count) * vmm.PageSize}
	if last := len(ranges) - 1; last >= 0 && ranges[last].End() == r.Offset {
		ranges[last].Length += r.Length
		return ranges
	}
	return append(ranges, r)
}

// without returns the pages of runs that are not in holes.
func without(runs, holes []vmm.Pages) (rest []vmm.Pages) {
	for _, run := range runs {
		for at := run.First; at < end(run); {
			for len(holes) > 0 && end(holes[0]) <= at {
				holes = holes[1:]
			}
			until, next := end(run), end(run)
			if len(holes) > 0 {
				until, next = min(until, holes[0].First), end(holes[0])
			}
			if until > at {
				rest = append(rest, vmm.Pages{First: at, Count: until - at})
			}
			at = next
		}
	}
	return rest
}

// split cuts runs into parts of at most limit pages.
func split(runs []vmm.Pages, limit int64) (parts []vmm.Pages) {
	for _, run := range runs {
		for at := run.First; at < end(run); at += limit {
			parts = append(parts, vmm.Pages{First: at, Count: min(limit, end(run)-at)})
		}
	}
	return parts
}

// wholeChunks returns the part of a run that fills chunks. Its Count is not positive if there is none.
func wholeChunks(run vmm.Pages) vmm.Pages {
	first := (run.First + pagesPerChunk - 1) / pagesPerChunk * pagesPerChunk
	return vmm.Pages{First: first, Count: end(run)/pagesPerChunk*pagesPerChunk - first}
}
