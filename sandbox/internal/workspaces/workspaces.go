// Package workspaces is what the engine does to whole workspaces in the store: it opens,
// forks and deletes them, and looks after the snapshots that sandboxes need in them.
// Package mounts is what shows a workspace to a guest.
package workspaces

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/record"
)

// Store is the workspaces of a namespace, as one daemon opens them.
type Store struct {
	Volumes *volume.Store
	Lease   time.Duration
	Quota   int64 // bounds the file data of a guest's workspace; zero means no bound
}

// Purpose is what a workspace's lease tells people about a sandbox that holds it.
func Purpose(sandbox string) string { return "sandbox " + sandbox }

// Busy is the error for a sandbox whose workspace someone else holds.
func Busy(holder volume.Holder, until time.Time) error {
	return errcode.Errorf(errcode.Busy, "its workspace is held by %s until %s, or for as long as that renews its lease; release it there",
		holder, until.Format(time.RFC3339))
}

// OpenWritable takes a workspace's lease. It waits for a lease that the same sandbox had
// elsewhere. That ends a little after the lease on the sandbox's record, whether a pause
// releases both or both run out.
func (s *Store) OpenWritable(ctx context.Context, name string, opts volume.Options) (*vfs.FS, error) {
	fs, err := vfs.Open(ctx, s.Volumes, name, vfs.Options{Options: opts, Quota: s.Quota})
	if busy, ok := errors.AsType[*volume.BusyError](err); ok && busy.Holder.Purpose == opts.Purpose && opts.Wait == 0 {
		opts.Wait = s.Lease
		return s.OpenWritable(ctx, name, opts)
	}
	return fs, err
}

// AwaitReleased fails if someone else holds the workspace of a sandbox that has no VM. It waits for
// the sandbox's own lease, which a pause or stop releases a little after it has written the record.
func (s *Store) AwaitReleased(ctx context.Context, r record.Record) error {
	for deadline := time.Now().Add(s.Lease); ; {
		head, err := s.Volumes.LiveHead(ctx, r.WorkspaceName())
		if err != nil || head.Lease == nil || !head.Lease.Standing() {
			return err
		} else if head.Lease.Holder.Purpose != Purpose(r.Name) || time.Now().After(deadline) {
			return Busy(head.Lease.Holder, head.Lease.Expires)
		}
		select {
		case <-time.After(100 * time.Millisecond):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// ErrOverQuota is the error for a write that Quota does not allow.
func (s *Store) ErrOverQuota() error {
	return errcode.Errorf(errcode.Limit, "the workspace would hold more than a quota of %d bytes allows; "+
		"remove files, or raise the daemon's --workspace-quota or caps.workspace", s.Quota)
}

// ForkOrCreate makes name a fork of a workspace, or an empty workspace if that one has
// been removed. It may be repeated.
func (s *Store) ForkOrCreate(ctx context.Context, from, name string) error {
	err := s.Volumes.Fork(ctx, volume.Spec{Workspace: from}, name)
	if errors.Is(err, volume.ErrExists) {
		return nil
	} else if !errors.Is(err, volume.ErrNotFound) {
		return err
	}
	files, err := s.OpenWritable(ctx, name, volume.Options{Create: true, Purpose: "recovery"})
	if err != nil {
		return err
	}
	return files.Close(ctx)
}

// Delete deletes a workspace of the engine's own, whoever holds it. It may be repeated.
func (s *Store) Delete(ctx context.Context, name string) error {
	if !volume.HasUsersFiles(name) {
		return s.Volumes.Drop(ctx, name)
	}
	w, err := s.Volumes.Open(ctx, name, volume.Options{TakeOver: true, Purpose: "snapd rm"})
	if errors.Is(err, volume.ErrNotFound) {
		return nil
	} else if err != nil {
		return err
	}
	if err = RemoveSnapshots(ctx, w, func(s volume.Snapshot) bool { return s.Kind == volume.KindPause }); err == nil {
		err = w.Delete(ctx)
	}
	if err != nil {
		w.Abandon()
	}
	return err
}

// DeletePrivate deletes a sandbox's private workspace, with its snapshots. It first keeps what an
// interrupted hydrate has left only there.
func (s *Store) DeletePrivate(ctx context.Context, r record.Record) error {
	all, err := s.Snapshots(ctx, r.WorkspaceName())
	for _, snapshot := range all {
		if err == nil && snapshot.Kind == volume.KindReplaced && strings.HasPrefix(snapshot.Name, "before-hydrate-") {
			_, err = s.KeepReplaced(ctx, r, snapshot.Name)
		}
	}
	if err != nil {
		return fmt.Errorf("keep what a hydrate replaced: %w", err)
	}
	return s.Delete(ctx, r.WorkspaceName())
}

// KeepReplaced forks a snapshot of a private workspace into a workspace of its own, which
// outlives the sandbox. It returns that one's name, or "" if the snapshot is empty. It
// may be repeated.
func (s *Store) KeepReplaced(ctx context.Context, r record.Record, snapshot string) (string, error) {
	source := volume.Spec{Workspace: r.WorkspaceName(), Snapshot: snapshot}
	point, err := s.Volumes.Resolve(ctx, source)
	if err != nil || point.Root.Inodes <= 1 { // the root directory counts
		return "", err
	}
	const maxPrefix = 60 // leaves room for the snapshot's name
	name := r.Name[:min(len(r.Name), maxPrefix)] + "-" + snapshot
	if err := s.Volumes.Fork(ctx, source, name); err != nil && !errors.Is(err, volume.ErrExists) {
		return "", err
	}
	return name, nil
}

// ReplayJournal stores the writes to a sandbox's workspace that only this host has.
func (s *Store) ReplayJournal(ctx context.Context, name string) error {
	err := s.Volumes.Replay(ctx, name)
	if err == nil && s.Volumes.HasDeadJournal(ctx, name) {
		err = errors.New("its workspace's lease has not run out yet")
	}
	return err
}
