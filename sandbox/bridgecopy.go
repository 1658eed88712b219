package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"syscall"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/persist"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// The bases of a disk that are no tree of a writable workspace.
const (
	readOnlyBase = "read-only"
	keptBase     = "kept" // it has been copied to a workspace of its own
)

var errDiskFull = errcode.Errorf(errcode.Limit, "does not fit the free space of the root disk; remove files, or create a sandbox with a larger --disk")

func baseOf(root volume.Root) string { return fmt.Sprintf("%x", root.Ref.Hash[:]) }

func ownerOf(ids [2]uint32) vfs.Owner { return vfs.Owner{UID: ids[0], GID: ids[1]} }
func idsOf(o vfs.Owner) [2]uint32     { return [2]uint32{o.UID, o.GID} }

// committed commits a workspace, and holds its tree until release is called.
func committed(ctx context.Context, fs *vfs.FS) (root volume.Root, release func(), err error) {
	err = fs.Writer().Commit(ctx)
	root, release = fs.Writer().Hold()
	return root, release, err
}

// reconcile makes the disk and a writable workspace the same, and loses the
// changes of neither. The caller has the turn, and no job runs.
func (b *bridge) reconcile(ctx context.Context) error {
	root, release, err := committed(ctx, b.fs)
	defer release()
	if err != nil {
		return err
	}
	disk, err := b.v.guest.CheckBridge(ctx, b.v.m.opts.GuestTimeout)
	if err != nil {
		return err
	}
	b.owners = vfs.OwnerMap{Stored: ownerOf(disk.Owners.Stored), Shown: ownerOf(disk.Owners.Shown)}
	based := disk.Base == baseOf(root)
	switch b.foreign = b.foreign && !based; {
	case based && !disk.Changed:
		return nil
	case !b.foreign:
		return b.persist(ctx)
	case disk.Changed:
		if err := b.keepDisk(ctx, root); err != nil {
			return fmt.Errorf("its disk and its workspace have both changed, and the disk's version cannot be kept: %w", err)
		}
	}
	return b.hydrateRoot(ctx, root)
}

func (b *bridge) persist(ctx context.Context) error {
	if err := b.copyDisk(ctx, b.fs); err != nil {
		return err
	}
	root, release := b.fs.Writer().Hold()
	release()
	return b.mark(baseOf(root))
}

// mark outlives its caller, or the next start would find that both have changed.
func (b *bridge) mark(base string) error {
	return b.v.steps(b.v.m.ctx, func(ctx context.Context) error { return b.v.guest.MarkBridge(ctx, base) })
}

// archiveLimits lets an archive hold as much as a disk can.
func archiveLimits(diskBytes int64) tarutil.Limits {
	return tarutil.Limits{Bytes: max(diskBytes, tarutil.DefaultLimits().Bytes)}
}

// copyDisk makes a workspace hold the disk's tree. A bad archive changes nothing.
func (b *bridge) copyDisk(ctx context.Context, to *vfs.FS) error {
	v, r := b.v, b.v.claim.record()
	opts := control.HydrateOptions{ReadOptions: tarutil.ReadOptions{Limits: archiveLimits(r.DiskBytes)}, Swap: b.owners}
	return v.withoutNested(ctx, b.at.path, func() error {
		return v.stage("archive "+b.at.path, func() error {
			omitted, err := v.guest.ArchiveBridge(ctx, v.m.opts.GuestTimeout, func(archive io.Reader) error {
				return control.Overwrite(ctx, to, archive, opts)
			})
			if omitted.Count > 0 {
				v.claim.notify("some of %s is only on the sandbox's disk: %s", b.at.path, describeOmissions(omitted))
			}
			//nolint:errorlint // one that lies deeper is of the host's own disk
			if v.m.opts.WorkspaceQuota > 0 && errors.Unwrap(err) == syscall.ENOSPC {
				err = v.m.errOverQuota()
				v.audit("write", ".", err)
			}
			return err
		})
	})
}

// keepDisk copies the disk's tree to a new workspace, unless it is empty or the tree now.
// That starts as a fork, so only what differs is uploaded.
func (b *bridge) keepDisk(ctx context.Context, now volume.Root) error {
	const maxPrefix = 60 // leaves room for the rest
	m := b.v.m
	name := volume.GeneratedName(b.v.name[:min(len(b.v.name), maxPrefix)] + "-unpersisted")
	if err := m.store.Fork(ctx, volume.Spec{Workspace: b.v.workspace.name}, name); err != nil {
		return err
	}
	opts := volume.Options{Purpose: "sandbox " + b.v.name, Lease: m.opts.Lease}
	kept, err := vfs.Open(ctx, m.store, name, vfs.Options{Options: opts, Quota: m.opts.WorkspaceQuota})
	if err != nil {
		return errors.Join(err, m.deleteWorkspace(m.ctx, name))
	}
	err = b.copyDisk(ctx, kept)
	root, release := kept.Writer().Hold()
	release()
	if err != nil || root == now || root.Inodes <= 1 { // the root directory counts
		err = errors.Join(err, kept.Close(m.ctx), m.deleteWorkspace(m.ctx, name))
	} else if err = kept.Close(m.ctx); err == nil {
		b.v.claim.notify("the sandbox's disk and its workspace had both changed; the disk's version is kept as the workspace %s", name)
	}
	if err != nil {
		return err
	}
	return b.mark(keptBase)
}

// hydrateRoot gives the disk the workspace's tree, which the caller holds.
func (b *bridge) hydrateRoot(ctx context.Context, root volume.Root) error {
	err := b.hydrate(ctx, vfs.At(b.v.m.store, root), baseOf(root))
	b.foreign = err != nil
	return err
}

func (b *bridge) hydrate(ctx context.Context, tree *vfs.FS, base string) error {
	v, r := b.v, b.v.claim.record()
	used := tree.Usage()
	if used.Bytes > r.DiskBytes {
		return errcode.Errorf(errcode.Limit, "the workspace, of %d bytes, does not fit a disk of %d bytes; create a sandbox with a larger --disk",
			used.Bytes, r.DiskBytes)
	}
	owners, err := tree.MapOwner(ctx, v.user.owner())
	if err != nil {
		return err
	}
	update := proto.Base{Name: base, Owners: proto.Owners{Stored: idsOf(owners.Stored), Shown: idsOf(owners.Shown)}}
	opts := persist.Options{WriteOptions: tarutil.WriteOptions{Compression: tarutil.Plain, Limits: archiveLimits(r.DiskBytes), KeepUnfinished: true}}
	return v.withoutNested(ctx, b.at.path, func() error {
		return v.stage("hydrate "+b.at.path, func() error {
			var sent tarutil.Summary
			omitted, err := v.guest.UpdateBridge(ctx, v.m.opts.GuestTimeout, update, func(archive io.Writer) (err error) {
				sent, err = persist.WriteTree(ctx, tree.Showing(owners), archive, opts)
				return err
			})
			if refused, ok := errors.AsType[*proto.Error](err); ok && refused.Code == proto.CodeNoSpace {
				return fmt.Errorf("the workspace, of %d bytes in %d files, %w", used.Bytes, used.Inodes, errDiskFull)
			} else if err != nil {
				return err
			}
			b.owners = owners
			for _, report := range []tarutil.Report{sent.LeftOut, sent.Changed} {
				for _, note := range report.First[:min(len(report.First), proto.MaxOmissions)] {
					omitted.First = append(omitted.First, fmt.Sprintf("%.200q: %s", note.Path, note.Reason))
				}
				omitted.Count += report.Count
			}
			return b.keepOmitted(ctx, base, omitted)
		})
	})
}

// keepOmitted makes sure of a snapshot of a tree that the disk has only in part,
// since the next persist takes the rest out of the workspace.
func (b *bridge) keepOmitted(ctx context.Context, base string, omitted proto.Omissions) error {
	if len(omitted.First) == 0 {
		return nil
	}
	lacks := fmt.Sprintf("the sandbox's disk cannot hold all of %s: %s", b.at.path, describeOmissions(omitted))
	if b.at.readOnly {
		b.v.claim.notify("%s", lacks)
		return nil
	}
	all, err := b.fs.Writer().Snapshots(ctx)
	if err != nil {
		return err
	}
	i := slices.IndexFunc(all, func(s volume.Snapshot) bool { return s.Kind == volume.KindReplaced && baseOf(s.Root) == base })
	kept := volume.Snapshot{Name: volume.GeneratedName("before-bridge"), Kind: volume.KindReplaced}
	if i >= 0 {
		kept = all[i]
	} else if _, err := b.fs.Writer().Snapshot(ctx, kept); err != nil {
		return err
	}
	b.v.claim.notify("%s; the snapshot %s has everything", lacks, kept.Name)
	return nil
}

func describeOmissions(o proto.Omissions) string {
	text := strings.Join(o.First, ", ")
	if more := o.Count - int64(len(o.First)); more > 0 {
		text += fmt.Sprintf(", and %d more", more)
	}
	return text
}
