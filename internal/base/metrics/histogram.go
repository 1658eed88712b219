package metrics

import (
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// bounds are the upper limits of a histogram's buckets, in rising order.
type bounds [12]time.Duration

const us, ms, sec = time.Microsecond, time.Millisecond, time.Second

var (
	fuseBounds       = &bounds{10 * us, 25 * us, 100 * us, 250 * us, ms, 2500 * us, 10 * ms, 25 * ms, 100 * ms, 250 * ms, sec, 10 * sec}
	storeBounds      = &bounds{ms, 2500 * us, 5 * ms, 10 * ms, 25 * ms, 50 * ms, 100 * ms, 250 * ms, 500 * ms, sec, 5 * sec, 30 * sec}
	transitionBounds = &bounds{50 * ms, 100 * ms, 250 * ms, 500 * ms, sec, 2500 * ms, 5 * sec, 10 * sec, 30 * sec, 60 * sec, 120 * sec, 300 * sec}
)

// histogram counts durations. Unlike the Prometheus client's histogram, its zero value is ready to
// use, and recording costs two atomic additions.
type histogram struct {
	counts [len(bounds{}) + 1]atomic.Uint64
	sum    atomic.Uint64 // nanoseconds
}

func (h *histogram) observe(limits *bounds, took time.Duration) {
	i := 0
	for i < len(limits) && took > limits[i] {
		i++
	}
	h.counts[i].Add(1)
	h.sum.Add(uint64(max(took, 0)))
}

func (h *histogram) metric(desc *prometheus.Desc, limits *bounds, labels ...string) prometheus.Metric {
	buckets := make(map[float64]uint64, len(limits))
	var count uint64
	for i, limit := range limits {
		count += h.counts[i].Load()
		buckets[limit.Seconds()] = count
	}
	count += h.counts[len(limits)].Load()
	return prometheus.MustNewConstHistogram(desc, count, float64(h.sum.Load())/float64(sec), buckets, labels...)
}
