// Package ops has the operations on a whole workspace: snapshot, prune, restore,
// hydrate, import and persist. It also changes single paths for callers that have no mount.
//
// Each runs in this process, on a workspace that is open already. Package control
// finds the process that has a workspace open, and has the operation run there.
package ops

import (
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// Workspace is a workspace that is open for writing. Its operations may run at the
// same time as each other and as programs that use the files. One that succeeds has
// its result in the store.
type Workspace struct {
	FS *vfs.FS
	// Mountpoint is where this host has the workspace mounted, if it has. An
	// operation fails rather than remove a mount point beneath it.
	Mountpoint string
	// Created says that the workspace was made for this operation. Hydrate and Import
	// then take no snapshot of what they replace.
	Created bool
}

// undoSnapshot returns the snapshot that is to keep what an operation replaces, and
// its name. A workspace that was just created gets none.
func (w Workspace) undoSnapshot(operation string) (undo *volume.Snapshot, name string) {
	if w.Created {
		return nil, ""
	}
	name = volume.GeneratedName("before-" + operation)
	return &volume.Snapshot{Name: name, Kind: volume.KindReplaced}, name
}
