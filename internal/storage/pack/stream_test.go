package pack

import (
	"context"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

const streamBlob = 128 << 10

// writeChunks stores blobs that do not compress, as the chunks of one file in packs of their own.
func writeChunks(t *testing.T, objects objstore.Store, epoch uint64, bytes int) (refs []Ref) {
	var seq uint32
	w := open(t, objects, "", 0).NewWriter(t.Context(), func() ID { seq++; return ID{epoch, seq} }, func() {})
	defer w.Close()
	_, blobs := write(t, open(t, testenv.NewMemory(), "", 0), 1, streamBlob)
	for i := range bytes / streamBlob {
		blobs[0][0], blobs[0][1], blobs[0][2] = byte(i), byte(i>>8), byte(epoch)
		ref, err := w.Add(Sum(blobs[0]), blobs[0])
		check(t, err)
		refs = append(refs, ref)
	}
	check(t, w.Flush())
	return refs
}

// readAll reads blobs in order. If ahead is not zero, it does so as a stream that looks so many
// blobs ahead, and lets the disk keep up.
func readAll(t *testing.T, p *Packs, refs []Ref, ahead int) {
	t.Helper()
	buf := make([]byte, streamBlob)
	for i, ref := range refs {
		if ahead > 0 && i%(ahead/2) == 0 {
			p.Stream(refs[i:min(i+ahead, len(refs))], i+ahead < len(refs))
			p.blocks.running.Wait()
		}
		check(t, p.Read(t.Context(), ref, buf))
	}
	p.blocks.running.Wait()
}

func TestStreamTakesOneRequestAndOneFileForEachPack(t *testing.T) {
	t.Parallel()
	objects, dir := objstore.Count(testenv.NewMemory()), t.TempDir()
	refs := writeChunks(t, objects, 1, 3*targetSize)
	for pass, want := range []int64{3, 0} {
		before := objects.Stats()
		readAll(t, open(t, objects, dir, 1<<30), refs, 80)
		files, err := os.ReadDir(dir)
		if gets := objects.Stats().Sub(before).Gets; gets != want || len(files) != 3 {
			t.Errorf("pass %d: %d requests, want %d, and %d files (%v)", pass, gets, want, len(files), err)
		}
	}
}

func TestOnePassLeavesOtherBlobsOnTheDisk(t *testing.T) {
	t.Parallel()
	const budget, ahead = 8 << 20, 8
	objects := testenv.NewMemory()
	hot, long := writeChunks(t, objects, 1, 3<<20), writeChunks(t, objects, 2, 12<<20)
	for name, c := range map[string]struct {
		warm func(p *Packs, reopen func() *Packs)
		kept bool
	}{
		"read":                  {func(p *Packs, _ func() *Packs) { readAll(t, p, hot, 0) }, true},
		"streamed":              {func(p *Packs, _ func() *Packs) { readAll(t, p, hot, ahead) }, false},
		"streamed twice":        {func(p *Packs, _ func() *Packs) { readAll(t, p, hot, ahead); readAll(t, p, hot, ahead) }, true},
		"streamed by two":       {func(p *Packs, other func() *Packs) { readAll(t, p, hot, ahead); readAll(t, other(), hot, ahead) }, true},
		"streamed, then cached": {func(p *Packs, _ func() *Packs) { readAll(t, p, hot, ahead); check(t, p.Cache(t.Context(), hot, 2)) }, true},
	} {
		dir := t.TempDir()
		reopen := func() *Packs { return open(t, objects, dir, budget) }
		p := reopen()
		c.warm(p, reopen)
		readAll(t, p, long, ahead)
		if missing := reopen().Uncached(hot); (missing == 0) != c.kept {
			t.Errorf("%s: the disk lacks %d bytes", name, missing)
		}
	}
}

func TestStreamThatWasEvictedIsProtectedNextTime(t *testing.T) {
	const files = 40
	c, data := newDiskCache(t.TempDir(), files*(1<<20)), make([]byte, 1<<20)
	defer c.close()
	flood := func(epoch uint64) {
		for n := range uint32(files + 2) {
			c.addPack(layout{pack: ID{epoch, n}}, data, true)
		}
	}
	first := block{layout: layout{pack: ID{1, 0}}}
	if flood(1); c.has(first) {
		t.Fatal("nothing was evicted")
	}
	c.addPack(first.layout, data, true)
	if flood(2); !c.has(first) {
		t.Error("a stream has displaced what was read twice")
	}
	c.shed()
	if left, err := os.ReadDir(c.dir); len(left) > 0 || err != nil {
		t.Errorf("%d files are left after shedding (%v)", len(left), err)
	}
}

func TestCutPackInTheCacheIsReplaced(t *testing.T) {
	objects, dir := testenv.NewMemory(), t.TempDir()
	p := open(t, objects, dir, 1<<30)
	refs, blobs := write(t, p, 20, streamBlob)
	check(t, os.Truncate(p.blocks.disk.path(block{layout{pack: refs[0].Pack}, wholePack}), blockSize))
	expect(t.Context(), t, p, refs[19], blobs[19])
	p.Close()
	expect(NoWait, t, open(t, objects, dir, 1<<30), refs[19], blobs[19])
}

func TestEvictedPackTakesNoSpaceInAnotherProcess(t *testing.T) {
	objects, dir := testenv.NewMemory(), t.TempDir()
	idle := open(t, objects, dir, 1<<30)
	refs, blobs := write(t, idle, 20, streamBlob)
	held := idle.blocks.disk.file(block{layout: layout{pack: refs[0].Pack}})
	open(t, objects, dir, 1<<30).ShedCache()
	info, err := held.Stat()
	if check(t, err); info.Size() > 0 {
		t.Errorf("the open file keeps %d bytes", info.Size())
	}
	check(t, idle.Cache(t.Context(), refs, 1))
	expect(NoWait, t, open(t, objects, dir, 1<<30), refs[19], blobs[19])
}

// indexCounter counts the reads of an index, which follow every blob that fails its hash.
type indexCounter struct {
	objstore.Store
	reads atomic.Int64
}

func (c *indexCounter) Get(ctx context.Context, key string, r objstore.Range) ([]byte, objstore.Info, error) {
	if r.Offset < 0 {
		c.reads.Add(1)
	}
	return c.Store.Get(ctx, key, r)
}

func TestStreamsNeverSeeAReusedBuffer(t *testing.T) {
	t.Parallel()
	objects := &indexCounter{Store: testenv.Dir(t).Open(t)}
	refs := writeChunks(t, objects, 1, 2*targetSize)
	p := open(t, objects, "", 0)
	var readers sync.WaitGroup
	for reader := range 4 {
		readers.Go(func() {
			buf := make([]byte, streamBlob)
			for i, ref := range refs {
				if i%32 == reader {
					p.blocks.forget(layout{pack: ref.Pack}, 0, 1)
					p.Stream(refs, false)
				}
				if err := p.Read(t.Context(), ref, buf); err != nil {
					t.Error(err)
				}
			}
		})
	}
	if readers.Wait(); objects.reads.Load() > 0 {
		t.Errorf("%d blobs had to be read again", objects.reads.Load())
	}
}
