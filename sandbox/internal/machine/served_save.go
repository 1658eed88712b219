package machine

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/vmm"
)

// capture is the instant at which a served VM was stopped.
type capture struct {
	tree    volume.Root // has its disks
	release func()
}

// Prepare uploads the disk's changes so far, which leaves little for the time that the VM stops.
func (s *served) Prepare(ctx context.Context) error { return s.files.Writer().Commit(ctx) }

func (s *served) Capture(ctx context.Context, withMemory bool) error {
	s.dropCapture()
	defer func() { _ = os.Remove(filepath.Join(s.dir, vmm.MemoryFile)) }() // only a vmm.MemoryWriter leaves one
	copied := make(chan error, 1)
	go func() {
		if withMemory {
			copied <- s.copyMemory(ctx)
		}
		close(copied)
	}()
	tree, release, err := saved.Committed(ctx, s.files)
	if err == nil {
		s.captured = &capture{tree, release}
	}
	return errors.Join(err, <-copied)
}

// copyMemory writes the pages that the store lacks to the VM's directory.
func (s *served) copyMemory(ctx context.Context) error {
	shape := s.claim.Record().Shape
	ram, err := s.Server.OpenRAM(s.guest.Machine, shape)
	if err != nil {
		return err
	}
	defer ram.Close()
	free, err := s.guest.FreePages(ram)
	if err != nil {
		s.log.Warn("cannot tell which memory is free, so all of it is saved", "error", err)
	}
	return s.state.WithRoom("the memory that has changed", func() error {
		return errors.Join(s.pages.copyChanges(ctx, ram, int64(shape.MemoryMiB)<<20, free, s.dir), s.workSet.write(s.dir))
	})
}

func (s *served) dropCapture() {
	if s.captured != nil {
		s.captured.release()
		s.captured = nil
	}
}

func (s *served) Store(ctx context.Context, manifest saved.Manifest, final bool) (string, volume.Spec, error) {
	defer s.dropCapture()
	r := s.claim.Record()
	manifest = manifest.Numbered()
	tree := volume.Spec{Workspace: r.VMWorkspace(), Snapshot: manifest.ID}
	s.lastSaved = manifest.ID
	if final {
		if err := s.Saved.WriteLocalManifest(s.dir, manifest); err != nil {
			return "", tree, err
		}
	} else if !manifest.HasMemory() {
		// The current tree keeps its memory, which the next save builds on.
		return manifest.ID, tree, s.files.Writer().KeepTree(ctx, volume.Snapshot{Name: manifest.ID, Root: s.captured.tree})
	}
	err := s.Saved.Write(ctx, s.claim, s.files, s.captured.tree, s.dir, manifest)
	if err == nil {
		s.pages.noteStored()
	}
	return manifest.ID, tree, err
}

func (s *served) Forget(ctx context.Context) {
	s.dropCapture()
	_ = os.Remove(filepath.Join(s.dir, saved.ChangedPagesFile)) // or else the next save replaces it
	s.prune(ctx, s.claim.Record(), s.base)
}
