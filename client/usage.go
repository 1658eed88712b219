package client

import (
	"context"
	"net/http"
)

// StoreUsage says what takes up a store. All sizes are as stored, after compression.
type StoreUsage struct {
	TotalBytes       int64           `json:"total_bytes"`
	Categories       []UsageCategory `json:"categories" doc:"Every category, always in the same order; they add up to total_bytes"`
	Owners           []OwnerUsage    `json:"owners" doc:"The largest first"`
	CollectableBytes int64           `json:"collectable_bytes" doc:"The garbage that a collection removes once its grace period is over"`
	Versioning       string          `json:"versioning,omitempty" doc:"enabled or suspended if the bucket keeps old versions"`
	LifecycleRule    string          `json:"lifecycle_rule,omitempty" doc:"The JSON of a rule that would remove old versions, if the bucket lacks one"`
	Notes            []string        `json:"notes,omitempty" doc:"What could not be counted, and what to do about old versions"`
}

// UsageCategory is one share of a store. Each byte is in exactly one.
type UsageCategory struct {
	Name  string `json:"name" doc:"workspaces, sandboxes, checkpoints, images, templates or internal for their exclusive bytes; shared, readers, committing, garbage, records, indexes, old_versions, unfinished_uploads, other_namespaces or foreign"`
	Bytes int64  `json:"bytes"`
}

// OwnerUsage is what a workspace, a sandbox, a checkpoint, an image or a template needs.
type OwnerUsage struct {
	Kind           string      `json:"kind" doc:"workspace, sandbox, checkpoint, image, template or internal"`
	Name           string      `json:"name"`
	Bytes          int64       `json:"bytes"`
	ExclusiveBytes int64       `json:"exclusive_bytes" doc:"What would be garbage without it"`
	SharedBytes    int64       `json:"shared_bytes" doc:"What other owners need too"`
	Parts          []PartUsage `json:"parts" doc:"They overlap, and so do not add up"`
}

// PartUsage is like OwnerUsage for a part of an owner.
type PartUsage struct {
	Kind           string `json:"kind" doc:"files for a workspace as it is now, snapshot, or machine for disks and memory"`
	Snapshot       string `json:"snapshot,omitempty"`
	Bytes          int64  `json:"bytes"`
	ExclusiveBytes int64  `json:"exclusive_bytes"`
	SharedBytes    int64  `json:"shared_bytes" doc:"What other parts or owners need too"`
}

// Usage accounts for every byte of the namespace, and with an operator's key of the whole store. A
// name that is not empty leaves only that workspace, or other owner, in Owners.
func (c *Client) Usage(ctx context.Context, name string) (StoreUsage, error) {
	return call[StoreUsage](ctx, c, http.MethodGet, route("usage")+"?"+query(map[string]any{"name": name}).Encode(), nil)
}
