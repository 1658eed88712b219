package objstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"
)

// DefaultRetryFor is how long an operation is retried after its first failure.
const DefaultRetryFor = time.Minute

const (
	firstWait = 20 * time.Millisecond
	maxWait   = 2 * time.Second

	briefRetry = time.Second

	// throttledWait suits R2, which takes one write a second to a key.
	throttledWait = time.Second
)

// Backoff repeats operations that fail with a Transient error.
type Backoff struct {
	// For is the time after the first failure within which attempts may start.
	// Zero means DefaultRetryFor, and a negative value allows one attempt. A
	// transfer on a slow link can outlast it, so the time of the first few long
	// attempts does not count, unless they timed out.
	For time.Duration

	firstContact bool
}

// FirstContact returns b for an endpoint that has never answered. It soon gives
// up on ErrUnreachable, since a wrong address is then likelier than an outage.
func (b Backoff) FirstContact() Backoff {
	b.firstContact = true
	return b
}

// Do calls op until it succeeds, fails for good, or time runs out. If ctx ends
// first, the error matches both ctx.Err() and the last failure.
func (b Backoff) Do(ctx context.Context, op func() error) error {
	err := op()
	start, wait := time.Now(), firstWait
	uncounted, failedTransfers := time.Duration(0), 0
	for attempts := 1; Transient(err); attempts++ {
		limit := cmp.Or(b.For, DefaultRetryFor)
		if b.firstContact && !errors.Is(err, ErrUnavailable) {
			limit = min(limit, briefRetry)
		}
		left := limit + uncounted - time.Since(start)
		if left <= 0 {
			if attempts > 1 {
				return fmt.Errorf("%w (%d attempts in %v)", err, attempts, time.Since(start).Round(100*time.Millisecond))
			}
			break
		}
		last, pause := err, wait/2+rand.N(wait/2)
		if errors.As(err, new(throttledError)) {
			pause = throttledWait + pause/4
		}
		err = sleep(ctx, min(pause, left))
		if err == nil {
			began := time.Now()
			err = op()
			if took := time.Since(began); took > limit/10 && failedTransfers < maxFailedTransfers && !errors.As(err, new(timeoutError)) {
				uncounted += took
				failedTransfers++
			}
		}
		if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
			return fmt.Errorf("%w while retrying: %w", ctx.Err(), last)
		}
		wait = min(2*wait, maxWait)
	}
	return err
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Retry returns a Store that repeats the operations of s as b says. A
// conditional Put whose reply was lost may come back as ErrConflict.
func Retry(s Store, b Backoff) Store { return &retrier{s, b} }

type retrier struct {
	next    Store
	backoff Backoff
}

func (r *retrier) Get(ctx context.Context, key string, rng Range) (data []byte, info Info, err error) {
	err = r.backoff.Do(ctx, func() (err error) {
		data, info, err = r.next.Get(ctx, key, rng)
		return err
	})
	return data, info, err
}

func (r *retrier) Put(ctx context.Context, key string, data []byte, c Condition) (etag string, err error) {
	err = r.backoff.Do(ctx, func() (err error) {
		etag, err = r.next.Put(ctx, key, data, c)
		return err
	})
	return etag, err
}

func (r *retrier) List(ctx context.Context, prefix string) (infos []Info, err error) {
	err = r.backoff.Do(ctx, func() (err error) {
		infos, err = r.next.List(ctx, prefix)
		return err
	})
	return infos, err
}

func (r *retrier) Delete(ctx context.Context, key string) error {
	return r.backoff.Do(ctx, func() error { return r.next.Delete(ctx, key) })
}
