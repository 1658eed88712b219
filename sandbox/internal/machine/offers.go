package machine

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/storage/journal"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/vmm"
)

const (
	firstRetry, longestRetry = 100 * time.Millisecond, 2 * time.Second

	// missingLimit is how long the store may say that a pack does not exist before that is believed.
	missingLimit = 30 * time.Second

	// A guest counts as waiting for the store once a call has taken slowCall, and for catchingUp
	// after that call has ended.
	slowCall, catchingUp = time.Second, 3 * time.Second
)

// offers is the files that one VM's monitor may open.
type offers struct {
	sandbox
	withdraw []func()
	notified sync.Once

	slowCalls    atomic.Int32
	lastSlowCall atomic.Pointer[time.Time] // when it ended
}

func (o *offers) waiting() bool {
	if o.slowCalls.Load() > 0 {
		return true
	}
	ended := o.lastSlowCall.Load()
	return ended != nil && time.Since(*ended) < catchingUp
}

// timeCall counts a call as slow if done is not called soon.
func (o *offers) timeCall() (done func()) {
	timer := time.AfterFunc(slowCall, func() { o.slowCalls.Add(1) })
	return func() {
		if !timer.Stop() {
			o.lastSlowCall.Store(new(time.Now()))
			o.slowCalls.Add(-1)
		}
	}
}

func (o *offers) offer(name string, file vmm.File) {
	o.withdraw = append(o.withdraw, o.Server.Offer(name, file))
}

func (o *offers) withdrawAll() {
	for _, withdraw := range o.withdraw {
		withdraw()
	}
	o.withdraw = nil
}

// patiently repeats a call on a file for as long as the store is away. A guest takes a failed read
// for a broken disk, and a failed read of memory ends its monitor. It honours pack.NoWait.
func (o *offers) patiently(ctx context.Context, name string, call func(context.Context) error) error {
	err := call(pack.NoWait)
	if err == nil {
		return nil
	} else if pack.IsNoWait(ctx) {
		return pack.ErrWouldWait
	}
	defer o.timeCall()()
	for began, wait := time.Now(), firstRetry; ; wait = min(2*wait, longestRetry) {
		switch err = call(ctx); {
		case err == nil || ctx.Err() != nil:
			return err
		case errors.Is(err, journal.ErrDiskFull):
			return syscall.ENOSPC // the monitor tries again
		case errors.Is(err, volume.ErrLeaseLost) || errors.Is(err, journal.ErrDropped):
			o.guest.Disconnect(fmt.Errorf("the root disk of sandbox %s cannot be written: %w", o.guest.Sandbox, err))
			return err
		case errors.Is(err, pack.ErrDamaged) && (!errors.Is(err, pack.ErrMissing) || time.Since(began) > missingLimit):
			o.notified.Do(func() { o.claim.Notify("a part of its file %s cannot be read from the store: %v", name, err) })
			return err
		}
		if !sleep(ctx, wait) {
			return context.Cause(ctx)
		}
	}
}

// storedFile is a file of a VM workspace, as a vmm.File.
type storedFile struct {
	offers    *offers
	tree      *vfs.FS
	name      string
	ino       uint64
	size      int64
	scattered bool // its reads follow no order
}

func (o *offers) file(ctx context.Context, tree *vfs.FS, name string) (*storedFile, error) {
	inode, err := tree.Resolve(ctx, name)
	if err != nil {
		return nil, fmt.Errorf("find the stored file %s: %w", name, err)
	}
	return &storedFile{offers: o, tree: tree, name: name, ino: inode.Ino, size: int64(inode.Size)}, nil
}

func (f *storedFile) Size() int64 { return f.size }

func (f *storedFile) Read(ctx context.Context, offset int64, dst []byte) error {
	read := f.tree.Read
	if f.scattered {
		read = f.tree.ReadScattered
	}
	return f.offers.patiently(ctx, f.name, func(ctx context.Context) error {
		_, err := read(ctx, f.ino, uint64(offset), dst)
		return err
	})
}

// writableFile is a storedFile of the current tree, as a vmm.Disk.
type writableFile struct{ *storedFile }

func (f writableFile) Write(ctx context.Context, offset int64, data []byte) error {
	return f.offers.patiently(ctx, f.name, func(ctx context.Context) error {
		_, err := f.tree.Write(ctx, f.ino, uint64(offset), data, 0)
		return err
	})
}

func (f writableFile) Discard(ctx context.Context, offset, length int64) error {
	return f.offers.patiently(ctx, f.name, func(ctx context.Context) error {
		return f.tree.Fallocate(ctx, f.ino, uint64(offset), uint64(length), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE)
	})
}

// Flush reaches the host's disk. The store follows within seconds.
func (f writableFile) Flush(ctx context.Context) error { return f.tree.Writer().SyncLocal(ctx) }
