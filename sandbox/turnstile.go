package sandbox

import (
	"context"
	"sync"
)

// turnstile admits a few callers at a time for each key. The zero value is ready.
type turnstile struct {
	mu    sync.Mutex
	lines map[string]*line
}

type line struct {
	inside  chan struct{}
	callers int // inside or waiting; guarded by turnstile.mu
}

// enter waits for one of a key's places, of which all callers must state the same number.
func (t *turnstile) enter(ctx context.Context, key string, places int) (leave func(), err error) {
	t.mu.Lock()
	if t.lines == nil {
		t.lines = map[string]*line{}
	}
	l := t.lines[key]
	if l == nil {
		l = &line{inside: make(chan struct{}, places)}
		t.lines[key] = l
	}
	l.callers++
	t.mu.Unlock()
	forget := func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if l.callers--; l.callers == 0 {
			delete(t.lines, key)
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
