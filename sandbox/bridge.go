package sandbox

import (
	"context"
	"errors"
	"fmt"

	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/vfs"
)

// bridge is a workspace that lives on the guest's own disk. Archives bring the
// two into step, and the guest keeps the name of the tree at which they last were.
type bridge struct {
	v  *vm
	at site
	fs *vfs.FS // the workspace, where a Replace is the bridge's own; set by attach

	// turn is held while the two are compared or copied, and guards the rest. It is
	// taken within a Replace by others, and before the jobs are frozen.
	turn chan struct{}

	// foreign is set while the workspace may have changes that the disk lacks.
	// Otherwise the disk is the newer, even if a persist has failed halfway.
	foreign bool

	// owners is what the last hydrate swapped, as of the last look at the disk.
	owners vfs.OwnerMap

	adopted bool // until catchUp
}

func newBridge(v *vm, at site) *bridge { return &bridge{v: v, at: at, turn: make(chan struct{}, 1)} }

func (b *bridge) site() site { return b.at }

func (b *bridge) attach(ctx context.Context, saved *savedMount) (err error) {
	w := b.v.workspace
	b.fs = w.fs.Unwatched()
	if saved == nil {
		err = b.boot(ctx)
	} else {
		_, b.foreign, err = w.sincePin(ctx, saved.Pin)
	}
	if err != nil {
		return err
	}
	return w.fs.Watch(ctx, b, nil)
}

func (b *bridge) adopt(ctx context.Context) error {
	b.fs, b.adopted = b.v.workspace.fs.Unwatched(), !b.at.readOnly
	return b.v.workspace.fs.Watch(ctx, b, nil)
}

// boot does not thaw after a failure, so the disk still shows that no job has run.
func (b *bridge) boot(ctx context.Context) error {
	thaw, err := b.v.freeze(ctx)
	if err == nil {
		spec := proto.Mount{Path: b.at.path, ReadOnly: b.at.readOnly}
		err = b.v.steps(ctx, func(ctx context.Context) error { return b.v.guest.MountBridge(ctx, spec) })
	}
	if err != nil {
		return err
	}
	if b.foreign = true; b.at.readOnly {
		err = b.hydrateReadOnly(ctx)
	} else if err = b.reconcile(ctx); err != nil {
		err = b.unlessDiskAhead(err)
	} else if failed := b.renewOwners(ctx); failed != nil {
		b.v.claim.notify("the files in %s may not belong to the sandbox's user: %v", b.at.path, failed)
	}
	if err != nil {
		return err
	}
	return thaw()
}

// hydrateReadOnly renews the disk's copy of a workspace that never changes. A
// disk that is too full for that keeps the copy that it has.
func (b *bridge) hydrateReadOnly(ctx context.Context) error {
	err := b.hydrate(ctx, b.fs, readOnlyBase)
	if !errors.Is(err, errDiskFull) {
		return err
	}
	if disk, failed := b.v.guest.CheckBridge(ctx, b.v.m.opts.GuestTimeout); failed != nil || disk.Base != readOnlyBase {
		return errors.Join(err, failed)
	}
	b.v.claim.notify("the root disk is too full to copy %s again, so it is as the last run left it", b.at.path)
	return nil
}

// unlessDiskAhead drops the error of a reconcile that only failed to persist,
// since only a job can remove what a persist cannot take.
func (b *bridge) unlessDiskAhead(err error) error {
	if err == nil || b.foreign {
		return err
	}
	b.v.claim.notify("the latest writes to %s are only on the sandbox's disk: %v", b.at.path, err)
	return nil
}

// renewOwners gives a disk that is in step to the sandbox's user again, if the
// root's owner or that user's numbers have changed since the last hydrate.
func (b *bridge) renewOwners(ctx context.Context) error {
	owners, err := b.fs.MapOwner(ctx, b.v.user.owner())
	if err != nil || owners == b.owners {
		return err
	}
	root, release := b.fs.Writer().Hold()
	defer release()
	return b.hydrateRoot(ctx, root)
}

func (b *bridge) catchUp(ctx context.Context) error {
	if b.adopted {
		// The dead daemon may have been copying, in either direction.
		b.adopted, b.foreign = false, true
		if err := b.v.steps(ctx, b.v.guest.Freeze); err != nil {
			return err
		}
		return b.unlessDiskAhead(b.collect(ctx))
	} else if !b.foreign {
		return nil
	}
	return b.collect(ctx)
}

func (b *bridge) collect(ctx context.Context) error {
	if b.at.readOnly {
		return nil
	}
	if err := b.takeTurn(ctx); err != nil {
		return err
	}
	defer b.endTurn()
	return b.reconcile(ctx)
}

func (b *bridge) detach(ctx context.Context) (*savedMount, error) {
	pin, err := b.v.workspace.pin(ctx)
	return &savedMount{Pin: pin}, err
}

// reattach and finish have nothing to do: the host serves and holds nothing.
func (b *bridge) reattach(context.Context) error { return nil }
func (b *bridge) finish(context.Context) error   { return nil }

func (b *bridge) close() { b.v.workspace.fs.Unwatch(b) }

func (b *bridge) takeTurn(ctx context.Context) error {
	select {
	case b.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (b *bridge) endTurn() { <-b.turn }

// holdInStep persists, and keeps the jobs frozen until goOn is called. What a
// guest that has ended did not persist is left to its next start.
func (b *bridge) holdInStep(ctx context.Context) (goOn func() error, err error) {
	if err := b.takeTurn(ctx); err != nil {
		return nil, err
	}
	thaw, err := b.v.freeze(ctx)
	goOn = func() error {
		defer b.endTurn()
		return unlessEnded(thaw())
	}
	if err == nil {
		err = b.reconcile(ctx)
	}
	if err = unlessEnded(err); err != nil {
		return nil, fmt.Errorf("persist sandbox %s: %w", b.v.name, errors.Join(err, goOn()))
	}
	return goOn, nil
}

// aroundCommand leaves a command that replaces the tree to Suspend, so that the
// jobs do not wait for an archive to arrive.
func (b *bridge) aroundCommand(ctx context.Context, op control.Op, run func() error) error {
	if op != control.OpHydrate && op != control.OpRestore {
		goOn, err := b.holdInStep(ctx)
		if err == nil {
			err = goOn()
		}
		if err != nil {
			return err
		}
	}
	return run()
}

// Suspend implements vfs.Watcher. What is replaced or merged into has all the
// guest's writes, and the guest has the result before its jobs go on.
func (b *bridge) Suspend(ctx context.Context) (func(context.Context, volume.Root, volume.Root) error, error) {
	goOn, err := b.holdInStep(ctx)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context, before, after volume.Root) (err error) {
		if before != after {
			err = b.follow(ctx, before, after)
		}
		return errors.Join(err, goOn())
	}, nil
}

// follow gives the guest a tree that has replaced the workspace's, or else puts
// the earlier one back.
func (b *bridge) follow(ctx context.Context, before, after volume.Root) error {
	b.foreign = true
	err := unlessEnded(b.hydrateRoot(ctx, after))
	if err == nil {
		return nil
	}
	if undone := b.fs.Replace(ctx, nil, func(volume.Root) (volume.Root, error) { return before, nil }); undone != nil {
		return errors.Join(fmt.Errorf("sandbox %s does not have the new tree: %w", b.v.name, err), undone)
	}
	return fmt.Errorf("sandbox %s cannot take the new tree, so the workspace is as it was: %w", b.v.name, err)
}
