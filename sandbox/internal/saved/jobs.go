package saved

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/joblist"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/statedir"
)

// ReadJobs returns the stored list of a sandbox's jobs, or os.ErrNotExist. Like FetchManifest, it takes no pin.
func (s *Store) ReadJobs(ctx context.Context, r record.Record) ([]byte, error) {
	tree, err := s.Locate(ctx, r)
	var files *vfs.FS
	if err == nil {
		files, err = s.unpinned(ctx, tree)
	}
	var text []byte
	if err == nil {
		text, _, err = ReadFile(ctx, files, statedir.JobsFile)
	}
	if err != nil {
		return nil, fmt.Errorf("read the list of jobs: %w", err)
	}
	return text, nil
}

// fetchJobs copies the list of jobs into dir, if there is one. A VM comes up without one that is damaged.
func (s *Store) fetchJobs(ctx context.Context, files *vfs.FS, dir string) error {
	path := filepath.Join(dir, statedir.JobsFile)
	err := files.LoadFile(ctx, statedir.JobsFile, path)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if BeyondRepair(err) {
		return os.WriteFile(path, []byte("damaged"), 0o600) // its reader tells of that
	}
	return err
}

// addJobs adds a manifest's list of jobs to an edit. If it has none, it takes the one that a VM has
// left in dir, or else keeps the stored one.
func addJobs(edit *vfs.FilesEdit, manifest Manifest, dir string) {
	list := manifest.Jobs
	if list == nil {
		list, _ = os.ReadFile(filepath.Join(dir, statedir.JobsFile))
	}
	if !manifest.HasMemory() {
		list = joblist.WithoutPrints(list)
	}
	keepJobs(edit, list)
}

// keepJobs adds a list of jobs to an edit, or with none keeps the stored one.
func keepJobs(edit *vfs.FilesEdit, list []byte) {
	if len(list) == 0 {
		edit.Unchanged = append([]string{statedir.JobsFile}, edit.Unchanged...)
		return
	}
	edit.Changes = append(edit.Changes, vfs.NewContent(statedir.JobsFile, bytes.NewReader(list), uint64(len(list))))
}
