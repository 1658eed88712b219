package volume

import (
	"cmp"
	"context"

	"golang.org/x/sync/errgroup"
)

// A tree may pass from one workspace to the next faster than a collector can list the heads. Such a
// collector starts a watch, which is a pending head with no tree. While that lasts, each fork and
// borrowing leaves a pin of what it copies, so one listing of the heads and one of the pins miss nothing.

// WatchName is the name of that head.
const WatchName = internalPrefix + "gc.watch"

// StartWatch starts a watch, in place of any other. DropPending ends it, and fails with
// objstore.ErrConflict if somebody else has already. Its pins are of no use after that.
func (s *Store) StartWatch(ctx context.Context) (*Head, error) {
	h, err := s.ReadHead(ctx, WatchName)
	if err != nil {
		return nil, err
	}
	h = h.successor(Pending)
	_, err = s.putHead(ctx, h)
	return h, err
}

// protectCopy is protect for a Point that announce puts into a head.
func (s *Store) protectCopy(ctx context.Context, resolve func() (Point, error), announce func(Point) error) (Point, error) {
	var announced *Point
	return protect(func() (Point, error) {
		if announced == nil {
			return resolve()
		}
		return s.resolveAfterWatch(ctx, *announced, resolve)
	}, func(p Point) error {
		announced = &p
		return announce(p)
	})
}

// resolveAfterWatch pins a Point and its ancestors if there is a watch, and then calls resolve. The look for a watch
// usually costs no time: it may go beside resolve if it finds the same tombstone as an earlier look.
func (s *Store) resolveAfterWatch(ctx context.Context, copied Point, resolve func() (Point, error)) (Point, error) {
	ended, _ := s.endedWatch.Load().(string)
	var watch *Head
	var look errgroup.Group
	look.Go(func() (err error) {
		watch, err = s.ReadHead(ctx, WatchName)
		return err
	})
	p, err := resolve()
	if err = cmp.Or(err, look.Wait()); err != nil || watch.ETag == ended {
		return p, err
	}
	if watch.State == Deleted {
		s.endedWatch.Store(watch.ETag)
		return resolve()
	}
	var pins errgroup.Group
	for _, tree := range append(TreesOf(copied.Ancestors), copied.Root.Ref) {
		pinned := copied
		pinned.Root.Ref = tree
		pins.Go(func() error { return s.putPin(ctx, s.newPinKey(), pinned, watch.ID) })
	}
	if err := pins.Wait(); err != nil {
		return p, err
	}
	return resolve()
}
