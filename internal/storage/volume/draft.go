package volume

import (
	"context"
	"errors"
	"fmt"

	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/pack"
)

// Draft is a new tree under construction, for bulk work that would gain nothing from the
// journal. Its data goes straight to packs. It has no effect on the workspace until its
// root is given to Writer.Replace. It takes whole chunks, not patches.
type Draft struct {
	overlay
	ctx  context.Context
	out  *pack.Writer
	done func()
}

// NewDraft starts from the tree from. Unless that is empty, the caller must keep it from
// the collector until the Draft is closed. The Draft's uploads end with ctx.
func (w *Writer) NewDraft(ctx context.Context, from Root) *Draft {
	d := &Draft{ctx: ctx, overlay: overlay{store: w.store, nextIno: w.nextIno, base: from, active: newLayer(from.Usage, 0)}}
	d.out, d.done = w.startUpload(ctx, pack.CacheAll)
	return d
}

// Close ends the Draft. The collector may then free the packs that the workspace does not
// refer to.
func (d *Draft) Close() { d.done() }

// Update implements Volume.
func (d *Draft) Update(ctx context.Context, fn func(*Tx) error) error {
	return d.transact(ctx, &d.mu, fn, func(tx *Tx) error {
		if len(tx.data) > 0 {
			return errors.New("a draft takes no patches")
		}
		if _, err := d.active.applyRecord(tx.header, len(tx.header), nil, 0); err != nil || d.active.weight < maxWeight {
			return err
		}
		return d.flush()
	})
}

// StoreChunk returns the value for a chunk's bytes: old if that has them already,
// and otherwise a plain chunk. Calls may run in parallel.
func (d *Draft) StoreChunk(plain []byte, old Stored) (Stored, error) {
	return storeChunk(d.out, plain, old)
}

// StorePages is StoreChunk that stores only the pages that differ from old, if that pays. Under
// pack.NoWait it does so only if this host has old's bytes.
func (d *Draft) StorePages(ctx context.Context, plain []byte, old Stored) (Stored, error) {
	return storePages(ctx, d.store, d.out, plain, old)
}

// Repeat makes in the Draft the changes that lead from one tree to another. It fails with ErrInUse
// unless the Draft is like the first in all the keys that those two differ in.
func (d *Draft) Repeat(from, to Root) error {
	err := btree.Diff(d.ctx, d.store.nodes, from.Ref, to.Ref, func(diff btree.Difference) error {
		return d.Update(d.ctx, func(tx *Tx) error {
			if value, ok := tx.Get(diff.Key); ok != diff.InOld || value != diff.Old {
				return fmt.Errorf("what was to be changed is %w: something else has changed it meanwhile", ErrInUse)
			}
			if diff.InNew {
				tx.Put(diff.Key, diff.New)
			} else {
				tx.Delete(diff.Key)
			}
			return nil
		})
	})
	d.mu.Lock()
	defer d.mu.Unlock()
	d.active.paged = d.active.paged || to.Paged
	usage := &d.active.usage
	usage.Bytes += to.Bytes - from.Bytes
	usage.Inodes += to.Inodes - from.Inodes
	usage.Unlinked += to.Unlinked - from.Unlinked
	return err
}

// Root stores the Draft as it is now, and returns its tree.
func (d *Draft) Root() (Root, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	err := d.flush()
	return d.base, err
}

func (d *Draft) flush() error {
	// The chunks go up while the tree is built.
	d.out.Send()
	root, err := d.store.merge(d.ctx, d.out, d.base, d.active, nil, nil) // without patches, no write can be lost
	if err == nil {
		err = d.out.Flush()
	}
	if err == nil {
		d.base, d.active = root, newLayer(root.Usage, 0)
	}
	return err
}
