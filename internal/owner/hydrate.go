package owner

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"wsfs/internal/vfs"
	"wsfs/internal/volume"
	"wsfs/tarutil"
)

var fileTypes = map[tarutil.Type]uint32{
	tarutil.File: syscall.S_IFREG, tarutil.Dir: syscall.S_IFDIR, tarutil.Symlink: syscall.S_IFLNK, tarutil.FIFO: syscall.S_IFIFO,
}

func hydrate(ctx context.Context, fs *vfs.FS, req Request, src io.Reader) (Reply, error) {
	opts := req.Hydrate
	archive, err := tarutil.NewReader(ctx, src, opts.ReadOptions)
	if err != nil {
		return Reply{}, fmt.Errorf("%w: %w", volume.ErrInvalid, err)
	}
	defer archive.Close()
	root, err := fs.Stat(ctx, vfs.RootIno)
	if err != nil {
		return Reply{}, err
	}
	b, err := fs.NewBuilder(ctx)
	if err != nil {
		return Reply{}, err
	}
	defer b.Close()
	b.ImpliedOwner = vfs.Owner{UID: uint32(os.Geteuid()), GID: uint32(os.Getegid())} // as with tar
	b.Veto = func(before, after volume.Root) error {
		return keepSubmounts(ctx, fs.Store(), req.mountpoint, before, after)
	}

	for first := true; ; first = false {
		e, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return Reply{}, err
		}
		if first && opts.Adopt && opts.Owner == nil && (opts.Merge || e.Path != ".") {
			opts.Owner = &root.Owner
		}
		if opts.Owner != nil {
			e.UID, e.GID = opts.Owner.UID, opts.Owner.GID
		}
		if opts.Owner != nil || opts.Adopt && e.Path == "." {
			b.ImpliedOwner = vfs.Owner{UID: e.UID, GID: e.GID}
		}
		if err := addMember(b, archive, e); err != nil {
			return Reply{}, explain(e.Path, err)
		}
	}

	reply := Reply{Summary: archive.Summary()}
	var keep *volume.Snapshot
	if !req.fresh {
		keep = keeping(OpHydrate)
		reply.Snapshot = keep.Name
	}
	return reply, explain("", b.Install(keep, opts.Merge))
}

func addMember(b *vfs.Builder, archive *tarutil.Reader, e *tarutil.Entry) error {
	if e.Type == tarutil.HardLink {
		return b.Link(e.Path, e.Link)
	}
	var xattrs []vfs.Xattr
	for name, value := range e.Xattrs {
		xattrs = append(xattrs, vfs.Xattr{Name: name, Value: value})
	}
	spec := vfs.Inode{
		Mode: fileTypes[e.Type] | e.Mode, Owner: vfs.Owner{UID: e.UID, GID: e.GID},
		Mtime: vfs.TimeOf(e.ModTime), Size: uint64(e.Size), Target: e.Link,
	}
	err := b.Add(e.Path, spec, xattrs)
	for err == nil && e.Size > 0 {
		offset, data, readErr := archive.ReadRun()
		if errors.Is(readErr, io.EOF) {
			break
		} else if err = readErr; err == nil {
			err = b.Write(uint64(offset), data)
		}
	}
	return err
}

// explain puts the filesystem's refusals into words.
func explain(member string, err error) error {
	if clash, ok := errors.AsType[*vfs.MergeError](err); ok {
		return &tarutil.Error{Member: clash.Path, Reason: "is a directory on one side only, and cannot be merged; remove the existing one first, or do not use --merge"}
	}
	errno, _ := err.(syscall.Errno) //nolint:errorlint // a wrapped one is not the filesystem's
	switch errno {
	case syscall.ENOSPC:
		return fmt.Errorf("the archive does not fit the workspace's quota: mount with a larger --quota: %w", err)
	case syscall.E2BIG:
		return &tarutil.Error{Member: member, Reason: "has more extended attributes than a workspace allows a file: 256 KiB, with 64 KiB of names"}
	case syscall.EFBIG:
		return &tarutil.Error{Member: member, Reason: "is larger than the 1 PiB that a workspace allows a file"}
	}
	return err
}
