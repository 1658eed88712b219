package snapshot

import (
	"context"
	"io"

	"wsfs/fs"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/ops"
	"wsfs/tarutil"
)

// HydrateOptions says how an archive becomes a workspace's tree.
type HydrateOptions struct {
	tarutil.ReadOptions
	// Merge keeps what the archive does not name, where the default removes it.
	Merge bool
	// Owner, if set, owns every member, whatever the archive says.
	Owner *fs.Owner
	// Adopt gives the members to the owner of the workspace's root, unless the
	// archive replaces that root.
	Adopt bool
}

// Hydrated is the result of Hydrate.
type Hydrated struct {
	tarutil.Summary
	// Created is set if the workspace was new.
	Created bool `json:"created"`
	// Kept names the snapshot of what was replaced, unless the workspace was new.
	Kept string `json:"kept,omitempty"`
}

// Hydrate gives a workspace the tree in an archive, and makes the workspace if there is
// none. It changes nothing unless the whole archive checks out, and then returns once the
// result is in the store. A bad archive is a *tarutil.Error.
//
// If the process is killed, a workspace that it was making exists and is empty.
func Hydrate(ctx context.Context, s *fs.Store, workspace string, src io.Reader, opts HydrateOptions) (Hydrated, error) {
	if err := volume.CheckName("workspace", workspace); err != nil {
		return Hydrated{}, err
	}
	how := ops.HydrateOptions{ReadOptions: opts.ReadOptions, Merge: opts.Merge, Owner: opts.Owner, Adopt: opts.Adopt}
	result, err := control.Hydrate(ctx, inner(s), workspace, src, how)
	if err != nil {
		return Hydrated{}, err
	}
	return Hydrated{result.Summary, result.Created, result.Kept}, nil
}
