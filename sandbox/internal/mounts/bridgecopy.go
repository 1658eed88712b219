package mounts

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/workspaces"
	"wsfs/tarutil"
)

// A disk's base is usually the hash of a tree. These are the other values.
const (
	readOnlyBase = "read-only"
	keptBase     = "kept" // it has been copied to a workspace of its own, or the workspace has a later state of it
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

// check asks the guest about its disk.
func (b *bridge) check(ctx context.Context) (proto.BridgeState, error) {
	disk, err := b.set.guest.Agent.CheckBridge(ctx, b.set.guest.Timeout)
	if err != nil {
		return disk, err
	}
	b.mirrors, b.owners = disk.Mirrors, vfs.OwnerMap{Stored: ownerOf(disk.Owners.Stored), Shown: ownerOf(disk.Owners.Shown)}
	if b.point.Number == 0 && len(disk.Point.Series) == len(b.point.Series) { // a guest must not bloat the record
		b.follows = disk.Point
	}
	return disk, nil
}

// reconcile makes the disk and a writable workspace the same, and loses the changes of neither.
// The caller holds b.copying. Jobs may be running only if the workspace is not ahead.
func (b *bridge) reconcile(ctx context.Context, running bool) (err error) {
	defer func() {
		if err == nil && b.behind.Swap(false) {
			b.set.claim.Notify("the workspace has caught up with the sandbox's disk")
		}
	}()
	root, release, err := committed(ctx, b.fs)
	defer release()
	if err != nil {
		return err
	}
	disk, err := b.check(ctx)
	if err != nil {
		return err
	}
	if last := b.set.claim.Record().Mirrored; disk.Pending && last.Point == disk.Point && last.Root == root {
		// The last persist has changed the workspace, and did not get to tell the guest.
		if err := b.setBase(baseOf(root), proto.Send{Point: disk.Point, Running: true}); err != nil {
			return err
		}
		disk.Base = baseOf(root)
	}
	if b.workspaceAhead = b.workspaceAhead && disk.Base != baseOf(root); b.workspaceAhead {
		if err := b.replaceDisk(ctx, disk, root); err != nil {
			return err
		}
		if disk, err = b.check(ctx); err != nil {
			return err
		}
	}
	if disk.Base == baseOf(root) && !disk.Changed && disk.Indexed == disk.Mirrors {
		return nil
	}
	send := b.nextSend(running)
	if root, err = b.persist(ctx, disk, b.fs, root, send); err != nil {
		return err
	}
	return b.setBase(baseOf(root), send)
}

// setBase goes on if its caller has gone. Otherwise the next start could find that the disk
// and the workspace have both changed.
func (b *bridge) setBase(base string, send proto.Send) error {
	return b.set.guest.Call(b.set.guest.Daemon, func(ctx context.Context) error {
		return b.set.guest.Agent.MarkBridge(ctx, proto.Base{Name: base, Send: send})
	})
}

// replaceDisk gives the workspace's tree to a disk that has another base. It first keeps what only
// the disk has.
func (b *bridge) replaceDisk(ctx context.Context, disk proto.BridgeState, root volume.Root) error {
	find := b.differencesFrom(disk, root)
	switch last := b.set.claim.Record().Mirrored; {
	case !disk.Changed:
	case last.Root == root && last.IsAfter(disk.Point):
		// The workspace is a later state of this very disk, whose host was lost.
		if err := b.setBase(keptBase, proto.Send{Point: disk.Point}); err != nil {
			return err
		}
	default:
		kept, err := b.keepDisk(ctx, disk, root)
		if err != nil {
			return fmt.Errorf("its disk and its workspace have both changed, and the disk's version cannot be kept: %w", err)
		}
		find = b.between(kept, root)
	}
	return b.hydrateRoot(ctx, root, find)
}

// keepDisk copies the disk's tree to a new workspace, unless it is empty or equals now, and returns
// that tree. The new workspace starts as a fork, so only what differs is uploaded.
func (b *bridge) keepDisk(ctx context.Context, disk proto.BridgeState, now volume.Root) (root volume.Root, err error) {
	const maxPrefix = 60 // leaves room for the rest
	p := b.set.provider
	name := volume.GeneratedName(b.set.guest.Sandbox[:min(len(b.set.guest.Sandbox), maxPrefix)] + "-unpersisted")
	if err := p.volumes.Fork(ctx, volume.Spec{Workspace: b.set.Workspace.name}, name); err != nil {
		return root, err
	}
	opts := volume.Options{Purpose: workspaces.Purpose(b.set.guest.Sandbox), Lease: p.workspaces.Lease}
	kept, err := vfs.Open(ctx, p.volumes, name, vfs.Options{Options: opts, Quota: p.workspaces.Quota})
	if err != nil {
		return root, errors.Join(err, p.workspaces.Delete(b.set.guest.Daemon, name))
	}
	send := b.nextSend(false)
	root, release, err := committed(ctx, kept)
	if err == nil {
		root, err = b.persist(ctx, disk, kept, root, send)
	}
	release()
	if err != nil || root == now || root.Inodes <= 1 { // the root directory counts
		err = errors.Join(err, kept.Close(b.set.guest.Daemon), p.workspaces.Delete(b.set.guest.Daemon, name))
	} else if err = kept.Close(b.set.guest.Daemon); err == nil {
		b.set.claim.Notify("the sandbox's disk and its workspace had both changed; the disk's version is kept as the workspace %s", name)
	}
	if err != nil {
		return root, err
	}
	return root, b.setBase(keptBase, send)
}

// archiveLimits lets an archive hold as much as a disk can.
func archiveLimits(diskBytes int64) tarutil.Limits {
	return tarutil.Limits{Bytes: max(diskBytes, tarutil.DefaultLimits().Bytes)}
}

func describeOmissions(o proto.Omissions) string {
	text := strings.Join(o.First, ", ")
	if more := o.Count - int64(len(o.First)); more > 0 {
		text += fmt.Sprintf(", and %d more", more)
	}
	return text
}
