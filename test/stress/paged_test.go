package stress

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"

	"wsfs/fs"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
	"wsfs/snapshot"
)

// letters returns bytes that compress, but not to nothing.
func letters(seed uint64, size int) []byte {
	b, random := make([]byte, size), rand.New(rand.NewPCG(seed, 0))
	for i := range b {
		b[i] = 'a' + byte(random.IntN(16))
	}
	return b
}

// pagedFile is "file" in the workspace "w", whose first chunk is paged.
type pagedFile struct {
	*vfs.FS
	real    *testenv.Memory
	store   *fs.Store
	ino     uint64
	content []byte
}

func newPagedFile(t *testing.T) *pagedFile {
	p := &pagedFile{real: testenv.NewMemory(), content: letters(1, largeFile)}
	p.store = (*fs.Store)(process(t, p.real, t.TempDir()))
	fill(t, p.store, "w")
	p.FS, p.ino = openFile(t, (*volume.Store)(p.store))
	p.write(t, 0, p.content)
	if !p.write(t, volume.PageSize, letters(2, volume.PageSize)).Paged {
		t.Fatal("the overwrite was not paged")
	}
	return p
}

// write commits a write, and returns the tree.
func (p *pagedFile) write(t *testing.T, offset int, data []byte) volume.Root {
	copy(p.content[offset:], data)
	_, err := p.Write(deadline(t), p.ino, uint64(offset), data, 0)
	must(t, errors.Join(err, p.Writer().Commit(deadline(t))))
	root, release := p.Writer().Pin()
	release()
	return root
}

func TestOrdinaryWorkStaysInFormat1(t *testing.T) {
	ctx, s := deadline(t), process(t, testenv.NewMemory(), t.TempDir())
	fill(t, (*fs.Store)(s), "w")
	f, ino := openFile(t, s)
	write := func(offset, size int) {
		_, err := f.Write(ctx, ino, uint64(offset), letters(uint64(offset), size), 0)
		must(t, errors.Join(err, f.Writer().Commit(ctx)))
	}
	resize := func(size uint64) {
		_, err := f.SetAttr(ctx, ino, vfs.SetSize, vfs.Inode{Size: size})
		must(t, errors.Join(err, f.Writer().Commit(ctx)))
	}
	write(100, 10) // a small file, in place
	write(300_000, largeFile)
	write(300_000+largeFile, 100) // an append
	resize(3 * largeFile)
	write(2*largeFile, 120_000) // filling a file whose size was set first
	write(2*largeFile+120_000, 5000)
	resize(largeFile + 120_000)
	resize(120_000)
	if h, err := s.ReadHead(ctx, "w"); err != nil || h.Format != volume.FormatVersion {
		t.Errorf("%+v, %v", h, err)
	}
}

func TestComparisonsGoByContentAndNotByHowItIsStored(t *testing.T) {
	p, ctx := newPagedFile(t), deadline(t)
	s := p.Store()
	paged := p.write(t, 0, nil)
	plain := p.write(t, 0, p.content[:volume.ChunkSize])
	p.write(t, 0, []byte("1"))
	one, two := p.write(t, 0, nil), p.write(t, 0, []byte("2"))
	for name, c := range map[string]struct {
		a, b   volume.Root
		differ bool
	}{"paged and plain": {paged, plain, false}, "a base and its pages": {plain, one, true}, "other pages": {one, two, true}} {
		compared := false
		must(t, vfs.Compare(ctx, s, c.a, c.b, func(vfs.Link) error { return nil }, func(d vfs.Delta) error {
			compared = compared || d.Content
			return nil
		}))
		differ, err := vfs.Diff(ctx, s.AtRoot(c.a), s.AtRoot(c.b))
		must(t, err)
		diff, _, err := differ.Next()
		differ.Close()
		a, errA := vfs.At(s, c.a).Fingerprint(ctx, "file")
		b, errB := vfs.At(s, c.b).Fingerprint(ctx, "file")
		must(t, errors.Join(err, errA, errB))
		if diffed := slices.Contains(diff.Fields, "content"); compared != c.differ || diffed != c.differ || (a != b) != c.differ {
			t.Errorf("%s: Compare %v, Diff %v, Fingerprint %v", name, compared, diffed, a != b)
		}
	}
}

func TestPagedChunkSurvivesCopyPersistHydrateAndGC(t *testing.T) {
	p, ctx := newPagedFile(t), deadline(t)
	blobs, err := p.Blobs(ctx, p.ino, vfs.Range{Length: 1})
	if must(t, err); len(blobs) != 2 {
		t.Fatalf("the chunk has the blobs %v", blobs)
	}
	dst, err := p.Create(ctx, vfs.RootIno, "copy", vfs.Inode{Mode: syscall.S_IFREG | 0o644})
	must(t, err)
	_, copyErr := p.CopyRange(ctx, p.ino, 0, dst.Ino, 0, largeFile)
	_, renameErr := p.Rename(ctx, vfs.RootIno, "copy", vfs.RootIno, "file", 0)
	must(t, errors.Join(copyErr, renameErr, p.Close(ctx)))

	var archive bytes.Buffer
	_, err = snapshot.Persist(ctx, p.store, "w", &archive, snapshot.PersistOptions{})
	must(t, err)
	for _, name := range []string{"w", "new"} {
		_, err := snapshot.Hydrate(ctx, p.store, name, bytes.NewReader(archive.Bytes()), snapshot.HydrateOptions{})
		must(t, err)
	}
	f, ino := openFile(t, p.Store())
	if now, err := f.Blobs(ctx, ino, vfs.Range{Length: 1}); err != nil || !slices.Equal(now, blobs) {
		t.Errorf("the chunk was stored again: %v, %v", now, err)
	}
	must(t, f.Close(ctx))
	_, err = snapshot.GC(ctx, p.store, snapshot.GCOptions{})
	must(t, err)
	expectFile(t, p.real, "w", p.content)
	expectFile(t, p.real, "new", p.content)
	fsck(t, p.real)
}

func TestDamageToEitherBlobIsFoundAndRepaired(t *testing.T) {
	for which := range 2 {
		p, ctx := newPagedFile(t), deadline(t)
		blobs, err := p.Blobs(ctx, p.ino, vfs.Range{Length: 1})
		must(t, err)
		p.write(t, largeFile-1, []byte("x")) // moves the tree out of the blobs' packs
		var archive bytes.Buffer
		must(t, p.Close(ctx))
		_, err = snapshot.Persist(ctx, p.store, "w", &archive, snapshot.PersistOptions{})
		must(t, err)
		_, err = p.Store().Packs().Compact(ctx, blobs[which].Pack, func(h pack.Hash) bool { return h != blobs[which].Hash })
		must(t, err)
		result, err := snapshot.Check(ctx, p.store, snapshot.CheckOptions{})
		if must(t, err); len(result.Problems) != 1 || result.Problems[0].Path != "file" {
			t.Fatalf("blob %d: %+v", which, result)
		}
		_, err = snapshot.Hydrate(ctx, p.store, "w", &archive, snapshot.HydrateOptions{})
		must(t, err)
		expectFile(t, p.real, "w", p.content)
	}
}
