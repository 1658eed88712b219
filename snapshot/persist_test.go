package snapshot_test

import (
	"bytes"
	"fmt"
	"testing"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/snapshot"
	"wsfs/tarutil"
)

func TestPersistKeepsFilesApartThatSpanBatches(t *testing.T) {
	text := func(name string, lines int) string {
		var b bytes.Buffer
		for i := range lines {
			fmt.Fprintln(&b, name, i)
		}
		return b.String()
	}
	want := map[string]string{"a": text("a", 300_000), "c": text("c", 10), "d": text("d", 200_000)}
	s := newHost(t, testenv.Dir(t))
	hydrateMembers(t, s, "ws", false, archives.File("a", want["a"]), archives.File(`b\left out`, text("b", 300_000)),
		archives.File("c", want["c"]), archives.File("d", want["d"]), archives.HardLink("e", "d"))
	archive := archiveOf(t, s, "ws", snapshot.PersistOptions{WriteOptions: tarutil.WriteOptions{Portable: true}})
	result, err := snapshot.Hydrate(t.Context(), s, "copy", bytes.NewReader(archive), snapshot.HydrateOptions{})
	if noError(t, err); result.Files+result.HardLinks != 4 {
		t.Errorf("the archive has %+v", result.Summary)
	}
	for name, content := range want {
		var got bytes.Buffer
		if noError(t, snapshot.ReadFile(t.Context(), s, "copy", name, &got)); got.String() != content {
			t.Errorf("%s has wrong bytes", name)
		}
	}
}
