// Package machine gives a VM its memory and disks, starts its monitor on them, and gets them back
// into the store.
//
// There are two ways. Usually the files are served: the monitor fetches what the guest touches,
// the root disk is in the store within seconds, and a save takes only the pages that have changed.
// Where this host cannot serve files, they are copied whole to the VM's directory and back.
package machine

import (
	"context"
	"log/slog"
	"sync/atomic"

	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/internal/images"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/model"
	"wsfs/sandbox/vmm"
)

// Files is the memory and disks of one VM. Its methods need the sandbox's lock, apart from
// Served and Waiting.
//
// One of the Load methods comes first, and then Boot or Restore. For a VM that runs already, Adopt
// takes the place of both. Close comes last, once the monitor has ended.
type Files interface {
	// Served reports which of the two ways this is.
	Served() bool

	// LoadTemplate gets the files of a template, for Restore. If it fails, LoadNew may follow.
	LoadTemplate(ctx context.Context, template string) (saved.Manifest, error)
	// LoadNew makes the first disks of a sandbox, for Boot.
	LoadNew(ctx context.Context) error
	// LoadDisks gets the stored disks, for Boot.
	LoadDisks(ctx context.Context) (saved.Manifest, error)
	// LoadPaused gets the files of a paused VM, for Restore, if check accepts its manifest.
	LoadPaused(ctx context.Context, check func(saved.Manifest) error) (saved.Manifest, error)

	// Boot gives the VM the hardware of record.Record.AtBoot.
	Boot(ctx context.Context) (vmm.Machine, error)
	Restore(ctx context.Context, savedOn vmm.Platform) (vmm.Machine, error)
	Adopt(ctx context.Context) error

	// Base returns what the record's Saved is to be during the run.
	Base() string

	// Prepare does what it can of a save while the guest still runs.
	Prepare(ctx context.Context) error
	// Capture takes what Store needs from a VM that its monitor has stopped and saved. A served
	// VM may then run on at once. Any other must wait for Store.
	Capture(ctx context.Context, withMemory bool) error
	// Store stores what was captured, and returns the ID of the manifest and the tree that has it.
	// With an empty manifest it stores the disks alone. With final, the VM is not meant to run
	// on, and the manifest stays in its directory for a successor to finish the work.
	Store(ctx context.Context, manifest saved.Manifest, final bool) (id string, tree volume.Spec, err error)
	// Forget drops what Store has kept of a VM that runs on, once that is copied elsewhere.
	Forget(ctx context.Context)

	// Waiting reports whether the guest is waiting for the store, or has only just stopped.
	Waiting() bool

	Close(ctx context.Context) error
}

// Provider is what the VMs of a daemon share.
type Provider struct {
	Host   vmm.Host
	Server vmm.FileServer
	Saved  *saved.Store
	Images *images.Store

	warmed atomic.Int64 // the bytes that were fetched ahead for the VMs that run; see warmRest
}

// sandbox is what both kinds of Files know of theirs.
type sandbox struct {
	*Provider
	claim *record.Claim
	guest *guest.Guest
	store *volume.Store
	state *statedir.Dir
	dir   string // the VM's
	log   *slog.Logger
}

// NewFiles returns the Files for a claimed sandbox that is about to come up, or to be adopted.
func (p *Provider) NewFiles(c *record.Claim, g *guest.Guest) Files {
	r, store := c.Record(), p.Saved.Workspaces.Volumes
	s := sandbox{Provider: p, claim: c, guest: g, store: store, state: p.Saved.Dir, dir: p.Saved.Dir.VM(r.ID), log: store.Log().With("sandbox", r.Name)}
	serve := r.Served
	if r.State != model.Running {
		hasWholeDisks := s.state.HasNewestDisks(r) && !r.Served
		serve = !hasWholeDisks && p.Server.Unavailable() == nil
	}
	if serve {
		return newServed(s)
	}
	return &copied{s}
}

// placeKernel comes before a boot.
func (s sandbox) placeKernel() error {
	return s.state.WithRoom("the guest's kernel", func() error { return s.Host.PlaceKernel(s.dir) })
}
