package api

import (
	"context"
	"errors"
	"net/http"

	"wsfs/client"
	"wsfs/fs"
	"wsfs/internal/workspace/transfer"
	"wsfs/sandbox/policy"
	"wsfs/snapshot"
)

// transferInput has no endpoint or profile: the daemon's keys go only to the
// server that it was started with.
type transferInput struct {
	Named
	URL    string `query:"url" required:"true" doc:"s3://BUCKET/PREFIX, outside the store"`
	Path   string `query:"path" doc:"The directory of the workspace that stands for the prefix"`
	Delete bool   `query:"delete" doc:"Remove from the destination what the source lacks"`
	Force  bool   `query:"force" doc:"Let the source win where the destination has changed"`
	DryRun bool   `query:"dry_run" doc:"Change nothing, and report what would be done"`
}

type transferFunc func(context.Context, *fs.Store, string, string, snapshot.TransferOptions) (snapshot.Transferred, error)

func (s *server) transferRoute(verb, summary string, run transferFunc) {
	route(s, verb, http.MethodPost, "/workspaces/{name}/"+verb, summary, func(ctx context.Context, in *transferInput) (client.Transferred, error) {
		if err := s.Manager.Policy().MayUse(policy.Bucket{URL: in.URL, ReadOnly: verb == "import"}); err != nil {
			return client.Transferred{}, err
		}
		opts := snapshot.TransferOptions{Path: in.Path, Delete: in.Delete, Force: in.Force, DryRun: in.DryRun}
		result, err := run(ctx, s.workspaces(), in.Name, in.URL, opts)
		if errors.Is(err, snapshot.ErrConflict) {
			err = nil // the result has them
		} else if errors.Is(err, transfer.ErrStore) {
			err = newProblem(client.CodeForbidden, "%v", err)
		}
		return client.Transferred(result), err
	})
}
