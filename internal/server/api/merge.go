package api

import (
	"context"
	"errors"
	"net/http"

	"wsfs/client"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

type mergeInput struct {
	Named
	Body client.MergeRequest
}

type restorePathsInput struct {
	Named
	Body client.RestorePathsRequest
}

func (s *server) mergeRoutes() {
	const one = "/workspaces/{name}"
	route(s, "merge", http.MethodPost, one+"/merge", "Bring in the changes of another workspace",
		func(ctx context.Context, in *mergeInput) (client.Merged, error) {
			from := in.Body.From
			entryOf(ctx).Target = from
			if holder, elsewhere := errors.AsType[*model.HeldElsewhereError](s.Manager.LocateWorkspace(ctx, from)); elsewhere {
				if err := s.daemon.peers.sync(callOf(ctx).forwardable.r, holder); err != nil {
					return client.Merged{}, err
				}
			}
			result, err := snapshot.Merge(ctx, s.workspaces(), from, in.Name, snapshot.MergeOptions(in.Body.MergeOptions))
			if result.Kept != "" {
				s.Manager.ReportChange(in.Name, model.EventMerge, from, err)
			}
			return mergeReply(result, err)
		})
	action(s, operation("remove-ancestors", http.MethodDelete, one+"/ancestors", "Delete the trees that a workspace keeps for merges"),
		func(ctx context.Context, in *Named) error {
			return snapshot.RemoveAncestors(ctx, s.workspaces(), in.Name)
		})
	route(s, "restore-paths", http.MethodPost, one+"/restore-paths", "Make some paths what they were in a snapshot",
		func(ctx context.Context, in *restorePathsInput) (client.Merged, error) {
			if err := volume.CheckName("workspace", in.Name); err != nil {
				return client.Merged{}, err
			}
			result, err := snapshot.RestorePaths(ctx, s.workspaces(), in.Name+"@"+in.Body.Snapshot, in.Body.Paths)
			if result.Kept != "" {
				s.Manager.ReportChange(in.Name, model.EventRestore, in.Body.Snapshot, err)
			}
			return mergeReply(result, err)
		})
}

func mergeReply(result snapshot.Merged, err error) (client.Merged, error) {
	if errors.Is(err, snapshot.ErrMergeConflict) {
		err = nil // the result has them
	}
	return client.Merged(result), err
}
