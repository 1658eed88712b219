package volume

import (
	"context"
	"errors"

	"wsfs/internal/storage/pack"
)

// Draft is a tree in the making, for bulk work that would gain nothing from the
// journal. It goes straight to packs, and counts for nothing until its root is
// given to Writer.Replace. It takes whole chunks, not patches.
type Draft struct {
	overlay
	ctx  context.Context
	out  *pack.Writer
	done func()
}

// NewDraft starts from a tree that is empty, held, or kept in some other way
// until the Draft is closed. Its uploads end with ctx.
func (w *Writer) NewDraft(ctx context.Context, from Root) *Draft {
	d := &Draft{ctx: ctx, overlay: overlay{store: w.store, nextIno: w.nextIno, base: from, active: newLayer(from.Usage, 0)}}
	d.out, d.done = w.startUpload(ctx)
	return d
}

// Close lets the collector have whatever the workspace has not taken over.
func (d *Draft) Close() { d.done() }

// Update implements Volume.
func (d *Draft) Update(ctx context.Context, fn func(*Tx) error) error {
	return d.transact(ctx, &d.mu, fn, func(tx *Tx) error {
		if len(tx.data) > 0 {
			return errors.New("a draft takes no patches")
		}
		if _, err := d.active.applyRecord(tx.head, len(tx.head), nil, 0); err != nil || d.active.weight < maxWeight {
			return err
		}
		return d.flush()
	})
}

// StoreChunk returns the Ref for a chunk's bytes: old if that has them already,
// and the zero Ref if they are all zeros. Calls may run in parallel.
func (d *Draft) StoreChunk(plain []byte, old pack.Ref) (pack.Ref, error) {
	return storeChunk(d.out, plain, old)
}

// Root stores the Draft as it is now.
func (d *Draft) Root() (Root, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	err := d.flush()
	return d.base, err
}

func (d *Draft) flush() error {
	// The chunks go up while the tree is built.
	d.out.Send()
	root, err := d.store.merge(d.ctx, d.out, d.base, d.active, nil) // without patches, none is lost
	if err == nil {
		err = d.out.Flush()
	}
	if err == nil {
		d.base, d.active = root, newLayer(root.Usage, 0)
	}
	return err
}
