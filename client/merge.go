package client

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"wsfs/tarutil"
)

// MergeOptions configures a merge. The zero value is ready to use.
type MergeOptions struct {
	Prefer  string   `json:"prefer,omitempty" enum:"from,into" doc:"The side that wins each conflict"`
	Paths   []string `json:"paths,omitempty" doc:"Merge only what is at or beneath these"`
	Exclude []string `json:"exclude,omitempty" doc:"Leave out what these gitignore patterns match"`
	Base    string   `json:"base,omitempty" doc:"NAME@SNAPSHOT that stands in for the common ancestor"`
	DryRun  bool     `json:"dry_run,omitempty" doc:"Change nothing, and report what would be done"`
}

// MergeRequest is the body of a merge's route, whose path names what is merged into.
type MergeRequest struct {
	From string `json:"from" doc:"NAME or NAME@SNAPSHOT"`
	MergeOptions
}

// Merged is the result of a merge, or of restoring some paths. Each Report counts all its paths. It
// lists up to 1,000 of them, or 10,000 conflicts.
type Merged struct {
	Added     tarutil.Report `json:"added"`
	Modified  tarutil.Report `json:"modified"`
	Renamed   tarutil.Report `json:"renamed"`
	Removed   tarutil.Report `json:"removed"`
	Conflicts tarutil.Report `json:"conflicts" doc:"If there are any, nothing was merged"`
	Settled   tarutil.Report `json:"settled" doc:"The conflicts that prefer has decided"`

	DryRun bool   `json:"dry_run"`
	Kept   string `json:"kept,omitempty" doc:"The snapshot that undoes it; absent if nothing was done"`
}

// ErrMergeConflict is returned, together with a Merged that has the Conflicts, when a merge has
// changed nothing because of them.
var ErrMergeConflict = errors.New("nothing was merged, because of conflicts")

// Merge atomically brings into a workspace the changes that from, which is WORKSPACE or
// WORKSPACE@SNAPSHOT, has made since their common ancestor.
func (c *Client) Merge(ctx context.Context, from, into string, opts MergeOptions) (Merged, error) {
	return c.merge(ctx, route("workspaces", into, "merge"), from, opts)
}

func (c *Client) merge(ctx context.Context, path, from string, opts MergeOptions) (Merged, error) {
	result, err := call[Merged](ctx, c, http.MethodPost, path, MergeRequest{from, opts})
	if err == nil && result.Conflicts.Count > 0 {
		err = fmt.Errorf("%w (%d)", ErrMergeConflict, result.Conflicts.Count)
	}
	return result, err
}

// ForkUnrelated is Fork for a workspace that keeps no ancestors, so that all that it removes can be freed.
func (c *Client) ForkUnrelated(ctx context.Context, spec, name string) error {
	return c.do(ctx, http.MethodPost, route("workspaces", spec, "fork"), map[string]any{"name": name, "unrelated": true})
}

// RemoveAncestors deletes the trees that a workspace keeps for merges, which may then need a Base.
func (c *Client) RemoveAncestors(ctx context.Context, workspace string) error {
	return c.do(ctx, http.MethodDelete, route("workspaces", workspace, "ancestors"), nil)
}

// RestorePathsRequest is the body of a route that restores some paths.
type RestorePathsRequest struct {
	Snapshot string   `json:"snapshot"`
	Paths    []string `json:"paths" minItems:"1" doc:"Each with all beneath it; what the snapshot lacks there is removed"`
}

// RestorePaths is Restore for some paths and all beneath them.
func (c *Client) RestorePaths(ctx context.Context, workspace, snapshot string, paths []string) (Merged, error) {
	return call[Merged](ctx, c, http.MethodPost, route("workspaces", workspace, "restore-paths"), RestorePathsRequest{snapshot, paths})
}
