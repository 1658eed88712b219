package ports

import (
	"context"
	"sync"
	"time"

	"wsfs/internal/base/throttle"
	"wsfs/sandbox/internal/record"
)

// listInterval spaces the listings of the index, which any unknown ID asks for.
const listInterval = 2 * time.Second

// Index is this daemon's copy of the store's index, which leads from the ID in a host name to a sandbox.
type Index struct {
	ctx      context.Context
	records  *record.Store
	listings *throttle.Throttle

	mu    sync.Mutex
	names map[string]string // by ID
}

func newIndex(ctx context.Context, records *record.Store) *Index {
	return &Index{ctx: ctx, records: records, listings: throttle.New(listInterval)}
}

// Name returns "" if the copy lacks the ID.
func (x *Index) Name(id string) string {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.names[id]
}

// Refresh brings the copy up to date.
func (x *Index) Refresh(ctx context.Context) error {
	return x.listings.Do(ctx, func() error {
		names, err := x.records.Index(x.ctx)
		if err == nil {
			x.mu.Lock()
			defer x.mu.Unlock()
			x.names = names
		}
		return err
	})
}
