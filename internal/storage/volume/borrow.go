package volume

import (
	"context"
	"fmt"
	"time"

	"wsfs/internal/storage/pack"
)

// Borrow makes the tree of another workspace usable in this one, until release is called:
// Replace may return it, and KeepTree may make it a snapshot. No data is copied. The source
// must be a snapshot, or a workspace that its last writer has closed.
//
// It follows the steps of a fork. The head first pins the tree and counts the borrowing, which
// makes a running collector look again. Only then is the source checked to still have the tree.
func (w *Writer) Borrow(ctx context.Context, from Spec) (root Root, release func(), err error) {
	p, release, err := w.borrow(ctx, func() (Point, error) {
		p, err := w.store.Resolve(ctx, from)
		if len(p.Log) > 0 {
			err = fmt.Errorf("workspace %s is %w, and has changes that are not in its tree yet", from.Workspace, ErrInUse)
		}
		return p, err
	})
	return p.Root, release, err
}

// BorrowPoint is Borrow for a tree together with its ancestors. The source may be in use: the
// result has no log, since that is merged into its Root.
func (w *Writer) BorrowPoint(ctx context.Context, from Spec) (_ Point, release func(), err error) {
	p, unpin, err := w.borrow(ctx, func() (Point, error) { return w.store.Resolve(ctx, from) })
	if err != nil || len(p.Log) == 0 {
		return p, unpin, err
	}
	out, done := w.startUpload(ctx, pack.CacheAll)
	release = func() {
		done()
		unpin()
	}
	if p.Root, err = w.mergeLog(ctx, out, p); err != nil {
		release()
		return Point{}, nil, fmt.Errorf("read the last changes of workspace %s: %w", from.Workspace, err)
	}
	p.Log, p.Ancestors = nil, withLogIn(p.Ancestors, p.Root)
	return p, release, nil
}

func (w *Writer) mergeLog(ctx context.Context, out *pack.Writer, p Point) (Root, error) {
	log, err := layerOfLog(p.Log, p.Root.Usage, p.Applied)
	if err != nil {
		return Root{}, err
	}
	detector := &lossDetector{w: w, missingSince: map[pack.ID]time.Time{}}
	root, err := w.store.merge(ctx, out, p.Root, log, detector, w.opts.Pageable)
	if err == nil && len(detector.lost) > 0 {
		err = pack.ErrDamaged
	}
	if err != nil {
		return Root{}, err
	}
	return root, out.Flush()
}

func (w *Writer) borrow(ctx context.Context, resolve func() (Point, error)) (p Point, release func(), err error) {
	release = func() {}
	p, err = w.store.protectCopy(ctx, resolve, func(p Point) error {
		release()
		release = w.pinForeign(p)
		return w.awaitHead(ctx)
	})
	if err != nil {
		release()
		return Point{}, nil, err
	}
	return p, release, nil
}

func (w *Writer) pinForeign(p Point) (release func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	// A collector of format 1 would not look again, so it must refuse this head.
	w.head.Format = NewestHead
	w.head.Borrowings++
	// Drafts take numbers without the lock, so adding is the only way that never goes back.
	if next := w.nextIno.Load(); next < p.NextIno {
		w.nextIno.Add(p.NextIno - next)
	}
	w.headChanged()
	return w.pinLocked(append(TreesOf(p.Ancestors), p.Root.Ref)...)
}

// pinLocked adds trees to those that the lease lists. The caller holds w.mu.
func (w *Writer) pinLocked(trees ...pack.Ref) (release func()) {
	for i := range trees {
		w.pinned[&trees[i]] = struct{}{}
	}
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		for i := range trees {
			delete(w.pinned, &trees[i])
		}
	}
}
