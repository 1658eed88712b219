// Package metrics counts what a process does, and serves the counts to Prometheus.
//
// Recording is a few atomic additions to static variables. No registry is built
// until Handler is called, so a short command does not pay for one. No label
// takes its value from a user or a guest.
package metrics

import (
	"sync"
	"sync/atomic"
	"time"
)

// A StoreOperation is a kind of request to the store.
type StoreOperation int

// The store's operations.
const (
	Get StoreOperation = iota
	Put
	List
	Delete
)

// A StoreOutcome is how a request to the store ended.
type StoreOutcome int

// Only Failed is a fault. The others are normal results.
const (
	OK StoreOutcome = iota
	NotFound
	Conflict
	Cancelled
	Failed
)

var (
	storeOperations = [...]string{Get: "get", Put: "put", List: "list", Delete: "delete"}
	storeOutcomes   = [...]string{OK: "ok", NotFound: "not_found", Conflict: "conflict", Cancelled: "cancelled", Failed: "error"}

	storeRequests [len(storeOperations)]struct {
		outcomes [len(storeOutcomes)]atomic.Int64
		bytes    atomic.Int64
		took     histogram
	}
)

func (op StoreOperation) String() string { return storeOperations[op] }

func (o StoreOutcome) String() string { return storeOutcomes[o] }

// StoreRequest records one attempt at a request, and the size of the object
// data that it sent or received.
func StoreRequest(op StoreOperation, outcome StoreOutcome, bytes int, took time.Duration) {
	r := &storeRequests[op]
	r.outcomes[outcome].Add(1)
	r.bytes.Add(int64(bytes))
	r.took.observe(storeBounds, took)
}

// Cache counts the look-ups in one level of the cache of packs.
type Cache struct{ Hits, Misses atomic.Int64 }

// The two levels of the cache. A miss in memory is looked up on the disk, and a miss there goes to
// the store.
var MemoryCache, DiskCache Cache

var (
	transitionKinds    = [...]string{"start", "pause", "resume", "adopt", "checkpoint", "rollback", "suspend"}
	transitionOutcomes = [...]string{"ok", "error"}

	transitions [len(transitionKinds)][len(transitionOutcomes)]histogram
)

// Transition records a sandbox's "start", "pause", "resume", "adopt", "checkpoint" or "rollback", or
// as "suspend" the time for which its jobs stood still before they ran on. Any other kind
// is a mistake in the caller, and panics.
func Transition(kind string, took time.Duration, err error) {
	outcome := 0
	if err != nil {
		outcome = 1
	}
	for i, known := range transitionKinds {
		if kind == known {
			transitions[i][outcome].observe(transitionBounds, took)
			return
		}
	}
	panic("metrics: unknown transition " + kind)
}

type workspaceReader func() (uncommittedBytes int64, commitAge time.Duration)

// workspaces is a set of *workspaceReader.
var workspaces sync.Map

// Workspace reports a workspace that is open for writing, until forget is called. Each scrape calls
// read, which must not wait for the store. A scrape in progress may call it once more after forget.
// commitAge is how long the oldest uncommitted change has waited, or zero if there is none.
//
// The number of workspace names is unbounded, so only sums and maximums are served.
func Workspace(read func() (uncommittedBytes int64, commitAge time.Duration)) (forget func()) {
	key := (*workspaceReader)(&read)
	workspaces.Store(key, nil)
	return func() { workspaces.Delete(key) }
}

func readWorkspaces() (open int, uncommitted int64, oldest time.Duration) {
	for key := range workspaces.Range {
		bytes, age := (*key.(*workspaceReader))()
		open, uncommitted, oldest = open+1, uncommitted+bytes, max(oldest, age)
	}
	return open, uncommitted, oldest
}
