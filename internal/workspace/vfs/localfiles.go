package vfs

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/base/zeros"
	"wsfs/internal/storage/pack"
)

// Fingerprint returns a hash of a committed file's content without reading that.
// Files with the same fingerprint have the same bytes.
func (f *FS) Fingerprint(ctx context.Context, name string) (pack.Hash, error) {
	n, err := f.Resolve(ctx, name)
	if err != nil {
		return pack.Hash{}, err
	}
	list := binary.LittleEndian.AppendUint64(nil, n.Size)
	err = f.EachExtent(ctx, n.Ino, func(e Extent) error {
		if !e.Clean() {
			return fmt.Errorf("%s has changes that are not committed", name)
		}
		hash := e.Stored.Hash()
		list = append(binary.LittleEndian.AppendUint64(list, e.Offset), hash[:]...)
		return nil
	})
	return pack.Sum(list), err
}

// LoadFile copies a file of the tree, which must not change meanwhile, to a new
// local one, with holes where it has zeros.
func (f *FS) LoadFile(ctx context.Context, name, path string) (err error) {
	n, err := f.Resolve(ctx, name)
	if err != nil {
		return fmt.Errorf("load %s: %w", name, err)
	}
	dst, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dst.Close()) }()
	if err := dst.Truncate(int64(n.Size)); err != nil {
		return err
	}
	extents := make(chan Extent)
	group, ctx := errgroup.WithContext(ctx)
	for range 4 * runtime.NumCPU() { // most of them wait for the store
		group.Go(func() error {
			var buf []byte
			for e := range extents {
				if buf == nil { // a small file needs few of the workers
					buf = make([]byte, chunkSize)
				}
				if err := e.Read(ctx, f.Store(), buf); err != nil {
					return fmt.Errorf("load %s: %w", name, err)
				}
				if _, err := dst.WriteAt(zeros.Trim(buf), int64(e.Offset)); err != nil {
					return err
				}
			}
			return nil
		})
	}
	group.Go(func() error {
		defer close(extents)
		return f.ReadExtents(ctx, n, func(e Extent) error {
			select {
			case extents <- e:
				return nil
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		})
	})
	return group.Wait()
}
