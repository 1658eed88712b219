package transfer

import (
	"context"
	"sync"
)

// width is how many objects are worked on at once, and backlog how many steps
// may wait for an earlier one.
const (
	width   = 16
	backlog = 1024
)

// steps runs the work functions of steps in parallel, and then their finish functions one
// at a time, in the order in which the steps were added.
type steps struct {
	ctx   context.Context // ends at the first failure, which is its cause
	fail  context.CancelCauseFunc
	slots chan struct{}
	queue chan *step
}

type step struct {
	worked sync.WaitGroup
	err    error
	finish func() error
}

// runSteps calls plan, which adds steps, and returns once they have all ended. Work that
// succeeds is finished even after a failure elsewhere.
func runSteps(ctx context.Context, width int, plan func(*steps) error) error {
	s := &steps{slots: make(chan struct{}, width), queue: make(chan *step, backlog)}
	s.ctx, s.fail = context.WithCancelCause(ctx)
	defer s.fail(nil)
	go func() {
		defer close(s.queue)
		s.check(plan(s))
	}()
	for next := range s.queue {
		next.worked.Wait()
		if next.err == nil {
			s.check(next.finish())
		}
	}
	return context.Cause(s.ctx)
}

func (s *steps) check(err error) {
	if err != nil {
		s.fail(err)
	}
}

// add starts work, which may be nil, and queues finish for after its success.
func (s *steps) add(work, finish func() error) error {
	next := &step{finish: finish}
	if err := context.Cause(s.ctx); err != nil {
		return err
	} else if work != nil {
		s.slots <- struct{}{}
		next.worked.Go(func() {
			next.err = work()
			s.check(next.err)
			<-s.slots
		})
	}
	s.queue <- next
	return nil
}

// then queues a finish that needs no work and cannot fail.
func (s *steps) then(finish func()) error {
	return s.add(nil, func() error {
		finish()
		return nil
	})
}
