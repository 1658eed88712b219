// Package keylock lets callers use something one or a few at a time, in the order in
// which they came.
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

// Queues has a queue for each thing. The zero value is ready.
type Queues struct{ stile Stile }

// Take waits for the turn at a thing, which is named as an error should name it.
func (t *Queues) Take(ctx context.Context, thing string) (done func(), err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, maxWait, errcode.Errorf(errcode.Busy, "%s has been in use for %v; try again later", thing, maxWait))
	defer cancel()
	if done, err = t.stile.enter(ctx, thing, 1, 1+MaxWaiting); errors.Is(err, errCrowded) {
		err = errcode.Errorf(errcode.Limit, "%d calls are waiting for %s; let some finish", MaxWaiting, thing)
	}
	return done, err
}
