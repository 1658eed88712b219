package workspaces

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/record"
)

// A daemon that has stalled can make a workspace or a snapshot after another has removed the
// sandbox that it was for. Here, each head was read before the owners were listed.

// DropIfOwnerless deletes a VM workspace or a private one that has no owner, unless its head has
// changed since it was read.
func (s *Store) DropIfOwnerless(ctx context.Context, h *volume.Head, owners record.Owners) error {
	if h.State != volume.Live || !owners.Lack(h.Name) {
		return nil
	}
	if now, err := s.Volumes.ReadHead(ctx, h.Name); err != nil || now.ETag != h.ETag {
		return err // it has gone with its owner
	}
	// No job runs without a record. So if files were written, someone has deleted the record itself.
	if volume.HasUsersFiles(h.Name) && h.Committed.After(h.Created) && (h.Root.Inodes > 1 || h.HasLog()) {
		visible := strings.TrimPrefix(h.Name, "_")
		if err := s.Volumes.Fork(ctx, volume.Spec{Workspace: h.Name}, visible); err != nil && !errors.Is(err, volume.ErrExists) {
			return fmt.Errorf("keep the files of %s: %w", h.Name, err)
		}
		s.Volumes.Log().Warn("keeping the files of a sandbox that has no record", "workspace", visible)
	}
	// Unlike Drop, this deletes only the version that was read.
	if err := s.Volumes.DropPending(ctx, h); err != nil && !errors.Is(err, objstore.ErrConflict) {
		return err
	}
	return nil
}

// DropOwnerlessSnapshots removes from a named workspace the snapshots that sandboxes which are gone
// took for themselves. It leaves alone a workspace that has a lease, even an expired one.
func (s *Store) DropOwnerlessSnapshots(ctx context.Context, h *volume.Head, owners record.Owners, sandboxes *record.Store) error {
	if h.State != volume.Live || h.Lease != nil || volume.IsInternal(h.Name) {
		return nil
	}
	all, err := s.Volumes.Snapshots(ctx, h.Snapshots)
	if err != nil {
		return fmt.Errorf("read the snapshots of workspace %s: %w", h.Name, err)
	}
	var ownerless []string
	nowCalled := map[string]string{} // by a sandbox's name, the ID that its record has
	for _, snapshot := range all {
		// A fork of format 1 needs a pause snapshot that has its source's ID.
		owned := snapshot.Kind == volume.KindCreated || snapshot.Kind == volume.KindJob ||
			snapshot.Kind == volume.KindPause && !owners.UseWorkspace(h.Name)
		if id := SandboxIDOf(snapshot); owned && id != "" && !owners.HasID(id) {
			name := snapshot.Labels[sandboxLabel]
			if _, known := nowCalled[name]; !known {
				r, err := sandboxes.Read(ctx, name)
				if err != nil {
					return err
				}
				nowCalled[name] = r.ID
			}
			if nowCalled[name] != id {
				ownerless = append(ownerless, snapshot.Name)
			}
		}
	}
	if len(ownerless) == 0 {
		return nil
	}
	if now, err := s.Volumes.ReadHead(ctx, h.Name); err != nil || now.ETag != h.ETag {
		return err
	}
	w, err := s.Volumes.Open(ctx, h.Name, volume.Options{Purpose: "gc", KeepsTree: true, Lease: s.Lease})
	if err != nil {
		return err
	}
	err = RemoveSnapshots(ctx, w, func(s volume.Snapshot) bool { return slices.Contains(ownerless, s.Name) })
	return errors.Join(err, w.Close(ctx))
}
