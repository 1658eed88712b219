package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/workspaces"
	"wsfs/sandbox/model"
)

// Fork copies a running or paused sandbox, and leaves the copy in the same state. No data
// is copied: the two share what they have not changed.
func (m *Manager) Fork(ctx context.Context, name string, spec model.ForkSpec) (model.Sandbox, error) {
	err := volume.CheckName("sandbox", spec.Name)
	if err == nil && spec.Workspace != "" {
		err = volume.CheckName("workspace", spec.Workspace)
	}
	if err != nil {
		return model.Sandbox{}, err
	} else if name == spec.Name {
		return model.Sandbox{}, errExists(name)
	}
	var sourceRuns bool
	err = m.registry.withLock(ctx, min(name, spec.Name), func(ctx context.Context) error {
		return m.registry.withLock(ctx, max(name, spec.Name), func(ctx context.Context) (err error) {
			sourceRuns, err = m.lifecycle.fork(ctx, name, spec)
			return err
		})
	})
	if err != nil {
		return model.Sandbox{}, err
	} else if !sourceRuns {
		return m.Get(m.tasks.ctx, spec.Name)
	}
	copied, err := m.Resume(m.tasks.ctx, spec.Name)
	if err != nil {
		// The call has had an effect, so its error must not look like one that allows a repeat.
		err = fmt.Errorf("the copy is made, but %w", errcode.Opaque(err))
	}
	return copied, err
}

// fork makes a paused copy, and reports whether the source is running.
func (l *lifecycle) fork(ctx context.Context, name string, spec model.ForkSpec) (sourceRuns bool, err error) {
	source, v, err := l.readForChange(ctx, name)
	switch {
	case err != nil:
		return false, err
	case v == nil && (source.State != model.Paused || source.Lease != nil):
		return false, l.records.Refuse(source)
	case source.WritesBuckets() && !spec.ShareMounts:
		return false, errcode.Errorf(errcode.Invalid, "sandbox %s has a writable bucket mount, and its copy would write to the same objects; "+
			"--share-mounts allows that", name)
	case spec.Workspace != "" && (!source.HasWorkspace() || source.ReadOnly):
		return false, errcode.Errorf(errcode.Invalid, "sandbox %s has no writable workspace to copy; leave --workspace out", name)
	}
	if err := l.admit(source); err != nil {
		return false, err
	}
	tombstone, err := l.tombstone(ctx, spec.Name)
	if err != nil {
		return false, err
	}
	c, err := l.claimNew(ctx, tombstone, source.CopyAs(spec))
	if err != nil {
		return false, err
	}
	if v == nil {
		err = l.copyPaused(ctx, source, c)
	} else {
		err = l.copyRunning(ctx, v, c)
	}
	if err == nil {
		err = l.records.RemindOfExpiry(ctx, c.Record(), time.Now())
	}
	if err != nil {
		return false, errors.Join(err, l.erase(ctx, c, ""))
	}
	return v != nil, c.Release(ctx, enter(model.Paused))
}

// copyRunning stores the VM as a pause would, copies that, and lets the VM run on.
func (l *lifecycle) copyRunning(ctx context.Context, v *vm, to *record.Claim) (err error) {
	defer v.guest.NewCalls.Block()()
	s, source := newSuspension(v), v.claim.Record()
	if source.Saved, err = s.save(ctx); err == nil {
		err = l.copyStored(ctx, source, to)
	}
	if err == nil {
		// If the lease has lapsed meanwhile, what was copied may be another daemon's.
		err = v.claim.Update(ctx, nil)
	}
	return s.runOn(ctx, "forked", err)
}

// copyPaused needs no claim on the source, because it checks afterwards that the source's
// record has not changed.
func (l *lifecycle) copyPaused(ctx context.Context, source record.Record, to *record.Claim) (err error) {
	if source.HasWorkspace() {
		err = control.Settle(ctx, l.store, source.WorkspaceName())
	}
	if err == nil {
		err = l.copyStored(ctx, source, to)
	}
	if now, readErr := l.records.Read(ctx, source.Name); readErr != nil || !now.SameVersion(source) {
		return cmp.Or(readErr, errcode.Errorf(errcode.Busy, "sandbox %s changed its state during the fork; try again", source.Name))
	}
	return err
}

// copyStored forks what a pause has stored. The copy's workspace is the source's as it is
// now. Of its snapshots it keeps only the pause snapshot, which its resume needs.
func (l *lifecycle) copyStored(ctx context.Context, source record.Record, to *record.Claim) error {
	r := to.Record()
	if err := l.store.Fork(ctx, volume.Spec{Workspace: source.VMWorkspace()}, r.VMWorkspace()); err != nil {
		return err
	}
	manifest, err := l.saved.FetchManifest(ctx, r.VMWorkspace())
	if err != nil {
		return err
	}
	isPauseSnapshot := func(s volume.Snapshot) bool { return s.Name == manifest.PauseSnapshot() }
	var forkedFrom string
	if r.HasWorkspace() {
		all, err := l.workspaces.Snapshots(ctx, source.WorkspaceName())
		if err != nil {
			return err
		}
		if i := slices.IndexFunc(all, isPauseSnapshot); i >= 0 {
			forkedFrom = workspaces.SandboxIDOf(all[i])
		}
		if err := l.store.Clone(ctx, source.WorkspaceName(), r.WorkspaceName()); err != nil {
			return err
		}
	}
	err = to.Update(ctx, func(r *record.Record) { r.Saved, r.ForkedFrom = source.Saved, forkedFrom })
	if err != nil || !r.HasWorkspace() {
		return err
	}
	return l.workspaces.DropSnapshots(ctx, r, func(s volume.Snapshot) bool { return !isPauseSnapshot(s) })
}
