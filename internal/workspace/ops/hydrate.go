package ops

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// HydrateOptions says how an archive becomes a workspace's tree. It crosses the control
// socket as JSON, so its fields cannot be renamed.
type HydrateOptions struct {
	tarutil.ReadOptions
	// Merge keeps the files that the archive does not name. By default they are removed.
	Merge bool
	// Owner, if set, owns every member, whatever the archive says.
	Owner *vfs.Owner
	// Adopt gives the members to the owner of the workspace's root, unless the
	// archive replaces that root. It suits a caller who is not root, and could
	// not otherwise write to them.
	Adopt bool
	// Swap is applied to the owners in the archive, and to those that its ACLs name.
	Swap vfs.OwnerMap
}

var fileTypes = map[tarutil.Type]uint32{
	tarutil.File: syscall.S_IFREG, tarutil.Dir: syscall.S_IFDIR, tarutil.Symlink: syscall.S_IFLNK, tarutil.FIFO: syscall.S_IFIFO,
	tarutil.Whiteout: syscall.S_IFCHR,
}

// Hydrated is the result of Hydrate.
type Hydrated struct {
	Summary tarutil.Summary
	Created bool   // Workspace.Created
	Kept    string // the snapshot of what was replaced, unless the workspace was new
}

// Overwrite is Hydrate that takes no snapshot of what it replaces. An archive of the tree
// as it is changes nothing.
func Overwrite(ctx context.Context, fs *vfs.FS, src io.Reader, opts HydrateOptions) error {
	_, err := Workspace{FS: fs}.hydrate(ctx, src, opts, nil)
	return err
}

// Hydrate gives the workspace the tree in an archive. It changes nothing unless the whole
// archive is valid. A bad archive is a *tarutil.Error.
func (w Workspace) Hydrate(ctx context.Context, src io.Reader, opts HydrateOptions) (Hydrated, error) {
	undo, kept := w.undoSnapshot("hydrate")
	summary, err := w.hydrate(ctx, src, opts, undo)
	if err != nil {
		return Hydrated{}, err
	}
	return Hydrated{Summary: summary, Created: w.Created, Kept: kept}, nil
}

func (w Workspace) hydrate(ctx context.Context, src io.Reader, opts HydrateOptions, undo *volume.Snapshot) (tarutil.Summary, error) {
	archive, err := tarutil.NewReader(ctx, src, opts.ReadOptions)
	if err != nil {
		return tarutil.Summary{}, fmt.Errorf("%w: %w", volume.ErrInvalid, err)
	}
	defer archive.Close()
	root, err := w.FS.Stat(ctx, vfs.RootIno)
	if err != nil {
		return tarutil.Summary{}, err
	}
	b, err := w.newBuilder(ctx)
	if err != nil {
		return tarutil.Summary{}, err
	}
	defer b.Close()
	b.ImpliedOwner = vfs.Owner{UID: uint32(os.Geteuid()), GID: uint32(os.Getegid())} // as with tar

	holes := holeBudget{limit: cmp.Or(opts.Limits.Bytes, tarutil.DefaultLimits().Bytes)}
	for first := true; ; first = false {
		e, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return tarutil.Summary{}, err
		}
		if first && opts.Adopt && opts.Owner == nil && (opts.Merge || e.Path != ".") {
			opts.Owner = &root.Owner
		}
		owner := opts.Swap.Swap(vfs.Owner{UID: e.UID, GID: e.GID})
		if opts.Owner != nil {
			owner = *opts.Owner
		}
		e.UID, e.GID = owner.UID, owner.GID
		if opts.Owner != nil || opts.Adopt && e.Path == "." {
			b.ImpliedOwner = owner
		}
		if err := addMember(b, archive, e, &opts.Swap, &holes); err != nil {
			return tarutil.Summary{}, explainHydrate(e.Path, err)
		}
	}

	if err := archive.CheckReplace(w.FS.Usage().Inodes > 1); err != nil && !opts.Merge { // the root directory counts
		return tarutil.Summary{}, err
	}
	return archive.Summary(), explainHydrate("", b.Install(undo, opts.Merge))
}

func addMember(b *vfs.Builder, archive *tarutil.Reader, e *tarutil.Entry, owners *vfs.OwnerMap, holes *holeBudget) error {
	if e.Type == tarutil.HardLink {
		return b.Link(e.Path, e.Link)
	}
	var xattrs []vfs.Xattr
	for name, value := range e.Xattrs {
		xattrs = append(xattrs, owners.SwapXattr(vfs.Xattr{Name: name, Value: value}))
	}
	spec := vfs.Inode{
		Mode: fileTypes[e.Type] | e.Mode, Owner: vfs.Owner{UID: e.UID, GID: e.GID},
		Mtime: vfs.TimeOf(e.ModTime), Size: uint64(e.Size), Target: e.Link,
	}
	err := b.Add(e.Path, spec, xattrs)
	for end := int64(0); err == nil && e.Size > 0; {
		offset, data, readErr := archive.ReadRun()
		if errors.Is(readErr, io.EOF) {
			break
		}
		if readErr != nil {
			return readErr
		}
		if !holes.spend(min(offset-end, offset%volume.ChunkSize), int64(len(data))) {
			return &tarutil.Error{Member: e.Path, Reason: "has so many tiny extents that storing them passes the limit on bytes; raise it with --max-bytes"}
		}
		err, end = b.Write(uint64(offset), data), offset+int64(len(data))
	}
	return err
}

// holeBudget bounds the zeros that are stored for holes within a chunk. The archive's
// limits count only data, so without this each byte of an archive could cost a chunk.
type holeBudget struct{ limit, spent int64 }

// spend counts the zeros before a run of data, and reports whether the budget allows them.
// An ordinary sparse file never uses the budget up. Its extents are whole blocks, and
// each block of data earns the zeros of a whole chunk.
func (h *holeBudget) spend(zeros, data int64) bool {
	h.spent += zeros - data*(volume.ChunkSize/vfs.BlockSize)
	return h.spent <= h.limit
}

// explainHydrate puts the filesystem's refusals into words.
func explainHydrate(member string, err error) error {
	if clash, ok := errors.AsType[*vfs.MergeError](err); ok {
		return &tarutil.Error{Member: clash.Path, Reason: "is a directory on one side only, and cannot be merged; remove the existing one first, or do not use --merge"}
	}
	errno, _ := err.(syscall.Errno) //nolint:errorlint // a wrapped one is not the filesystem's
	switch errno {
	case syscall.ENOSPC:
		return fmt.Errorf("the archive does not fit the workspace's quota: mount with a larger --quota, or raise the daemon's --workspace-quota or caps.workspace: %w", err)
	case syscall.E2BIG:
		return &tarutil.Error{Member: member, Reason: "has more extended attributes than a workspace allows a file: 256 KiB, with 64 KiB of names"}
	case syscall.EFBIG:
		return &tarutil.Error{Member: member, Reason: "is larger than the 1 PiB that a workspace allows a file"}
	}
	return err
}
