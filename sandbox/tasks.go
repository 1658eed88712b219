package sandbox

import (
	"context"
	"errors"
	"sync"
	"time"

	"wsfs/internal/base/errcode"
)

// tasks owns a Manager's goroutines. A shutdown has two steps: first no new work begins,
// and only if it runs out of time is the work under way cancelled.
type tasks struct {
	// untilStop ends when the daemon begins to stop.
	untilStop context.Context
	beginStop context.CancelFunc

	// ctx ends when the shutdown is over, or has run out of time.
	ctx    context.Context
	cancel context.CancelCauseFunc

	beginning sync.Mutex // held to end untilStop, and by Manager.Go to add to periodic

	periodic sync.WaitGroup // Close waits for these before it pauses the VMs
	others   sync.WaitGroup // and for these afterwards
}

func newTasks() *tasks {
	t := &tasks{}
	t.ctx, t.cancel = context.WithCancelCause(context.Background())
	untilStop, stop := context.WithCancelCause(t.ctx)
	t.untilStop, t.beginStop = untilStop, func() {
		t.beginning.Lock()
		defer t.beginning.Unlock()
		stop(errShutdown)
	}
	return t
}

// blameShutdown names the shutdown in the error of a call that the end of the daemon's context has cut
// short, since the caller has cancelled nothing. Unlike errShutdown, it may come after an effect.
func blameShutdown(daemon context.Context, err error) error {
	if daemon.Err() == nil || !errors.Is(err, context.Canceled) || errcode.Has(err) {
		return err
	}
	return errcode.Errorf(errcode.Unavailable, "%s: %w", errShutdown.Error(), err)
}

// Go runs a task that outlasts its caller. Its context ends when the daemon begins to stop, and Close
// waits for it. Go reports false, and runs nothing, if that has begun.
func (m *Manager) Go(task func(context.Context)) bool {
	t := m.tasks
	t.beginning.Lock()
	defer t.beginning.Unlock()
	if t.untilStop.Err() != nil {
		return false
	}
	t.periodic.Go(func() { task(t.untilStop) })
	return true
}

// every runs a task at an interval, unless that is zero, until the daemon begins to stop.
func (t *tasks) every(interval time.Duration, task func(context.Context)) {
	if interval <= 0 {
		return
	}
	t.periodic.Go(func() {
		for ticks := time.Tick(interval); ; {
			select {
			case <-t.untilStop.Done():
				return
			case <-ticks:
				task(t.untilStop)
			}
		}
	})
}

// sleep waits for d, and reports false if the daemon begins to stop first.
func (t *tasks) sleep(d time.Duration) bool {
	select {
	case <-t.untilStop.Done():
		return false
	case <-time.After(d):
		return true
	}
}
