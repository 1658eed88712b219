package workspacefs

import (
	"context"
	"errors"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

func (a *adapter) Read(_ <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	n := 0
	status := a.on(&in.InHeader, func(ctx context.Context, ino uint64) (err error) {
		n, err = a.fs.Read(ctx, ino, in.Offset, buf)
		return err
	})
	return fuse.ReadResultData(buf[:n]), status
}

// Writev serves WRITE. It is given one slice, because Handle passes each request as one.
func (a *adapter) Writev(_ <-chan struct{}, in *fuse.WriteIn, parts [][]byte) (uint32, fuse.Status) {
	ino, e, err := a.nodes.resolve(in.NodeId)
	if err == nil && len(parts[0]) != int(in.Size) {
		err = syscall.EINVAL
	}
	if err != nil {
		return 0, a.status(ino, err)
	}
	var mode vfs.WriteMode
	if in.WriteFlags&fuse.WRITE_KILL_SUIDGID != 0 {
		mode |= vfs.Unprivileged
	}
	ctx := a.contextOf(&in.InHeader)
	if e.staleSize && in.Flags&syscall.O_APPEND != 0 && in.WriteFlags&fuse.WRITE_CACHE == 0 {
		err = a.appendAfterChange(ctx, in, ino, parts[0], mode)
	} else {
		_, err = a.fs.Write(ctx, ino, in.Offset, parts[0], mode)
	}
	if in.WriteFlags&fuse.WRITE_CACHE != 0 && errors.Is(err, syscall.EROFS) {
		a.invalidateLater(in.NodeId) // or readers would go on seeing the mapped page
	}
	return in.Size, a.status(ino, err)
}

// appendAfterChange appends to a file that was changed from outside the mount. If a
// restore gave its name a new node, the data goes to that node. A log that was open during
// the restore thus continues under its name.
func (a *adapter) appendAfterChange(ctx context.Context, in *fuse.WriteIn, ino uint64, data []byte, mode vfs.WriteMode) error {
	target := ino
	if n, err := a.fs.Stat(ctx, shownIno(in.NodeId)); err == nil && n.Nlink > 0 {
		target = n.Ino
	} else if err != nil && !errors.Is(err, syscall.ESTALE) {
		return err
	}
	var offset uint64
	earlier, err := a.once(&in.InHeader, func(fs *vfs.FS) (err error) {
		offset, err = fs.Write(ctx, target, 0, data, mode|vfs.Append)
		return err
	})
	if id, known := a.nodes.find(target); err == nil && known && (earlier || offset != in.Offset || target != ino) {
		a.invalidateLater(id)
	}
	return err
}

func (a *adapter) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, _ uint64) error {
		err := a.fs.Fsync(ctx)
		if errors.Is(err, volume.ErrLeaseLost) {
			// Programs take EROFS from fsync to mean that there was nothing to do.
			return syscall.EIO
		}
		return err
	})
}

func (a *adapter) FsyncDir(cancel <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return a.Fsync(cancel, in)
}

func (a *adapter) Fallocate(_ <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	return a.on(&in.InHeader, func(ctx context.Context, ino uint64) error {
		return a.fs.Fallocate(ctx, ino, in.Offset, in.Length, in.Mode)
	})
}

func (a *adapter) Lseek(_ <-chan struct{}, in *fuse.LseekIn, out *fuse.LseekOut) fuse.Status {
	if in.Whence != unix.SEEK_DATA && in.Whence != unix.SEEK_HOLE {
		return fuse.EINVAL
	}
	return a.on(&in.InHeader, func(ctx context.Context, ino uint64) (err error) {
		out.Offset, err = a.fs.Seek(ctx, ino, in.Offset, in.Whence == unix.SEEK_HOLE)
		return err
	})
}

func (a *adapter) CopyFileRange(_ <-chan struct{}, in *fuse.CopyFileRangeIn) (copied uint32, status fuse.Status) {
	status = a.on(&in.InHeader, func(ctx context.Context, src uint64) error {
		dst, _, err := a.nodes.resolve(in.NodeIdOut)
		if err != nil {
			return err
		}
		n, err := a.fs.CopyRange(ctx, src, in.OffIn, dst, in.OffOut, in.Len)
		copied = uint32(n)
		return err
	})
	return copied, status
}
