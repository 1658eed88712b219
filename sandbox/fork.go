package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
)

// Fork copies a running or paused sandbox, and leaves the copy in the same
// state. No data is copied: the two share what they have not changed.
func (m *Manager) Fork(ctx context.Context, name string, spec client.ForkSpec) (client.Sandbox, error) {
	err := volume.CheckName("sandbox", spec.Name)
	if err == nil && spec.Workspace != "" {
		err = volume.CheckName("workspace", spec.Workspace)
	}
	if err != nil {
		return client.Sandbox{}, err
	} else if name == spec.Name {
		return client.Sandbox{}, errExists(name)
	}
	var ran bool
	// Two turns are always taken in the order of their names.
	err = m.change(ctx, min(name, spec.Name), func(ctx context.Context) error {
		return m.change(ctx, max(name, spec.Name), func(ctx context.Context) (err error) {
			ran, err = m.fork(ctx, name, spec)
			return err
		})
	})
	if err != nil {
		return client.Sandbox{}, err
	} else if !ran {
		return m.Get(m.ctx, spec.Name)
	}
	copied, err := m.Resume(m.ctx, spec.Name)
	if err != nil {
		err = fmt.Errorf("the copy is made, but %w", err)
	}
	return copied, err
}

// fork makes a paused copy, and reports whether the source is running.
func (m *Manager) fork(ctx context.Context, name string, spec client.ForkSpec) (running bool, err error) {
	source, v, err := m.standing(ctx, name)
	switch {
	case err != nil:
		return false, err
	case v == nil && (source.State != client.Paused || source.Lease != nil):
		return false, refusal(source)
	case source.writesBuckets() && !spec.ShareMounts:
		return false, errcode.Errorf(errcode.Invalid, "sandbox %s has a writable bucket mount, and its copy would write to the same objects; "+
			"--share-mounts allows that", name)
	case spec.Workspace != "" && (!source.hasWorkspace() || source.ReadOnly):
		return false, errcode.Errorf(errcode.Invalid, "sandbox %s has no writable workspace to copy; leave --workspace out", name)
	}
	if err := m.admit(source); err != nil {
		return false, err
	}
	tombstone, err := m.vacant(ctx, spec.Name)
	if err != nil {
		return false, err
	}
	c, err := m.claimNew(ctx, tombstone, source.copyAs(spec))
	if err != nil {
		return false, err
	}
	if v == nil {
		err = m.copyPaused(ctx, source, c)
	} else {
		err = v.copyRunning(ctx, c)
	}
	if err == nil {
		err = m.planExpiry(ctx, c.record(), time.Now())
	}
	if err != nil {
		return false, errors.Join(err, m.erase(ctx, c, ""))
	}
	return v != nil, c.release(ctx, func(r *record) { r.enter(client.Paused) })
}

// copyAs returns the record of a copy that has nothing stored yet.
func (r record) copyAs(spec client.ForkSpec) record {
	if r.hasWorkspace() && !r.ReadOnly {
		r.Workspace = spec.Workspace
	}
	r.Name, r.ID, r.Created = spec.Name, newID(), time.Now().UTC()
	r.Ran, r.PinnedBy, r.Ports, r.Notices, r.LeftBehind = 0, "", nil, nil, nil
	r.stored("")
	r.enter(client.Starting)
	return r
}

func (v *vm) copyRunning(ctx context.Context, to *claim) error {
	v.gate.Lock()
	defer v.gate.Unlock()
	s := &suspension{thaw: func() error { return nil }}
	source := v.claim.record()
	var err error
	if source.Saved, err = v.suspend(ctx, s); err == nil {
		err = v.m.copyStored(ctx, source, to)
	}
	return v.runOn(ctx, s, "forked", err)
}

// copyPaused needs no lease, because it checks afterwards that the source stood still.
func (m *Manager) copyPaused(ctx context.Context, source record, to *claim) (err error) {
	if source.hasWorkspace() {
		err = control.Settle(ctx, m.store, source.mounted())
	}
	if err == nil {
		err = m.copyStored(ctx, source, to)
	}
	if now, readErr := m.fetch(ctx, source.Name); readErr != nil || now.etag != source.etag {
		return cmp.Or(readErr, errcode.Errorf(errcode.Busy, "sandbox %s changed its state during the fork; try again", source.Name))
	}
	return err
}

// copyStored forks what a pause has stored. The copy's workspace is the source's
// as it is now, with the pin by which its guest catches up.
func (m *Manager) copyStored(ctx context.Context, source record, to *claim) error {
	r := to.record()
	if err := m.store.Fork(ctx, volume.Spec{Workspace: source.vmWorkspace()}, r.vmWorkspace()); err != nil {
		return err
	}
	saved, err := m.fetchFiles(ctx, r.vmWorkspace(), "", func(savedVM) ([]string, error) { return nil, nil })
	if err != nil {
		return err
	}
	pinnedBy, isPin := "", func(s volume.Snapshot) bool { return s.Name == saved.pin() }
	if r.hasWorkspace() {
		all, err := m.snapshotsOf(ctx, source.mounted())
		if i := slices.IndexFunc(all, isPin); i >= 0 {
			pinnedBy = all[i].Labels[pinLabel]
		}
		if err == nil {
			err = m.store.Clone(ctx, source.mounted(), r.mounted())
		}
		if err != nil {
			return err
		}
	}
	if err := to.update(ctx, func(r *record) { r.Saved, r.PinnedBy = source.Saved, pinnedBy }); err != nil || !r.hasWorkspace() {
		return err
	}
	return m.dropSnapshots(ctx, r, func(s volume.Snapshot) bool { return !isPin(s) })
}
