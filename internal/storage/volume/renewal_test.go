package volume

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"wsfs/internal/testenv"
)

// On a slow link, a head that repeated half a megabyte of records would arrive
// after the lease that it renews had ended.
func TestRenewalsStaySmallDuringALargeUpload(t *testing.T) {
	objects := testenv.WithHooks(testenv.NewMemory())
	w := open(t, newHost(t, objects), Options{Lease: time.Hour})
	check(t, write(t.Context(), w, "synced", 100))
	check(t, w.Sync(t.Context()))
	for i := range 8 {
		check(t, write(t.Context(), w, fmt.Sprint(i), ChunkSize))
	}
	uploading, _ := stall(objects, "packs/")
	w.commitNow.send()
	<-uploading

	heads := make(chan []byte, 1)
	objects.After(func(_ context.Context, c testenv.Call) error {
		if c.Op == testenv.OpPut && strings.Contains(c.Key, "heads/") {
			heads <- c.Data
		}
		return c.Err
	})
	check(t, w.publish(new(round)))
	h, err := decodeHead(<-heads)
	check(t, err)
	if h.Applied != 1 || len(h.Log) > 200 {
		t.Errorf("the renewal has %d records in %d bytes, not just the one that was synced", h.Applied, len(h.Log))
	}
}
