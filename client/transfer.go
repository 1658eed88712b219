package client

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"wsfs/tarutil"
)

// TransferOptions configures Import and Export. The zero value is ready to use.
type TransferOptions struct {
	// Path is the directory of the workspace that corresponds to the prefix.
	Path string
	// Delete removes from the destination what the source lacks.
	Delete bool
	// Force overwrites files that have changed at the destination.
	Force bool
	// DryRun changes nothing, and reports what would be done.
	DryRun bool
}

// Transferred is the result of Import or Export. Each Report counts all its files, and lists the
// first 1,000 by their keys beneath the prefix.
type Transferred struct {
	Copied      tarutil.Report `json:"copied"`
	Removed     tarutil.Report `json:"removed"`
	Newer       tarutil.Report `json:"newer" doc:"Changed only at the destination, and left as they are"`
	Overwritten tarutil.Report `json:"overwritten" doc:"Copied over or removed, though the source never had their content"`
	Conflicts   tarutil.Report `json:"conflicts" doc:"Left as they are; the transfer is complete only if there are none"`
	LeftOut     tarutil.Report `json:"left_out" doc:"Files that cannot be objects, and keys that cannot be paths"`
	Changed     tarutil.Report `json:"changed" doc:"Hard links, which became separate objects"`

	Unchanged int64  `json:"unchanged" doc:"Files that were equal to their objects"`
	Created   bool   `json:"created" doc:"The workspace was new"`
	Kept      string `json:"kept,omitempty" doc:"The snapshot of what an import replaced"`
}

// ErrConflict is returned, together with a complete Transferred, when everything except its
// Conflicts was transferred.
var ErrConflict = errors.New("conflicts were left as they are")

// Import atomically copies the changed objects beneath s3://BUCKET/PREFIX into a workspace, which
// it creates if needed. The daemon uses its own credentials.
func (c *Client) Import(ctx context.Context, workspace, s3URL string, opts TransferOptions) (Transferred, error) {
	return c.transfer(ctx, route("workspaces", workspace, "import"), s3URL, opts)
}

// Export copies the changed files of a workspace, or of WORKSPACE@SNAPSHOT, to objects beneath
// s3://BUCKET/PREFIX. The daemon uses its own credentials.
func (c *Client) Export(ctx context.Context, spec, s3URL string, opts TransferOptions) (Transferred, error) {
	return c.transfer(ctx, route("workspaces", spec, "export"), s3URL, opts)
}

func (c *Client) transfer(ctx context.Context, path, s3URL string, o TransferOptions) (Transferred, error) {
	q := query(map[string]any{"url": s3URL, "path": o.Path, "delete": o.Delete, "force": o.Force, "dry_run": o.DryRun})
	result, err := call[Transferred](ctx, c, http.MethodPost, path+"?"+q.Encode(), nil)
	if err == nil && result.Conflicts.Count > 0 {
		err = fmt.Errorf("%w (%d)", ErrConflict, result.Conflicts.Count)
	}
	return result, err
}
