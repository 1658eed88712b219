package client

import (
	"context"
	"net/http"
)

// Hardware is the size of a VM.
type Hardware struct {
	MemoryMiB int   `json:"memory_mib,omitempty"`
	CPUs      int   `json:"cpus,omitempty"`
	DiskBytes int64 `json:"disk_bytes,omitempty"`
}

// Update says which settings of a sandbox are to change. A field that is nil or zero changes nothing.
type Update struct {
	ID string `json:"id,omitempty" doc:"Fail with not_found unless the sandbox has this ID"`

	Labels       map[string]string `json:"labels,omitempty" doc:"Set these, and keep the others"`
	RemoveLabels []string          `json:"remove_labels,omitempty"`
	Env          map[string]string `json:"env,omitempty" doc:"Set these for the jobs that start afterwards, and keep the others"`
	RemoveEnv    []string          `json:"remove_env,omitempty"`

	Secrets       []string `json:"secrets,omitzero" doc:"Replaces the list, for the jobs that start afterwards"`
	AddSecrets    []string `json:"add_secrets,omitempty"`
	RemoveSecrets []string `json:"remove_secrets,omitempty"`
	Egress        []string `json:"egress,omitzero" doc:"Replaces the list. Connections that it does not allow are reset."`
	AddEgress     []string `json:"add_egress,omitempty"`
	RemoveEgress  []string `json:"remove_egress,omitempty"`

	TTLSeconds          *float64   `json:"ttl_seconds,omitempty" doc:"The running time that it has from now on, or 0 for no limit"`
	ExtendOnly          bool       `json:"extend_only,omitempty" doc:"Keep a time to live that has more left than ttl_seconds"`
	OnTTL               TTLAction  `json:"on_ttl,omitempty" enum:"remove,pause,stop"`
	IdlePauseSeconds    *float64   `json:"idle_pause_seconds,omitempty" doc:"0 for never"`
	ExpirePausedSeconds *float64   `json:"expire_paused_seconds,omitempty" doc:"Counts from the pause, even an earlier one; 0 for never"`
	AutoResume          AutoResume `json:"auto_resume,omitempty" enum:"default,always,never"`

	// Hardware applies from the next boot. The disk cannot shrink.
	Hardware
}

// Update changes a sandbox's settings: all that u gives, or none of them. It does not wake the sandbox.
func (c *Client) Update(ctx context.Context, name string, u Update) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, route("sandboxes", name, "update"), u)
}
