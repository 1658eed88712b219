package client

import (
	"context"
	"net/http"
	"net/url"
	"time"
)

// CheckpointKind says who made a checkpoint, and so what removes it. Later versions may add kinds.
type CheckpointKind string

// The kinds of checkpoint.
const (
	KindUser     CheckpointKind = "user"     // it stays until it is removed
	KindReplaced CheckpointKind = "replaced" // what a rollback or a recovery replaced; it stays too
	KindPeriodic CheckpointKind = "periodic" // one of a sandbox's last three, which go with it
	KindStep     CheckpointKind = "step"     // a step of a build, which is kept for 14 days
	KindTemplate CheckpointKind = "template" // a guest that has just booted; it goes with its image, or after 14 days
)

// CheckpointSpec describes a checkpoint to make. Only Name is required.
type CheckpointSpec struct {
	Name   string            `json:"name" doc:"It must be new in the namespace"`
	Cold   bool              `json:"cold,omitempty" doc:"Leave the memory out"`
	Labels map[string]string `json:"labels,omitempty"`
}

// Checkpoint describes a copy of a sandbox at one instant: its workspace, its root disk and, unless
// it is cold, its memory.
type Checkpoint struct {
	Name    string            `json:"name"`
	ID      string            `json:"id" doc:"Differs between two checkpoints that had the same name"`
	Kind    CheckpointKind    `json:"kind" doc:"user, replaced, periodic, step or template; empty if it cannot be read"`
	Cold    bool              `json:"cold,omitempty" doc:"It has no memory"`
	Sandbox string            `json:"sandbox,omitempty" doc:"The sandbox that it was taken of; a template has none"`
	Created time.Time         `json:"created"`
	Labels  map[string]string `json:"labels,omitempty"`
	Problem string            `json:"problem,omitempty" doc:"Why it cannot be used"`

	Image         string  `json:"image"`
	User          string  `json:"user,omitempty"`
	WorkspacePath string  `json:"workspace_path"`
	Mounts        []Mount `json:"mounts,omitempty"`
	MemoryMiB     int     `json:"memory_mib"`
	CPUs          int     `json:"cpus"`
	DiskBytes     int64   `json:"disk_bytes"`

	EnvNames []string `json:"env_names,omitempty" doc:"The names of the variables that a warm start must be given again, with the same values"`
	Secrets  []string `json:"secrets,omitempty" doc:"The names of the secrets that a warm start must be given again"`
	Platform Platform `json:"platform,omitzero" doc:"What its memory needs"`
}

// CreateCheckpoint makes a checkpoint of a sandbox, and returns once it is in the store. A running
// sandbox stands still for a moment, and runs on. The checkpoint of a stopped one is always cold.
func (c *Client) CreateCheckpoint(ctx context.Context, sandbox string, spec CheckpointSpec) (Checkpoint, error) {
	return call[Checkpoint](ctx, c, http.MethodPost, route("sandboxes", sandbox, "checkpoints"), spec)
}

// Checkpoint describes one checkpoint or template.
func (c *Client) Checkpoint(ctx context.Context, name string) (Checkpoint, error) {
	return call[Checkpoint](ctx, c, http.MethodGet, route("checkpoints", name), nil)
}

// CheckpointFilter narrows a listing. The zero value selects all.
type CheckpointFilter struct {
	Sandbox string   // the name of the sandbox that each was taken of
	Labels  []string // K=V, or just K, that each must have
}

// Checkpoints lists the checkpoints and templates of the caller's namespace, sorted by name.
func (c *Client) Checkpoints(ctx context.Context, filter CheckpointFilter) ([]Checkpoint, error) {
	query := url.Values{"label": filter.Labels}
	if filter.Sandbox != "" {
		query.Set("sandbox", filter.Sandbox)
	}
	return call[[]Checkpoint](ctx, c, http.MethodGet, route("checkpoints")+"?"+query.Encode(), nil)
}

// RemoveCheckpoint deletes a checkpoint or a template. Sandboxes that came from it are not affected.
func (c *Client) RemoveCheckpoint(ctx context.Context, name string) error {
	return c.do(ctx, http.MethodDelete, route("checkpoints", name), nil)
}

// RollbackSpec says where a sandbox is to go back to.
type RollbackSpec struct {
	Checkpoint string `json:"checkpoint" doc:"One that was taken of the sandbox, or the one that it was created from"`
	Cold       bool   `json:"cold,omitempty" doc:"Leave the checkpoint's memory out"`
}

// Rollback puts a sandbox back to a checkpoint. It keeps its name, ports and settings, and its
// workspace keeps its name and history. What is replaced becomes a checkpoint, which a notice names,
// so a repeat makes another.
//
// A sandbox that was running runs afterwards. Any other is paused, or stopped if there is no memory.
func (c *Client) Rollback(ctx context.Context, sandbox string, spec RollbackSpec) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, route("sandboxes", sandbox, "rollback"), spec)
}
