package keylock

import (
	"context"
	"errors"
	"time"

	"wsfs/internal/base/errcode"
)

const (
	// MaxWaiting is how many may wait for one thing.
	MaxWaiting = 32

	maxWait = 20 * time.Minute
)

// Queues is Locks for users' calls: the number of those who wait, and their time, are
// bounded. The zero value is ready.
type Queues struct{ locks Locks }

// Take waits for the lock of a thing, which is named as an error should name it.
func (q *Queues) Take(ctx context.Context, thing string) (done func(), err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, maxWait, errcode.Errorf(errcode.Busy, "%s has been in use for %v; try again later", thing, maxWait))
	defer cancel()
	if done, err = q.locks.lock(ctx, thing, 1+MaxWaiting); errors.Is(err, errQueueFull) {
		err = errcode.Errorf(errcode.Limit, "%d calls are waiting for %s; let some finish", MaxWaiting, thing)
	}
	return done, err
}
