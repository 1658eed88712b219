package dispatch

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

// overflow keeps the writes that wait for the store: in memory up to a bound, and past it
// in unnamed files. If Handle waited for memory instead, many writers would delay every
// read and listing.
type overflow struct {
	dir           string
	memory, files *semaphore.Weighted
}

func newOverflow(dir string) *overflow {
	return &overflow{dir, semaphore.NewWeighted(maxWriteBytes), semaphore.NewWeighted(maxOverflowFiles)}
}

// savedRequest is a copy of a request. Call it exactly once: it passes the request to use,
// unless it fails, and then frees the copy.
type savedRequest func(ctx context.Context, use func(request []byte)) error

func saveInMemory(request []byte, freed func()) savedRequest {
	buf := getBuffer(len(request))
	copy(*buf, request)
	return func(_ context.Context, use func([]byte)) error {
		use(*buf)
		putBuffer(buf)
		freed()
		return nil
	}
}

// save copies a request. It waits only if there is room neither in memory nor on the disk.
func (o *overflow) save(ctx context.Context, request []byte) (savedRequest, error) {
	size := int64(len(request))
	if !o.memory.TryAcquire(size) {
		if onDisk := o.saveOnDisk(request); onDisk != nil {
			return onDisk, nil
		}
		if err := o.memory.Acquire(ctx, size); err != nil {
			return nil, err
		}
	}
	return saveInMemory(request, func() { o.memory.Release(size) }), nil
}

// saveOnDisk returns nil if the request cannot be written to a file.
func (o *overflow) saveOnDisk(request []byte) savedRequest {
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
