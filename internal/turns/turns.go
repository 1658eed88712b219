// Package turns lets callers use something one at a time, in the order in which
// they came.
package turns

import (
	"context"
	"fmt"
	"sync"
	"time"

	"wsfs/client"
)

const (
	// MaxWaiting is how many may wait for one thing.
	MaxWaiting = 32

	maxWait = 20 * time.Minute
)

// Queues has a queue for each thing. The zero value is ready.
type Queues struct {
	mu     sync.Mutex
	queues map[string]*queue
}

type queue struct {
	inside  chan struct{}
	callers int // inside or waiting; guarded by Queues.mu
}

// Take waits for the turn at a thing, which is named as an error should name it.
func (t *Queues) Take(ctx context.Context, thing string) (done func(), err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.queues == nil {
		t.queues = map[string]*queue{}
	}
	q := t.queues[thing]
	if q == nil {
		q = &queue{inside: make(chan struct{}, 1)}
		t.queues[thing] = q
	} else if q.callers > MaxWaiting {
		return nil, &client.Error{Code: client.CodeLimit, Message: fmt.Sprintf("%d calls are waiting for %s; let some finish", MaxWaiting, thing)}
	}
	q.callers++
	t.mu.Unlock()
	select {
	case q.inside <- struct{}{}:
	case <-ctx.Done():
		err = context.Cause(ctx)
	case <-time.After(maxWait):
		err = &client.Error{Code: client.CodeBusy, Message: fmt.Sprintf("%s has been in use for %v; try again later", thing, maxWait)}
	}
	t.mu.Lock()
	forget := func() {
		if q.callers--; q.callers == 0 {
			delete(t.queues, thing)
		}
	}
	if err != nil {
		forget()
		return nil, err
	}
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		<-q.inside
		forget()
	}, nil
}
