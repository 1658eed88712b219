package machinefs

import (
	"context"
	"log/slog"
	"os"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/fuse/device"
	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/storage/pack"
)

const (
	// forever is how long the kernel may keep a name and its size, which never change.
	forever   = 10 * 365 * 24 * time.Hour
	blockSize = 4096

	// abandonedPoll is how often a request that waits checks that it is still wanted.
	abandonedPoll = 500 * time.Millisecond
)

// Without OPEN, the kernel keeps a file's pages from one open to the next. Each of these requests
// may run twice, so a successor need not know how far its predecessor got.
var served = dispatch.Opcodes(fusemsg.Lookup, fusemsg.GetAttr, fusemsg.StatFs, fusemsg.Read, fusemsg.Write, fusemsg.Fsync, fusemsg.Fallocate)

// adapter answers the kernel's requests from the offers.
type adapter struct {
	fuse.RawFileSystem
	offers    *offers
	contextOf dispatch.ContextFunc
	leaving   context.Context // ends when the requests that wait are left to a successor
	log       *slog.Logger
}

// on serves a request on its node's file.
func (a *adapter) on(h *fuse.InHeader, call func(context.Context, File) error) fuse.Status {
	ctx := a.contextOf(h)
	if !pack.IsNoWait(ctx) {
		var release func()
		ctx, release = until(ctx, a.leaving)
		defer release()
		go releaseIfAbandoned(ctx, h.Pid, release)
	}
	err := a.offers.use(ctx, h.NodeId, call)
	switch {
	case err == nil:
		return fuse.OK
	case a.leaving.Err() != nil:
		return dispatch.MustWait // so it gets no answer, and stays in the inbox
	case ctx.Err() != nil:
		return fuse.EIO // nobody waits for it
	}
	status, report := dispatch.Status(dispatch.Workspace, err)
	if report {
		a.log.Error("cannot serve a VM's file", "error", err)
	}
	return status
}

// releaseIfAbandoned ends a request that no program waits for. The kernel never interrupts its own
// read-ahead, which takes up the places of all VMs, and which the exit of a monitor on KVM may wait for.
func releaseIfAbandoned(ctx context.Context, thread uint32, release func()) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(abandonedPoll):
			if device.Abandoned(thread) {
				release()
			}
		}
	}
}

// onDisk is on for a request that changes a range of the file.
func (a *adapter) onDisk(h *fuse.InHeader, offset, length uint64, call func(context.Context, Disk) error) fuse.Status {
	return a.on(h, func(ctx context.Context, file File) error {
		disk, ok := file.(Disk)
		if !ok {
			return syscall.EROFS
		} else if size := uint64(disk.Size()); offset > size || length > size-offset {
			return syscall.EFBIG
		}
		return call(ctx, disk)
	})
}

var owner = fuse.Owner{Uid: uint32(os.Geteuid()), Gid: uint32(os.Getegid())}

// attrOf shows every file as writable, since QEMU opens even privately mapped memory for writing.
func attrOf(node uint64, file File) fuse.Attr {
	size := uint64(file.Size())
	return fuse.Attr{Ino: node, Mode: unix.S_IFREG | 0o600, Nlink: 1, Owner: owner, Size: size, Blocks: size / 512, Blksize: blockSize}
}

func (a *adapter) Lookup(_ <-chan struct{}, _ *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	node := nodeOf(name)
	o, _ := a.offers.take(node)
	if o == nil {
		return fuse.ENOENT
	}
	defer o.calls.Done()
	out.NodeId, out.Attr = node, attrOf(node, o.file)
	out.SetEntryTimeout(forever)
	out.SetAttrTimeout(forever)
	return fuse.OK
}

func (a *adapter) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.SetTimeout(forever)
	if in.NodeId == dispatch.RootAlias {
		out.Attr = fuse.Attr{Ino: fuse.FUSE_ROOT_ID, Mode: unix.S_IFDIR | 0o700, Nlink: 2, Owner: owner}
		return fuse.OK
	}
	return a.on(&in.InHeader, func(_ context.Context, file File) error {
		out.Attr = attrOf(in.NodeId, file)
		return nil
	})
}

func (a *adapter) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	*out = fuse.StatfsOut{Bsize: blockSize, Frsize: blockSize, NameLen: unix.NAME_MAX}
	return fuse.OK
}

func (a *adapter) Read(_ <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	var data []byte
	status := a.on(&in.InHeader, func(ctx context.Context, file File) error {
		size := uint64(file.Size())
		if in.Offset >= size {
			return nil
		}
		data = buf[:min(uint64(len(buf)), uint64(in.Size), size-in.Offset)]
		return file.Read(ctx, int64(in.Offset), data)
	})
	return fuse.ReadResultData(data), status
}

// Writev serves WRITE. It is given one slice, because Handle passes each request as one.
func (a *adapter) Writev(_ <-chan struct{}, in *fuse.WriteIn, parts [][]byte) (uint32, fuse.Status) {
	data := parts[0]
	return uint32(len(data)), a.onDisk(&in.InHeader, in.Offset, uint64(len(data)), func(ctx context.Context, disk Disk) error {
		return disk.Write(ctx, int64(in.Offset), data)
	})
}

func (a *adapter) Fallocate(_ <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	if mode := in.Mode &^ unix.FALLOC_FL_KEEP_SIZE; mode != unix.FALLOC_FL_PUNCH_HOLE && mode != unix.FALLOC_FL_ZERO_RANGE {
		return fuse.ENOTSUP
	}
	return a.onDisk(&in.InHeader, in.Offset, in.Length, func(ctx context.Context, disk Disk) error {
		return disk.Discard(ctx, int64(in.Offset), int64(in.Length))
	})
}

func (a *adapter) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, file File) error {
		disk, ok := file.(Disk)
		if !ok {
			return nil
		} else if pack.IsNoWait(ctx) {
			return pack.ErrWouldWait // for the host's disk, which would delay every other VM
		}
		return disk.Flush(ctx)
	})
}
