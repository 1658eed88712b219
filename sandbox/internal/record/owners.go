package record

import (
	"errors"
	"strings"

	"wsfs/internal/storage/volume"
	"wsfs/sandbox/model"
)

// Owners is the sandboxes and checkpoints that one listing has found.
type Owners struct{ ids, sandboxes, workspaces map[string]bool }

// OwnersAmong fails if one of the records cannot be read, since that one may own anything.
func OwnersAmong(records []Record) (Owners, error) {
	o := Owners{map[string]bool{}, map[string]bool{}, map[string]bool{}}
	for _, r := range records {
		if r.State == model.Unreadable {
			return o, errors.New(r.Reason)
		} else if r.State == Removed {
			continue
		}
		o.ids[r.ID] = true
		if r.Checkpoint.Kind == "" {
			o.sandboxes[r.Name], o.workspaces[r.Workspace] = true, true
		}
	}
	return o, nil
}

// HasID reports whether a sandbox or checkpoint has the ID.
func (o Owners) HasID(id string) bool { return o.ids[id] }

// HasSandbox reports whether a sandbox has the name.
func (o Owners) HasSandbox(name string) bool { return o.sandboxes[name] }

// UseWorkspace reports whether a sandbox has the named workspace.
func (o Owners) UseWorkspace(name string) bool { return o.workspaces[name] }

// Lack reports whether a workspace is a VM workspace, a recovery workspace of one, or a private
// workspace, whose owner is not among these.
func (o Owners) Lack(workspace string) bool {
	id, ok := IDOfVMWorkspace(workspace)
	if !ok {
		id, ok = strings.CutPrefix(workspace, volume.InternalName(volume.PrivatePurpose, ""))
	}
	id, _, _ = strings.Cut(id, "-")
	return ok && !o.ids[id]
}
