package volume

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
)

// Point is one state of a workspace in the store.
type Point struct {
	Workspace Token // its ID
	Root      Root
	Log       []byte // records that follow Root
	Applied   uint64 // number of the last of them
	NextIno   uint64
	Format    int   // of its head
	Order     int64 // as in Moment
	Ancestors []Ancestor
}

// Resolve returns what spec names at this moment.
func (s *Store) Resolve(ctx context.Context, spec Spec) (p Point, err error) {
	err = untilHeadHolds(func() error {
		p, err = s.resolveOnce(ctx, spec)
		return err
	})
	return p, err
}

func (s *Store) resolveOnce(ctx context.Context, spec Spec) (Point, error) {
	h, err := s.LiveHead(ctx, spec.Workspace)
	if err != nil {
		return Point{}, err
	}
	if spec.Snapshot == "" {
		return s.pointOf(ctx, h)
	}
	snapshot, err := s.findSnapshot(ctx, h.Snapshots, spec)
	return h.pointAt(snapshot), err
}

func (h *Head) pointAt(s Snapshot) Point {
	return Point{Workspace: h.ID, Root: s.Root, NextIno: h.NextIno, Format: h.Format, Order: s.order(), Ancestors: s.Ancestors}
}

// maxProtectTries bounds the tries to protect a workspace that keeps committing.
const maxProtectTries = 50

// protect keeps the Point that resolve returns from the collector, without relying on a
// clock. It calls announce, which must store something that tells the collector of the
// Point. It then checks that the source still has that Point. Only then is it certain
// that every collector has seen either the source or the announcement.
func protect(resolve func() (Point, error), announce func(Point) error) (Point, error) {
	p, err := resolve()
	for try := 0; err == nil; try++ {
		if try == maxProtectTries {
			return p, fmt.Errorf("the source is %w and changes too fast: take a snapshot of it, and use that", ErrInUse)
		}
		if err = announce(p); err != nil {
			break
		}
		announced := p
		p, err = resolve()
		// A source that has got format 2 meanwhile may have lost packs that format 1 would need.
		if err == nil && p.Workspace == announced.Workspace && p.Root == announced.Root && p.Format <= announced.Format &&
			slices.Equal(p.Ancestors, announced.Ancestors) {
			return announced, nil
		}
	}
	return p, err
}

// Reader is a read-only Volume of one Point.
type Reader struct {
	overlay
	point Point
	pin   *sharedPin // nil if the caller keeps the Point from the collector
	unpin func()
}

// At returns a Reader of a Point that the caller keeps from the collector.
func (s *Store) At(p Point) (*Reader, error) {
	r := s.AtRoot(p.Root)
	r.point = p
	var err error
	r.active, err = layerOfLog(p.Log, p.Root.Usage, 0)
	return r, err
}

// AtRoot is At for a tree with no log.
func (s *Store) AtRoot(root Root) *Reader {
	return &Reader{
		overlay: overlay{store: s, nextIno: new(atomic.Uint64), base: root, active: newLayer(root.Usage, 0)},
		point:   Point{Root: root}, unpin: func() {},
	}
}

// Read returns a Reader of what spec names now. It needs no lease, and pins
// what it reads until it is closed.
func (s *Store) Read(ctx context.Context, spec Spec) (*Reader, error) {
	return s.read(ctx, func() (Point, error) { return s.Resolve(ctx, spec) })
}

func (s *Store) read(ctx context.Context, resolve func() (Point, error)) (*Reader, error) {
	unpin := func() {}
	p, err := protect(resolve, func(p Point) (err error) {
		unpin()
		unpin, err = s.pin(ctx, p)
		return err
	})
	var r *Reader
	if err == nil {
		r, err = s.At(p)
	}
	if err != nil {
		unpin()
		return nil, err
	}
	r.share(&sharedPin{unpin: unpin})
	return r, nil
}

// ReadAgain is Read for the Point of a Reader whose process has just died, and whose pin
// has not expired.
func (s *Store) ReadAgain(ctx context.Context, p Point) (*Reader, error) {
	r, err := s.At(p)
	if err == nil {
		pin := new(sharedPin)
		pin.unpin, err = s.pin(ctx, p)
		r.share(pin)
	}
	return r, err
}

// Point returns the state that r reads.
func (r *Reader) Point() Point { return r.point }

// LogKeys returns the keys that the Point's log changes.
func (r *Reader) LogKeys() []string { return r.active.cells.Keys() }

// Update implements Volume, and fails with ErrReadOnly.
func (r *Reader) Update(context.Context, func(*Tx) error) error { return ErrReadOnly }

// Close drops the pin.
func (r *Reader) Close() { r.unpin() }
