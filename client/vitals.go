package client

import (
	"context"
	"fmt"
	"net/http"
	"time"
)

// Stats is what a sandbox uses. Unless it runs, only its limits are set. All but
// the limits and the workspace's size is the guest's own account.
type Stats struct {
	Name             string  `json:"name"`
	State            State   `json:"state"`
	CPUPercent       float64 `json:"cpu_percent" doc:"Over a quarter of a second; 100 for each busy CPU"`
	CPUs             int     `json:"cpus"`
	MemoryBytes      int64   `json:"memory_bytes" doc:"Without caches that can be dropped"`
	MemoryLimitBytes int64   `json:"memory_limit_bytes"`
	DiskBytes        int64   `json:"disk_bytes" doc:"On the writable root disk"`
	DiskLimitBytes   int64   `json:"disk_limit_bytes"`
	WorkspaceBytes   int64   `json:"workspace_bytes" doc:"The file data that the host has"`
	Tasks            int64   `json:"tasks" doc:"The processes and threads of all jobs"`
}

// Stats measures a sandbox, without waking it or keeping it awake.
func (c *Client) Stats(ctx context.Context, sandbox string) (Stats, error) {
	return call[Stats](ctx, c, http.MethodGet, route("sandboxes", sandbox, "stats"), nil)
}

// SandboxHealth is the outcome of a health check.
type SandboxHealth struct {
	Name    string `json:"name"`
	State   State  `json:"state"`
	Healthy bool   `json:"healthy" doc:"It runs, its agent answers, its mounts are in place and answer, and its root disk can be written"`
	Problem string `json:"problem,omitempty"`
}

// CheckHealth gives a sandbox up to patience to prove healthy. It neither wakes
// it nor keeps it awake.
func (c *Client) CheckHealth(ctx context.Context, sandbox string, patience time.Duration) (SandboxHealth, error) {
	query := fmt.Sprintf("?timeout_seconds=%f", patience.Seconds())
	return call[SandboxHealth](ctx, c, http.MethodGet, route("sandboxes", sandbox, "health")+query, nil)
}

// Console is the last output of a VM's console.
type Console struct {
	Text string `json:"text" doc:"Lines of printable characters"`
}

// Console returns what a running sandbox's kernel, agent and monitor have said.
func (c *Client) Console(ctx context.Context, sandbox string) (Console, error) {
	return call[Console](ctx, c, http.MethodGet, route("sandboxes", sandbox, "console"), nil)
}
