package pack

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, objects objstore.Store, dir string, budget int64) *Packs {
	p := Open(objects, "packs/", dir, budget)
	t.Cleanup(p.Close)
	return p
}

// write stores blobs of which every other one compresses.
func write(t *testing.T, p *Packs, count, size int) (refs []Ref, blobs [][]byte) {
	var seq uint32
	w := p.NewWriter(t.Context(), func() ID { seq++; return ID{7, seq} }, func() {})
	defer w.Close()
	random := rand.NewChaCha8([32]byte{})
	for i := range count {
		blob := make([]byte, size)
		_, _ = random.Read(blob[:size/(1+i%2*9)])
		ref, err := w.Add(Sum(blob), blob)
		check(t, err)
		refs, blobs = append(refs, ref), append(blobs, blob)
	}
	check(t, w.Flush())
	return refs, blobs
}

func expect(ctx context.Context, t *testing.T, p *Packs, ref Ref, want []byte) {
	t.Helper()
	got := make([]byte, ref.Size)
	if check(t, p.Read(ctx, ref, got)); !bytes.Equal(got, want) {
		t.Fatal("wrong bytes")
	}
}

func TestContextDerivedFromNoWaitDoesNotWait(t *testing.T) {
	objects := objstore.Count(testenv.NewMemory())
	refs, blobs := write(t, open(t, objects, t.TempDir(), 64<<20), 1, 4000)
	reader := open(t, objects, t.TempDir(), 64<<20)
	child, cancel := context.WithCancel(NoWait)
	defer cancel()
	for _, ctx := range []context.Context{child, context.WithoutCancel(child)} {
		if err := reader.Read(ctx, refs[0], blobs[0]); !errors.Is(err, ErrWouldWait) {
			t.Errorf("a cold read under %v: %v", ctx, err)
		}
	}
	if gets := objects.Stats().Gets; gets != 0 {
		t.Errorf("%d requests went to the store", gets)
	}
}

func TestCachedBlobsAreReadWithoutTheStore(t *testing.T) {
	for _, compacted := range []bool{false, true} {
		objects := objstore.Count(testenv.NewMemory())
		writer := open(t, objects, t.TempDir(), 0)
		refs, blobs := write(t, writer, 200, 100_000)
		if compacted {
			dead := map[Hash]bool{refs[0].Hash: true, refs[2].Hash: true}
			_, err := writer.Compact(t.Context(), refs[0].Pack, func(h Hash) bool { return !dead[h] })
			check(t, err)
		}
		refs, blobs = refs[3:], blobs[3:]
		reader, before := open(t, objects, t.TempDir(), 64<<20), objects.Stats()
		check(t, reader.Cache(t.Context(), append(refs, Ref{}), 2))
		if gets := objects.Stats().Sub(before).Gets; !compacted && gets != 2 {
			t.Errorf("%d requests for two packs", gets)
		}
		before = objects.Stats()
		check(t, reader.Cache(t.Context(), refs, 2))
		for i, ref := range refs {
			at := reader.locate(ref)
			if reader.blocks.memory.Remove(block{at.layout, at.offset / blockSize}); objects.Stats() != before {
				t.Fatalf("compacted %v: the store was asked again", compacted)
			}
			expect(NoWait, t, reader, ref, blobs[i])
		}
	}
}

func TestCacheReportsAFailedRequest(t *testing.T) {
	objects := testenv.WithHooks(testenv.NewMemory())
	refs, _ := write(t, open(t, objects, t.TempDir(), 0), 4, 1000)
	objects.Before(func(context.Context, testenv.Call) error { return objstore.ErrUnreachable })
	reader := open(t, objects, t.TempDir(), 64<<20)
	if err := reader.Cache(t.Context(), refs, 0); !errors.Is(err, objstore.ErrUnreachable) {
		t.Fatal(err)
	}
	objects.Before(nil)
	check(t, reader.Cache(t.Context(), refs, 1))
}

func TestManySmallBlobsCostFewRequests(t *testing.T) {
	objects := objstore.Count(testenv.NewMemory())
	writer := open(t, objects, t.TempDir(), 64<<20)
	refs, blobs := write(t, writer, 1000, 4000)
	if refs[0].Codec != Plain || refs[1].Codec != Zstd {
		t.Errorf("codecs %d and %d", refs[0].Codec, refs[1].Codec)
	}
	reader := open(t, objects, t.TempDir(), 64<<20)
	if err := reader.Read(NoWait, refs[0], blobs[0]); !errors.Is(err, ErrWouldWait) {
		t.Fatalf("a cold read without waiting: %v", err)
	}
	for i, ref := range refs {
		expect(NoWait, t, writer, ref, blobs[i])
		expect(t.Context(), t, reader, ref, blobs[i])
	}
	if stats := objects.Stats(); stats.Puts != 1 || stats.Gets > 5 {
		t.Errorf("%+v", stats)
	}
}

func TestSendClosesOnlyALargePack(t *testing.T) {
	objects := objstore.Count(testenv.NewMemory())
	var seq uint32
	w := open(t, objects, "", 0).NewWriter(t.Context(), func() ID { seq++; return ID{7, seq} }, func() {})
	defer w.Close()
	random := rand.NewChaCha8([32]byte{})
	blobs := map[Ref][]byte{}
	for _, step := range []struct{ size, pack int }{{4000, 1}, {MaxBlob, 1}, {4000, 2}, {4000, 2}} {
		blob := make([]byte, step.size)
		_, _ = random.Read(blob)
		ref, err := w.Add(Sum(blob), blob)
		if check(t, err); int(ref.Pack.Seq) != step.pack {
			t.Fatalf("blob %d is in pack %d, want %d", len(blobs), ref.Pack.Seq, step.pack)
		}
		blobs[ref] = blob
		w.Send()
	}
	if check(t, w.Flush()); objects.Stats().Puts != 2 {
		t.Errorf("%+v", objects.Stats())
	}
	reader := open(t, objects, "", 0)
	for ref, blob := range blobs {
		expect(t.Context(), t, reader, ref, blob)
	}
}

func TestCacheStaysWithinItsBudget(t *testing.T) {
	const budget = 5 << 20
	dir := t.TempDir()
	p := open(t, testenv.NewMemory(), dir, budget)
	refs, blobs := write(t, p, 300, 128<<10)
	for i, ref := range refs {
		expect(t.Context(), t, p, ref, blobs[i])
	}
	p.Close()
	entries, err := os.ReadDir(dir)
	check(t, err)
	var total int64
	for _, e := range entries {
		info, err := e.Info()
		check(t, err)
		total += info.Size()
	}
	if total > budget || total < budget/2 {
		t.Errorf("the cache holds %d bytes", total)
	}
}

func TestReadersFollowACompaction(t *testing.T) {
	objects := objstore.Count(testenv.NewMemory())
	refs, blobs := write(t, open(t, objects, "", 0), 100, 50_000)
	halfWarm := open(t, objects, t.TempDir(), 64<<20)
	expect(t.Context(), t, halfWarm, refs[0], blobs[0])
	for _, every := range []int{3, 6} {
		keep := map[Hash]bool{}
		for i := 0; i < len(refs); i += every {
			keep[refs[i].Hash] = true
		}
		freed, err := halfWarm.Compact(t.Context(), refs[0].Pack, func(h Hash) bool { return keep[h] })
		if check(t, err); freed <= 0 {
			t.Fatalf("freed %d", freed)
		}
		before := objects.Stats()
		for _, p := range []*Packs{halfWarm, open(t, objects, t.TempDir(), 64<<20)} {
			for i := 0; i < len(refs); i += every {
				expect(t.Context(), t, p, refs[i], blobs[i])
			}
		}
		if gets := objects.Stats().Sub(before).Gets; gets > 16 {
			t.Errorf("%d requests after a compaction", gets)
		}
	}
	if err := open(t, objects, "", 0).Read(t.Context(), refs[1], blobs[1]); !errors.Is(err, ErrDamaged) {
		t.Errorf("a dropped blob: %v", err)
	}
}

func TestDamageIsNeverReturnedOrSpread(t *testing.T) {
	objects := testenv.NewMemory()
	p := open(t, objects, "", 0)
	refs, blobs := write(t, p, 4, 1000)
	key := p.key(refs[0].Pack)
	data, _, err := objects.Get(t.Context(), key, objstore.Range{})
	check(t, err)
	data[refs[0].Offset+20]++
	data[refs[1].Offset+20]++
	_, err = objects.Put(t.Context(), key, data, objstore.Condition{})
	check(t, err)
	for _, ref := range refs[:2] {
		if err := p.Read(t.Context(), ref, make([]byte, ref.Size)); !errors.Is(err, ErrDamaged) {
			t.Errorf("codec %d: %v", ref.Codec, err)
		}
	}
	expect(t.Context(), t, p, refs[2], blobs[2])
	if index, err := p.Verify(t.Context(), refs[0].Pack); err != nil || len(index.Blobs) != 2 {
		t.Errorf("Verify: %v, %v", index, err)
	}
	if _, err := p.Compact(t.Context(), refs[0].Pack, func(Hash) bool { return true }); !errors.Is(err, ErrDamaged) {
		t.Errorf("Compact: %v", err)
	}
}

func TestNewerPackIsRefused(t *testing.T) {
	data := appendIndex(nil, nil)
	data[8]++
	if _, err := parseIndex(ID{}, data, objstore.Info{Size: int64(len(data))}); err == nil || !strings.Contains(err.Error(), "upgrade") {
		t.Fatal(err)
	}
}

func FuzzIndex(f *testing.F) {
	f.Add(appendIndex([]byte("blob"), []Ref{{Stored: 4, Size: 4, Hash: Sum([]byte("blob"))}}))
	f.Fuzz(func(t *testing.T, data []byte) {
		index, err := parseIndex(ID{}, data, objstore.Info{Size: int64(len(data))})
		if err != nil {
			return
		}
		for _, ref := range index.Blobs {
			plain := make([]byte, ref.Size)
			if decode(ref, data[ref.Offset:][:ref.Stored], plain) == nil && Sum(plain) != ref.Hash {
				t.Fatal("wrong bytes were accepted")
			}
		}
	})
}

func FuzzRef(f *testing.F) {
	f.Add(Ref{Pack: ID{1, 2}, Offset: 3, Stored: 4, Size: 5, Codec: Zstd}.Encode())
	f.Add(ID{1, 2}.String())
	f.Fuzz(func(t *testing.T, text string) {
		if ref, err := DecodeRef(text); err == nil && ref.Encode() != text {
			t.Fatal("a Ref does not encode as it was")
		}
		if id, ok := ParseID(text); ok && id.String() != text {
			t.Fatal("an ID does not print as it was")
		}
	})
}
