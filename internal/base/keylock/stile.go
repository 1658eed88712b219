package keylock

import (
	"context"
	"errors"
	"sync"
)

var errCrowded = errors.New("too many are waiting")

// Stile admits a few callers at a time for each key. The zero value is ready.
type Stile struct {
	mu    sync.Mutex
	lines map[string]*line
}

type line struct {
	inside  chan struct{}
	callers int // inside or waiting; guarded by Stile.mu
}

// Enter waits for one of a key's places, of which all callers must state the same number.
func (s *Stile) Enter(ctx context.Context, key string, places int) (leave func(), err error) {
	return s.enter(ctx, key, places, 0)
}

// enter refuses a caller beyond the first most, unless that is zero.
func (s *Stile) enter(ctx context.Context, key string, places, most int) (leave func(), err error) {
	s.mu.Lock()
	if s.lines == nil {
		s.lines = map[string]*line{}
	}
	l := s.lines[key]
	if l == nil {
		l = &line{inside: make(chan struct{}, places)}
		s.lines[key] = l
	} else if l.callers == most {
		s.mu.Unlock()
		return nil, errCrowded
	}
	l.callers++
	s.mu.Unlock()
	forget := func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if l.callers--; l.callers == 0 {
			delete(s.lines, key)
		}
	}
	select {
	case l.inside <- struct{}{}:
		return func() { <-l.inside; forget() }, nil
	case <-ctx.Done():
		forget()
		return nil, context.Cause(ctx)
	}
}
