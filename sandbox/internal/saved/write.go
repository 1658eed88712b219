package saved

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/vmm"
)

// The files in which the directory of a served VM has what a save has taken from its memory.
const (
	// ChangedPagesFile has the pages at their own offsets, and holes for the rest.
	ChangedPagesFile = "memory.changes"
	// ChangeListFile has a MemoryChanges.
	ChangeListFile = "memory.list"
	// WorkingSetFile is stored too. It lists the chunks of memory that a resume needs first.
	WorkingSetFile = "working-set"
)

// MemoryChanges says how a VM's memory differs from the file in its VM workspace.
type MemoryChanges struct {
	Size    uint64
	Written []vfs.Range // these are in ChangedPagesFile
	Zeroed  []vfs.Range // whole chunks that the guest has no use for
}

// Save replaces the content of a sandbox's VM workspace, in one commit, by the files of the VM in
// dir. With an empty manifest, that is a VM which has ended, and only its disks are stored. Save
// returns the ID that it gave the manifest.
func (s *Store) Save(ctx context.Context, c *record.Claim, dir string, manifest Manifest) (string, error) {
	manifest = manifest.Numbered()
	if err := s.WriteLocalManifest(dir, manifest); err != nil {
		return "", err
	}
	return manifest.ID, s.edit(ctx, c, manifest.ID, func(files *vfs.FS, base volume.Root) error {
		return s.Write(ctx, c, files, base, dir, manifest)
	})
}

// edit changes the VM workspace of a claimed sandbox. Of its snapshots it spares only one.
func (s *Store) edit(ctx context.Context, c *record.Claim, spare string, change func(*vfs.FS, volume.Root) error) error {
	files, err := s.Open(ctx, c, 0)
	if err != nil {
		return err
	}
	base, release, err := Committed(ctx, files)
	if err == nil {
		err = change(files, base)
		release()
	}
	if err == nil {
		err = s.Prune(ctx, files, c.Record(), spare)
	}
	return errors.Join(err, Close(ctx, c, files))
}

// Write is the commit of Save, on a workspace that is open. base is its tree at the time of the
// save. For a served VM, a snapshot named by the manifest's ID keeps the result.
func (s *Store) Write(ctx context.Context, c *record.Claim, files *vfs.FS, base volume.Root, dir string, manifest Manifest) error {
	edit, err := editWith(manifest)
	if err != nil {
		return err
	}
	names := manifest.Files()
	if statedir.IsServed(dir) {
		edit.Unchanged, edit.Snapshot = keptDisks, manifest.ID
		names = slices.DeleteFunc(names, func(name string) bool { return name == vmm.MemoryFile || slices.Contains(edit.Unchanged, name) })
	} else if manifest.HasMemory() {
		_, release, err := s.addModules(ctx, files, &edit, filepath.Join(dir, vmm.ModulesFile))
		defer release()
		if err != nil {
			return err
		}
	}
	addJobs(&edit, manifest, dir)
	if statedir.IsServed(dir) && manifest.HasMemory() {
		memory, pages, err := openMemoryChanges(dir)
		if err != nil {
			return err
		}
		defer pages.Close()
		edit.Changes, names = append(edit.Changes, memory), append(names, WorkingSetFile)
	}
	paths := map[string]string{}
	for _, name := range names {
		paths[storedName(name)] = filepath.Join(dir, name)
	}
	return notifyOfLoss(c, s.copyIn(ctx, files, base, edit, paths))
}

// editWith returns an edit that stores a manifest.
func editWith(manifest Manifest) (vfs.FilesEdit, error) {
	text, err := json.Marshal(manifest)
	return vfs.FilesEdit{Changes: []vfs.FileChange{vfs.NewContent(manifestFile, bytes.NewReader(text), uint64(len(text)))}}, err
}

func openMemoryChanges(dir string) (vfs.FileChange, *os.File, error) {
	var list MemoryChanges
	text, err := os.ReadFile(filepath.Join(dir, ChangeListFile))
	if err == nil {
		err = json.Unmarshal(text, &list)
	}
	if err != nil {
		return vfs.FileChange{}, nil, err
	}
	pages, err := os.Open(filepath.Join(dir, ChangedPagesFile))
	return vfs.FileChange{Name: vmm.MemoryFile, Size: list.Size, Zeroed: list.Zeroed, Written: list.Written, Source: pages}, pages, err
}

// DiscardMemory turns stored files with memory into those of a stopped sandbox that has had no job.
// It returns the ID of their new manifest.
func (s *Store) DiscardMemory(ctx context.Context, c *record.Claim) (string, error) {
	return s.discardMemory(ctx, c, func(*vfs.FilesEdit) {})
}

// DiscardMemoryButJobs is DiscardMemory that stores a list of jobs, or with nil keeps the stored one.
func (s *Store) DiscardMemoryButJobs(ctx context.Context, c *record.Claim, jobs []byte) error {
	_, err := s.discardMemory(ctx, c, func(edit *vfs.FilesEdit) { keepJobs(edit, jobs) })
	return err
}

func (s *Store) discardMemory(ctx context.Context, c *record.Claim, add func(*vfs.FilesEdit)) (string, error) {
	manifest := Manifest{}.Numbered()
	edit, err := editWith(manifest)
	if err != nil {
		return "", err
	}
	edit.Unchanged = keptDisks
	add(&edit)
	return manifest.ID, s.edit(ctx, c, "", func(files *vfs.FS, base volume.Root) error { return files.EditFiles(ctx, base, edit) })
}
