package wire

import (
	"encoding/binary"
	"testing"
)

func FuzzReader(f *testing.F) {
	f.Add(uint64(1<<63), int64(-5), "text", 3)
	f.Fuzz(func(t *testing.T, u uint64, i int64, s string, cut int) {
		data := AppendBytes(binary.AppendVarint(binary.AppendUvarint(nil, u), i), s)
		if r := NewReader(data); r.Uint() != u || r.Int() != i || string(r.Bytes()) != s || r.Err() != nil || r.Len() != 0 {
			t.Fatal("the fields did not come back")
		}
		r := NewReader(string(data[:uint(cut)%uint(len(data))]))
		r.Uint()
		r.Int()
		if r.Bytes() != "" || r.Err() == nil {
			t.Fatal("a cut was not noticed")
		}
	})
}
