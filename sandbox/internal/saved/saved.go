// Package saved moves the files of a VM between its directory and the store.
//
// In the store they are the files of the sandbox's VM workspace, which users cannot name:
// a manifest, the two disks and, while it is paused, its memory. Because that is an
// ordinary workspace, only changed chunks are uploaded, and a fork copies no data.
package saved

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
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
}

// edit runs do on the VM workspace of a claimed sandbox, and commits.
func (s *Store) edit(ctx context.Context, c *record.Claim, do func(*vfs.FS) error) error {
	r := c.Record()
	// Because of the claim, any other holder of the workspace is a stale one.
	opts := volume.Options{Create: true, TakeOver: true, Purpose: workspaces.Purpose(r.Name), Lease: s.Workspaces.Lease}
	files, err := vfs.Open(ctx, s.Workspaces.Volumes, r.VMWorkspace(), vfs.Options{Options: opts})
	if err != nil {
		return err
	}
	// Check that the claim still holds. If it does, no later daemon has stored anything
	// yet, and such a daemon would fence this writer out before it did.
	if err = c.Update(ctx, nil); err == nil {
		err = do(files)
	}
	if err == nil {
		// A takeover leaves a snapshot, which would keep a whole VM from the garbage collector.
		err = workspaces.RemoveSnapshots(ctx, files.Writer(), func(volume.Snapshot) bool { return true })
	}
	return errors.Join(err, files.Close(ctx))
}

// storedName flattens the path of a file within a VM's directory.
func storedName(path string) string { return strings.ReplaceAll(path, "/", ".") }

// SavePaused replaces the content of a sandbox's VM workspace, in one commit, by the
// files of its paused VM in dir. It returns the ID that it gave the manifest.
func (s *Store) SavePaused(ctx context.Context, c *record.Claim, dir string, manifest Manifest) (string, error) {
	return s.save(ctx, c, dir, manifest, manifest.PausedFiles())
}

// SaveDisks is SavePaused for a VM that has ended.
func (s *Store) SaveDisks(ctx context.Context, c *record.Claim, dir string) (string, error) {
	return s.save(ctx, c, dir, Manifest{}, statedir.DiskFiles)
}

func (s *Store) save(ctx context.Context, c *record.Claim, dir string, manifest Manifest, names []string) (string, error) {
	manifest.Format, manifest.ID = Format, record.NewID()
	text, err := json.Marshal(manifest)
	if err != nil {
		return "", err
	}
	paths := map[string]string{manifestFile: filepath.Join(dir, manifestFile)}
	for _, name := range names {
		paths[storedName(name)] = filepath.Join(dir, name)
	}
	err = s.Dir.WithRoom("its manifest", func() error { return os.WriteFile(paths[manifestFile], text, 0o600) })
	if err == nil {
		err = s.edit(ctx, c, func(files *vfs.FS) error { return s.SaveWithImage(ctx, files, paths) })
	}
	return manifest.ID, err
}

// DiscardMemory turns the stored files of a paused sandbox into those of a stopped one.
func (s *Store) DiscardMemory(ctx context.Context, c *record.Claim) error {
	return s.edit(ctx, c, func(files *vfs.FS) error {
		var unneeded []string
		err := files.Each(ctx, vfs.RootIno, func(e vfs.Listed) error {
			if e.Name != manifestFile && !slices.Contains(statedir.DiskFiles, e.Name) {
				unneeded = append(unneeded, e.Name)
			}
			return nil
		})
		for _, name := range unneeded {
			if err == nil {
				_, err = files.Remove(ctx, vfs.RootIno, name, false)
			}
		}
		return errors.Join(err, files.Sweep(ctx))
	})
}

// Fetch reads the manifest of a VM workspace, asks choose which files are wanted, and
// copies those into dir.
func (s *Store) Fetch(ctx context.Context, workspace, dir string, choose func(Manifest) ([]string, error)) (Manifest, error) {
	reader, err := s.Workspaces.Volumes.Read(ctx, volume.Spec{Workspace: workspace})
	if err != nil {
		return Manifest{}, fmt.Errorf("read the stored VM: %w", err)
	}
	defer reader.Close()
	files := vfs.New(reader)
	manifest, err := readManifest(ctx, files)
	if err != nil {
		return Manifest{}, fmt.Errorf("read the stored VM: %w", err)
	}
	names, err := choose(manifest)
	if err != nil {
		return manifest, err
	}
	for _, name := range names {
		if !filepath.IsLocal(name) {
			return manifest, fmt.Errorf("the stored VM names the file %q", name)
		}
		if err := s.Dir.WithRoom("its stored files", func() error { return s.fetchFile(ctx, files, dir, name) }); err != nil {
			return manifest, err
		}
	}
	return manifest, nil
}

// FetchManifest is Fetch of no files.
func (s *Store) FetchManifest(ctx context.Context, workspace string) (Manifest, error) {
	return s.Fetch(ctx, workspace, "", func(Manifest) ([]string, error) { return nil, nil })
}

func readManifest(ctx context.Context, files *vfs.FS) (manifest Manifest, _ error) {
	text, inode, err := ReadFile(ctx, files, manifestFile)
	if err != nil {
		return manifest, err
	}
	manifest.StoredAt = time.Unix(inode.Mtime.Sec, 0)
	err = record.Decode(text, Format, &manifest)
	return manifest, err
}

func (s *Store) fetchFile(ctx context.Context, files *vfs.FS, dir, name string) error {
	path := filepath.Join(dir, name)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	if name == vmm.ImageFile {
		return s.linkImage(ctx, files, path)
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
