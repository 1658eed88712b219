// Package mounts shows a guest its workspace and its bucket mounts, and carries them
// through a pause, a resume and an adoption.
//
// A Provider has what all of a daemon's mounts share, and a Set is the mounts of one VM.
// There are three kinds of mount: fuseWorkspace, bridge and bucketMount.
package mounts

import (
	"context"
	"slices"

	"wsfs/internal/fuse/bucketfs"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/internal/workspaces"
	"wsfs/sandbox/policy"
)

// mount is something that the host provides at a path in the guest.
type mount interface {
	site() site

	// attach makes the mount in a guest that has just booted. With a saved state, it serves
	// a restored guest again instead; it must then not make the guest use other mounts.
	attach(ctx context.Context, state *saved.Mount) error

	// adopt serves a guest that a dead daemon served.
	adopt(ctx context.Context) error

	// catchUp shows a restored guest what changed while it was paused, and an adopted
	// guest what the dead daemon did not get to tell it. It runs once all the mounts are
	// served, and while a restored guest's jobs are still frozen.
	catchUp(ctx context.Context) error

	// collect fetches what only the guest has, before a pause, a fork or a clean end. All
	// the mounts are served, and the jobs are frozen or have ended.
	collect(ctx context.Context) error

	// detach stops serving a guest that is frozen and flushed, and commits. reattach undoes
	// that, whether or not it succeeded.
	detach(ctx context.Context) (*saved.Mount, error)
	reattach(ctx context.Context) error

	// finish stores what the host holds for a guest that was ended on purpose.
	finish(ctx context.Context) error

	// close frees the mount of a VM that has ended, attached or not.
	close()
}

// site is where a mount is.
type site struct {
	path     string
	stream   int
	readOnly bool
}

// Provider is what the mounts of a daemon's VMs share.
type Provider struct {
	// NoControlSocket leaves workspaces open to this process's commands only.
	NoControlSocket bool
	// CommandRan is told of the changes that come through those sockets, as control.Hooks.Changed is.
	CommandRan func(r record.Record, op control.Op, target string, err error)

	volumes    *volume.Store
	workspaces *workspaces.Store
	saved      *saved.Store
	dir        *statedir.Dir
	policy     *policy.Live
	buffers    *bucketfs.Budget
}

// NewProvider returns a provider that enforces a policy.
func NewProvider(files *saved.Store, rules *policy.Live) *Provider {
	return &Provider{
		volumes: files.Workspaces.Volumes, workspaces: files.Workspaces, saved: files, dir: files.Dir,
		policy: rules, buffers: bucketfs.NewBudget(bucketMemory),
	}
}

// ReadOnlyPaths returns what a guest may not change in a writable workspace, each as
// policy.CleanPath gives it.
func (p *Provider) ReadOnlyPaths(r record.Record) []string {
	if r.ReadOnly {
		return nil
	}
	return slices.Concat(r.ReadOnlyPaths, p.policy.Now().ReadOnlyPaths)
}
