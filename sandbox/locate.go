package sandbox

import (
	"context"
	"slices"

	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// Get describes a sandbox, wherever it is.
func (m *Manager) Get(ctx context.Context, name string) (model.Sandbox, error) {
	r, err := m.records.Existing(ctx, name)
	return m.lifecycle.describe(r), err
}

// Find is Get by ID. The first call lists the records, unless the sandbox runs here, is named by its ID,
// or has exposed a port beneath the domain.
func (m *Manager) Find(ctx context.Context, id string) (model.Sandbox, error) {
	r, runs := m.registry.recordByID(id)
	if !runs {
		name, err := m.records.NameOf(ctx, id)
		if err != nil {
			return model.Sandbox{}, err
		} else if r, err = m.records.Current(ctx, name); err != nil {
			return model.Sandbox{}, err
		} else if r.ID != id {
			return model.Sandbox{}, record.NoSuchID(id)
		}
	}
	return m.lifecycle.describe(r), nil
}

// List describes the sandboxes that have all the labels, in the order of their names. A label
// is K=V, or just K. Callers must not change the maps and slices in the result.
func (m *Manager) List(ctx context.Context, labels ...string) ([]model.Sandbox, error) {
	return m.records.List(ctx, labels...)
}

// RunsHere reports whether a sandbox runs on this daemon, and returns its labels if so. It
// makes no request to the store.
func (m *Manager) RunsHere(name string) (labels map[string]string, ok bool) {
	if v := m.registry.vm(name); v != nil {
		return v.claim.Record().Labels, true
	}
	return nil, false
}

// Locate returns a *model.HeldElsewhereError if another daemon holds a sandbox. It returns nil
// if none does, or if that cannot be told.
func (m *Manager) Locate(ctx context.Context, name string) error {
	if m.registry.vm(name) != nil {
		return nil
	}
	r, err := m.records.Current(ctx, name)
	if err != nil {
		return nil
	}
	return m.records.HeldElsewhere(r)
}

// LocateWorkspace is Locate for the sandbox that holds a workspace.
func (m *Manager) LocateWorkspace(ctx context.Context, workspace string) error {
	if volume.CheckName("workspace", workspace) != nil {
		return nil
	}
	if slices.ContainsFunc(m.registry.all(), func(v *vm) bool { return v.claim.Record().Workspace == workspace }) {
		return nil
	}
	// A sandbox puts its ID into the head as the session.
	head, err := m.store.ReadHead(ctx, workspace)
	if err != nil || head.Lease == nil || head.Session == 0 {
		return nil
	}
	all, _ := m.records.List(ctx)
	if i := slices.IndexFunc(all, func(s model.Sandbox) bool { return s.ID == head.Session.String() }); i >= 0 {
		return m.Locate(ctx, all[i].Name)
	}
	return nil
}
