// Package snapshot works on the history of workspaces, and copies them to and from
// archives and ordinary objects.
//
// A snapshot is an immutable point in a workspace's history, written
// WORKSPACE@NAME. Where a function takes a spec, that is WORKSPACE or
// WORKSPACE@NAME. Everything here works on a mounted workspace too. If it is
// mounted on this host, calls go through its process and see every acknowledged
// write. If another host holds it, reads see its last commit, and changes fail
// with a *fs.BusyError.
package snapshot

import (
	"context"
	"fmt"
	"slices"
	"time"
	"unicode/utf8"

	"wsfs/fs"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/ops"
)

func inner(s *fs.Store) *volume.Store { return (*volume.Store)(s) }

// Info describes a snapshot.
type Info struct {
	Workspace string `json:"workspace"`
	Name      string `json:"name"`
	// Kind is "user", "scheduled", "replaced" for what a restore or hydrate
	// replaced, "takeover" for where a replaced writer left off, "pause", or "created"
	// for what a sandbox began with.
	Kind    string            `json:"kind"`
	Created time.Time         `json:"created"`
	Labels  map[string]string `json:"labels,omitempty"`
	Bytes   int64             `json:"bytes"`
	Inodes  int64             `json:"inodes"`
}

func infoOf(workspace string, s volume.Snapshot) Info {
	return Info{workspace, s.Name, string(s.Kind), s.Created, s.Labels, s.Root.Bytes, s.Root.Inodes}
}

// Create takes a snapshot, and returns once it is in the store. If a mount or a sandbox on
// this host holds the workspace, that process takes it.
func Create(ctx context.Context, s *fs.Store, workspace, name string, labels map[string]string) (Info, error) {
	if err := volume.CheckName("snapshot", name); err != nil {
		return Info{}, err
	}
	// Check here, because JSON would silently repair such a label on its way to another
	// process.
	for key, value := range labels {
		if !utf8.ValidString(key) || !utf8.ValidString(value) {
			return Info{}, fmt.Errorf("%w: label %.60q is not UTF-8", fs.ErrInvalid, key)
		}
	}
	if err := volume.CheckName("workspace", workspace); err != nil {
		return Info{}, err
	}
	entry, err := control.Snapshot(ctx, inner(s), workspace, name, labels)
	entry.Name = name // after a failure too
	return infoOf(workspace, entry), err
}

// CreateScheduled takes a snapshot with a generated name, which Prune may
// remove. It returns nil if nothing has changed since the last such snapshot.
func CreateScheduled(ctx context.Context, s *fs.Store, workspace string) (*Info, error) {
	if err := volume.CheckName("workspace", workspace); err != nil {
		return nil, err
	}
	entry, err := control.ScheduledSnapshot(ctx, inner(s), workspace)
	if err != nil || entry.Name == "" {
		return nil, err
	}
	return new(infoOf(workspace, entry)), nil
}

// Retention says which automatic snapshots Prune keeps. A snapshot stays if any field
// keeps it. At least one field must be above zero.
type Retention struct {
	Last   int           // the newest so many
	Within time.Duration // all that are younger
	Daily  int           // the newest of each of the last so many days (UTC) that have one
}

// Prune removes the snapshots of kind "scheduled" and "replaced" that the rule does not
// keep, and returns their names. Each kind is counted on its own.
func Prune(ctx context.Context, s *fs.Store, workspace string, rule Retention) ([]string, error) {
	if err := volume.CheckName("workspace", workspace); err != nil {
		return nil, err
	}
	return control.Prune(ctx, inner(s), workspace, ops.Retention(rule))
}

// List returns a workspace's snapshots, the oldest first. With paths, it returns only those in which
// something at or beneath one of them is not as in the snapshot before, times aside.
func List(ctx context.Context, s *fs.Store, workspace string, paths ...string) ([]Info, error) {
	if err := volume.CheckName("workspace", workspace); err != nil {
		return nil, err
	}
	if err := inner(s).Replay(ctx, workspace); err != nil {
		return nil, err
	}
	h, err := inner(s).LiveHead(ctx, workspace)
	if err != nil {
		return nil, err
	}
	all, err := inner(s).Snapshots(ctx, h.Snapshots)
	all = slices.DeleteFunc(all, func(entry volume.Snapshot) bool { return entry.Kind == volume.KindJob })
	if err == nil && len(paths) > 0 {
		all, err = changing(ctx, s, workspace, all, paths)
	}
	list := make([]Info, len(all))
	for i, entry := range all {
		list[i] = infoOf(workspace, entry)
	}
	return list, err
}

// Fork makes a new workspace that starts as spec and shares its data. It keeps that tree as its
// ancestor, for Merge.
func Fork(ctx context.Context, s *fs.Store, spec, workspace string) error {
	return forkWith(ctx, s, spec, workspace, inner(s).Fork)
}

// ForkUnrelated is Fork for a workspace that keeps no ancestors, so that all that it removes can be freed.
func ForkUnrelated(ctx context.Context, s *fs.Store, spec, workspace string) error {
	return forkWith(ctx, s, spec, workspace, inner(s).ForkUnrelated)
}

func forkWith(ctx context.Context, s *fs.Store, spec, workspace string, how func(context.Context, volume.Spec, string) error) error {
	from, err := volume.ParseSpec(spec)
	if err == nil {
		err = volume.CheckName("workspace", workspace)
	}
	if err != nil {
		return err
	}
	fork := func() error { return how(ctx, from, workspace) }
	if from.Snapshot != "" {
		return fork()
	}
	return control.WhileSettled(ctx, inner(s), from.Workspace, fork)
}

// Restore makes a workspace exactly what it was in WORKSPACE@NAME. It returns
// the name of the snapshot that keeps what it replaced.
func Restore(ctx context.Context, s *fs.Store, spec string) (kept string, err error) {
	from, err := parseRestored(spec)
	if err != nil {
		return "", err
	}
	kept, err = control.Restore(ctx, inner(s), from.Workspace, from.Snapshot)
	if err != nil {
		return "", err
	}
	return kept, nil
}

func parseRestored(spec string) (volume.Spec, error) {
	from, err := volume.ParseSpec(spec)
	if err == nil && from.Snapshot == "" {
		err = fmt.Errorf("%w: name the snapshot to restore, as %s@SNAPSHOT", fs.ErrInvalid, spec)
	}
	return from, err
}

// Remove deletes a snapshot, or a workspace with all its snapshots. Forks are
// not affected, and GC frees the space. It refuses a workspace that is mounted
// for writing, or that a paused sandbox uses.
func Remove(ctx context.Context, s *fs.Store, spec string) error {
	target, err := volume.ParseSpec(spec)
	if err != nil {
		return err
	}
	if target.Snapshot != "" {
		return control.RemoveSnapshot(ctx, inner(s), target.Workspace, target.Snapshot)
	}
	if err := inner(s).Remove(ctx, target.Workspace); err != nil {
		return err
	}
	control.ClearRemoved(ctx, inner(s), &volume.Head{Name: target.Workspace, State: volume.Deleted})
	return nil
}

// read opens a user's spec. The caller closes the Reader.
func read(ctx context.Context, s *fs.Store, spec string) (*volume.Reader, error) {
	parsed, err := volume.ParseSpec(spec)
	if err != nil {
		return nil, err
	}
	return control.Read(ctx, inner(s), parsed)
}
