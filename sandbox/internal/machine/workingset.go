package machine

import (
	"context"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/vmm"
)

const (
	// maxWorkingSet, in chunks, keeps a job that goes through all its memory from burying the rest.
	maxWorkingSet = 768

	// A resumed VM is first looked at after firstSample, and then at twice the time, up to lastSample.
	firstSample, lastSample = 125 * time.Millisecond, 8 * time.Second
)

// workingSet is the chunks of memory that a guest touches first after a resume. The next resume
// fetches them ahead. It is only a hint, so a wrong one costs nothing but time.
type workingSet struct {
	earlier []uint32 // as stored with the memory

	mu      sync.Mutex // guards touched
	touched []uint32   // in this run, in the order in which they were seen
}

func (w *workingSet) load(ctx context.Context, tree *vfs.FS) error {
	text, _, err := saved.ReadFile(ctx, tree, saved.WorkingSetFile)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	w.earlier = nil
	for ; len(text) >= 4 && len(w.earlier) < maxWorkingSet; text = text[4:] {
		w.earlier = append(w.earlier, binary.BigEndian.Uint32(text))
	}
	return err
}

// record watches a VM that has just been restored, for its first seconds.
func (w *workingSet) record(ctx context.Context, ram vmm.RAM) {
	began := time.Now()
	for at := firstSample; at <= lastSample && sleep(ctx, time.Until(began.Add(at))); at *= 2 {
		runs, err := ram.Touched()
		if err != nil {
			return // the monitor has ended
		}
		var chunks []uint32
		for _, run := range runs {
			for chunk := run.First / pagesPerChunk; chunk*pagesPerChunk < end(run); chunk++ {
				chunks = append(chunks, uint32(chunk))
			}
		}
		w.mu.Lock()
		w.touched = firstOf(w.touched, chunks)
		w.mu.Unlock()
	}
}

// write puts saved.WorkingSetFile into dir. It keeps the earlier chunks after this run's, since
// this run may have been paused before anyone used it.
func (w *workingSet) write(dir string) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	var text []byte
	for _, chunk := range firstOf(w.touched, w.earlier) {
		text = binary.BigEndian.AppendUint32(text, chunk)
	}
	return os.WriteFile(filepath.Join(dir, saved.WorkingSetFile), text, 0o600)
}

// firstOf joins two lists, without repeats and up to maxWorkingSet.
func firstOf(a, b []uint32) (chunks []uint32) {
	seen := map[uint32]bool{}
	for _, chunk := range slices.Concat(a, b) {
		if !seen[chunk] && len(chunks) < maxWorkingSet {
			seen[chunk], chunks = true, append(chunks, chunk)
		}
	}
	return chunks
}

// sleep waits for d, and reports false if ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
