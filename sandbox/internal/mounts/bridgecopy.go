package mounts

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
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/workspaces"
	"wsfs/tarutil"
)

// A disk's base is usually the hash of a tree. These are the other values.
const (
	readOnlyBase = "read-only"
	keptBase     = "kept" // it has been copied to a workspace of its own
)

// ErrBridgeDoesNotFit reports that the guest has no room for its bridged workspace.
var ErrBridgeDoesNotFit = errcode.Errorf(errcode.Limit, "does not fit the free space of the root disk; remove files, or create a sandbox with a larger --disk")

func baseOf(root volume.Root) string { return fmt.Sprintf("%x", root.Ref.Hash[:]) }

func ownerOf(ids [2]uint32) vfs.Owner { return vfs.Owner{UID: ids[0], GID: ids[1]} }
func idsOf(o vfs.Owner) [2]uint32     { return [2]uint32{o.UID, o.GID} }

// committed commits a workspace, and pins its tree until release is called.
func committed(ctx context.Context, fs *vfs.FS) (root volume.Root, release func(), err error) {
	err = fs.Writer().Commit(ctx)
	root, release = fs.Writer().Pin()
	return root, release, err
}

// reconcile makes the disk and a writable workspace the same, and loses the
// changes of neither. The caller holds b.copying, and no job runs.
func (b *bridge) reconcile(ctx context.Context) error {
	root, release, err := committed(ctx, b.fs)
	defer release()
	if err != nil {
		return err
	}
	disk, err := b.set.guest.Agent.CheckBridge(ctx, b.set.guest.Timeout)
	if err != nil {
		return err
	}
	b.owners = vfs.OwnerMap{Stored: ownerOf(disk.Owners.Stored), Shown: ownerOf(disk.Owners.Shown)}
	sameBase := disk.Base == baseOf(root)
	if sameBase {
		b.workspaceAhead = false
	}
	switch {
	case sameBase && !disk.Changed:
		return nil
	case !b.workspaceAhead:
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
	root, release := b.fs.Writer().Pin()
	release()
	return b.setBase(baseOf(root))
}

// setBase goes on if its caller has gone. Otherwise the next start would find that the disk
// and the workspace have both changed.
func (b *bridge) setBase(base string) error {
	return b.set.guest.Call(b.set.guest.Daemon, func(ctx context.Context) error { return b.set.guest.Agent.MarkBridge(ctx, base) })
}

// archiveLimits lets an archive hold as much as a disk can.
func archiveLimits(diskBytes int64) tarutil.Limits {
	return tarutil.Limits{Bytes: max(diskBytes, tarutil.DefaultLimits().Bytes)}
}

// copyDisk makes a workspace hold the disk's tree. A bad archive changes nothing.
func (b *bridge) copyDisk(ctx context.Context, to *vfs.FS) error {
	set, r := b.set, b.set.claim.Record()
	opts := ops.HydrateOptions{ReadOptions: tarutil.ReadOptions{Limits: archiveLimits(r.DiskBytes)}, Swap: b.owners}
	return set.withoutNested(ctx, b.at.path, func() error {
		return set.guest.Stage("archive "+b.at.path, func() error {
			omitted, err := set.guest.Agent.ArchiveBridge(ctx, set.guest.Timeout, func(archive io.Reader) error {
				return ops.Overwrite(ctx, to, archive, opts)
			})
			if omitted.Count > 0 {
				set.claim.Notify("some of %s is only on the sandbox's disk: %s", b.at.path, describeOmissions(omitted))
			}
			//nolint:errorlint // an ENOSPC that is wrapped more deeply is from the host's disk, not the quota
			if set.provider.workspaces.Quota > 0 && errors.Unwrap(err) == syscall.ENOSPC {
				err = set.provider.workspaces.ErrOverQuota()
				set.audit("write", ".", err)
			}
			return err
		})
	})
}

// keepDisk copies the disk's tree to a new workspace, unless it is empty or equals now. The
// new one starts as a fork, so only what differs is uploaded.
func (b *bridge) keepDisk(ctx context.Context, now volume.Root) error {
	const maxPrefix = 60 // leaves room for the rest
	p := b.set.provider
	name := volume.GeneratedName(b.set.guest.Sandbox[:min(len(b.set.guest.Sandbox), maxPrefix)] + "-unpersisted")
	if err := p.volumes.Fork(ctx, volume.Spec{Workspace: b.set.Workspace.name}, name); err != nil {
		return err
	}
	opts := volume.Options{Purpose: workspaces.Purpose(b.set.guest.Sandbox), Lease: p.workspaces.Lease}
	kept, err := vfs.Open(ctx, p.volumes, name, vfs.Options{Options: opts, Quota: p.workspaces.Quota})
	if err != nil {
		return errors.Join(err, p.workspaces.Delete(b.set.guest.Daemon, name))
	}
	err = b.copyDisk(ctx, kept)
	root, release := kept.Writer().Pin()
	release()
	if err != nil || root == now || root.Inodes <= 1 { // the root directory counts
		err = errors.Join(err, kept.Close(b.set.guest.Daemon), p.workspaces.Delete(b.set.guest.Daemon, name))
	} else if err = kept.Close(b.set.guest.Daemon); err == nil {
		b.set.claim.Notify("the sandbox's disk and its workspace had both changed; the disk's version is kept as the workspace %s", name)
	}
	if err != nil {
		return err
	}
	return b.setBase(keptBase)
}

// hydrateRoot gives the disk the workspace's tree, which the caller has pinned.
func (b *bridge) hydrateRoot(ctx context.Context, root volume.Root) error {
	err := b.hydrate(ctx, vfs.At(b.set.provider.volumes, root), baseOf(root))
	b.workspaceAhead = err != nil
	return err
}

func (b *bridge) hydrate(ctx context.Context, tree *vfs.FS, base string) error {
	set, r := b.set, b.set.claim.Record()
	used := tree.Usage()
	if used.Bytes > r.DiskBytes {
		return errcode.Errorf(errcode.Limit, "the workspace, of %d bytes, does not fit a disk of %d bytes; create a sandbox with a larger --disk",
			used.Bytes, r.DiskBytes)
	}
	owners, err := tree.MapOwner(ctx, vfs.Owner(set.user))
	if err != nil {
		return err
	}
	update := proto.Base{Name: base, Owners: proto.Owners{Stored: idsOf(owners.Stored), Shown: idsOf(owners.Shown)}}
	opts := ops.PersistOptions{WriteOptions: tarutil.WriteOptions{Compression: tarutil.Plain, Limits: archiveLimits(r.DiskBytes), KeepUnfinished: true}}
	return set.withoutNested(ctx, b.at.path, func() error {
		return set.guest.Stage("hydrate "+b.at.path, func() error {
			var sent tarutil.Summary
			omitted, err := set.guest.Agent.UpdateBridge(ctx, set.guest.Timeout, update, func(archive io.Writer) (err error) {
				sent, err = ops.Persist(ctx, tree.Showing(owners), archive, opts)
				return err
			})
			if refused, ok := errors.AsType[*proto.Error](err); ok && refused.Code == proto.CodeNoSpace {
				return fmt.Errorf("the workspace, of %d bytes in %d files, %w", used.Bytes, used.Inodes, ErrBridgeDoesNotFit)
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

// keepOmitted keeps a snapshot of a tree that the disk could take only in part. The next
// persist would otherwise delete the rest from the workspace for good.
func (b *bridge) keepOmitted(ctx context.Context, base string, omitted proto.Omissions) error {
	if len(omitted.First) == 0 {
		return nil
	}
	lacks := fmt.Sprintf("the sandbox's disk cannot hold all of %s: %s", b.at.path, describeOmissions(omitted))
	if b.at.readOnly {
		b.set.claim.Notify("%s", lacks)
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
	b.set.claim.Notify("%s; the snapshot %s has everything", lacks, kept.Name)
	return nil
}

func describeOmissions(o proto.Omissions) string {
	text := strings.Join(o.First, ", ")
	if more := o.Count - int64(len(o.First)); more > 0 {
		text += fmt.Sprintf(", and %d more", more)
	}
	return text
}
