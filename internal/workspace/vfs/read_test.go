package vfs

import (
	"bytes"
	"testing"
	"testing/synctest"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/testenv"
)

func TestOnePassLeavesAHotFileInMemory(t *testing.T) {
	t.Parallel()
	synctest.Test(t, onePassLeavesAHotFileInMemory) // or else a slow machine outlasts what a stream has fetched
}

func onePassLeavesAHotFileInMemory(t *testing.T) {
	const size, packs = 80 << 20, 10 // more than the memory for data
	objects := objstore.Count(testenv.NewMemory())
	f := openOn(t, objects, 0)
	hot, long := noise(1, 1<<20), noise(2, size)
	editNow(t, f, whole("hot", hot), whole("long", long))
	store := f.Store().Uncached()
	defer store.Close()
	cold, buf := At(store, committed(t, f)), make([]byte, 1<<20)
	hotIno, longIno := must(cold.Resolve(t.Context(), "hot")).Ino, must(cold.Resolve(t.Context(), "long")).Ino
	must(cold.Read(t.Context(), hotIno, 0, buf))

	before := objects.Stats()
	for offset := 0; offset < size; offset += len(buf) {
		if must(cold.Read(t.Context(), longIno, uint64(offset), buf)); !bytes.Equal(buf, long[offset:][:len(buf)]) {
			t.Fatalf("wrong bytes at %d", offset)
		}
	}
	if read := objects.Stats().Sub(before); read.Gets > 5*packs || read.BytesDown > size+size/2 {
		t.Errorf("one pass cost %+v", read)
	}
	if _, err := cold.Read(pack.NoWait, hotIno, 0, buf); err != nil || !bytes.Equal(buf, hot) {
		t.Errorf("the hot file afterwards: %v", err)
	}
}
