package vfs

import (
	"context"
	"encoding/binary"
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

	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
)

// SaveFiles replaces the content of the root directory, in one change that is in the
// store on return. files maps each new name to the path of a local file, which must not
// change meanwhile. The existing files named in carry stay as they are, at no cost. All
// others are removed. Zeros take no space, and a chunk is not uploaded again if the old
// file of that name had it at the same offset. The data skips the journal: a Builder puts
// it in packs, and Replace publishes the head.
func (f *FS) SaveFiles(ctx context.Context, files map[string]string, carry ...string) error {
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
	if len(carry) == 0 {
		return b.Install(nil, false)
	}
	return b.installBeside(carry)
}

// installBeside replaces all of the root directory but the carried names.
func (b *Builder) installBeside(carry []string) error {
	if err := b.chunks.finish(); err != nil {
		return err
	}
	return b.replace(nil, func(staged, old volume.Root, onto func() *FS) (volume.Root, error) {
		g := &graft{
			ctx: b.ctx, from: At(b.target.Store(), staged), onto: onto(), merge: true,
			implied: b.implied, damaged: b.damaged, placed: map[uint64]uint64{}, kept: map[uint64]bool{},
		}
		for _, name := range carry {
			if _, err := g.onto.Lookup(b.ctx, RootIno, name); err != nil {
				return old, fmt.Errorf("keep %s: %w", name, err)
			}
		}
		err := g.onto.Each(b.ctx, RootIno, func(e Listed) error {
			_, err := g.from.Lookup(b.ctx, RootIno, e.Name)
			if !errors.Is(err, syscall.ENOENT) {
				return err
			}
			if slices.Contains(carry, e.Name) {
				return nil
			}
			return g.remove(RootIno, e.Entry, 0)
		})
		if err != nil {
			return old, err
		}
		return old, g.root()
	})
}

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
		list = append(binary.LittleEndian.AppendUint64(list, e.Offset), e.Ref.Hash[:]...)
		return nil
	})
	return pack.Sum(list), err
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
			var buf []byte
			for e := range extents {
				if buf == nil { // a small file needs few of the workers
					buf = make([]byte, chunkSize)
				}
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
