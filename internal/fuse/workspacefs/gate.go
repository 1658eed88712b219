package workspacefs

import (
	"context"
	"sync"

	"wsfs/internal/storage/pack"
)

// gate lets requests through, except while the tree is being replaced.
type gate struct {
	mu     sync.Mutex
	inside int
	closed chan struct{} // closed when the gate opens; nil while it is open
	empty  chan struct{} // closed when the last request has left a closed gate
}

func (g *gate) enter(ctx context.Context) error {
	for {
		g.mu.Lock()
		closed := g.closed
		if closed == nil {
			g.inside++
		}
		g.mu.Unlock()
		if closed == nil {
			return nil
		} else if pack.IsNoWait(ctx) {
			return pack.ErrWouldWait
		}
		select {
		case <-closed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (g *gate) leave() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.inside--; g.inside == 0 && g.empty != nil {
		close(g.empty)
		g.empty = nil
	}
}

// shut returns once nobody is inside. It has one caller at a time.
func (g *gate) shut(ctx context.Context) error {
	empty := make(chan struct{})
	g.mu.Lock()
	g.closed, g.empty = make(chan struct{}), empty
	g.inside++
	g.mu.Unlock()
	g.leave()
	select {
	case <-empty:
		return nil
	case <-ctx.Done():
		g.open()
		return context.Cause(ctx)
	}
}

func (g *gate) open() {
	g.mu.Lock()
	defer g.mu.Unlock()
	close(g.closed)
	g.closed, g.empty = nil, nil
}
