package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"io"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
	"wsfs/tarutil"
)

// Hydrated is the result of Manager.Hydrate.
type Hydrated struct {
	tarutil.Summary
	Created bool // the workspace was new
	// Kept names the snapshot that has what was replaced. For a private workspace it is a new
	// workspace, which outlives the sandbox.
	Kept            string
	KeptIsWorkspace bool
}

// archivable returns the record of a sandbox whose workspace this daemon can persist or hydrate.
func (m *Manager) archivable(ctx context.Context, name string) (record.Record, error) {
	r, err := m.records.Existing(ctx, name)
	switch {
	case err != nil:
		return r, err
	case r.State == model.Removing || m.records.HeldElsewhere(r) != nil:
		return r, m.records.Refuse(r)
	case !r.HasWorkspace():
		return r, errcode.Errorf(errcode.Invalid, "the workspace of sandbox %s is a bucket mount, which no archive holds; "+
			"`wsfs import` copies objects into a workspace", name)
	}
	if v := m.registry.vm(name); v != nil {
		v.activity.touch()
	}
	return r, nil
}

// Persist writes a sandbox's workspace to dst as an archive, with all that its
// jobs have written. They are held up only while the guest is flushed.
func (m *Manager) Persist(ctx context.Context, name string, dst io.Writer, opts snapshot.PersistOptions) (tarutil.Summary, error) {
	r, err := m.archivable(ctx, name)
	if err != nil {
		return tarutil.Summary{}, err
	}
	tree, err := control.Read(ctx, m.store, volume.Spec{Workspace: r.WorkspaceName()})
	if err != nil {
		return tarutil.Summary{}, err
	}
	defer tree.Close()
	return ops.Persist(ctx, vfs.New(tree), dst, ops.PersistOptions(opts))
}

// Commit returns once the store has all that a sandbox has written to a named workspace.
func (m *Manager) Commit(ctx context.Context, name string) error {
	r, err := m.lifecycle.recordOf(ctx, name)
	if err == nil && r.State == record.Removed {
		return errcode.Errorf(errcode.NotFound, "there is no sandbox %s", name)
	}
	if err != nil || !r.HasNamedWorkspace() {
		return err
	}
	return control.Settle(ctx, m.store, r.WorkspaceName())
}

// Hydrate is snapshot.Hydrate for a sandbox's workspace. A running guest sees
// the result on return, and a paused one when it is resumed. What it replaces in a
// private workspace is kept as a new, named workspace.
func (m *Manager) Hydrate(ctx context.Context, name string, src io.Reader, opts snapshot.HydrateOptions) (Hydrated, error) {
	r, err := m.archivable(ctx, name)
	if err = cmp.Or(err, checkWritable(r)); err != nil {
		return Hydrated{}, err
	}
	how := ops.HydrateOptions{ReadOptions: opts.ReadOptions, Merge: opts.Merge, Owner: opts.Owner, Adopt: opts.Adopt}
	hydrated, err := control.Hydrate(ctx, m.store, r.WorkspaceName(), src, how)
	if err != nil {
		return Hydrated{}, err
	}
	result := Hydrated{Summary: hydrated.Summary, Created: hydrated.Created, Kept: hydrated.Kept}
	if !r.HasPrivateWorkspace() || hydrated.Kept == "" {
		return result, nil
	}
	// The tree is replaced, so this goes on if the caller hangs up.
	if result.Kept, err = m.workspaces.KeepReplaced(m.tasks.ctx, r, hydrated.Kept); err != nil {
		return Hydrated{}, fmt.Errorf("sandbox %s is hydrated, but what that replaced becomes a workspace only at `snapd rm %[1]s`: %w",
			name, blameShutdown(m.tasks.ctx, err))
	}
	result.KeptIsWorkspace = result.Kept != ""
	if err := control.RemoveSnapshot(m.tasks.ctx, m.store, r.WorkspaceName(), hydrated.Kept); err != nil {
		m.log.Warn("the snapshot of what a hydrate replaced stays until the sandbox is removed", "sandbox", name, "error", err)
	}
	return result, nil
}
