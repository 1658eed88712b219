package metrics

import (
	"sync"

	"github.com/prometheus/client_golang/prometheus"
)

// A Series is a metric whose value another package keeps.
type Series struct {
	// Name follows Prometheus's conventions: snapd_..., base units, and _total
	// at the end of a counter's.
	Name, Help string
	// Labels tell the series of one Name apart. Their values come from a fixed set.
	Labels map[string]string
	// Counter says that the value never decreases.
	Counter bool
	// Read is called at each scrape, and must not wait for the store.
	Read func() float64
}

// added is a set of *Series.
var added sync.Map

// Add serves a series until forget is called. Series of one Name must agree in
// Help and Counter, and differ in Labels.
func Add(s Series) (forget func()) {
	added.Store(&s, nil)
	return func() { added.Delete(&s) }
}

// collector turns this package's variables into metrics. Every series exists from the start, so
// that a rate includes its first event.
type collector struct{}

// Describe sends nothing, because the added series change.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (collector) Collect(out chan<- prometheus.Metric) {
	describe := func(name, help string, labels ...string) *prometheus.Desc {
		return prometheus.NewDesc(name, help, labels, nil)
	}
	counter := func(desc *prometheus.Desc, n int64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(n), labels...)
	}
	gauge := func(name, help string, value float64) {
		out <- prometheus.MustNewConstMetric(describe(name, help), prometheus.GaugeValue, value)
	}

	requests := describe("wsfs_store_requests_total", "Requests to the store, each retry separately.", "operation", "outcome")
	bytes := describe("wsfs_store_bytes_total", "Object data received by get and sent by put.", "operation")
	took := describe("wsfs_store_request_duration_seconds", "Time that a request to the store took.", "operation")
	for op, name := range storeOperations {
		r := &storeRequests[op]
		for i, outcome := range storeOutcomes {
			counter(requests, r.outcomes[i].Load(), name, outcome)
		}
		if op := StoreOperation(op); op == Get || op == Put {
			counter(bytes, r.bytes.Load(), name)
		}
		out <- r.took.metric(took, storeBounds, name)
	}

	hits := describe("wsfs_cache_hits_total", "Reads of a pack's block that this level of the cache answered.", "cache")
	misses := describe("wsfs_cache_misses_total", "Reads of a pack's block that this level of the cache passed on.", "cache")
	for name, cache := range map[string]*Cache{"memory": &MemoryCache, "disk": &DiskCache} {
		counter(hits, cache.Hits.Load(), name)
		counter(misses, cache.Misses.Load(), name)
	}

	open, uncommitted, oldest := readWorkspaces()
	gauge("wsfs_open_workspaces", "Workspaces that are open for writing.", float64(open))
	gauge("wsfs_uncommitted_bytes", "Changes to all open workspaces that the store does not have yet.", float64(uncommitted))
	gauge("wsfs_commit_age_seconds", "How long the oldest uncommitted change of any open workspace has waited; 0 if there is none.", oldest.Seconds())

	took = describe("wsfs_fuse_request_duration_seconds", "Time from the arrival of a FUSE request to its reply.", "operation")
	for opcode, name := range fuseOperations {
		if name != "" {
			out <- fuseRequests[opcode].metric(took, fuseBounds, name)
		}
	}

	took = describe("snapd_transition_duration_seconds",
		"Time to start, pause, resume, adopt, checkpoint or roll back a sandbox, and as suspend the time that its jobs stand still for a checkpoint or fork.",
		"transition", "outcome")
	for i, kind := range transitionKinds {
		for j, outcome := range transitionOutcomes {
			out <- transitions[i][j].metric(took, transitionBounds, kind, outcome)
		}
	}

	runs := describe("wsfs_gc_runs_total", "Automatic collections of garbage that this process has run.", "outcome")
	counter(runs, collections.ok.Load(), "ok")
	counter(runs, collections.failed.Load(), "error")
	counter(describe("wsfs_gc_freed_bytes_total", "Space in the store that they have freed."), collections.freed.Load())

	for key := range added.Range {
		s, kind := key.(*Series), prometheus.GaugeValue
		if s.Counter {
			kind = prometheus.CounterValue
		}
		desc := prometheus.NewDesc(s.Name, s.Help, nil, s.Labels)
		metric, err := prometheus.NewConstMetric(desc, kind, s.Read())
		if err != nil {
			metric = prometheus.NewInvalidMetric(desc, err)
		}
		out <- metric
	}
}
