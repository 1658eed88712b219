package snapd_test

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"testing"

	"wsfs/internal/testenv"
)

// packSizes returns the size of each pack in the store.
func (d *daemon) packSizes() map[string]int64 {
	sizes := map[string]int64{}
	for _, info := range must(d.env.Open(d.t).List(d.t.Context(), "ns/default/packs/")) {
		sizes[info.Key] = info.Size
	}
	return sizes
}

// pauseAndResume returns how many bytes the pause has stored.
func (d *daemon) pauseAndResume(sandbox string) (stored int64) {
	before := d.packSizes()
	d.snapd("pause", sandbox)
	for key, size := range d.packSizes() {
		stored += size - before[key]
	}
	d.snapd("resume", sandbox)
	return stored
}

func TestAPauseLeavesOutFreeMemoryAndCachedFiles(t *testing.T) {
	t.Parallel()
	d := newDaemon(t, testenv.Dir(t))
	large := make([]byte, 48<<20)
	must(rand.NewChaCha8([32]byte{}).Read(large))
	d.run(tarOf(map[string]string{"large": string(large), "guestcheck": guestcheck(t)}), "snapd", "hydrate", "--workspace", "work", "-")
	d.create("box", "--workspace", "work")

	// The guest caches the large file, and frees a copy of a third of it. It keeps 1 MiB, in pages
	// that lie between freed ones. And it runs a program from the workspace.
	d.detach("box", "exec ./guestcheck mmap-hold mapped text")
	d.sh("box", `cat large > /dev/null; cd /dev/shm; head -c 16777216 /workspace/large > freed
		dd if=freed bs=4096 count=256 2> /dev/null | tee kept between > /dev/null; rm freed between
		until [ -e /tmp/holding-mapped ]; do sleep 0.1; done`)
	mappedKiB := func() int {
		return decode[int](d.sh("box", `awk '/^RssFile/ { print $2 }' /proc/$(pidof guestcheck)/status`))
	}
	before := mappedKiB()

	if stored := d.pauseAndResume("box"); stored > 20<<20 {
		t.Errorf("the pause has stored %.1f MiB", float64(stored)/(1<<20))
	}
	if after := mappedKiB(); after < before {
		t.Errorf("the program had %d KiB of its file, and has %d KiB left", before, after)
	}
	sum := fmt.Sprintf("%x  -\n", sha256.Sum256(large[:1<<20]))
	equal(t, "what was kept, and the file", d.sh("box", "sha256sum < /dev/shm/kept; head -c 1048576 large | sha256sum"), sum+sum)
	equal(t, "the kernel's complaints", d.sh("box", "dmesg | grep -E 'Bad page|BUG:' || true"), "")
}
