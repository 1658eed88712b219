package record

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/model"
)

// A checkpoint is stored as a copy of a sandbox that never runs: a Record under another prefix,
// with workspaces of its own. It is "starting" while it is made, and then "paused" if it has
// memory, or "stopped" if it is cold.

// CheckpointInfo is what only the record of a checkpoint has.
type CheckpointInfo struct {
	Kind      model.CheckpointKind `json:"kind"`
	Sandbox   string               `json:"sandbox"`
	SandboxID string               `json:"sandbox_id"`
}

// Ref names a checkpoint or a sandbox. The ID tells it from a later one of the same name.
type Ref struct {
	Name string `json:"name"`
	ID   string `json:"id"`
}

// Ref returns the reference to a checkpoint or a sandbox.
func (r *Record) Ref() Ref { return Ref{r.Name, r.ID} }

// NewCheckpoint checks a spec, and returns the first record of a checkpoint of the sandbox.
func (r *Record) NewCheckpoint(spec model.CheckpointSpec) (Record, error) {
	c := r.CopyAs(spec.Name)
	c.Checkpoint = CheckpointInfo{Kind: spec.Kind, Sandbox: r.Name, SandboxID: r.ID}
	c.ID, c.Labels, c.Egress = cmp.Or(periodicID(spec.Name), c.ID), spec.Labels, nil
	c.Wanted, c.Headers = Hardware{}, nil
	c.DropLifetimes()
	if spec.Config != nil {
		c.Root.Env, c.Root.User, c.Root.WorkDir, c.User = spec.Config.Env, spec.Config.User, spec.Config.WorkDir, ""
		c.Rights = new(r.LastRights()) // its Account is not that of the new user
	}
	if spec.Cold && !spec.KeepEnv {
		c.Env, c.Secrets, c.OwnSecrets = nil, nil, nil
	} else if !spec.Cold && spec.Config != nil {
		return c, errcode.Errorf(errcode.Invalid, "only a cold checkpoint can change what its image says about jobs")
	}
	if err := volume.CheckName("checkpoint", c.Name); err != nil {
		return c, err
	}
	return c, c.checkSettings()
}

// maxNamePrefix is how much of a sandbox's name goes into that of a checkpoint.
const maxNamePrefix = 55

// GeneratedName returns a new name for a checkpoint that the daemon makes of a sandbox.
func GeneratedName(sandbox, purpose string) string {
	return volume.GeneratedName(sandbox[:min(len(sandbox), maxNamePrefix)] + "-" + purpose)
}

// PeriodicName returns a new name for a periodic checkpoint, which is to have the ID.
//
// Its record and its workspaces are stored under that ID. Each would leave a tombstone for good, so
// a later checkpoint of the sandbox takes the ID again. That is safe only if no other daemon can
// still be making or deleting those workspaces: one claim must have done all of the removal, and
// must have begun with a whole checkpoint or with none.
func PeriodicName(sandbox, id string) string {
	return sandbox[:min(len(sandbox), maxNamePrefix)] + "-auto-" + time.Now().UTC().Format("20060102-150405") + "-" + id
}

var periodicPattern = regexp.MustCompile(`-auto-\d{8}-\d{6}-([0-9a-f]{16})$`)

// periodicID returns the ID in a name from PeriodicName, or "" for any other name.
func periodicID(name string) string {
	if match := periodicPattern.FindStringSubmatch(name); match != nil {
		return match[1]
	}
	return ""
}

// IsPeriodicName reports whether PeriodicName may make a name.
func IsPeriodicName(name string) bool { return periodicID(name) != "" }

// KeptCheckpoints is how many periodic checkpoints a sandbox keeps.
const KeptCheckpoints = 3

// NoteCheckpoint makes a checkpoint of its memory the first choice for a recovery.
func (r *Record) NoteCheckpoint(ref Ref) {
	r.RecoverFrom = append(slices.Clone(r.RecoverFrom[max(0, len(r.RecoverFrom)-KeptCheckpoints):]), ref)
}

// IsWhole reports whether a checkpoint is complete, and nobody is removing it.
func (r *Record) IsWhole() bool { return r.State == model.Paused || r.State == model.Stopped }

// HasMemory reports whether the store has the memory of a sandbox or checkpoint.
func (r *Record) HasMemory() bool { return r.State == model.Paused }

// DescribeCheckpoint returns a checkpoint as callers see it.
func (r *Record) DescribeCheckpoint() model.Checkpoint {
	s := r.Describe()
	c := model.Checkpoint{
		Name: r.Name, ID: r.ID, Kind: r.Checkpoint.Kind, Cold: r.State == model.Stopped, Sandbox: r.Checkpoint.Sandbox,
		SandboxID: r.Checkpoint.SandboxID, Created: r.Created, Labels: r.Labels,
		Image: r.Image, Config: model.ImageConfig{Env: r.Root.Env, User: r.Root.User, WorkDir: r.Root.WorkDir},
		User: s.User, WorkspacePath: s.WorkspacePath, Mounts: s.Mounts, MemoryMiB: s.MemoryMiB, CPUs: s.CPUs, DiskBytes: s.DiskBytes,
		EnvNames: slices.Sorted(maps.Keys(r.Env)), Secrets: r.Secrets, Platform: s.Platform,
	}
	switch {
	case r.IsWhole():
	case r.State == model.Starting:
		c.Problem = "it is still being made"
	case r.Lease != nil:
		c.Problem = "it is being removed"
	default:
		c.Problem = "making or removing it was cut short at " + r.Changed.Format(time.RFC3339)
	}
	return c
}
