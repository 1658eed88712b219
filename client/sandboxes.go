package client

import (
	"context"
	"net/http"
	"time"
)

// State is where a sandbox is in its life.
type State string

// The states of a sandbox.
const (
	Starting State = "starting"
	Running  State = "running"
	Paused   State = "paused"
	Resuming State = "resuming"
	Stopped  State = "stopped"
	Lost     State = "lost" // it was running when its VM or daemon died
	Removing State = "removing"
)

// Spec describes a sandbox to create. Only Name is required.
type Spec struct {
	Name      string            `json:"name"`
	Image     string            `json:"image,omitempty" doc:"busybox:host by default"`
	Workspace string            `json:"workspace,omitempty" doc:"A workspace, which is created if new, or WORKSPACE@SNAPSHOT for a private fork. By default a private, empty one."`
	ReadOnly  bool              `json:"read_only,omitempty" doc:"Mount WORKSPACE@SNAPSHOT read-only"`
	MemoryMiB int               `json:"memory_mib,omitempty" doc:"512 by default"`
	CPUs      int               `json:"cpus,omitempty" doc:"1 by default"`
	DiskBytes int64             `json:"disk_bytes,omitempty" doc:"The size of the writable root disk, 10 GiB by default"`
	Env       map[string]string `json:"env,omitempty" doc:"Added to the environment of every job"`
	Labels    map[string]string `json:"labels,omitempty"`
}

// Sandbox describes a sandbox.
type Sandbox struct {
	Name      string            `json:"name"`
	ID        string            `json:"id" doc:"Differs between two sandboxes that had one name"`
	State     State             `json:"state" enum:"starting,running,paused,resuming,stopped,lost,removing"`
	Reason    string            `json:"reason,omitempty" doc:"Why it is lost"`
	Host      string            `json:"host,omitempty" doc:"The host whose daemon holds it"`
	Image     string            `json:"image"`
	Workspace string            `json:"workspace,omitempty" doc:"As given at creation"`
	ReadOnly  bool              `json:"read_only,omitempty"`
	MemoryMiB int               `json:"memory_mib"`
	CPUs      int               `json:"cpus"`
	DiskBytes int64             `json:"disk_bytes"`
	Labels    map[string]string `json:"labels,omitempty"`
	Created   time.Time         `json:"created"`
	Changed   time.Time         `json:"changed" doc:"When its state was last recorded anew"`
}

// Create makes a sandbox, and returns once it takes commands.
func (c *Client) Create(ctx context.Context, spec Spec) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, route("sandboxes"), spec)
}

// Sandbox describes one sandbox.
func (c *Client) Sandbox(ctx context.Context, name string) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodGet, route("sandboxes", name), nil)
}

// Sandboxes lists the sandboxes of the daemon's store, on whichever host, by name.
func (c *Client) Sandboxes(ctx context.Context) ([]Sandbox, error) {
	return call[[]Sandbox](ctx, c, http.MethodGet, route("sandboxes"), nil)
}

// Pause moves a sandbox, with its memory and disks, into the store. Like the
// other changes of state it may be repeated, and goes on if ctx ends.
func (c *Client) Pause(ctx context.Context, name string) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, route("sandboxes", name, "pause"), nil)
}

// Resume continues a paused sandbox on this daemon.
func (c *Client) Resume(ctx context.Context, name string) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, route("sandboxes", name, "resume"), nil)
}

// Stop ends a sandbox's processes, and keeps its root disk and workspace.
func (c *Client) Stop(ctx context.Context, name string) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, route("sandboxes", name, "stop"), nil)
}

// Start boots a stopped or lost sandbox on this daemon.
func (c *Client) Start(ctx context.Context, name string) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, route("sandboxes", name, "start"), nil)
}

// Remove deletes a sandbox in any state. A named workspace is kept.
func (c *Client) Remove(ctx context.Context, name string) error {
	return c.do(ctx, http.MethodDelete, route("sandboxes", name), nil)
}
