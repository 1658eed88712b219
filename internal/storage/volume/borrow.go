package volume

import (
	"context"
	"fmt"

	"wsfs/internal/storage/pack"
)

// Borrow makes the tree of another workspace usable in this one, until release is called:
// Replace may return it, and KeepTree may make it a snapshot. No data is copied. The source
// must be a snapshot, or a workspace that its last writer has closed.
//
// It follows the steps of a fork. The head first pins the tree and counts the borrowing, which
// makes a running collector look again. Only then is the source checked to still have the tree.
func (w *Writer) Borrow(ctx context.Context, from Spec) (root Root, release func(), err error) {
	release = func() {}
	p, err := w.store.protectCopy(ctx, func() (Point, error) { return w.store.Resolve(ctx, from) }, func(p Point) error {
		if len(p.Log) > 0 {
			return fmt.Errorf("workspace %s is %w, and has changes that are not in its tree yet", from.Workspace, ErrInUse)
		}
		release()
		release = w.pinForeign(p)
		return w.awaitHead(ctx)
	})
	if err != nil {
		release()
		return Root{}, nil, err
	}
	return p.Root, release, nil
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
	return w.pinLocked(p.Root.Ref)
}

// pinLocked adds a tree to those that the lease lists. The caller holds w.mu.
func (w *Writer) pinLocked(tree pack.Ref) (release func()) {
	w.pinned[&tree] = struct{}{}
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.pinned, &tree)
	}
}
