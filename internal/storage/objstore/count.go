package objstore

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"wsfs/internal/base/metrics"
)

// Stats counts the requests made of a store, failed ones included.
type Stats struct {
	Gets      int64 `json:"gets"`
	Puts      int64 `json:"puts"`
	Lists     int64 `json:"lists"` // one for each listing, however many pages it has
	Deletes   int64 `json:"deletes"`
	Failures  int64 `json:"failures"`   // errors other than ErrNotFound and ErrConflict
	BytesUp   int64 `json:"bytes_up"`   // given to Put
	BytesDown int64 `json:"bytes_down"` // returned by Get

	// Overdue describes a request that is still waiting and has made no progress
	// for some seconds. Only a Handle sets it.
	Overdue string `json:"overdue,omitempty"`
}

// Requests returns the number of requests of all kinds.
func (s Stats) Requests() int64 { return s.Gets + s.Puts + s.Lists + s.Deletes }

// Sub returns what was counted since earlier.
func (s Stats) Sub(earlier Stats) Stats {
	return Stats{
		Gets:      s.Gets - earlier.Gets,
		Puts:      s.Puts - earlier.Puts,
		Lists:     s.Lists - earlier.Lists,
		Deletes:   s.Deletes - earlier.Deletes,
		Failures:  s.Failures - earlier.Failures,
		BytesUp:   s.BytesUp - earlier.BytesUp,
		BytesDown: s.BytesDown - earlier.BytesDown,
	}
}

// Counter is a Store that counts what passes through it, for its own Stats and
// for the metrics of the process.
type Counter struct {
	next                                           Store
	gets, puts, lists, deletes, failures, up, down atomic.Int64
	lastFailure                                    atomic.Pointer[failure] // the latest that is Transient
}

type failure struct {
	err error
	at  time.Time
}

// Count returns a Counter in front of s.
func Count(s Store) *Counter { return &Counter{next: s} }

// Stats returns the counts so far.
func (c *Counter) Stats() Stats {
	return Stats{
		Gets:      c.gets.Load(),
		Puts:      c.puts.Load(),
		Lists:     c.lists.Load(),
		Deletes:   c.deletes.Load(),
		Failures:  c.failures.Load(),
		BytesUp:   c.up.Load(),
		BytesDown: c.down.Load(),
	}
}

// note counts the end of a request, and logs it for debugging.
func (c *Counter) note(ctx context.Context, op metrics.StoreOperation, key string, began time.Time, bytes int, err error) error {
	outcome := metrics.Failed
	switch {
	case err == nil:
		outcome = metrics.OK
	case errors.Is(err, ErrNotFound):
		outcome = metrics.NotFound
	case errors.Is(err, ErrConflict):
		outcome = metrics.Conflict
	case errors.Is(err, context.Canceled):
		outcome = metrics.Cancelled
		fallthrough
	default:
		c.failures.Add(1)
	}
	if Transient(err) {
		c.lastFailure.Store(&failure{err, time.Now()})
	}
	took := time.Since(began)
	metrics.StoreRequest(op, outcome, bytes, took)
	if log := slog.Default(); log.Enabled(ctx, slog.LevelDebug) {
		log.Debug("store request", "operation", op.String(), "key", key, "outcome", outcome.String(), "bytes", bytes, "seconds", took.Seconds())
	}
	return err
}

func (c *Counter) Get(ctx context.Context, key string, r Range) ([]byte, Info, error) {
	began := time.Now()
	c.gets.Add(1)
	data, info, err := c.next.Get(ctx, key, r)
	c.down.Add(int64(len(data)))
	return data, info, c.note(ctx, metrics.Get, key, began, len(data), err)
}

func (c *Counter) Put(ctx context.Context, key string, data []byte, cond Condition) (string, error) {
	began := time.Now()
	c.puts.Add(1)
	c.up.Add(int64(len(data)))
	etag, err := c.next.Put(ctx, key, data, cond)
	return etag, c.note(ctx, metrics.Put, key, began, len(data), err)
}

func (c *Counter) List(ctx context.Context, prefix string) ([]Info, error) {
	began := time.Now()
	c.lists.Add(1)
	infos, err := c.next.List(ctx, prefix)
	return infos, c.note(ctx, metrics.List, prefix, began, 0, err)
}

func (c *Counter) Delete(ctx context.Context, key string) error {
	began := time.Now()
	c.deletes.Add(1)
	return c.note(ctx, metrics.Delete, key, began, 0, c.next.Delete(ctx, key))
}
