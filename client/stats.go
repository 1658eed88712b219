package client

import (
	"context"
	"fmt"
	"net/http"
	"time"
)

// Stats is a sandbox's resource use. If it is not running, only the limits are set. Every figure
// except the limits and the workspace's size is reported by the guest, which is untrusted.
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

// Stats measures a sandbox. It neither resumes an idle sandbox nor counts as activity.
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

// CheckHealth checks a sandbox, waiting up to timeout for it to answer. It neither resumes an idle
// sandbox nor counts as activity.
func (c *Client) CheckHealth(ctx context.Context, sandbox string, timeout time.Duration) (SandboxHealth, error) {
	query := fmt.Sprintf("?timeout_seconds=%f", timeout.Seconds())
	return call[SandboxHealth](ctx, c, http.MethodGet, route("sandboxes", sandbox, "health")+query, nil)
}

// Console is the last output of a VM's console.
type Console struct {
	Text string `json:"text" doc:"Lines of printable characters"`
}

// Console returns the messages of a running sandbox's kernel, agent and monitor.
//
// It has the last 64 KiB since the VM came up on its host. The kernel prints only errors there;
// dmesg in the guest has the rest.
func (c *Client) Console(ctx context.Context, sandbox string) (Console, error) {
	return call[Console](ctx, c, http.MethodGet, route("sandboxes", sandbox, "console"), nil)
}
