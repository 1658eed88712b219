package sandbox

import (
	"slices"
	"strings"
	"testing"

	"wsfs/internal/guest/proto"
)

// FuzzLineWriter checks that it does not matter where a guest splits its lines.
func FuzzLineWriter(f *testing.F) {
	for _, seed := range []string{"1\n23\n", "1\n23", "1\nx\n2\n", "\n", strings.Repeat(" ", proto.MaxEntry) + "1\n"} {
		f.Add(seed, uint8(3))
	}
	f.Fuzz(func(t *testing.T, text string, at uint8) {
		decode := func(pieces ...string) (values []int, ok bool) {
			w := lineWriter[int]{take: func(n int) error {
				values = append(values, n)
				return nil
			}}
			for _, piece := range pieces {
				if _, err := w.Write([]byte(piece)); err != nil || len(w.partial) > proto.MaxEntry {
					return values, false
				}
			}
			return values, w.end() == nil
		}
		cut := min(int(at), len(text))
		want, whole := decode(text)
		got, ok := decode(text[:cut], text[cut:])
		if !slices.Equal(got, want) || ok != whole || ok && len(got) != strings.Count(text, "\n") {
			t.Fatalf("got %v and %t, want %v and %t", got, ok, want, whole)
		}
	})
}
