package vfs

import (
	"bytes"
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"wsfs/internal/storage/volume"
)

const (
	// maxEarlierPoints bounds the points that a following FS keeps for files that programs still have
	// open. Past it, the files of the oldest are ESTALE.
	maxEarlierPoints = 64

	// firstRevived is the lowest number of such a file. No workspace gets that far.
	firstRevived = 1 << 47

	// maxGrowthCheck bounds the bytes that OnlyGrew compares.
	maxGrowthCheck = 4 << 20
)

// following is the volume of an FS that moves from one point of a workspace to the next.
type following struct {
	shown atomic.Pointer[volume.Reader]

	mu          sync.Mutex      // guards the fields below
	earlier     []*earlierPoint // the oldest first
	revived     map[uint64]revival
	lastRevived uint64
}

type earlierPoint struct {
	reader *volume.Reader
	tree   *FS
	files  int // of following.revived
}

// revival is a file of an earlier point.
type revival struct {
	point *earlierPoint
	ino   uint64
}

// Following returns a read-only tree that Advance can move on. Closing it closes every Reader that it
// was given.
func Following(first *volume.Reader) *FS {
	// A kernel may still have the numbers that a dead server gave out.
	v := &following{revived: map[uint64]revival{}, lastRevived: firstRevived + rand.Uint64N(firstRevived/2)}
	v.shown.Store(first)
	return New(v)
}

func (v *following) View(ctx context.Context, fn func(*volume.Tx) error) error {
	return v.shown.Load().View(ctx, fn)
}

func (v *following) Update(context.Context, func(*volume.Tx) error) error { return volume.ErrReadOnly }
func (v *following) Store() *volume.Store                                 { return v.shown.Load().Store() }

// Shown returns what an FS from Following shows, and nil for any other.
func (f *FS) Shown() *volume.Reader {
	if v, ok := f.vol.(*following); ok {
		return v.shown.Load()
	}
	return nil
}

// Advance makes an FS from Following show next. Until LetGo, Revive can keep files of what it showed.
func (f *FS) Advance(next *volume.Reader) {
	v := f.vol.(*following)
	v.mu.Lock()
	defer v.mu.Unlock()
	last := v.shown.Swap(next)
	v.earlier = append(v.earlier, &earlierPoint{reader: last, tree: New(last)})
}

// LetGo closes the earlier Readers of an FS from Following that have no revived file left.
func (f *FS) LetGo() { f.vol.(*following).letGo(maxEarlierPoints) }

func (v *following) letGo(keep int) {
	var unused []*volume.Reader
	v.mu.Lock()
	for i, p := range slices.Backward(v.earlier) {
		if p.files > 0 && keep > 0 {
			keep--
			continue
		}
		unused, v.earlier = append(unused, p.reader), slices.Delete(v.earlier, i, i+1)
		p.reader, p.tree = nil, nil
	}
	v.mu.Unlock()
	var closing sync.WaitGroup // each may wait for the store
	for _, r := range unused {
		closing.Go(r.Close)
	}
	closing.Wait()
}

func (v *following) close() {
	v.letGo(0)
	v.shown.Load().Close()
}

// revive keeps a file of the point that was shown last.
func (v *following) revive(ino uint64) uint64 {
	v.mu.Lock()
	defer v.mu.Unlock()
	point := v.earlier[len(v.earlier)-1]
	point.files++
	v.lastRevived++
	v.revived[v.lastRevived] = revival{point, ino}
	return v.lastRevived
}

func (v *following) reclaim(ino uint64) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if r, ok := v.revived[ino]; ok {
		r.point.files--
		delete(v.revived, ino)
	}
}

// holding returns the tree that has an inode, and its number there. That is f's own, except for a
// file that a following FS has revived.
func (f *FS) holding(ino uint64) (*FS, uint64) {
	if ino < firstRevived {
		return f, ino
	}
	if v, ok := f.vol.(*following); ok {
		v.mu.Lock()
		defer v.mu.Unlock()
		if r, ok := v.revived[ino]; ok && r.point.tree != nil {
			return r.point.tree, r.ino
		}
	}
	return f, ino
}

// OnlyGrew reports whether a regular file of CompareReaders is longer and has kept all its bytes. It
// says no where that is costly or impossible to tell.
func OnlyGrew(ctx context.Context, before, after *FS, d Delta) bool {
	from := min(d.sameUpTo, d.Before.Size)
	if d.After.Size <= d.Before.Size || d.Before.Size-from > maxGrowthCheck {
		return false
	}
	was, is := make([]byte, d.Before.Size-from), make([]byte, d.Before.Size-from)
	_, errBefore := before.ReadScattered(ctx, d.Ino, from, was)
	_, errAfter := after.ReadScattered(ctx, d.Ino, from, is)
	return errBefore == nil && errAfter == nil && bytes.Equal(was, is)
}
