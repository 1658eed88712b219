package saved

import (
	"context"
	"maps"
	"os"
	"slices"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/vmm"
)

// The disk of an image never changes, and many VMs have the same one. So it goes through
// the host's disk cache, and is neither fetched nor read twice. A modules disk is fetched likewise.

func (s *Store) cachedDisk(ctx context.Context, files *vfs.FS, name string) (statedir.CachedDisk, error) {
	fingerprint, err := files.Fingerprint(ctx, name)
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

// linkDisk makes path a link to the cached copy of a workspace's read-only disk, which it
// fetches if there is none.
func (s *Store) linkDisk(ctx context.Context, files *vfs.FS, name, path string) error {
	cached, err := s.cachedDisk(ctx, files, name)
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
	if err := files.LoadFile(ctx, name, path); err != nil {
		return err
	}
	cached.Fill(path)
	return nil
}

// SaveWithImage makes a workspace hold these local files, by their names, and no others.
func (s *Store) SaveWithImage(ctx context.Context, files *vfs.FS, paths map[string]string) error {
	return s.copyInNow(ctx, files, vfs.FilesEdit{}, paths)
}

// WriteFirstDisks stores the new disks of a served VM, and returns the ID of their manifest. If
// paths lacks the image's disk, the workspace has it already.
func (s *Store) WriteFirstDisks(ctx context.Context, files *vfs.FS, paths map[string]string) (string, error) {
	manifest := Manifest{}.Numbered()
	edit, err := editWith(manifest)
	if err != nil {
		return "", err
	}
	if paths[vmm.ImageFile] == "" {
		edit.Unchanged = []string{vmm.ImageFile}
	}
	return manifest.ID, s.copyInNow(ctx, files, edit, paths)
}

func (s *Store) copyInNow(ctx context.Context, files *vfs.FS, edit vfs.FilesEdit, paths map[string]string) error {
	base, release, err := Committed(ctx, files)
	if err != nil {
		return err
	}
	defer release()
	return s.copyIn(ctx, files, base, edit, paths)
}

// copyIn adds local files to an edit, and makes it. An image disk is not even read if it is the
// cached copy of what the workspace has.
func (s *Store) copyIn(ctx context.Context, files *vfs.FS, base volume.Root, edit vfs.FilesEdit, paths map[string]string) error {
	newImage := false
	for _, name := range slices.Sorted(maps.Keys(paths)) {
		if name == vmm.ImageFile {
			if cached, err := s.cachedDisk(ctx, files, vmm.ImageFile); err == nil && cached.Is(paths[name]) {
				edit.Unchanged = append(slices.Clone(edit.Unchanged), name)
				continue
			}
			newImage = true
		}
		file, err := os.Open(paths[name])
		if err != nil {
			return err
		}
		defer file.Close()
		change, err := vfs.CopyOf(name, file)
		if err != nil {
			return err
		}
		edit.Changes = append(edit.Changes, change)
	}
	err := files.EditFiles(ctx, base, edit)
	if err == nil && newImage {
		if cached, err := s.cachedDisk(ctx, files, vmm.ImageFile); err == nil {
			cached.Fill(paths[vmm.ImageFile])
		}
	}
	return err
}

// EvictImage drops the cached copy of a workspace's image disk, unless a VM uses it.
func (s *Store) EvictImage(ctx context.Context, files *vfs.FS) {
	if cached, err := s.cachedDisk(ctx, files, vmm.ImageFile); err == nil {
		cached.Evict()
	}
}
