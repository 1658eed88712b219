package volume

import (
	"bytes"
	"errors"
	"testing"

	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/wire"
)

func TestHeadsThatCannotBeUnderstoodAreRefused(t *testing.T) {
	for name, change := range map[string]func(*Head){
		"format":     func(h *Head) { h.Format = NewestHead + 1 },
		"feature":    func(h *Head) { h.Requires = []string{"encryption"} },
		"hash":       func(h *Head) { h.Hash = "sha256" },
		"chunk size": func(h *Head) { h.ChunkSize *= 2 },
	} {
		h := (&Head{}).successor(Live)
		change(h)
		data, _ := h.encode()
		if _, err := decodeHead(data); !errors.Is(err, ErrVersion) {
			t.Errorf("%s: %v", name, err)
		}
	}
	if _, err := decodeHead([]byte(`{"format":3,"root":["another shape"]}`)); !errors.Is(err, ErrVersion) {
		t.Error(err)
	}
}

func TestAnyFlippedBitInAHeadIsNoticed(t *testing.T) {
	h := (&Head{}).successor(Live)
	h.Log = []byte("log\nbytes")
	data, _ := h.encode()
	if got, err := decodeHead(data); err != nil || !bytes.Equal(got.Log, h.Log) || got.ID != h.ID {
		t.Fatalf("%+v, %v", got, err)
	}
	for i := range data {
		data[i] ^= 1
		if _, err := decodeHead(data); !errors.Is(err, pack.ErrDamaged) {
			t.Fatalf("byte %d: %v", i, err)
		}
		data[i] ^= 1
	}
}

func FuzzHead(f *testing.F) {
	data, _ := (&Head{}).successor(Live).encode()
	f.Add(data)
	f.Add([]byte(`{"format":1,"kind":"user","root":{"ref":""}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		if h, err := decodeHead(data); err == nil && h.Format > NewestHead {
			t.Fatal("another version was accepted")
		}
		if s, err := DecodeSnapshot("s", string(data)); err == nil && s.Format != FormatVersion {
			t.Fatal("another version was accepted")
		}
	})
}

func FuzzLog(f *testing.F) {
	tx := &Tx{}
	tx.Put("a", "1")
	tx.Delete("b")
	tx.Patch("c", 5, 3)
	tx.Zero("c", 6, 10)
	f.Add(wire.AppendBytes(nil, append(appendRecordHeader(nil, 3, Usage{1, 2, 0}, tx.ops), "xyz"...)))
	f.Fuzz(func(t *testing.T, log []byte) {
		l, err := layerOfLog(log, Usage{}, 0)
		if err != nil {
			return
		}
		for _, c := range l.cells.Values() {
			if err := (Chunk{end: ChunkSize, patches: c.patches}).Read(t.Context(), nil, make([]byte, ChunkSize)); err != nil {
				t.Fatalf("an accepted patch cannot be read: %v", err)
			}
		}
	})
}

func FuzzSpec(f *testing.F) {
	f.Add("work@snap")
	f.Add("../x")
	f.Fuzz(func(t *testing.T, text string) {
		if spec, err := ParseSpec(text); err == nil && (spec.String() != text || IsInternal(text) || bytes.ContainsAny([]byte(text), "/\x00\n,")) {
			t.Fatalf("%q was accepted", text)
		}
	})
}
