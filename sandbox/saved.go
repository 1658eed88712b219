package sandbox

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

	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/vmm"
)

const (
	savedFormat  = 1
	manifestFile = "vm.json"
)

// The files of a VM workspace beside the manifest. The kernel is not among them:
// a paused VM has it in memory, and a stopped one boots the host's.
var (
	diskFiles   = []string{vmm.ImageFile, vmm.DiskFile}
	memoryFiles = []string{vmm.MemoryFile, vmm.DevicesFile}
)

// savedVM is the manifest of a VM workspace.
type savedVM struct {
	Format int    `json:"format"`
	ID     string `json:"id"` // record.Saved, once the pause or stop is recorded

	// These are set by a pause.
	Platform vmm.Platform  `json:"platform,omitzero"`
	Mounts   []*savedMount `json:"mounts,omitempty"`
	Run      string        `json:"run,omitempty"` // the record's, when the VM was saved

	storedAt time.Time // set by fetchFiles
}

// spools returns the half-written files of the bucket mounts.
func (s savedVM) spools() (names []string) {
	for i, mt := range s.Mounts {
		if mt == nil {
			continue
		}
		for _, name := range mt.Files {
			names = append(names, spoolDir(i)+"/"+name)
		}
	}
	return names
}

func (s savedVM) pausedFiles() []string { return slices.Concat(diskFiles, memoryFiles, s.spools()) }

// pin returns the name of the workspace's snapshot, if there is one.
func (s savedVM) pin() string {
	for _, mt := range s.Mounts {
		if mt != nil && mt.Pin != "" {
			return mt.Pin
		}
	}
	return ""
}

// editStored runs edit on the VM workspace of a claimed sandbox.
func (m *Manager) editStored(ctx context.Context, c *claim, edit func(*vfs.FS) error) error {
	r := c.record()
	// The claim makes any other holder a stale one.
	opts := volume.Options{Create: true, TakeOver: true, Purpose: "sandbox " + r.Name, Lease: m.opts.Lease}
	files, err := vfs.Open(ctx, m.store, r.vmWorkspace(), vfs.Options{Options: opts})
	if err != nil {
		return err
	}
	// Only a claim that still holds now can be sure that no successor has stored
	// anything yet, and that one will fence this writer out before it does.
	if err = c.update(ctx, func(*record) {}); err == nil {
		err = edit(files)
	}
	if err == nil {
		// A takeover leaves a snapshot, which would keep a whole VM from the collector.
		err = removeSnapshots(ctx, files.Writer(), func(volume.Snapshot) bool { return true })
	}
	return errors.Join(err, files.Close(ctx))
}

func removeSnapshots(ctx context.Context, w *volume.Writer, doomed func(volume.Snapshot) bool) error {
	if all, err := w.Snapshots(ctx); err != nil || !slices.ContainsFunc(all, doomed) {
		return err
	}
	return w.RemoveSnapshots(ctx, func(all []volume.Snapshot) (names []string, _ error) {
		for _, s := range all {
			if doomed(s) {
				names = append(names, s.Name)
			}
		}
		return names, nil
	})
}

// storedName flattens the path of a file within a VM's directory.
func storedName(path string) string { return strings.ReplaceAll(path, "/", ".") }

// storeFiles replaces the VM workspace's content, in one step, by the manifest
// and the named files of dir. It returns the manifest's ID.
func (m *Manager) storeFiles(ctx context.Context, c *claim, dir string, manifest savedVM, names []string) (string, error) {
	manifest.Format, manifest.ID = savedFormat, newID()
	text, err := json.Marshal(manifest)
	if err != nil {
		return "", err
	}
	paths := map[string]string{manifestFile: filepath.Join(dir, manifestFile)}
	for _, name := range names {
		paths[storedName(name)] = filepath.Join(dir, name)
	}
	err = m.withRoom("its manifest", func() error { return os.WriteFile(paths[manifestFile], text, 0o600) })
	if err == nil {
		err = m.editStored(ctx, c, func(files *vfs.FS) error { return m.saveFiles(ctx, files, paths) })
	}
	return manifest.ID, err
}

func readManifest(dir string) (manifest savedVM, err error) {
	text, err := os.ReadFile(filepath.Join(dir, manifestFile))
	if err == nil {
		err = decodeFormat(text, savedFormat, &manifest)
	}
	return manifest, err
}

// discardMemory turns the stored files of a paused sandbox into a stopped one's.
func (m *Manager) discardMemory(ctx context.Context, c *claim) error {
	return m.editStored(ctx, c, func(files *vfs.FS) error {
		var doomed []string
		err := files.Each(ctx, vfs.RootIno, func(e vfs.Listed) error {
			if e.Name != manifestFile && !slices.Contains(diskFiles, e.Name) {
				doomed = append(doomed, e.Name)
			}
			return nil
		})
		for _, name := range doomed {
			if err == nil {
				_, err = files.Remove(ctx, vfs.RootIno, name, false)
			}
		}
		return errors.Join(err, files.Sweep(ctx))
	})
}

// fetchFiles returns the manifest of a VM workspace, and copies the files that
// choose names for it into dir.
func (m *Manager) fetchFiles(ctx context.Context, workspace, dir string, choose func(savedVM) ([]string, error)) (manifest savedVM, err error) {
	reader, err := m.store.Read(ctx, volume.Spec{Workspace: workspace})
	if err != nil {
		return manifest, fmt.Errorf("read the stored VM: %w", err)
	}
	defer reader.Close()
	files := vfs.New(reader)
	text, err := readFile(ctx, files, manifestFile)
	if err == nil {
		err = decodeFormat(text, savedFormat, &manifest)
	}
	var stored vfs.Inode
	if err == nil {
		stored, err = files.Resolve(ctx, manifestFile)
	}
	if err != nil {
		return savedVM{}, fmt.Errorf("read the stored VM: %w", err)
	}
	manifest.storedAt = time.Unix(stored.Mtime.Sec, 0)
	names, err := choose(manifest)
	for _, name := range names {
		if err == nil && !filepath.IsLocal(name) {
			err = fmt.Errorf("the stored VM names the file %q", name)
		}
		if err == nil {
			err = m.withRoom("its stored files", func() error { return m.loadFile(ctx, files, dir, name) })
		}
	}
	return manifest, err
}

// beyondRepair reports whether fetchFiles has failed because the stored VM is damaged,
// so that it would fail again later and on any other host.
func beyondRepair(err error) bool {
	return slices.ContainsFunc([]error{errNotItsVM, pack.ErrDamaged, volume.ErrNotFound, os.ErrNotExist},
		func(cause error) bool { return errors.Is(err, cause) })
}

func (m *Manager) loadFile(ctx context.Context, files *vfs.FS, dir, name string) error {
	path := filepath.Join(dir, name)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	} else if name == vmm.ImageFile {
		return m.loadDisk(ctx, files, path)
	}
	return files.LoadFile(ctx, storedName(name), path)
}

func readFile(ctx context.Context, files *vfs.FS, name string) ([]byte, error) {
	n, err := files.Resolve(ctx, name)
	if err != nil {
		return nil, err
	}
	data := make([]byte, n.Size)
	_, err = files.Read(ctx, n.Ino, 0, data)
	return data, err
}
