package metrics

import "sync/atomic"

var collections struct{ ok, failed, freed atomic.Int64 }

// Collection records an automatic collection of garbage.
func Collection(freedBytes int64, err error) {
	collections.freed.Add(max(freedBytes, 0))
	if err != nil {
		collections.failed.Add(1)
	} else {
		collections.ok.Add(1)
	}
}
