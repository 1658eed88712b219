package volume

import (
	"cmp"
	"context"
	"math"

	"wsfs/internal/storage/pack"
)

// Pin returns the committed tree, and keeps the collector from it until
// release is called, so that references may be copied out of it.
func (w *Writer) Pin() (root Root, release func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.base, w.pinLocked(w.base.Ref)
}

// Replace commits, then puts the tree that build returns in place of the
// workspace's. Updates wait meanwhile, and so do changes to the snapshots. If
// keep is not nil, it is completed and added as a snapshot: of its Root if it has
// one, and otherwise of what was replaced.
//
// The new tree may refer to the old one, to snapshots, to borrowed trees and to open Drafts.
//
// Replace returns before the store has the change: call Sync for that. Until
// then updates go on waiting, because their records would make no sense on the
// old tree.
func (w *Writer) Replace(ctx context.Context, keep *Snapshot, build func(old Root) (Root, error)) error {
	if keep != nil {
		if err := keep.check(); err != nil {
			return err
		}
	}
	return w.withCommitSlot(ctx, func() error {
		w.mu.Lock()
		before := w.barrier
		w.barrier = math.MaxUint64
		w.mu.Unlock()

		// Commit separately first, so that build can read the old tree from the store.
		err := w.commit(ctx, nil)
		if err == nil {
			err = w.commit(ctx, func(out *pack.Writer, root *Root, table *pack.Ref) (err error) {
				old := *root
				if *root, err = build(old); err != nil || keep == nil {
					return err
				}
				return w.addSnapshots(ctx, out, table, cmp.Or(keep.Root, old), keep)
			})
		}

		w.mu.Lock()
		defer w.mu.Unlock()
		w.barrier, w.nextAncestors = before, nil
		if err == nil {
			w.barrier = w.version
		}
		w.broadcast()
		return err
	})
}
