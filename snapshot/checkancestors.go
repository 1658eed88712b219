package snapshot

import (
	"errors"

	"wsfs/fs"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// ancestors checks the ancestors of a workspace or a snapshot where they differ from its tree, which
// is sound. Damage in them fails a merge, and may stop the collector.
func (c *checker) ancestors(spec volume.Spec, tree volume.Root, ancestors []volume.Ancestor) error {
	for _, a := range ancestors {
		if _, sound := c.sound[a.Root]; sound || a.InLog || c.ancestorsSeen[a.Root] {
			continue
		}
		step := checkStep{from: tree, to: volume.Snapshot{Root: a.Root}}
		err := c.take(c.ctx, &step)
		if err == nil && (!step.change.consistent || len(step.change.lacking) > 0) {
			err = c.pinnedAncestor(spec, a)
		}
		if errors.Is(err, pack.ErrDamaged) {
			c.report(spec, "", "an ancestor that it keeps for merges is damaged; `wsfs rm --ancestors` drops it")
		} else if err != nil && !errors.Is(err, fs.ErrInUse) && !errors.Is(err, fs.ErrNotFound) { // it has gone meanwhile
			return err
		}
		c.ancestorsSeen[a.Root] = true
	}
	return nil
}

// pinnedAncestor checks all of an ancestor, and returns pack.ErrDamaged if anything is wrong.
func (c *checker) pinnedAncestor(spec volume.Spec, a volume.Ancestor) (damage error) {
	r, err := c.store.ReadAncestor(c.ctx, spec, a)
	if err != nil {
		return err
	}
	defer r.Close()
	err = vfs.New(r).Check(c.ctx, func(uint64, string) { damage = pack.ErrDamaged }, func(_ uint64, ref pack.Ref) error {
		intact, err := c.blobs.intact(c.ctx, ref)
		if err == nil && !intact {
			damage = pack.ErrDamaged
		}
		return err
	})
	return errors.Join(err, damage)
}
