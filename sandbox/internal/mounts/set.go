package mounts

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/model"
)

// Set is the mounts of one VM. The methods that change it need the sandbox's lock.
//
// TakeWorkspace comes first. Then Attach, Restore or Adopt serves the guest, and Close
// comes last.
type Set struct {
	// Workspace is nil if a bucket mount stands in for it.
	Workspace *Workspace

	provider *Provider
	guest    *guest.Guest
	claim    *record.Claim
	dir      string // the VM's
	audit    func(action, target string, err error)

	mounts   []mount // outermost first
	user     record.Account
	detached int // how many mounts, from the innermost, Detach may have taken down

	cachesUnknown bool // the guest may have cached what a dead daemon served
	changes       changeClock
}

// NewSet returns the mounts of a claimed sandbox, none of which is served yet. audit is
// told of each write that the guest is refused.
func (p *Provider) NewSet(c *record.Claim, g *guest.Guest, audit func(action, target string, err error)) *Set {
	return &Set{provider: p, guest: g, claim: c, dir: p.dir.VM(c.Record().ID), audit: audit}
}

// ChooseMode decides how a guest that has just booted gets its workspace. With avoidBridge,
// an earlier try has found that the workspace does not fit the guest's disk.
func (set *Set) ChooseMode(r record.Record, guestHasFUSE, avoidBridge bool) (model.WorkspaceMode, error) {
	switch {
	case !guestHasFUSE && (r.Mode == model.FUSE || len(r.Mounts) > 0 || len(set.provider.ReadOnlyPaths(r)) > 0):
		return "", errcode.Errorf(errcode.Incompatible, "this host's guest kernel has no FUSE, which bucket mounts, read-only paths and "+
			"--workspace-mode fuse need; give `snapd setup` a kernel that has it")
	case avoidBridge && guestHasFUSE:
		set.claim.Notify("the workspace does not fit the free space of the root disk, so it is served by FUSE; " +
			"to bridge it again, remove files from the disk, then stop and start the sandbox")
		return model.FUSE, nil
	case r.Mode != "" || !r.HasWorkspace():
		return r.Mode, nil
	case guestHasFUSE && r.ModeInUse != model.Bridge: // a bridge's disk may have writes that the workspace lacks
		return model.FUSE, nil
	}
	return model.Bridge, nil
}

// build fills set.mounts.
func (set *Set) build(r record.Record) {
	set.user = r.Account
	for i, m := range r.AllMounts() {
		at := site{path: m.Path, stream: proto.ControlStream + 1 + i, readOnly: m.ReadOnly}
		switch {
		case m.Source != "":
			set.mounts = append(set.mounts, &bucketMount{relayed: relayed{set: set, at: at}, opts: set.provider.bucketOptions(r, i, set.dir)})
		case r.ModeInUse == model.Bridge:
			b := newBridge(set, at)
			set.mounts, set.Workspace.around = append(set.mounts, b), b.aroundCommand
			set.Workspace.mirror = b.keepMirroring
		default:
			w := &fuseWorkspace{relayed: relayed{set: set, at: at}}
			set.mounts, set.Workspace.around = append(set.mounts, w), w.aroundCommand
		}
	}
}

// each runs a stage for each mount, outermost first, until one fails.
func (set *Set) each(ctx context.Context, verb string, do func(mount, context.Context) error) error {
	for _, m := range set.mounts {
		if err := set.guest.Stage(verb+" "+m.site().path, func() error { return do(m, ctx) }); err != nil {
			return err
		}
	}
	return nil
}

// Attach makes the mounts in a guest that has just booted. r has its mode and account.
func (set *Set) Attach(ctx context.Context, r record.Record) error {
	set.build(r)
	return set.each(ctx, "mount", func(m mount, ctx context.Context) error { return m.attach(ctx, nil) })
}

// Restore serves a restored guest from the states that Detach returned.
func (set *Set) Restore(ctx context.Context, states []*saved.Mount) error {
	set.build(set.claim.Record())
	for i, m := range set.mounts {
		if err := set.guest.Stage("remount "+m.site().path, func() error { return m.attach(ctx, states[i]) }); err != nil {
			return err
		}
	}
	if err := set.each(ctx, "update", mount.catchUp); err != nil {
		return err
	}
	return set.guest.Stage("check the mounts", func() error { return set.guest.Call(ctx, set.guest.Agent.Refresh) })
}

// Adopt serves a guest that a dead daemon served, and undoes what that had begun there.
func (set *Set) Adopt(ctx context.Context) error {
	set.build(set.claim.Record())
	set.cachesUnknown = true
	if err := set.each(ctx, "adopt", mount.adopt); err != nil {
		return err
	}
	if err := set.guest.Call(ctx, set.guest.Agent.Abandon); err != nil {
		return err
	}
	if err := set.each(ctx, "put back", func(m mount, ctx context.Context) error { return set.unpark(ctx, m.site()) }); err != nil {
		return err
	}
	return set.each(ctx, "update", mount.catchUp)
}

// Collect fetches what only the guest has. Its jobs must be frozen or have ended.
func (set *Set) Collect(ctx context.Context) error { return set.each(ctx, "collect", mount.collect) }

// Detach stops serving a guest that is frozen and flushed, and returns what Restore needs.
// Reattach undoes it, whether or not it succeeded.
func (set *Set) Detach(ctx context.Context) ([]*saved.Mount, error) {
	states := make([]*saved.Mount, len(set.mounts))
	for i, m := range slices.Backward(set.mounts) {
		set.detached++
		err := set.guest.Stage("unmount "+m.site().path, func() (err error) {
			states[i], err = m.detach(ctx)
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return states, nil
}

// Reattach serves again the mounts that Detach took down, if any. It tries them all.
func (set *Set) Reattach(ctx context.Context) (err error) {
	// Nothing can have changed meanwhile: the lease was held, and no command was let in.
	for _, m := range set.mounts[len(set.mounts)-set.detached:] {
		err = errors.Join(err, set.guest.Stage("remount "+m.site().path, func() error { return m.reattach(ctx) }))
	}
	set.detached = 0
	return err
}

// Finish stores what the host holds for a guest that was ended on purpose. What cannot be
// stored stays on this host, and a notice says where.
func (set *Set) Finish(ctx context.Context) (err error) {
	for _, m := range slices.Backward(set.mounts) {
		if failed := m.finish(ctx); failed != nil {
			err = errors.Join(err, fmt.Errorf("the files that were open in %s: %w", m.site().path, failed))
			m.close()
		}
	}
	if err != nil {
		set.provider.keepUnpublished(set.claim, set.dir)
	}
	return err
}

// Close frees the mounts of a VM that has ended. It commits the workspace, and releases
// its lease.
func (set *Set) Close(ctx context.Context) error {
	set.Workspace.StopListening()
	for _, m := range slices.Backward(set.mounts) {
		m.close()
	}
	if err := set.Workspace.close(ctx); err != nil {
		return fmt.Errorf("release the workspace: %w", err)
	}
	return nil
}
