package model

import "time"

// CheckpointKind says who made a checkpoint, and so what removes it.
type CheckpointKind string

// The kinds of checkpoint.
const (
	// KindUser stays until it is removed.
	KindUser CheckpointKind = "user"
	// KindReplaced is what a rollback or a recovery replaced. It stays until it is removed.
	KindReplaced CheckpointKind = "replaced"
	// KindPeriodic comes from Spec.CheckpointEvery. A sandbox keeps its last three, and they are
	// removed with it.
	KindPeriodic CheckpointKind = "periodic"
	// KindStep is the result of one step of a build. It is removed after 14 days.
	KindStep CheckpointKind = "step"
	// KindTemplate is a guest that has just booted, from which new sandboxes start. It is removed
	// with its image, or after 14 days.
	KindTemplate CheckpointKind = "template"
)

// CheckpointSpec describes a checkpoint to make. Only Name is required.
type CheckpointSpec struct {
	Name   string
	Cold   bool // leave the memory out
	Labels map[string]string
	// KeepEnv keeps the variables and the names of the secrets in a cold one too, for Spec.InheritEnv.
	KeepEnv bool

	// These are for builds.
	Kind   CheckpointKind // KindUser by default, or KindStep
	Config *ImageConfig   // replaces that of the sandbox's image, in a cold checkpoint
}

// ImageConfig is what an image says about the jobs that run in it.
type ImageConfig struct {
	Env     []string // NAME=VALUE
	User    string
	WorkDir string
}

// Checkpoint is an immutable copy of a whole sandbox at one instant: its workspace, its root disk
// and, unless it is cold, its memory.
type Checkpoint struct {
	Name      string
	ID        string // differs between two checkpoints that had the same name
	Kind      CheckpointKind
	Cold      bool
	Sandbox   string // the one that it was taken of
	SandboxID string
	Created   time.Time
	Labels    map[string]string
	// Problem says why it cannot be used: it is still being made or removed, was cut short, or
	// cannot be read.
	Problem string

	// A sandbox that is created from it has these.
	Image         string
	Config        ImageConfig
	User          string
	WorkspacePath string
	Mounts        []Mount
	MemoryMiB     int
	CPUs          int
	DiskBytes     int64

	// Its memory may hold these, so a warm start needs them again.
	EnvNames []string
	Secrets  []string

	Platform Platform // what its memory needs
}

// RollbackOptions configures a rollback.
type RollbackOptions struct {
	// Cold leaves the checkpoint's memory out, as for one that was saved on another kind of host.
	Cold bool
}
