package saved

import (
	"context"
	"maps"
	"os"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/vmm"
)

// The disk of an image never changes, and many VMs have the same one. So it goes through
// the host's disk cache, and is neither fetched nor read twice.

func (s *Store) cachedImage(ctx context.Context, files *vfs.FS) (statedir.CachedDisk, error) {
	fingerprint, err := files.Fingerprint(ctx, vmm.ImageFile)
	return s.Dir.CachedDisk(fingerprint[:]), err
}

// FetchImage puts the image disk of a workspace into dir.
func (s *Store) FetchImage(ctx context.Context, workspace, dir string) error {
	reader, err := s.Workspaces.Volumes.Read(ctx, volume.Spec{Workspace: workspace})
	if err != nil {
		return err
	}
	defer reader.Close()
	return s.Dir.WithRoom("its image", func() error { return s.fetchFile(ctx, vfs.New(reader), dir, vmm.ImageFile) })
}

// linkImage makes path a link to the cached copy of a workspace's image disk, which it
// fetches if there is none.
func (s *Store) linkImage(ctx context.Context, files *vfs.FS, path string) error {
	cached, err := s.cachedImage(ctx, files)
	if err != nil {
		return err
	}
	unlock, err := s.imageFetches.Lock(ctx, cached.Path)
	if err != nil {
		return err
	}
	defer unlock()
	// Writing into an earlier link would harm other VMs.
	if err := os.RemoveAll(path); err != nil || cached.LinkTo(path) {
		return err
	}
	if err := files.LoadFile(ctx, vmm.ImageFile, path); err != nil {
		return err
	}
	cached.Fill(path)
	return nil
}

// SaveWithImage is vfs.FS.SaveFiles for files among which is an image disk. That disk is
// not even read if it is the cached copy of what the workspace has.
func (s *Store) SaveWithImage(ctx context.Context, files *vfs.FS, paths map[string]string) error {
	disk := paths[vmm.ImageFile]
	if cached, err := s.cachedImage(ctx, files); err == nil && cached.Is(disk) {
		paths = maps.Clone(paths)
		delete(paths, vmm.ImageFile)
		return files.SaveFiles(ctx, paths, vmm.ImageFile)
	}
	if err := files.SaveFiles(ctx, paths); err != nil {
		return err
	}
	if cached, err := s.cachedImage(ctx, files); err == nil {
		cached.Fill(disk)
	}
	return nil
}

// EvictImage drops the cached copy of a workspace's image disk, unless a VM uses it.
func (s *Store) EvictImage(ctx context.Context, files *vfs.FS) {
	if cached, err := s.cachedImage(ctx, files); err == nil {
		cached.Evict()
	}
}
