package machine

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/vmm"
)

// copied is the Files of a VM that runs on whole files in its directory.
type copied struct{ sandbox }

func (c *copied) Served() bool { return false }

func (c *copied) LoadTemplate(ctx context.Context, template string) (saved.Manifest, error) {
	r, source := c.claim.Record(), volume.Spec{Workspace: template}
	if err := c.state.Reset(r.ID); err != nil {
		return saved.Manifest{}, err
	}
	var forking sync.WaitGroup
	defer forking.Wait()
	return c.Saved.Fetch(ctx, source, c.dir, func(manifest saved.Manifest) ([]string, error) {
		// If this fork fails, the first pause only has more to upload.
		forking.Go(func() { _ = c.store.Fork(ctx, source, r.VMWorkspace()) })
		return append(manifest.Files(), vmm.ModulesFile), c.Host.CanRestore(manifest.Platform)
	})
}

func (c *copied) LoadNew(ctx context.Context) error {
	r := c.claim.Record()
	err := c.state.Reset(r.ID)
	if err != nil {
		return err
	}
	if r.Root.Digest == "" {
		err = c.Host.MakeBuiltInImage(ctx, filepath.Join(c.dir, vmm.ImageFile))
	} else {
		err = c.Images.Place(ctx, r, c.dir)
	}
	if err != nil {
		return err
	}
	return c.Host.MakeDisk(ctx, filepath.Join(c.dir, vmm.DiskFile), r.DiskBytes)
}

// LoadDisks does not check that the manifest is the one that the record names. Disks that a later
// save has stored, and never recorded, are newer and just as good.
func (c *copied) LoadDisks(ctx context.Context) (saved.Manifest, error) {
	if err := c.Saved.FenceOut(ctx, c.claim); err != nil {
		return saved.Manifest{}, err
	}
	return c.fetch(ctx, func(saved.Manifest) ([]string, error) { return saved.Manifest{}.Files(), nil })
}

func (c *copied) LoadPaused(ctx context.Context, check func(saved.Manifest) error) (saved.Manifest, error) {
	return c.fetch(ctx, func(manifest saved.Manifest) ([]string, error) {
		return append(manifest.Files(), vmm.ModulesFile), check(manifest)
	})
}

func (c *copied) fetch(ctx context.Context, choose func(saved.Manifest) ([]string, error)) (saved.Manifest, error) {
	r := c.claim.Record()
	if err := c.state.Reset(r.ID); err != nil {
		return saved.Manifest{}, err
	}
	return c.Saved.FetchOf(ctx, r, c.dir, func(manifest saved.Manifest) ([]string, error) {
		names, err := choose(manifest)
		return append(names, statedir.JobsFile), err
	})
}

func (c *copied) Boot(ctx context.Context) (vmm.Machine, error) {
	if err := cmp.Or(c.placeKernel(), c.placeModules()); err != nil {
		return nil, err
	}
	if err := c.reserveMemory(); err != nil {
		return nil, err
	}
	r := c.claim.Record().AtBoot()
	if err := c.growDisk(r.Wanted.DiskBytes); err != nil {
		return nil, fmt.Errorf("grow the root disk: %w", err)
	}
	return c.Host.Boot(ctx, c.dir, r.Shape)
}

// growDisk makes the disk's file at least so long. The agent lets the filesystem follow.
func (c *copied) growDisk(size int64) error {
	path := filepath.Join(c.dir, vmm.DiskFile)
	if info, err := os.Stat(path); err != nil || info.Size() >= size {
		return err
	}
	return os.Truncate(path, size)
}

// placeModules replaces the disk of any earlier kernel.
func (c *copied) placeModules() error {
	source, path := c.Host.ModulesDisk(), filepath.Join(c.dir, vmm.ModulesFile)
	if source == "" {
		return os.RemoveAll(path)
	}
	return c.state.WithRoom("the guest's kernel", func() error { return vmm.Link(source, path) })
}

func (c *copied) Restore(ctx context.Context, savedOn vmm.Platform) (vmm.Machine, error) {
	if err := c.reserveMemory(); err != nil {
		return nil, err
	}
	return c.Host.Restore(ctx, c.dir, c.claim.Record().Shape, savedOn)
}

// reserveMemory keeps a full disk from killing a VM that touches new memory.
func (c *copied) reserveMemory() error {
	if !c.Host.Traits().MapsMemoryFile {
		return nil
	}
	return c.state.ReserveMemory(c.claim.Record().ID, c.guest.MemoryMiB)
}

func (c *copied) Base() string { return c.claim.Record().Saved }

func (c *copied) Prepare(context.Context) error {
	c.state.MakeRoom(int64(c.guest.MemoryMiB) << 20) // Firecracker writes all the memory anew
	return nil
}

func (c *copied) Store(ctx context.Context, manifest saved.Manifest, _ bool) (string, volume.Spec, error) {
	r := c.claim.Record()
	id, err := c.Saved.Save(ctx, c.claim, c.dir, manifest)
	return id, volume.Spec{Workspace: r.VMWorkspace()}, err
}

// These have nothing to do: the directory has everything, and the workspace is not held.
func (c *copied) Adopt(context.Context) error         { return nil }
func (c *copied) Capture(context.Context, bool) error { return nil }
func (c *copied) Forget(context.Context)              {}
func (c *copied) Waiting() bool                       { return false }
func (c *copied) Close(context.Context) error         { return nil }
