package sandbox

import (
	"context"
	"io"

	"wsfs/client"
	"wsfs/fs"
	"wsfs/internal/owner"
	"wsfs/internal/volume"
	"wsfs/snapshot"
	"wsfs/tarutil"
)

// reachable returns the record of a sandbox whose guest, if it has one, this
// daemon can flush.
func (m *Manager) reachable(ctx context.Context, name string) (record, error) {
	r, err := m.existing(ctx, name)
	if err == nil && (r.State == client.Removing || r.Lease != nil && r.Lease.Home != m.home) {
		err = refusal(r)
	}
	return r, err
}

// Persist writes a sandbox's workspace to dst as an archive, with all that its
// jobs have written. They are held up only while the guest is flushed.
func (m *Manager) Persist(ctx context.Context, name string, dst io.Writer, opts snapshot.PersistOptions) (tarutil.Summary, error) {
	r, err := m.reachable(ctx, name)
	if err != nil {
		return tarutil.Summary{}, err
	}
	return snapshot.PersistSpec(ctx, (*fs.Store)(m.store), volume.Spec{Workspace: r.mounted()}, dst, opts)
}

// Hydrate is snapshot.Hydrate for a sandbox's workspace. A running guest sees
// the result on return, and a paused one when it is resumed.
func (m *Manager) Hydrate(ctx context.Context, name string, src io.Reader, opts snapshot.HydrateOptions) (snapshot.Hydrated, error) {
	r, err := m.reachable(ctx, name)
	if err != nil {
		return snapshot.Hydrated{}, err
	} else if r.ReadOnly {
		return snapshot.Hydrated{}, failure(client.CodeForbidden, "the workspace of sandbox %s is read-only", name)
	}
	reply, err := owner.Call(ctx, m.store, r.mounted(), owner.Request{Op: owner.OpHydrate, Hydrate: opts}, src)
	if err != nil {
		return snapshot.Hydrated{}, err
	}
	if r.private() && reply.Snapshot != "" {
		// Nobody could name the snapshot of what was replaced, to use it or remove it.
		drop := owner.Request{Op: owner.OpRemoveSnapshot, Snapshot: reply.Snapshot}
		if _, err := owner.Call(ctx, m.store, r.mounted(), drop, nil); err != nil {
			m.log.Warn("what a hydrate replaced stays until the sandbox is removed", "sandbox", name, "error", err)
		}
		reply.Snapshot = ""
	}
	return snapshot.Hydrated{Summary: reply.Summary, Created: reply.Created, Kept: reply.Snapshot}, nil
}
