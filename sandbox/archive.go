package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/persist"
	"wsfs/snapshot"
	"wsfs/tarutil"
)

// reachable returns the record of a sandbox whose guest, if it has one, this
// daemon can flush.
func (m *Manager) reachable(ctx context.Context, name string) (record, error) {
	r, err := m.existing(ctx, name)
	if err == nil && (r.State == client.Removing || r.Lease != nil && r.Lease.Home != m.home) {
		err = refusal(r)
	} else if err == nil && !r.hasWorkspace() {
		err = errcode.Errorf(errcode.Invalid, "the workspace of sandbox %s is a bucket mount, which no archive holds; "+
			"`wsfs import` copies objects into a workspace", name)
	} else if v := m.vm(name); v != nil {
		v.touch()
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
	return persist.Write(ctx, m.store, volume.Spec{Workspace: r.mounted()}, dst, persist.Options(opts))
}

// Commit returns once the store has all that a sandbox has written to a named workspace.
func (m *Manager) Commit(ctx context.Context, name string) error {
	r, _, err := m.standing(ctx, name)
	if err != nil || !r.named() {
		return err
	}
	return control.Settle(ctx, m.store, r.mounted())
}

// Hydrate is snapshot.Hydrate for a sandbox's workspace. A running guest sees
// the result on return, and a paused one when it is resumed. What it replaces in a
// private workspace is kept as a new, named workspace.
func (m *Manager) Hydrate(ctx context.Context, name string, src io.Reader, opts snapshot.HydrateOptions) (client.Hydrated, error) {
	r, err := m.reachable(ctx, name)
	if err != nil {
		return client.Hydrated{}, err
	} else if r.ReadOnly {
		return client.Hydrated{}, errcode.Errorf(errcode.Forbidden, "the workspace of sandbox %s is read-only", name)
	}
	how := control.HydrateOptions{ReadOptions: opts.ReadOptions, Merge: opts.Merge, Owner: opts.Owner, Adopt: opts.Adopt}
	reply, err := control.Call(ctx, m.store, r.mounted(), control.Request{Op: control.OpHydrate, Hydrate: how}, src)
	if err != nil {
		return client.Hydrated{}, err
	}
	result := client.Hydrated{Summary: reply.Summary, Created: reply.Created, Kept: reply.Snapshot}
	if !r.private() || reply.Snapshot == "" {
		return result, nil
	}
	// The tree is replaced, so this goes on if the caller hangs up.
	if result.Kept, err = m.keepReplaced(m.ctx, r, reply.Snapshot); err != nil {
		return client.Hydrated{}, fmt.Errorf("sandbox %s is hydrated, but what that replaced becomes a workspace only at `snapd rm %[1]s`: %w", name, err)
	}
	result.KeptIsWorkspace = result.Kept != ""
	drop := control.Request{Op: control.OpRemoveSnapshot, Snapshot: reply.Snapshot}
	if _, err := control.Call(m.ctx, m.store, r.mounted(), drop, nil); err != nil {
		m.log.Warn("the snapshot of what a hydrate replaced stays until the sandbox is removed", "sandbox", name, "error", err)
	}
	return result, nil
}

// keepReplaced forks a snapshot of a private workspace, which no user could
// name, into a workspace of its own. It returns that one's name, or "" if the
// snapshot is empty. It may be repeated.
func (m *Manager) keepReplaced(ctx context.Context, r record, replaced string) (string, error) {
	source := volume.Spec{Workspace: r.mounted(), Snapshot: replaced}
	point, err := m.store.Resolve(ctx, source)
	if err != nil || point.Root.Inodes <= 1 { // the root directory counts
		return "", err
	}
	const maxPrefix = 60 // leaves room for the snapshot's name
	name := r.Name[:min(len(r.Name), maxPrefix)] + "-" + replaced
	if err := m.store.Fork(ctx, source, name); err != nil && !errors.Is(err, volume.ErrExists) {
		return "", err
	}
	return name, nil
}

// deletePrivate deletes a sandbox's private workspace, but first keeps what an
// interrupted Hydrate has left only there.
func (m *Manager) deletePrivate(ctx context.Context, r record) error {
	all, err := m.snapshotsOf(ctx, r.mounted())
	for _, s := range all {
		if err == nil && s.Kind == volume.KindReplaced {
			_, err = m.keepReplaced(ctx, r, s.Name)
		}
	}
	if err != nil {
		return fmt.Errorf("keep what a hydrate replaced: %w", err)
	}
	return m.deleteWorkspace(ctx, r.mounted())
}
