package workspaces

import (
	"context"
	"slices"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/sandbox/internal/record"
)

// A sandbox's initial tree is what its workspace had when the sandbox was made. Unless that is the
// empty tree, a snapshot keeps it. The snapshot's name has the sandbox's ID, since several
// sandboxes can take turns on one named workspace.

// InitialName names the snapshot of a sandbox's initial tree.
func InitialName(r record.Record) string { return "created-" + r.ID }

// KeepInitial makes the present tree of w the initial one of r, and returns what r.Initial is to be.
// It adds the other snapshots in the same step. It may be repeated.
func KeepInitial(ctx context.Context, w *volume.Writer, r record.Record, others ...volume.Snapshot) (record.Initial, error) {
	if w.Created() {
		return record.InitialEmpty, w.KeepTree(ctx, others...)
	}
	return KeepFilled(ctx, w, r, others...)
}

// KeepFilled is KeepInitial for a workspace that has files, although it may be new.
func KeepFilled(ctx context.Context, w *volume.Writer, r record.Record, others ...volume.Snapshot) (record.Initial, error) {
	if err := w.Commit(ctx); err != nil {
		return r.Initial, err
	}
	root, release := w.Pin()
	defer release()
	initial := volume.Snapshot{Name: InitialName(r), Kind: volume.KindCreated, Labels: labelsOf(r), Root: root}
	return record.InitialKept, w.KeepTree(ctx, append(others, initial)...)
}

// Initial returns where a sandbox's initial tree is.
func (s *Store) Initial(ctx context.Context, r record.Record) (volume.Spec, error) {
	spec := volume.Spec{Workspace: r.WorkspaceName()}
	switch {
	case r.ReadOnly: // it cannot have changed
	case r.Initial == record.InitialEmpty:
		spec.Snapshot = volume.EmptySnapshot
	case r.Initial == record.InitialKept:
		spec.Snapshot = InitialName(r)
	case r.Initial == record.InitialPending:
		return spec, errcode.Errorf(errcode.WrongState, "sandbox %s has not run yet, so it has changed nothing", r.Name)
	default:
		return s.deduceInitial(ctx, r)
	}
	return spec, nil
}

// deduceInitial is Initial for a record of format 1. It never guesses: the tree is known if the
// sandbox made its workspace empty, or forked a snapshot that is still the same.
func (s *Store) deduceInitial(ctx context.Context, r record.Record) (volume.Spec, error) {
	unknown := errcode.Errorf(errcode.NotFound, "an earlier release made sandbox %s, and kept no record of the files that it began with; "+
		"name one of the snapshots that `snapd log %[1]s` shows, or take one now", r.Name)
	if r.PinnedBy != "" {
		return volume.Spec{}, unknown
	}
	if source, err := volume.ParseSpec(r.Workspace); err == nil && source.Snapshot != "" {
		all, err := s.Snapshots(ctx, source.Workspace)
		if err != nil {
			return volume.Spec{}, err
		}
		for _, snapshot := range all {
			if snapshot.Name == source.Snapshot && snapshot.Created.Before(r.Created) {
				return source, nil
			}
		}
		return volume.Spec{}, unknown
	}
	head, err := s.Volumes.LiveHead(ctx, r.WorkspaceName())
	if err != nil {
		return volume.Spec{}, err
	} else if head.Origin != "" || r.HasNamedWorkspace() && head.Created.Before(r.Created) {
		return volume.Spec{}, unknown
	}
	return volume.Spec{Workspace: head.Name, Snapshot: volume.EmptySnapshot}, nil
}

// DropInitial removes the snapshot of a sandbox's initial tree from its named workspace. It never
// replaces a writer, even one whose lease has run out, and fails if there is one on another host.
func (s *Store) DropInitial(ctx context.Context, r record.Record) error {
	if r.Initial != record.InitialKept && r.Initial != record.InitialPending {
		return nil
	}
	head, err := s.Volumes.ReadHead(ctx, r.WorkspaceName())
	if err != nil || head.State != volume.Live {
		return err
	}
	all, err := s.Volumes.Snapshots(ctx, head.Snapshots)
	if !slices.ContainsFunc(all, func(s volume.Snapshot) bool { return s.Name == InitialName(r) }) {
		return err
	} else if head.Lease != nil && !head.Lease.Standing() {
		return Busy(head.Lease.Holder, head.Lease.Expires)
	}
	return control.RemoveSnapshot(ctx, s.Volumes, head.Name, InitialName(r))
}

// Log returns the snapshots of a sandbox's workspace, the oldest first. Its initial tree is among
// them if that is known, even if no snapshot of this workspace keeps it.
func (s *Store) Log(ctx context.Context, r record.Record) ([]volume.Snapshot, error) {
	all, err := s.Snapshots(ctx, r.WorkspaceName())
	if err != nil || r.Initial == record.InitialKept {
		return all, err
	}
	spec, err := s.Initial(ctx, r)
	if code := errcode.Of(err); code == errcode.NotFound || code == errcode.WrongState {
		return all, nil
	} else if err != nil {
		return nil, err
	}
	point, err := s.Volumes.Resolve(ctx, spec)
	return slices.Insert(all, 0, volume.Snapshot{Name: InitialName(r), Kind: volume.KindCreated, Created: r.Created, Root: point.Root}), err
}
