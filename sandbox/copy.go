package sandbox

import (
	"cmp"
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/internal/workspaces"
)

// A fork, a checkpoint, a sandbox made from a checkpoint and a rollback all copy an instant. No
// data is copied: the copies share what they have not changed.

// instant is a sandbox or checkpoint at one point in time, as the store has it.
type instant struct {
	vm        volume.Spec
	savedID   string // what a record's Saved must be for that tree
	workspace workspaces.Source
	authority *record.Authority // what the processes in its memory trust
	// confirm, after a tree has been taken, fails if that may have been another instant's.
	confirm func() error
}

// withInstant runs use on the state of a sandbox, whose VM is v if it runs here. It needs the
// sandbox's lock. purpose is for errors, as in "it was not forked".
func (l *lifecycle) withInstant(ctx context.Context, r record.Record, v *vm, warm bool, purpose string, use func(instant) error) (err error) {
	if v != nil {
		return v.withInstant(ctx, warm, purpose, use)
	}
	// This needs no claim, because it checks afterwards that the record has not changed.
	if r.HasWorkspace() {
		err = control.Settle(ctx, l.store, r.WorkspaceName())
	}
	var state instant
	if err == nil {
		state, err = l.storedInstant(ctx, r, warm)
	}
	if err == nil {
		err = use(state)
	}
	if now, readErr := l.records.Read(ctx, r.Name); readErr != nil || !now.SameVersion(r) {
		return cmp.Or(readErr, errcode.Errorf(errcode.Busy, "sandbox %s changed its state while it was %s; try again", r.Name, purpose))
	}
	return err
}

// storedInstant returns the state of a checkpoint, or of a sandbox that has no VM. Its workspace is
// as it is now, which may be newer than what its memory has seen.
func (l *lifecycle) storedInstant(ctx context.Context, r record.Record, warm bool) (instant, error) {
	manifest, tree, err := l.saved.ManifestOf(ctx, r)
	if err != nil {
		return instant{}, err
	}
	state := instant{vm: tree, savedID: manifest.ID, confirm: func() error { return l.checkpoints.confirm(ctx, r) }}
	if r.HasWorkspace() {
		state.workspace.Tree.Workspace = r.WorkspaceName()
	}
	if warm {
		state.workspace.Seen, state.authority = manifest.PauseSnapshot(), r.Authority
	}
	return state, nil
}

// withInstant stops the VM as a pause would, lets it run on, and then runs use on what was stored.
func (v *vm) withInstant(ctx context.Context, warm bool, purpose string, use func(instant) error) error {
	s := newSuspension(v, purpose)
	defer s.cleanUp(ctx)
	unblock := v.guest.NewCalls.Block()
	manifest, err := s.capture(ctx, warm)

	state := instant{confirm: func() error { return nil }}
	if r := v.claim.Record(); r.HasWorkspace() {
		state.workspace.Tree = volume.Spec{Workspace: r.WorkspaceName(), Snapshot: manifest.PauseSnapshot()}
	}
	if warm {
		state.workspace.Seen, state.authority = manifest.PauseSnapshot(), v.claim.Record().Authority
	} else {
		manifest = saved.Manifest{}
	}
	store := func() error {
		return v.guest.Stage("store the VM", func() (err error) {
			state.savedID, state.vm, err = v.files.Store(ctx, manifest, false)
			return err
		})
	}
	// The upload can follow only if the guest cannot change the files that it reads.
	uploadLater := v.files.Served() && len(manifest.SpoolFiles()) == 0
	if err == nil && !uploadLater {
		err = store()
	}
	err = s.runOn(ctx, err)
	unblock()
	if err != nil {
		return err
	}
	if uploadLater {
		err = store()
	}
	if err == nil {
		err = use(state)
	}
	if err == nil {
		// If the lease has lapsed meanwhile, what was copied may be another daemon's.
		err = v.claim.Update(ctx, func(r *record.Record) {
			if !r.Served {
				r.Saved = state.savedID // a start on another host need not go back further
			}
		})
	}
	return s.failedButRuns(err)
}

// workspaceFor reads the workspace that a caller has given for a copy.
func workspaceFor(given string, source record.Record, opts workspaces.CopyOptions) workspaces.CopyOptions {
	isSources := source.ReadOnly && given == source.Workspace // whose copy outlives the snapshot
	if spec, err := volume.ParseSpec(given); err == nil && spec.Snapshot != "" && !isSources {
		opts.Snapshot, opts.MayExist = spec, false
	}
	return opts
}

// copyInstant gives a new sandbox or checkpoint its VM workspace and its workspace.
func (l *lifecycle) copyInstant(ctx context.Context, from instant, to *record.Claim, opts workspaces.CopyOptions) error {
	r := to.Record()
	var group errgroup.Group
	group.Go(func() error { return l.store.Fork(ctx, from.vm, r.VMWorkspace()) })
	initial, err := l.workspaces.Copy(ctx, from.workspace, r, opts)
	if err = errors.Join(err, group.Wait()); err == nil {
		err = from.confirm()
	}
	if err != nil {
		return err
	}
	return to.Update(ctx, func(r *record.Record) {
		r.Saved, r.Copying, r.Initial, r.Authority = from.savedID, false, initial, from.authority
	})
}
