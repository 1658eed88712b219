package mounts

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"syscall"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/mirror"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/record"
	"wsfs/tarutil"
)

// The pace of the mirror. After a persist it rests for proto.RestFactor times what that cost the jobs,
// within these bounds, so that they lose little of their time to it.
const (
	leastRest = 3 * time.Second
	mostRest  = 30 * time.Second

	// firstDelay comes between a change after a quiet time and its persist. Others tend to follow.
	firstDelay = 2 * time.Second

	// mostRefusedRest is the rest that refusals lead up to. Each try may upload much in vain.
	mostRefusedRest = 5 * time.Minute

	// lateAfter is how long the mirror may try, or work, before a notice says that it is behind.
	lateAfter = 90 * time.Second
)

var errSlowMirror = errors.New("their transfer has not ended yet")

// keepMirroring persists a few seconds after each change, until ctx ends.
func (b *bridge) keepMirroring(ctx context.Context) {
	changes := &b.set.changes
	defer changes.mirroring.Store(false)
	for rest := leastRest; ctx.Err() == nil; {
		ended := time.Now()
		if !b.awaitChange(ctx) {
			return
		}
		changes.mirroring.Store(true)
		if !restFor(ctx, max(firstDelay, rest-time.Since(ended))) {
			return
		}
		rest = min(max(leastRest, proto.RestFactor*b.mirrorSurely(ctx)), mostRest)
		changes.note()
		changes.mirroring.Store(false)
	}
}

// restFor reports false if ctx ends first.
func restFor(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// mirrorSurely tries until a persist has succeeded, and returns its cost, or until ctx ends.
func (b *bridge) mirrorSurely(ctx context.Context) time.Duration {
	var cause atomic.Pointer[error]
	cause.Store(&errSlowMirror)
	late := time.AfterFunc(lateAfter, func() { b.tellBehind(*cause.Load()) })
	defer late.Stop()
	for rest := leastRest; ; {
		cost, err := b.mirrorOnce(ctx)
		if err == nil || ctx.Err() != nil {
			return cost
		}
		if _, isInvalid := errors.AsType[*tarutil.Error](err); isInvalid || errcode.Of(err) == errcode.Limit {
			late.Stop()
			b.tellBehind(err)
			rest = min(2*rest, mostRefusedRest)
		} else {
			cause.Store(&err)
			b.set.provider.volumes.Log().Warn("cannot mirror a sandbox's workspace; trying on", "sandbox", b.set.guest.Sandbox, "error", err)
			rest = min(2*rest, mostRest)
		}
		if !restFor(ctx, rest) {
			return 0
		}
	}
}

// awaitChange reports false if the guest cannot tell of changes. After other failures it is
// for the persist to report the cause.
func (b *bridge) awaitChange(ctx context.Context) bool {
	refused, ok := errors.AsType[*proto.Error](b.set.guest.Agent.WaitForBridge(ctx))
	if !ok || refused.Code != proto.CodeUnknownOp && refused.Code != proto.CodeNoEvents {
		return true
	}
	b.set.claim.Notify("%s reaches the workspace only at a snapshot, a pause or a stop: %v", b.at.path, refused)
	return false
}

func (b *bridge) mirrorOnce(ctx context.Context) (cost time.Duration, err error) {
	if err := b.lock(ctx); err != nil {
		return 0, err
	}
	defer b.unlock()
	if b.cost = 0; !b.workspaceAhead {
		err = b.reconcile(ctx, true)
		return b.cost, err
	}
	thaw, err := b.set.guest.Freeze(ctx) // a hydrate has failed, and may have to be made up for
	if err == nil {
		err = b.reconcile(ctx, false)
	}
	return b.cost, errors.Join(err, thaw())
}

func (b *bridge) nextSend(running bool) proto.Send {
	b.point.Number++
	return proto.Send{Point: b.point, Running: running}
}

// persist makes a workspace, whose pinned tree is from, hold the disk's tree, and returns that. A bad
// transfer changes nothing.
func (b *bridge) persist(ctx context.Context, disk proto.BridgeState, to *vfs.FS, from volume.Root, send proto.Send) (root volume.Root, err error) {
	set := b.set
	err = set.guest.Stage("mirror "+b.at.path, func() (err error) {
		var omitted proto.Omissions
		if b.mirrors {
			omitted, err = b.receiveChanges(ctx, disk, to, from, send)
		} else {
			omitted, err = b.receiveWhole(ctx, to)
		}
		// Sockets may come and go all the time, and must not crowd out other notices.
		if omitted.Count > 0 && (!send.Running || !b.toldOfOmissions) {
			b.toldOfOmissions = true
			set.claim.Notify("some of %s is only on the sandbox's disk: %s", b.at.path, describeOmissions(omitted))
		}
		//nolint:errorlint // an ENOSPC that is wrapped more deeply is from the host's disk, not the quota
		if set.provider.workspaces.Quota > 0 && errors.Unwrap(err) == syscall.ENOSPC {
			err = set.provider.workspaces.ErrOverQuota()
			set.audit("write", ".", err)
		}
		return err
	})
	root, release := to.Writer().Pin()
	release()
	return root, err
}

// receiveWhole is for the agent of the last release, which a paused VM may still run.
func (b *bridge) receiveWhole(ctx context.Context, to *vfs.FS) (proto.Omissions, error) {
	opts := ops.HydrateOptions{ReadOptions: tarutil.ReadOptions{Limits: archiveLimits(b.set.claim.Record().DiskBytes)}, Swap: b.owners}
	return b.set.guest.Agent.ArchiveBridge(ctx, b.set.guest.Timeout, func(archive io.Reader) error { return ops.Overwrite(ctx, to, archive, opts) })
}

// receiveChanges first tells the agent what from holds, unless it knows.
func (b *bridge) receiveChanges(ctx context.Context, disk proto.BridgeState, to *vfs.FS, from volume.Root, send proto.Send) (proto.Omissions, error) {
	isBase := disk.Base == baseOf(from)
	if isBase && disk.Indexed {
		if omitted, err := b.applyChanges(ctx, to, from, send); !errors.Is(err, mirror.ErrOutOfStep) {
			return omitted, err
		}
	}
	tree := vfs.At(b.set.provider.volumes, from).Showing(b.owners)
	learn := proto.Learn{Trusted: isBase && !disk.Changed && !send.Running}
	err := b.set.guest.Agent.TeachBridge(ctx, b.set.guest.Timeout, learn, func(listing io.Writer) error { return mirror.List(ctx, tree, listing) })
	if err != nil {
		return proto.Omissions{}, err
	}
	return b.applyChanges(ctx, to, from, send)
}

func (b *bridge) applyChanges(ctx context.Context, to *vfs.FS, from volume.Root, send proto.Send) (proto.Omissions, error) {
	claim, revision := b.set.claim, to.Revise(ctx, from)
	defer revision.Close()
	var root volume.Root
	sent, err := b.set.guest.Agent.ReceiveBridge(ctx, b.set.guest.Timeout, send, func(changes io.Reader) (err error) {
		root, err = mirror.Receive(revision, changes, b.owners, archiveLimits(claim.Record().DiskBytes))
		return err
	})
	if err == nil && to == b.fs && root != claim.Record().Mirrored.Root {
		err = claim.Update(ctx, func(r *record.Record) {
			r.Mirrored = record.Mirrored{Point: send.Point, Root: root, Follows: b.follows}
		})
	}
	if err == nil && root != from {
		err = revision.Install()
	}
	b.cost = sent.Cost
	return sent.Omissions, err
}
