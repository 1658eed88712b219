package volume

import (
	"context"

	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/pack"
)

// Holds reports whether the workspace is exactly a tree, with no change since. It makes no request.
func (w *Writer) Holds(tree Root) bool {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return w.ended == nil && w.frozen == nil && w.active.empty() && w.base == tree
}

// SnapshotInPlaceOf is Snapshot that removes the snapshots which unwanted selects, with the same PUT.
// It leaves the report of a lost write to others.
func (w *Writer) SnapshotInPlaceOf(ctx context.Context, s Snapshot, unwanted func(Snapshot) bool) error {
	if err := s.check(); err != nil {
		return err
	}
	return w.editHead(ctx, func(out *pack.Writer, root *Root, table *pack.Ref) error {
		all, err := w.store.Snapshots(ctx, *table)
		if err != nil {
			return err
		}
		var removals []btree.Change
		for _, old := range all {
			if unwanted(old) {
				removals = append(removals, btree.Change{Key: old.Name, Delete: true})
			}
		}
		if len(removals) > 0 {
			if *table, err = w.store.nodes.Apply(ctx, out, *table, sorted(removals)); err != nil {
				return err
			}
		}
		return w.addSnapshots(ctx, out, table, *root, &s)
	})
}
