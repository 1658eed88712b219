package api

import (
	"context"
	"net/http"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"wsfs/client"
	"wsfs/internal/storage/objstore"
	"wsfs/sandbox/model"
)

// Named is a path's sandbox or workspace. Like all that is embedded in an
// input, it is exported for huma to see.
type Named struct {
	Name string `path:"name"`
}

func (s *server) sandboxRoutes() {
	m := s.Manager
	create := operation("create-sandbox", http.MethodPost, "/sandboxes", "Create a sandbox and start it")
	create.DefaultStatus = http.StatusCreated
	register(s, create, jsonReply(func(ctx context.Context, in *struct{ Body client.Spec }) (client.Sandbox, error) {
		e := entryOf(ctx)
		e.Sandbox, e.Labels = in.Body.Name, in.Body.Labels
		auditWorkspace(ctx, in.Body.Workspace)
		auditImage(ctx, in.Body.Image)
		if in.Body.From != "" {
			e.Target = "checkpoint " + in.Body.From
		}
		result, err := m.Create(ctx, fromSpec(in.Body))
		return toSandbox(result), err
	}))
	route(s, "list-sandboxes", http.MethodGet, "/sandboxes", "List the namespace's sandboxes",
		func(ctx context.Context, in *struct {
			Labels     []string `query:"label,explode" doc:"K=V, or just K, that each must have"`
			ForkedFrom string   `query:"forked_from" doc:"Only the forks of the sandbox that now has this name"`
		}) ([]client.Sandbox, error) {
			if in.ForkedFrom != "" {
				result, err := m.Forks(ctx, in.ForkedFrom, in.Labels...)
				return convert(result, toSandbox), err
			}
			result, err := m.List(ctx, in.Labels...)
			return convert(result, toSandbox), err
		})
	route(s, "get-sandbox", http.MethodGet, "/sandboxes/{name}", "Describe a sandbox",
		describing(m.Get))
	remove := operation("remove-sandbox", http.MethodDelete, "/sandboxes/{name}", "Delete a sandbox; a named workspace is kept")
	remove.Responses = map[string]*huma.Response{"204": {Description: "It is removed, with no notices"}}
	register(s, remove, s.removeSandbox)
	action(s, operation("check-resume-sandbox", http.MethodPost, "/sandboxes/{name}/check-resume", "Fail as a resume on this daemon would, and change nothing"),
		func(ctx context.Context, in *Named) error { return m.CheckResume(ctx, in.Name) })
	fork := operation("fork-sandbox", http.MethodPost, "/sandboxes/{name}/fork", "Copy a running or paused sandbox, with its memory and workspace")
	fork.Description = "A member that is omitted or zero keeps the source's setting, whatever its default is for a new sandbox. " +
		"env, labels and read_only_paths add to the source's. workspace names a new one. image and disk_bytes cannot change, and from is refused."
	fork.DefaultStatus = http.StatusCreated
	register(s, fork, jsonReply(func(ctx context.Context, in *struct {
		Named
		Body client.ForkSpec
	}) (client.Sandbox, error) {
		entryOf(ctx).Target = in.Body.Name
		auditWorkspace(ctx, in.Body.Workspace)
		result, err := m.Fork(ctx, in.Name, fromSpec(client.Spec(in.Body)))
		return toSandbox(result), err
	}))

	for _, change := range []struct {
		verb, summary string
		do            func(context.Context, string) (model.Sandbox, error)
	}{
		{"pause", "Move a sandbox, with its memory and disks, into the store", m.Pause},
		{"resume", "Continue a paused sandbox on this daemon", m.Resume},
		{"resume-cold", "Give up a paused sandbox's memory, and boot it on its disks and workspace", m.ResumeCold},
		{"kill", "Stop a sandbox without waiting for its guest, and keep what the host has", m.Kill},
		{"stop", "End a sandbox's processes, and keep its disk and workspace", m.Stop},
		{"start", "Boot a stopped or lost sandbox on this daemon", m.Start},
	} {
		route(s, change.verb+"-sandbox", http.MethodPost, "/sandboxes/{name}/"+change.verb, change.summary, describing(change.do))
	}
}

// auditWorkspace leaves out a URL that is refused, since it may hold keys.
func auditWorkspace(ctx context.Context, workspace string) {
	if _, _, err := objstore.ParseS3URL(workspace); err == nil || !strings.Contains(workspace, ":") {
		entryOf(ctx).Workspace = workspace
	}
}

// describing makes a handler of a Manager's method that takes a sandbox's name and returns
// its description.
func describing(do func(context.Context, string) (model.Sandbox, error)) func(context.Context, *Named) (client.Sandbox, error) {
	return func(ctx context.Context, in *Named) (client.Sandbox, error) {
		result, err := do(ctx, in.Name)
		if err == nil {
			callOf(ctx).setLabels(result.Labels)
		}
		return toSandbox(result), err
	}
}

type removeRequest struct {
	Named
	Force bool   `query:"force" doc:"Give up writes that cannot be stored"`
	ID    string `query:"id" doc:"Fail with not_found unless the sandbox has this ID"`
}

type removeReply struct {
	Status int
	Body   client.Removal
}

func (s *server) removeSandbox(ctx context.Context, in *removeRequest) (*removeReply, error) {
	result, err := s.Manager.Delete(ctx, in.Name, model.DeleteOptions{Force: in.Force, ID: in.ID})
	if result.Labels != nil {
		entryOf(ctx).Labels = result.Labels
	}
	if len(result.Notices) == 0 {
		return &removeReply{Status: http.StatusNoContent}, err
	}
	return &removeReply{Status: http.StatusOK, Body: client.Removal{Removed: in.Name, Notices: result.Notices}}, err
}
