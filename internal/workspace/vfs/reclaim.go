package vfs

import (
	"context"
	"errors"
	"syscall"

	"wsfs/internal/storage/pack"
)

// batchSize bounds the keys that one step of a long job changes.
const batchSize = 4096

// Reclaim removes an inode if it has no name. The caller knows that nothing has it open.
// It works in steps, so it may have done part of the work when it returns
// pack.ErrWouldWait.
func (f *FS) Reclaim(ctx context.Context, ino uint64) error {
	if v, ok := f.vol.(*following); ok {
		v.reclaim(ino)
		return nil
	}
	for {
		more := false
		err := f.update(ctx, func(t *txn) error {
			more = false
			n, err := t.inode(ino)
			if errors.Is(err, syscall.ESTALE) {
				return nil
			}
			if err != nil || !n.unlinked() {
				return err
			}
			if deleted := 0; n.chunks > 0 || n.HasXattrs() {
				t.Scan(keyOf(ino, kindChunk, ""), endOf(ino, kindXattr), func(key, _ string) bool {
					more = deleted == batchSize
					if !more {
						t.Delete(key)
						deleted++
					}
					return !more
				})
			}
			if !more {
				*n = Inode{}
			}
			return nil
		})
		if err != nil || !more {
			return err
		}
		if pack.IsNoWait(ctx) {
			return pack.ErrWouldWait
		}
	}
}

// Sweep reclaims every inode that has no name.
func (f *FS) Sweep(ctx context.Context) error {
	return f.EachUnlinked(ctx, func(ino uint64) error { return f.Reclaim(ctx, ino) })
}

// EachUnlinked calls fn for the inodes that have no name. It ends early where the
// tree is damaged, so that this does not keep the rest from being used.
func (f *FS) EachUnlinked(ctx context.Context, fn func(ino uint64) error) error {
	for from := unlinkedKey(0); f.Usage().Unlinked > 0; {
		var page []uint64
		err := f.view(ctx, func(t *txn) error {
			page = page[:0]
			t.Scan(from, endOf(0, kindUnlinked), func(key, _ string) bool {
				ino, _ := splitNumber(key)
				page = append(page, ino)
				return len(page) < batchSize
			})
			return nil
		})
		for i := 0; err == nil && i < len(page); i++ {
			err = fn(page[i])
		}
		if errors.Is(err, pack.ErrDamaged) {
			f.Store().Log().Error("cannot remove unlinked files", "error", err)
			return nil
		}
		if err != nil || len(page) < batchSize {
			return err
		}
		from = unlinkedKey(page[len(page)-1] + 1)
	}
	return nil
}
