package workspacefs

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
)

const (
	maxWriteBytes    = 32 << 20
	maxOverflowFiles = 1024
)

// overflow keeps the writes that wait for the store: in memory up to a bound,
// and past it in unnamed files. Were Handle to wait for memory instead, a crowd
// of writers would hold up every read and listing.
type overflow struct {
	dir           string
	memory, files *semaphore.Weighted
}

func newOverflow(dir string) *overflow {
	return &overflow{dir, semaphore.NewWeighted(maxWriteBytes), semaphore.NewWeighted(maxOverflowFiles)}
}

// kept is a request that was put away. Call it once: it passes the request to
// use, unless it fails, and frees it.
type kept func(ctx context.Context, use func(request []byte)) error

func keepInMemory(request []byte, freed func()) kept {
	buf := getBuffer(len(request))
	copy(*buf, request)
	return func(_ context.Context, use func([]byte)) error {
		use(*buf)
		putBuffer(buf)
		freed()
		return nil
	}
}

// keep waits only if there is room neither in memory nor on the disk.
func (o *overflow) keep(ctx context.Context, request []byte) (kept, error) {
	size := int64(len(request))
	if !o.memory.TryAcquire(size) {
		if onDisk := o.keepOnDisk(request); onDisk != nil {
			return onDisk, nil
		} else if err := o.memory.Acquire(ctx, size); err != nil {
			return nil, err
		}
	}
	return keepInMemory(request, func() { o.memory.Release(size) }), nil
}

func (o *overflow) keepOnDisk(request []byte) kept {
	if !o.files.TryAcquire(1) {
		return nil
	}
	f, err := os.OpenFile(o.dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err == nil {
		if _, err = f.Write(request); err != nil {
			_ = f.Close()
		}
	}
	if err != nil {
		o.files.Release(1)
		return nil
	}
	size := len(request)
	return func(ctx context.Context, use func([]byte)) error {
		defer o.files.Release(1)
		if err := o.memory.Acquire(ctx, int64(size)); err != nil {
			return errors.Join(err, f.Close())
		}
		defer o.memory.Release(int64(size))
		buf := getBuffer(size)
		defer putBuffer(buf)
		_, err := f.ReadAt(*buf, 0)
		if err = errors.Join(err, f.Close()); err == nil {
			use(*buf)
		}
		return err
	}
}
