// Package throttle spaces out work that strangers can ask for.
package throttle

import (
	"context"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

// burst is how many runs a throttle allows before it spaces them.
const burst = 10

// Throttle bounds one kind of work. Callers share a run rather than fail, so a flood
// delays the others by one interval at most.
type Throttle struct {
	interval time.Duration
	begun    atomic.Int64 // counts the runs

	turn *semaphore.Weighted // held through a run; guards the rest
	full time.Time           // when it could allow a whole burst again
	err  error               // of the last run
}

// New returns a throttle that, after a short burst, allows one run in each interval.
func New(interval time.Duration) *Throttle {
	return &Throttle{interval: interval, turn: semaphore.NewWeighted(1)}
}

// Do returns the error of a run that began after the call did. That may be another caller's run.
func (t *Throttle) Do(ctx context.Context, run func() error) error {
	before := t.begun.Load()
	if err := t.turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer t.turn.Release(1)
	if t.begun.Load() > before {
		return t.err
	}
	if now := time.Now(); t.full.Before(now) {
		t.full = now
	}
	if err := Sleep(ctx, time.Until(t.full)-(burst-1)*t.interval); err != nil {
		return err
	}
	t.full = t.full.Add(t.interval)
	t.begun.Add(1)
	t.err = run()
	return t.err
}

// Sleep waits for d, or until ctx ends.
func Sleep(ctx context.Context, d time.Duration) error {
	if d <= 0 {
		return nil
	}
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
