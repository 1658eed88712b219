package client

import (
	"cmp"
	"context"
	"iter"
	"net/url"
)

// Change is a path at which two trees differ. A Client puts the exact bytes into
// Path, From and Patch.
type Change struct {
	Path   string   `json:"path"`
	Kind   string   `json:"kind" enum:"added,removed,modified,renamed"`
	Type   string   `json:"type" doc:"The file's type"`
	From   string   `json:"from,omitempty" doc:"The path before a rename"`
	Fields []string `json:"fields,omitempty" doc:"What was modified: type, content, mode, owner, mtime or xattrs"`

	Additions int    `json:"additions,omitempty" doc:"Lines added, with stat or patch"`
	Deletions int    `json:"deletions,omitempty" doc:"Lines removed, with stat or patch"`
	Omitted   string `json:"omitted,omitempty" enum:"binary,large,special,empty_directory,attributes,git,blocked" doc:"Why a patch does not make all of this change"`
	Patch     string `json:"patch,omitempty" doc:"This file's part of the patch, in git's format"`

	OverlappedWith []string `json:"overlapped_with,omitempty" doc:"In a job's diff, up to 16 jobs that ran at the same time, and may have made this change"`

	RawPath  []byte `json:"path_base64,omitempty" doc:"The bytes of a path that is not UTF-8"`
	RawFrom  []byte `json:"from_base64,omitempty" doc:"The bytes of from, if it is not UTF-8"`
	RawPatch []byte `json:"patch_base64,omitempty" doc:"The bytes of patch, if it is not UTF-8"`
}

// DiffOptions configures Compare. The zero value lists every path that differs.
type DiffOptions struct {
	// Paths keeps only what is at or beneath them. One that neither tree has is an error.
	Paths []string
	// Exclude leaves out what these gitignore patterns match.
	Exclude []string
	// Patch and Stat compare file by file, as git does, and count lines. With Patch, the patches of
	// all the changes together are one that `git apply` accepts.
	Patch, Stat bool
	// Limit, if above zero, ends the comparison after so many changes.
	Limit int
}

func (o DiffOptions) query() url.Values {
	return query(map[string]any{"path": o.Paths, "exclude": o.Exclude, "patch": o.Patch, "stat": o.Stat, "limit": o.Limit})
}

// Compare yields what changed from one spec to another, by path, as it arrives. It stops after
// yielding an error, and the changes are then not all there are.
func (c *Client) Compare(ctx context.Context, from, to string, opts DiffOptions) iter.Seq2[Change, error] {
	q := opts.query()
	q.Set("to", to)
	return c.changes(ctx, route("workspaces", from, "diff"), q)
}

// changes yields the reply of a route that compares two trees.
func (c *Client) changes(ctx context.Context, path string, q url.Values) iter.Seq2[Change, error] {
	return func(yield func(Change, error) bool) {
		err := readArray(ctx, c, path+"?"+q.Encode(), func(change Change) bool {
			change.Path, change.From = cmp.Or(string(change.RawPath), change.Path), cmp.Or(string(change.RawFrom), change.From)
			change.Patch = cmp.Or(string(change.RawPatch), change.Patch)
			return yield(change, nil)
		})
		if err != nil {
			yield(Change{}, err)
		}
	}
}

// Changes is Compare without options.
func (c *Client) Changes(ctx context.Context, from, to string) iter.Seq2[Change, error] {
	return c.Compare(ctx, from, to, DiffOptions{})
}

// Diff returns all of Changes at once.
func (c *Client) Diff(ctx context.Context, from, to string) ([]Change, error) {
	changes := []Change{}
	for change, err := range c.Changes(ctx, from, to) {
		if err != nil {
			return nil, err
		}
		changes = append(changes, change)
	}
	return changes, nil
}
