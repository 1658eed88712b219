package api

import (
	"context"
	"net/http"
	"slices"

	"wsfs/client"
	"wsfs/sandbox/model"
)

// checkpointInput is not Named: no daemon holds a checkpoint, so these calls are never forwarded.
type checkpointInput struct {
	Checkpoint string `path:"checkpoint"`
}

func (s *server) checkpointRoutes() {
	checkpoints := s.Manager.Checkpoints()
	create := operation("create-checkpoint", http.MethodPost, "/sandboxes/{name}/checkpoints", "Keep a sandbox's workspace, disk and memory as they are now")
	create.DefaultStatus = http.StatusCreated
	register(s, create, jsonReply(func(ctx context.Context, in *struct {
		Named
		Body client.CheckpointSpec
	}) (client.Checkpoint, error) {
		entryOf(ctx).Target = in.Body.Name
		result, err := checkpoints.Create(ctx, in.Name, model.CheckpointSpec{Name: in.Body.Name, Cold: in.Body.Cold, Labels: in.Body.Labels})
		return toCheckpoint(result), err
	}))
	route(s, "list-checkpoints", http.MethodGet, "/checkpoints", "List the namespace's checkpoints and templates",
		func(ctx context.Context, in *struct {
			Labels  []string `query:"label,explode" doc:"K=V, or just K, that each must have"`
			Sandbox string   `query:"sandbox" doc:"The name of the sandbox that each was taken of"`
		}) ([]client.Checkpoint, error) {
			result, err := checkpoints.List(ctx, in.Labels...)
			return slices.DeleteFunc(convert(result, toCheckpoint), func(c client.Checkpoint) bool {
				return in.Sandbox != "" && c.Sandbox != in.Sandbox
			}), err
		})
	route(s, "get-checkpoint", http.MethodGet, "/checkpoints/{checkpoint}", "Describe a checkpoint or a template",
		func(ctx context.Context, in *checkpointInput) (client.Checkpoint, error) {
			result, err := checkpoints.Get(ctx, in.Checkpoint)
			return toCheckpoint(result), err
		})
	action(s, operation("remove-checkpoint", http.MethodDelete, "/checkpoints/{checkpoint}", "Delete a checkpoint or a template"),
		func(ctx context.Context, in *checkpointInput) error { return checkpoints.Remove(ctx, in.Checkpoint) })
	route(s, "rollback-sandbox", http.MethodPost, "/sandboxes/{name}/rollback", "Put a sandbox back to a checkpoint, and keep what that replaces as another",
		func(ctx context.Context, in *struct {
			Named
			Body client.RollbackSpec
		}) (client.Sandbox, error) {
			entryOf(ctx).Target = in.Body.Checkpoint
			return describing(func(ctx context.Context, name string) (model.Sandbox, error) {
				return s.Manager.Rollback(ctx, name, in.Body.Checkpoint, model.RollbackOptions{Cold: in.Body.Cold})
			})(ctx, &in.Named)
		})
}
