package mounts

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/mirror"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// finder returns the paths at which the disk differs from a tree, as the guest is to see it.
type finder func(ctx context.Context, tree *vfs.FS) (*mirror.Paths, error)

// differencesFrom returns the cheapest finder for a disk that is to get the tree root, or nil if the
// disk has nothing of use.
func (b *bridge) differencesFrom(disk proto.BridgeState, root volume.Root) finder {
	if disk.Base == "" {
		return nil
	}
	for _, known := range []volume.Root{b.paused, b.set.claim.Record().Mirrored.Root} {
		if !disk.Changed && disk.Base == baseOf(known) {
			return b.between(known, root)
		}
	}
	return b.compare
}

// between is the finder for a disk that holds the tree before, which may have been collected.
func (b *bridge) between(before, after volume.Root) finder {
	return func(ctx context.Context, tree *vfs.FS) (*mirror.Paths, error) {
		paths, err := mirror.Between(ctx, b.set.provider.volumes, before, after)
		if errors.Is(err, pack.ErrDamaged) {
			return b.compare(ctx, tree)
		}
		return paths, err
	}
}

// compare is the finder that has the guest read its files.
func (b *bridge) compare(ctx context.Context, tree *vfs.FS) (paths *mirror.Paths, err error) {
	err = b.set.guest.Agent.CompareBridge(ctx, b.set.guest.Timeout,
		func(listing io.Writer) error { return mirror.List(ctx, tree, listing) },
		func(result io.Reader) (err error) {
			paths, err = mirror.ReadPaths(result)
			return err
		})
	return paths, err
}

// hydrateRoot gives the disk the workspace's tree, which the caller has pinned.
func (b *bridge) hydrateRoot(ctx context.Context, root volume.Root, find finder) error {
	err := b.hydrate(ctx, vfs.At(b.set.provider.volumes, root), baseOf(root), find)
	b.workspaceAhead = err != nil
	return err
}

// hydrate gives the disk what find says that it lacks of a tree, or else all of it.
func (b *bridge) hydrate(ctx context.Context, tree *vfs.FS, base string, find finder) error {
	set, r := b.set, b.set.claim.Record().AtBoot() // this may be that boot
	used := tree.Usage()
	if used.Bytes > r.DiskBytes {
		return errcode.Errorf(errcode.Limit, "the workspace, of %d bytes, does not fit a disk of %d bytes; give the sandbox a larger --disk",
			used.Bytes, r.DiskBytes)
	}
	owners, err := tree.MapOwner(ctx, vfs.Owner(set.user))
	if err != nil {
		return err
	}
	tree = tree.Showing(owners)
	update := proto.Base{Name: base, Owners: proto.Owners{Stored: idsOf(owners.Stored), Shown: idsOf(owners.Shown)}}
	write := ops.Persist
	if find != nil && b.mirrors && owners == b.owners {
		if paths, err := find(ctx, tree); err == nil {
			write, update.Patch = paths.WritePatch, true
		} else if !errors.Is(err, mirror.ErrTooManyPaths) {
			return fmt.Errorf("compare %s with the workspace: %w", b.at.path, err)
		}
	}
	opts := ops.PersistOptions{WriteOptions: tarutil.WriteOptions{
		Compression: tarutil.Plain, Limits: archiveLimits(r.DiskBytes), KeepUnfinished: true, AllLinks: true,
		NoWhiteouts: !b.mirrors, // an agent that cannot mirror refuses them
	}}
	return set.withoutNested(ctx, b.at.path, func() error {
		return set.guest.Stage("hydrate "+b.at.path, func() error {
			var sent tarutil.Summary
			omitted, err := set.guest.Agent.UpdateBridge(ctx, set.guest.Timeout, update, func(archive io.Writer) (err error) {
				sent, err = write(ctx, tree, archive, opts)
				return err
			})
			if refused, ok := errors.AsType[*proto.Error](err); ok && refused.Code == proto.CodeNoSpace {
				return fmt.Errorf("the workspace, of %d bytes in %d files, %w", used.Bytes, used.Inodes, ErrBridgeDoesNotFit)
			} else if err != nil {
				return err
			}
			b.owners = owners
			omitted.AddSummary(sent)
			return b.keepOmitted(ctx, base, omitted)
		})
	})
}

// keepOmitted keeps a snapshot of a tree that the disk could take only in part. A later
// persist could otherwise delete the rest from the workspace for good.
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
