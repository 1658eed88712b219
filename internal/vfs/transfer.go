package vfs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"runtime"
	"slices"
	"syscall"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"wsfs/internal/volume"
)

// SaveFiles makes the root directory hold exactly the given local files, keyed
// by their names there, in one change that is in the store on return. Zeros
// take no space, and a chunk that the file of that name had at the same place
// is not uploaded again. The local files must not change meanwhile.
func (f *FS) SaveFiles(ctx context.Context, files map[string]string) error {
	b, err := f.NewBuilder(ctx)
	if err != nil {
		return err
	}
	defer b.Close()
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if err := b.addLocalFile(name, files[name]); err != nil {
			return fmt.Errorf("save %s: %w", files[name], err)
		}
	}
	return b.Install(nil, false)
}

func (b *Builder) addLocalFile(name, path string) error {
	src, err := os.Open(path)
	if err != nil {
		return err
	}
	defer src.Close()
	info, err := src.Stat()
	if err != nil {
		return err
	}
	spec := Inode{Mode: syscall.S_IFREG | uint32(info.Mode().Perm()), Size: uint64(info.Size()), Mtime: TimeOf(info.ModTime())}
	if err := b.Add(name, spec, nil); err != nil {
		return err
	}
	buf := make([]byte, chunkSize)
	for offset := int64(0); ; offset += chunkSize {
		data, err := src.Seek(offset, unix.SEEK_DATA)
		if errors.Is(err, syscall.ENXIO) {
			return nil
		} else if err != nil {
			return err
		}
		offset = data - data%chunkSize
		n, err := src.ReadAt(buf, offset)
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		if err := b.Write(uint64(offset), volume.TrimZeros(buf[:n])); err != nil {
			return err
		}
	}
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
			buf := make([]byte, chunkSize)
			for e := range extents {
				if err := e.Read(ctx, f.Store(), buf); err != nil {
					return fmt.Errorf("load %s: %w", name, err)
				}
				if _, err := dst.WriteAt(volume.TrimZeros(buf), int64(e.Offset)); err != nil {
					return err
				}
			}
			return nil
		})
	}
	group.Go(func() error {
		defer close(extents)
		next := uint64(0)
		return f.EachExtent(ctx, n.Ino, func(e Extent) error {
			if e.Offset >= next {
				f.prefetch(n.Ino, e.Offset, maxAhead)
				next = e.Offset + aheadStep
			}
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
