package volume

import (
	"bytes"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
)

// Next returns a Reader of the state that a workspace has now, or nil if that is still r's. The caller
// closes both. It fails with ErrNotFound once r's workspace has been removed, even if another has the name.
//
// It makes one request, unless the workspace has a new tree or new blobs in its log.
func (r *Reader) Next(ctx context.Context, name string) (*Reader, error) {
	resolve := func() (p Point, err error) {
		err = untilHeadHolds(func() error {
			h, err := r.store.ReadHead(ctx, name)
			switch {
			case err != nil:
			case h.State != Live:
				err = fmt.Errorf("workspace %s: %w: it has been removed", name, ErrNotFound)
			case h.ID != r.point.Workspace:
				err = fmt.Errorf("workspace %s: %w: it has been removed, and another has its name", name, ErrNotFound)
			default:
				p, err = r.store.pointOf(ctx, h)
			}
			return err
		})
		return p, err
	}
	p, err := resolve()
	switch {
	case err != nil:
		return nil, err
	case p.Root != r.point.Root || p.Format > r.point.Format:
		return r.store.read(ctx, resolve)
	case bytes.Equal(p.Log, r.point.Log):
		return nil, nil
	}
	next, err := r.store.At(p)
	if err != nil {
		return nil, err
	}
	next.share(r.pin)
	return next, nil
}

// sharedPin is the Pin of one or more Readers of a tree.
type sharedPin struct {
	readers atomic.Int32
	unpin   func()
}

// share makes r one of the readers of a pin, which may be nil.
func (r *Reader) share(pin *sharedPin) {
	if pin == nil {
		return
	}
	pin.readers.Add(1)
	r.pin, r.unpin = pin, sync.OnceFunc(func() {
		if pin.readers.Add(-1) == 0 {
			pin.unpin()
		}
	})
}
