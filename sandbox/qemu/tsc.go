package qemu

import (
	"sync"
	"time"
)

// tscKHz measures the rate of the host's time stamp counter, which an emulated guest reads as its
// own. The rate in /proc/cpuinfo is the core's clock, which varies with load.
//
// After a resume on another host, an emulated guest's clock runs at the ratio of the two hosts'
// counters.
var tscKHz = sync.OnceValue(func() int64 {
	t0, c0 := sampleTSC()
	time.Sleep(50 * time.Millisecond)
	t1, c1 := sampleTSC()
	return int64(float64(c1-c0) / t1.Sub(t0).Seconds() / 1000)
})

// sampleTSC reads the clock and the counter together, and keeps the fastest of several attempts.
func sampleTSC() (at time.Time, count uint64) {
	best := time.Duration(-1)
	for range 32 {
		before := time.Now()
		c := readTSC()
		if took := time.Since(before); best < 0 || took < best {
			best, at, count = took, before, c
		}
	}
	return at, count
}
