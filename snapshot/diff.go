package snapshot

import (
	"context"
	"errors"

	"wsfs/fs"
	"wsfs/internal/base/rawname"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/compare"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/pathfilter"
	"wsfs/internal/workspace/vfs"
)

// Change is a path at which two trees differ.
type Change struct {
	Path string `json:"path"`
	// Kind is "added", "removed", "modified" or "renamed".
	Kind string `json:"kind"`
	Type string `json:"type"` // as in File
	From string `json:"from,omitempty"`
	// Fields says what was modified: "type", "content", "mode", "owner", "mtime"
	// or "xattrs".
	Fields []string `json:"fields,omitempty"`

	// Additions and Deletions count lines, with DiffOptions.Stat or Patch.
	Additions int `json:"additions,omitempty"`
	Deletions int `json:"deletions,omitempty"`
	// Omitted says why a patch does not make all of the change: "binary", "large", "special",
	// "empty_directory", "attributes", "git", or "blocked" by another such file.
	Omitted string `json:"omitted,omitempty"`
	// Patch is this file's part of the patch, with DiffOptions.Patch.
	Patch string `json:"patch,omitempty"`

	// These have the bytes of a Path, From or Patch that is not UTF-8, which JSON alters.
	PathBase64  string `json:"path_base64,omitempty"`
	FromBase64  string `json:"from_base64,omitempty"`
	PatchBase64 string `json:"patch_base64,omitempty"`
}

func changeOf(f compare.File) Change {
	c := Change{
		Path: f.Path, Kind: "modified", Type: typeNames[f.After.Type()], From: f.From, Fields: f.Fields,
		Additions: f.Additions, Deletions: f.Deletions, Omitted: string(f.Omitted), Patch: f.Patch,
		PathBase64: rawname.Base64(f.Path), FromBase64: rawname.Base64(f.From), PatchBase64: rawname.Base64(f.Patch),
	}
	switch {
	case f.From != "":
		c.Kind = "renamed"
	case f.Before.Mode == 0:
		c.Kind = "added"
	case f.After.Mode == 0:
		c.Kind, c.Type = "removed", typeNames[f.Before.Type()]
	}
	return c
}

// DiffOptions configures Compare. The zero value lists every path that differs.
type DiffOptions struct {
	// Paths keeps only what is at or beneath them. One that neither tree has is an error.
	Paths []string
	// Exclude leaves out what these gitignore patterns match.
	Exclude []string
	// Patch and Stat compare file by file, as git does: a renamed directory is a Change for each of its
	// files, and times do not count. Both count lines, and Patch also gives each file's part of a patch
	// that `git apply` accepts.
	Patch, Stat bool
	// Limit, if above zero, ends the comparison after so many changes.
	Limit int
}

// Compare calls fn for what changed from one spec to another, by path. Between trees that share
// history, it costs as much as the change. Its memory is bounded: a long list is sorted in the state
// directory. If it fails, fn may have had only some of the changes.
func Compare(ctx context.Context, s *fs.Store, from, to string, opts DiffOptions, fn func(Change) error) error {
	before, err := read(ctx, s, from)
	if err != nil {
		return err
	}
	defer before.Close()
	after, err := read(ctx, s, to)
	if err != nil {
		return err
	}
	defer after.Close()
	return CompareTrees(ctx, before, after, opts, fn)
}

// CompareTrees is Compare for package sandbox, whose trees may have no spec.
func CompareTrees(ctx context.Context, before, after *volume.Reader, opts DiffOptions, fn func(Change) error) error {
	filter, err := pathfilter.New(opts.Paths, opts.Exclude)
	if err == nil {
		err = filter.Check(ctx, vfs.New(after), vfs.New(before))
	}
	if err != nil {
		return err
	}
	count, enough := 0, errors.New("the limit is reached")
	emit := func(f compare.File) error {
		c := changeOf(f)
		if c.Path == "." && c.Kind != "modified" {
			return nil // the empty tree lacks even a root
		} else if err := fn(c); err != nil {
			return err
		} else if count++; count == opts.Limit {
			return enough
		}
		return nil
	}
	if opts.Patch || opts.Stat {
		err = compare.Files(ctx, before, after, filter, opts.Patch, emit)
	} else {
		err = compare.List(ctx, before, after, filter, func(d vfs.Difference) error { return emit(compare.File{Difference: d}) })
	}
	if errors.Is(err, enough) {
		return nil
	}
	return err
}

// Diff returns all the changes of Compare at once.
func Diff(ctx context.Context, s *fs.Store, from, to string) ([]Change, error) {
	changes := []Change{}
	err := Compare(ctx, s, from, to, DiffOptions{}, func(c Change) error {
		changes = append(changes, c)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return changes, nil
}

// changing returns those of a workspace's snapshots in which one of the paths changed.
func changing(ctx context.Context, s *fs.Store, workspace string, all []volume.Snapshot, paths []string) ([]volume.Snapshot, error) {
	now, err := control.Read(ctx, inner(s), volume.Spec{Workspace: workspace})
	if err != nil {
		return nil, err
	}
	defer now.Close()
	return compare.Changing(ctx, now, all, paths)
}
