// Package saved moves the files of a VM between its directory and the store.
//
// In the store they are the files of the sandbox's VM workspace, which users cannot name:
// a manifest, the disks and, while it is paused, its memory. Because that is an
// ordinary workspace, only changed chunks are uploaded, and a fork copies no data.
package saved

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"wsfs/internal/base/keylock"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/internal/workspaces"
	"wsfs/sandbox/vmm"
)

// Store is the VM workspaces of a namespace. It is safe for concurrent use.
type Store struct {
	Workspaces *workspaces.Store
	Dir        *statedir.Dir

	imageFetches keylock.Locks // by the place in the disk cache
	uses         sync.Map      // by a template's workspace, the time.Time of a recent NoteUse
}

// storedName flattens the path of a file within a VM's directory.
func storedName(path string) string { return strings.ReplaceAll(path, "/", ".") }

// Fetch reads the manifest of a stored VM, asks choose which files are wanted, and copies those
// into dir.
func (s *Store) Fetch(ctx context.Context, tree volume.Spec, dir string, choose func(Manifest) ([]string, error)) (Manifest, error) {
	reader, err := s.Workspaces.Volumes.Read(ctx, tree)
	if err != nil {
		return Manifest{}, fmt.Errorf("read the stored VM: %w", err)
	}
	defer reader.Close()
	return s.fetch(ctx, vfs.New(reader), dir, choose)
}

func (s *Store) fetch(ctx context.Context, files *vfs.FS, dir string, choose func(Manifest) ([]string, error)) (Manifest, error) {
	manifest, err := ReadManifest(ctx, files)
	if err != nil {
		return manifest, err
	}
	names, err := choose(manifest)
	if err != nil {
		return manifest, err
	}
	return manifest, s.FetchFiles(ctx, files, dir, names)
}

// FetchOf is Fetch of the tree that Locate returns.
func (s *Store) FetchOf(ctx context.Context, r record.Record, dir string, choose func(Manifest) ([]string, error)) (Manifest, error) {
	reader, err := s.read(ctx, r)
	if err != nil {
		return Manifest{}, fmt.Errorf("read the stored VM: %w", err)
	}
	defer reader.Close()
	return s.fetch(ctx, vfs.New(reader), dir, choose)
}

// read pins the tree that Locate returns. It looks twice, because a daemon that has stalled in a
// start or resume may take the snapshot meanwhile, and then let its guest write to the current tree.
func (s *Store) read(ctx context.Context, r record.Record) (*volume.Reader, error) {
	for {
		tree, err := s.Locate(ctx, r)
		if err != nil {
			return nil, err
		}
		reader, err := s.Workspaces.Volumes.Read(ctx, tree)
		if err != nil || tree.Snapshot != "" {
			return reader, err
		}
		again, err := s.Locate(ctx, r)
		if err == nil && again == tree {
			return reader, nil
		}
		if reader.Close(); err != nil {
			return nil, err
		}
	}
}

// FetchManifest reads only the manifest. It takes no pin, so the result may be an error if the
// tree is deleted meanwhile.
func (s *Store) FetchManifest(ctx context.Context, tree volume.Spec) (Manifest, error) {
	files, err := s.unpinned(ctx, tree)
	if err != nil {
		return Manifest{}, fmt.Errorf("read the stored VM: %w", err)
	}
	return ReadManifest(ctx, files)
}

func (s *Store) unpinned(ctx context.Context, tree volume.Spec) (*vfs.FS, error) {
	point, err := s.Workspaces.Volumes.Resolve(ctx, tree)
	if err != nil {
		return nil, err
	}
	reader, err := s.Workspaces.Volumes.At(point)
	if err != nil {
		return nil, err
	}
	return vfs.New(reader), nil
}

// ManifestOf returns the manifest of a sandbox or checkpoint, and the tree that has it.
func (s *Store) ManifestOf(ctx context.Context, r record.Record) (Manifest, volume.Spec, error) {
	tree, err := s.Locate(ctx, r)
	if err != nil {
		return Manifest{}, tree, fmt.Errorf("read the stored VM: %w", err)
	}
	manifest, err := s.FetchManifest(ctx, tree)
	return manifest, tree, err
}

// ReadManifest reads the manifest in a tree.
func ReadManifest(ctx context.Context, files *vfs.FS) (manifest Manifest, _ error) {
	text, inode, err := ReadFile(ctx, files, manifestFile)
	if err == nil {
		err = record.Decode(text, Format, &manifest)
	}
	var disk vfs.Inode
	if err == nil {
		disk, err = files.Resolve(ctx, vmm.DiskFile)
	}
	if err != nil {
		return Manifest{}, fmt.Errorf("read the stored VM: %w", err)
	}
	manifest.StoredAt = time.Unix(max(inode.Mtime.Sec, disk.Mtime.Sec), 0)
	return manifest, nil
}

// FetchFiles copies files of a stored VM into dir.
func (s *Store) FetchFiles(ctx context.Context, files *vfs.FS, dir string, names []string) error {
	for _, name := range names {
		if !filepath.IsLocal(name) {
			return fmt.Errorf("the stored VM names the file %q", name)
		}
		if err := s.Dir.WithRoom("its stored files", func() error { return s.fetchFile(ctx, files, dir, name) }); err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) fetchFile(ctx context.Context, files *vfs.FS, dir, name string) error {
	path := filepath.Join(dir, name)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	switch name {
	case vmm.ImageFile:
		return s.linkDisk(ctx, files, name, path)
	case vmm.ModulesFile:
		if _, err := files.Resolve(ctx, name); errors.Is(err, os.ErrNotExist) {
			return nil
		}
		return s.linkDisk(ctx, files, name, path)
	case statedir.JobsFile:
		return s.fetchJobs(ctx, files, dir)
	}
	return files.LoadFile(ctx, storedName(name), path)
}

// ReadFile returns the whole of a small file in a workspace.
func ReadFile(ctx context.Context, files *vfs.FS, name string) ([]byte, vfs.Inode, error) {
	inode, err := files.Resolve(ctx, name)
	if err != nil {
		return nil, inode, err
	}
	data := make([]byte, inode.Size)
	_, err = files.Read(ctx, inode.Ino, 0, data)
	return data, inode, err
}
