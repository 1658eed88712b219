package mounts

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
)

// bridge is a workspace that lives on the guest's own disk. A persist brings the disk's changes
// to the workspace, and a hydrate does the opposite. The guest remembers its base: the tree at
// which the two were last the same. A job's write and fsync reach only that disk, and get to the
// store with the next persist, which keepMirroring makes within seconds.
type bridge struct {
	set *Set
	at  site
	fs  *vfs.FS // the workspace, without calls to Suspend when the bridge itself replaces its tree

	behind atomic.Bool // a notice has said that the workspace lacks writes, and none that it has them

	// copying is a lock that is held while the two are compared or copied. It guards the
	// fields below. Others who replace the tree take it within vfs.FS.Replace.
	copying chan struct{}

	// workspaceAhead is set while the workspace may have changes that the disk lacks.
	// Otherwise the disk is the newer one, even if a persist has failed halfway.
	workspaceAhead bool

	// owners is the pair of owners that the last hydrate swapped.
	owners vfs.OwnerMap

	mirrors bool          // the agent can work by difference; a released one copies whole trees
	point   proto.Point   // of the last persist
	cost    time.Duration // of that too
	follows proto.Point   // the disk's, before the first persist
	paused  volume.Root   // the tree at the pause that the guest has resumed from
	adopted bool          // until catchUp

	toldOfOmissions bool
}

func newBridge(set *Set, at site) *bridge {
	return &bridge{set: set, at: at, copying: make(chan struct{}, 1), point: proto.Point{Series: record.NewID()}}
}

func (b *bridge) site() site { return b.at }

func (b *bridge) attach(ctx context.Context, state *saved.Mount) (err error) {
	w := b.set.Workspace
	b.fs = w.fs.Unwatched()
	if state == nil {
		err = b.boot(ctx)
	} else {
		b.paused, b.workspaceAhead, err = w.sincePause(ctx, state.Snapshot)
	}
	if err != nil {
		return err
	}
	return w.fs.Watch(ctx, b, nil)
}

func (b *bridge) adopt(ctx context.Context) error {
	b.fs, b.adopted = b.set.Workspace.fs.Unwatched(), !b.at.readOnly
	return b.set.Workspace.fs.Watch(ctx, b, nil)
}

// boot fills the disk of a guest that has just booted. It does not thaw after a failure,
// so that the disk still shows that no job has run on it.
func (b *bridge) boot(ctx context.Context) error {
	thaw, err := b.set.guest.Freeze(ctx)
	if err == nil {
		spec := proto.Mount{Path: b.at.path, ReadOnly: b.at.readOnly}
		err = b.set.guest.Call(ctx, func(ctx context.Context) error { return b.set.guest.Agent.MountBridge(ctx, spec) })
	}
	if err != nil {
		return err
	}
	b.workspaceAhead = true
	if err := b.fillDisk(ctx); err != nil {
		return err
	}
	return thaw()
}

func (b *bridge) fillDisk(ctx context.Context) error {
	if b.at.readOnly {
		return b.hydrateReadOnly(ctx)
	}
	if err := b.reconcile(ctx, false); err != nil {
		return b.unlessDiskAhead(err)
	}
	if err := b.updateOwners(ctx); err != nil {
		b.set.claim.Notify("the files in %s may not belong to the sandbox's user: %v", b.at.path, err)
	}
	return nil
}

// hydrateReadOnly renews the disk's copy of a workspace that never changes. A
// disk that is too full for that keeps the copy that it has.
func (b *bridge) hydrateReadOnly(ctx context.Context) error {
	disk, err := b.check(ctx)
	if err != nil {
		return err
	}
	err = b.hydrate(ctx, b.fs, readOnlyBase, b.differencesFrom(disk, volume.Root{}))
	if !errors.Is(err, ErrBridgeDoesNotFit) || disk.Base != readOnlyBase {
		return err
	}
	b.set.claim.Notify("the root disk is too full to copy %s again, so it is as the last run left it", b.at.path)
	return nil
}

// unlessDiskAhead turns the error of a reconcile into a notice, if only the persist has failed.
// The sandbox must run then, since only a job can remove the files that made it fail.
func (b *bridge) unlessDiskAhead(err error) error {
	if err == nil || b.workspaceAhead {
		return err
	}
	b.tellBehind(err)
	return nil
}

// tellBehind may be called without b.copying. The next reconcile that succeeds takes it back.
func (b *bridge) tellBehind(cause error) {
	b.set.claim.Notify("the latest writes to %s are only on the sandbox's disk: %v", b.at.path, cause)
	b.behind.Store(true)
}

// updateOwners hydrates the disk again if the root's owner, or the IDs of the sandbox's
// user, have changed since the last hydrate. The disk must equal the workspace.
func (b *bridge) updateOwners(ctx context.Context) error {
	owners, err := b.fs.MapOwner(ctx, vfs.Owner(b.set.user))
	if err != nil || owners == b.owners {
		return err
	}
	root, release := b.fs.Writer().Pin()
	defer release()
	return b.hydrateRoot(ctx, root, nil)
}

func (b *bridge) catchUp(ctx context.Context) error {
	if b.adopted {
		// The dead daemon may have been copying, in either direction.
		b.adopted, b.workspaceAhead = false, true
		if err := b.set.guest.Call(ctx, b.set.guest.Agent.Freeze); err != nil {
			return err
		}
		return b.unlessDiskAhead(b.collect(ctx))
	} else if !b.workspaceAhead {
		return nil
	}
	return b.collect(ctx)
}

func (b *bridge) collect(ctx context.Context) error {
	if b.at.readOnly {
		return nil
	}
	if err := b.lock(ctx); err != nil {
		return err
	}
	defer b.unlock()
	return b.reconcile(ctx, false)
}

func (b *bridge) detach(ctx context.Context) (*saved.Mount, error) {
	snapshot, err := b.set.Workspace.snapshotForPause(ctx)
	return &saved.Mount{Snapshot: snapshot}, err
}

// reattach and finish have nothing to do: the host serves and holds nothing.
func (b *bridge) reattach(context.Context) error { return nil }
func (b *bridge) finish(context.Context) error   { return nil }

func (b *bridge) close() { b.set.Workspace.fs.Unwatch(b) }

func (b *bridge) lock(ctx context.Context) error {
	select {
	case b.copying <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (b *bridge) unlock() { <-b.copying }

// persistAndFreeze persists, and keeps the jobs frozen until letRun is called. What a
// guest that has ended did not persist is left to its next start.
func (b *bridge) persistAndFreeze(ctx context.Context) (letRun func() error, err error) {
	// The freeze comes first, since it lets a persist that is under way come to an end.
	thaw, err := b.set.guest.Freeze(ctx)
	letRun = func() error { return guest.UnlessEnded(thaw()) }
	if err == nil {
		err = b.lock(ctx)
	}
	if err == nil {
		letRun = func() error {
			defer b.unlock()
			return guest.UnlessEnded(thaw())
		}
		err = b.reconcile(ctx, false)
	}
	if err = guest.UnlessEnded(err); err != nil {
		return nil, fmt.Errorf("persist sandbox %s: %w", b.set.guest.Sandbox, errors.Join(err, letRun()))
	}
	return letRun, nil
}

// aroundCommand persists before a command. For one that replaces the tree, Suspend does that
// later instead, so that the jobs do not wait for an archive to arrive.
func (b *bridge) aroundCommand(ctx context.Context, op control.Op, run func() error) error {
	if !op.ReplacesTree() {
		letRun, err := b.persistAndFreeze(ctx)
		if err == nil {
			err = letRun()
		}
		if err != nil {
			return err
		}
	}
	return run()
}

// Suspend implements vfs.Watcher. Before the tree is replaced, it persists the guest's
// writes. Afterwards it gives the guest the new tree, and only then lets the jobs run.
func (b *bridge) Suspend(ctx context.Context) (func(context.Context, volume.Root, volume.Root) error, error) {
	letRun, err := b.persistAndFreeze(ctx)
	if err != nil {
		return nil, err
	}
	ancestors := b.fs.Writer().Lineage().Ancestors
	return func(ctx context.Context, before, after volume.Root) (err error) {
		if before != after {
			err = b.follow(ctx, before, after, ancestors)
		}
		return errors.Join(err, letRun())
	}, nil
}

// follow gives the guest a tree that has replaced the workspace's, or else puts
// the earlier one back with its ancestors, which the snapshot of what was replaced has kept.
func (b *bridge) follow(ctx context.Context, before, after volume.Root, ancestors []volume.Ancestor) error {
	b.workspaceAhead = true
	err := guest.UnlessEnded(b.hydrateRoot(ctx, after, b.between(before, after)))
	if err == nil {
		return nil
	}
	undone := b.fs.Replace(ctx, nil, func(volume.Root) (volume.Root, error) {
		b.fs.Writer().ReplaceAncestors(ancestors)
		return before, nil
	})
	if undone != nil {
		return errors.Join(fmt.Errorf("sandbox %s does not have the new tree: %w", b.set.guest.Sandbox, err), undone)
	}
	return fmt.Errorf("sandbox %s cannot take the new tree, so the workspace is as it was: %w", b.set.guest.Sandbox, err)
}
