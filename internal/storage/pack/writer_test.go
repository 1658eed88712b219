package pack

import (
	"testing"
	"time"
)

func TestOnlyALongStreamToAFastStoreIsLeftOutOfTheCache(t *testing.T) {
	for name, c := range map[string]struct {
		caching Caching
		sent    int64
		took    time.Duration
		cached  bool
	}{
		"short":              {CacheUnlessFast, 32 << 20, 0, true},
		"long and slow":      {CacheUnlessFast, 1 << 30, time.Minute, true},
		"long and fast":      {CacheUnlessFast, 1 << 30, 0, false},
		"all is to be kept":  {CacheAll, 1 << 30, 0, true},
		"none is to be kept": {CacheNothing, 1, time.Minute, false},
	} {
		if w := (&Writer{Caching: c.caching, sent: c.sent, began: time.Now().Add(-c.took)}); w.shouldCache() != c.cached {
			t.Errorf("%s: cached is not %v", name, c.cached)
		}
	}
}

func FuzzDecompress(f *testing.F) {
	f.Add(Compress(make([]byte, 1000)))
	f.Fuzz(func(t *testing.T, frame []byte) {
		if plain, _ := Decompress(frame); len(plain) > MaxBlob {
			t.Fatalf("a frame has given %d bytes", len(plain))
		}
	})
}
