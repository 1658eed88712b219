package snapd_test

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"wsfs/client"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

func TestPauseAndStopReportALostWrite(t *testing.T) {
	t.Parallel()
	d := newDaemon(t, testenv.Dir(t))
	data := make([]byte, 1<<20)
	must(rand.NewChaCha8([32]byte{1}).Read(data))
	newShell(t, d.env).run(tarOf(map[string]string{"victim": string(data)}), "wsfs", "hydrate", "work", "-")
	objects := d.env.Open(t)
	for _, info := range must(objects.List(t.Context(), "ns/default/packs/")) {
		pack, _, err := objects.Get(t.Context(), info.Key, objstore.Range{})
		for _, offset := range []int{200 << 10, 600 << 10} {
			if at := bytes.Index(must(pack, err), data[offset:][:32]); at >= 0 {
				pack[at] ^= 1
			}
		}
		must(objects.Put(t.Context(), info.Key, pack, objstore.Condition{}))
	}
	d.create("box", "--workspace", "work")

	d.sh("box", "printf new | dd of=victim bs=1k seek=200 conv=notrunc")
	contains(t, d.fails(1, "pause", "box"), "is paused, but", "a write is lost")
	equal(t, "state", d.state("box"), client.Paused)
	contains(t, d.snapd("status", "box"), "a write is lost")

	contains(t, d.snapd("resume", "box"), "notice: ", "a write is lost") // as after a pause that nobody asked for
	d.sh("box", "printf new | dd of=victim bs=1k seek=600 conv=notrunc")
	contains(t, d.fails(1, "stop", "box"), "is stopped, but", "a write is lost")
	equal(t, "state", d.state("box"), client.Stopped)
}
