package saved

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"

	"wsfs/internal/storage/volume"
	"wsfs/internal/vmimage/kmod"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/vmm"
)

// A VM's modules disk belongs to the kernel in its memory, so it is a file of its VM workspace. That
// file shares the chunks of one in a modules workspace, which is named by the disk's ID. No VM needs
// that workspace. It only keeps the next boot from storing the disk again.
const (
	modulesPurpose = "modules"

	// modulesWait is how long a boot waits for another that is storing the same disk.
	modulesWait = 10 * time.Second
)

// keptDisks are the files of a VM workspace that stay when its memory goes. The next boot most
// likely has the same kernel.
var keptDisks = slices.Concat(statedir.DiskFiles, []string{vmm.ModulesFile})

func modulesWorkspace(id string) string { return volume.InternalName(modulesPurpose, id) }

// ModulesID returns the ID of the modules disk at a path, or "" if there is none.
func ModulesID(path string) (string, error) {
	disk, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	} else if err != nil {
		return "", err
	}
	defer disk.Close()
	id, err := kmod.ID(disk)
	if err != nil {
		return "", fmt.Errorf("read %s: %w; run `snapd setup --force`", path, err)
	}
	return id, nil
}

// storedModules returns the modules disk of a tree and its ID, which is "" if there is none.
func storedModules(ctx context.Context, files *vfs.FS) (_ vfs.Inode, id string, _ error) {
	inode, err := files.Resolve(ctx, vmm.ModulesFile)
	if errors.Is(err, fs.ErrNotExist) {
		return inode, "", nil
	}
	label := make([]byte, kmod.LabelSize)
	if err == nil {
		_, err = files.Read(ctx, inode.Ino, 0, label)
	}
	if err == nil {
		id, err = kmod.ID(bytes.NewReader(label))
	}
	return inode, id, err
}

// SetModules gives a VM workspace the modules disk at a path, or none if there is none.
func (s *Store) SetModules(ctx context.Context, files *vfs.FS, path string) error {
	var edit vfs.FilesEdit
	changed, release, err := s.addModules(ctx, files, &edit, path)
	defer release()
	if err != nil || !changed {
		return err
	}
	err = files.Each(ctx, vfs.RootIno, func(entry vfs.Listed) error {
		if entry.Name != vmm.ModulesFile {
			edit.Unchanged = append(edit.Unchanged, entry.Name)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return s.copyInNow(ctx, files, edit, nil)
}

// addModules adds to an edit what SetModules does. The caller must call release after the edit,
// or after an error.
func (s *Store) addModules(ctx context.Context, files *vfs.FS, edit *vfs.FilesEdit, path string) (changed bool, release func(), _ error) {
	release = func() {}
	id, err := ModulesID(path)
	if err != nil {
		return false, release, err
	}
	_, stored, err := storedModules(ctx, files)
	switch {
	case err != nil && !BeyondRepair(err):
		return false, release, err
	case err == nil && stored == id:
		edit.Unchanged = append(slices.Clone(edit.Unchanged), vmm.ModulesFile)
		return false, release, nil
	case id == "":
		return true, release, nil
	}
	change, unpin, err := s.shareModules(ctx, files, id, path)
	if err == nil {
		edit.Changes = append(edit.Changes, change)
		return true, unpin, nil
	}
	s.Workspaces.Volumes.Log().Warn("cannot share the kernel's modules, so a sandbox stores its own", "error", err)
	disk, err := os.Open(path)
	if err != nil {
		return false, release, err
	}
	change, err = vfs.CopyOf(vmm.ModulesFile, disk)
	edit.Changes = append(edit.Changes, change)
	return true, func() { _ = disk.Close() }, err
}

// shareModules returns the change that gives files the namespace's copy of a disk. It stores that
// copy if there is none.
func (s *Store) shareModules(ctx context.Context, files *vfs.FS, id, path string) (vfs.FileChange, func(), error) {
	change, release, err := s.borrowModules(ctx, files, id)
	if err == nil {
		s.writeUse(ctx, modulesWorkspace(id))
		return change, release, nil
	}
	opts := volume.Options{Create: true, Wait: modulesWait, Purpose: "snapd modules", Lease: s.Workspaces.Lease}
	shared, err := vfs.Open(ctx, s.Workspaces.Volumes, modulesWorkspace(id), vfs.Options{Options: opts})
	if err != nil {
		return change, nil, err
	}
	// If another boot was faster, this uploads nothing.
	err = s.copyInNow(ctx, shared, vfs.FilesEdit{}, map[string]string{vmm.ModulesFile: path})
	if err := errors.Join(err, shared.Close(ctx)); err != nil {
		return change, nil, err
	}
	return s.borrowModules(ctx, files, id)
}

func (s *Store) borrowModules(ctx context.Context, files *vfs.FS, id string) (change vfs.FileChange, release func(), _ error) {
	root, release, err := files.Writer().Borrow(ctx, volume.Spec{Workspace: modulesWorkspace(id)})
	if err != nil {
		return change, nil, err
	}
	tree := vfs.At(s.Workspaces.Volumes, root)
	inode, stored, err := storedModules(ctx, tree)
	if err == nil && stored != id { // it is being stored, or `snapd setup` has replaced the file meanwhile
		err = errors.New("the stored copy is incomplete or another")
	}
	if err != nil {
		release()
		return change, nil, err
	}
	return vfs.SharedWith(tree, vmm.ModulesFile, inode), release, nil
}

// dropModules deletes the named modules workspaces, except those that one of the templates came from.
func (s *Store) dropModules(ctx context.Context, templates []Template, names []string) (err error) {
	for _, name := range names {
		if !slices.ContainsFunc(templates, func(t Template) bool { return modulesWorkspace(t.Modules) == name }) {
			err = errors.Join(err, s.Workspaces.Delete(ctx, name))
		}
	}
	return err
}

// unusedModules returns the modules workspaces among heads that were neither made nor used within a time.
func unusedModules(heads []*volume.Head, used map[string]bool, within time.Duration) (names []string) {
	for _, h := range heads {
		if strings.HasPrefix(h.Name, volume.InternalName(modulesPurpose, "")) && h.State == volume.Live && !used[h.Name] && time.Since(h.Modified) > within {
			names = append(names, h.Name)
		}
	}
	return names
}
