package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"wsfs/internal/vfs"
	"wsfs/internal/vmm"
	"wsfs/internal/volume"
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
	pausedFiles = slices.Concat(diskFiles, memoryFiles)
)

// savedVM is the manifest of a VM workspace.
type savedVM struct {
	Format int    `json:"format"`
	ID     string `json:"id"` // record.Saved, once the pause or stop is recorded

	// These are set by a pause.
	Platform vmm.Platform  `json:"platform,omitzero"`
	Mounts   []*savedMount `json:"mounts,omitempty"`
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

// storeFiles replaces the VM workspace's content, in one step, by the manifest
// and the named files of the VM's directory. It returns the manifest's ID.
func (v *vm) storeFiles(ctx context.Context, manifest savedVM, names []string) (string, error) {
	manifest.Format, manifest.ID = savedFormat, newID()
	text, err := json.Marshal(manifest)
	if err != nil {
		return "", err
	}
	paths := map[string]string{manifestFile: filepath.Join(v.dir, manifestFile)}
	for _, name := range names {
		paths[name] = filepath.Join(v.dir, name)
	}
	if err = os.WriteFile(paths[manifestFile], text, 0o600); err == nil {
		err = v.m.editStored(ctx, v.claim, func(files *vfs.FS) error { return files.SaveFiles(ctx, paths) })
	}
	if err != nil {
		return "", fmt.Errorf("store the VM: %w", err)
	}
	return manifest.ID, nil
}

// discardMemory turns the stored files of a paused sandbox into a stopped one's.
func (m *Manager) discardMemory(ctx context.Context, c *claim) error {
	return m.editStored(ctx, c, func(files *vfs.FS) error {
		for _, name := range memoryFiles {
			if _, err := files.Remove(ctx, vfs.RootIno, name, false); err != nil && !errors.Is(err, syscall.ENOENT) {
				return err
			}
		}
		return files.Sweep(ctx)
	})
}

// fetchFiles fills the VM's directory from the VM workspace. It first shows the
// manifest to accept, which may refuse it.
func (v *vm) fetchFiles(ctx context.Context, names []string, accept func(savedVM) error) (manifest savedVM, err error) {
	r := v.claim.record()
	reader, err := v.m.store.Read(ctx, volume.Spec{Workspace: r.vmWorkspace()})
	if err != nil {
		return manifest, fmt.Errorf("read the stored VM: %w", err)
	}
	defer reader.Close()
	files, path := vfs.New(reader), filepath.Join(v.dir, manifestFile)
	if err := files.LoadFile(ctx, manifestFile, path); err != nil {
		return manifest, err
	}
	text, err := os.ReadFile(path)
	if err == nil {
		err = decodeFormat(text, savedFormat, &manifest)
	}
	if err != nil {
		return manifest, fmt.Errorf("read the stored VM: %w", err)
	}
	if err := accept(manifest); err != nil {
		return manifest, err
	}
	for _, name := range names {
		if err := files.LoadFile(ctx, name, filepath.Join(v.dir, name)); err != nil {
			return manifest, err
		}
	}
	return manifest, nil
}
