package volume

import (
	"bytes"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"

	"wsfs/internal/base/zeros"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/testenv"
)

var allPageable = Options{Pageable: func(*Tx, string) bool { return true }}

func noise(seed byte, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}

// change writes to the key "chunk", commits, and returns its value.
func change(t *testing.T, w *Writer, offset int, data []byte) (v Stored) {
	t.Helper()
	check(t, w.Update(t.Context(), func(tx *Tx) error {
		tx.Attach(data)
		tx.Patch("chunk", offset, len(data))
		return nil
	}))
	check(t, w.Commit(t.Context()))
	return chunkOf(t, w, 0, 1).Stored
}

func chunkOf(t *testing.T, w *Writer, offset, length int) (c Chunk) {
	check(t, w.View(t.Context(), func(tx *Tx) error { c = tx.Chunk("chunk", offset, length); return nil }))
	return c
}

func pagedWriter(t *testing.T, objects objstore.Store) (*Writer, Stored) {
	w := open(t, newHost(t, objects), allPageable)
	change(t, w, 0, noise(0, ChunkSize))
	return w, change(t, w, PageSize, noise(1, PageSize))
}

func formatOf(t *testing.T, s *Store, name string) int {
	h, err := s.ReadHead(t.Context(), name)
	check(t, err)
	return h.Format
}

func TestPagedChunksReadLikeAModel(t *testing.T) {
	w, random := open(t, newHost(t, testenv.NewMemory()), allPageable), rand.New(rand.NewPCG(1, 2))
	model, paged := noise(0, ChunkSize), 0
	change(t, w, 0, model)
	for step := range 300 {
		offset := random.IntN(chunkPages) * PageSize
		data := noise(byte(step), PageSize)
		switch random.IntN(6) {
		case 0:
			clear(data[random.IntN(2)*100:])
		case 1:
			offset = random.IntN(ChunkSize - PageSize)
		case 2:
			offset, data = ChunkSize-3*PageSize, make([]byte, 3*PageSize)
		}
		copy(model[offset:], data)
		v := change(t, w, offset, data)
		if v.Paged() {
			paged++
		}
		if v.Hash() != pack.Sum(zeros.Trim(model)) {
			t.Fatalf("step %d: the hash is not that of the content", step)
		}
		from := random.IntN(ChunkSize)
		for _, r := range [][2]int{{0, ChunkSize}, {offset, len(data)}, {from, 1 + random.IntN(ChunkSize-from)}} {
			got := bytes.Repeat([]byte{0xff}, r[1])
			if check(t, chunkOf(t, w, r[0], r[1]).Read(t.Context(), w.store, got)); !bytes.Equal(got, model[r[0]:][:r[1]]) {
				t.Fatalf("step %d: wrong bytes in %v", step, r)
			}
		}
	}
	if paged < 200 || paged == 300 {
		t.Errorf("%d of 300 values were paged", paged)
	}
}

func TestWhichChangesArePaged(t *testing.T) {
	full, page := noise(0, ChunkSize), noise(1, PageSize)
	for name, c := range map[string]struct {
		base   []byte
		offset int
		data   []byte
		paged  bool
		upload uint32
	}{
		"a page":                  {full, PageSize, page, true, PageSize},
		"bytes across two pages":  {full, PageSize - 2, []byte("abcd"), true, 2 * PageSize},
		"a page among equal ones": {full, 0, slices.Concat(full[:20*PageSize], page), true, PageSize},
		"a page of zeros":         {full, 0, make([]byte, PageSize), true, 0},
		"equal bytes":             {full, 0, full[:PageSize], false, 0},
		"more than half":          {full, 0, noise(1, 17*PageSize), false, ChunkSize},
		"an append":               {full[:100_000], 100_000, []byte("more"), false, 100_004},
		"a base that is tiny":     {bytes.Repeat([]byte("a"), ChunkSize), 0, page, false, ChunkSize},
	} {
		w := open(t, newHost(t, testenv.NewMemory()), allPageable)
		old := change(t, w, 0, c.base)
		v, upload := change(t, w, c.offset, c.data), uint32(0)
		for ref := range v.Blobs {
			if ref != old.base {
				upload += ref.Size
			}
		}
		if format := formatOf(t, w.store, "w"); v.Paged() != c.paged || upload != c.upload || (format == NewestHead) != c.paged {
			t.Errorf("%s: paged %v, %d new bytes, format %d", name, v.Paged(), upload, format)
		}
	}
}

func TestPagesThatStopChangingAreNotRepeatedForEver(t *testing.T) {
	w, v := pagedWriter(t, testenv.NewMemory())
	base := v.base
	if v = change(t, w, PageSize, noise(0, ChunkSize)[PageSize:2*PageSize]); v != (Stored{base: base}) {
		t.Errorf("after a change was undone: %+v", v)
	}
	for i := range byte(40) {
		if v = change(t, w, 0, noise(i+1, 8*PageSize)); v.base != base {
			t.Fatal("the base was replaced, though every page had changed")
		}
	}
	for i := range byte(6) {
		v = change(t, w, 0, noise(i+100, PageSize))
	}
	if v.pageMap != 1 || v.base == base {
		t.Errorf("the chunk still has the pages %b", v.pageMap)
	}
}

func TestWriteOverADamagedBlobOfAPagedChunkIsLost(t *testing.T) {
	for _, which := range []int{0, 1} {
		synctest.Test(t, func(t *testing.T) {
			objects := testenv.NewMemory()
			w, v := pagedWriter(t, objects)
			// A further commit moves the tree out of the chunk's packs.
			check(t, errors.Join(write(t.Context(), w, "other", 10), w.Close(t.Context())))
			check(t, objects.Delete(t.Context(), w.store.Key("packs/"+slices.Collect(v.Blobs)[which].Pack.String())))
			w = open(t, newHost(t, objects), allPageable)
			before := w.base
			change(t, w, 9*PageSize, noise(2, PageSize))
			for _, page := range []int{0, 1, 9} {
				wantLoss(t, "a read", chunkOf(t, w, page*PageSize, 10).Read(t.Context(), w.store, make([]byte, 10)))
			}
			check(t, w.Replace(t.Context(), nil, func(Root) (Root, error) { return before, nil }))
			wantLoss(t, "Sync after a restore of the damage", w.Sync(t.Context()))
			if change(t, w, 0, noise(0, ChunkSize)).Paged() {
				t.Error("a chunk that was written again whole relies on its old base")
			}
			check(t, w.Close(t.Context()))
		})
	}
}

func TestPagesAreNotPutOverABaseThatIsKnownToBeDamaged(t *testing.T) {
	w, v := pagedWriter(t, testenv.NewMemory())
	w.store.NoteDamage(v.base.Pack)
	if change(t, w, 0, noise(2, PageSize)).Paged() {
		t.Error("the cached copy was not used to repair the chunk")
	}
}

func TestWhateverRefersToPagesHasFormat2(t *testing.T) {
	ctx := t.Context()
	w, v := pagedWriter(t, testenv.NewMemory())
	s := w.store
	_, err := w.Snapshot(ctx, Snapshot{Name: "s"})
	check(t, errors.Join(err, s.Fork(ctx, Spec{"w", "s"}, "fork")))
	r, err := s.Read(ctx, Spec{Workspace: "fork"})
	check(t, err)
	defer r.Close()
	pins, err := s.Pins(ctx)
	if check(t, err); len(pins) != 1 || pins[0].Format != NewestHead {
		t.Errorf("pins: %+v", pins)
	}
	for name, refer := range map[string]func(*Writer) error{
		"log": func(w *Writer) error {
			return w.Update(ctx, func(tx *Tx) error { tx.PutChunk("chunk", v); return nil })
		},
		"snapshot": func(w *Writer) error { return w.KeepTree(ctx, Snapshot{Name: "s", Root: r.base}) },
		"tree": func(w *Writer) error {
			return w.Replace(ctx, nil, func(Root) (Root, error) { return r.base, nil })
		},
	} {
		w, err := s.Open(ctx, name, Options{Create: true})
		check(t, err)
		t.Cleanup(w.Abandon)
		check(t, errors.Join(refer(w), w.Sync(ctx)))
	}
	for _, name := range []string{"w", "fork", "log", "snapshot", "tree"} {
		if format := formatOf(t, s, name); format != NewestHead {
			t.Errorf("%s has format %d", name, format)
		}
	}

	id := w.Status().ID
	check(t, w.Delete(ctx))
	if h, err := s.ReadHead(ctx, "w"); err != nil || h.Format != FormatVersion || h.ID == id {
		t.Errorf("the tombstone: %+v, %v", h, err)
	}
}

func TestPlainRootIsStoredAsInFormat1(t *testing.T) {
	if text, _ := json.Marshal(Root{}); string(text) != `{"ref":"","bytes":0,"inodes":0}` {
		t.Error(string(text))
	}
}

func FuzzStored(f *testing.F) {
	ref := pack.Ref{Stored: 5, Size: PageSize}
	f.Add(ref.Encode())
	f.Add(Stored{base: ref, pageMap: 1 << 31, size: ChunkSize, hash: pack.Hash{1}}.encode())
	f.Add(Stored{base: ref, pageMap: 5, pages: ref, resent: 3, size: 9000, hash: pack.Hash{1}}.encode())
	f.Fuzz(func(t *testing.T, value string) {
		v, err := DecodeStored(value)
		if err != nil {
			return
		}
		if v.encode() != value || v.length() > ChunkSize || v.pages.Size > ChunkSize || v.IsZero() != (v == Stored{}) {
			t.Fatalf("%+v was accepted", v)
		}
	})
}
