package api

import (
	"context"
	"io"
	"net/http"
	"time"

	"wsfs/client"
	"wsfs/fs"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

func (s *server) workspaces() *fs.Store { return (*fs.Store)(s.Store) }

func (s *server) workspaceRoutes() {
	const one = "/workspaces/{name}"
	route(s, "list-workspaces", http.MethodGet, "/workspaces", "List the workspaces", s.listWorkspaces)
	action(s, operation("remove-workspace", http.MethodDelete, one, "Delete a workspace, or WORKSPACE@SNAPSHOT"),
		func(ctx context.Context, in *Named) error { return snapshot.Remove(ctx, s.workspaces(), in.Name) })

	route(s, "list-snapshots", http.MethodGet, one+"/snapshots", "List a workspace's snapshots, the oldest first",
		func(ctx context.Context, in *logInput) ([]client.Snapshot, error) {
			list, err := snapshot.List(ctx, s.workspaces(), in.Name, in.Paths...)
			return convert(list, func(i snapshot.Info) client.Snapshot { return client.Snapshot(i) }), err
		})
	take := operation("take-snapshot", http.MethodPost, one+"/snapshots", "Take a snapshot")
	take.DefaultStatus = http.StatusCreated
	register(s, take, jsonReply(func(ctx context.Context, in *snapshotInput) (client.Snapshot, error) {
		info, err := snapshot.Create(ctx, s.workspaces(), in.Name, in.Body.Name, in.Body.Labels)
		s.Manager.ReportChange(in.Name, model.EventSnapshot, info.Name, err)
		return client.Snapshot(info), err
	}))
	action(s, operation("fork", http.MethodPost, one+"/fork", "Make a workspace from another, or from WORKSPACE@SNAPSHOT"),
		func(ctx context.Context, in *forkInput) error {
			if in.Body.Unrelated {
				return snapshot.ForkUnrelated(ctx, s.workspaces(), in.Name, in.Body.Name)
			}
			return snapshot.Fork(ctx, s.workspaces(), in.Name, in.Body.Name)
		})
	route(s, "restore", http.MethodPost, one+"/restore", "Make a workspace what it was in a snapshot",
		func(ctx context.Context, in *restoreInput) (client.Restored, error) {
			if err := volume.CheckName("workspace", in.Name); err != nil {
				return client.Restored{}, err
			}
			kept, err := snapshot.Restore(ctx, s.workspaces(), in.Name+"@"+in.Body.Snapshot)
			s.Manager.ReportChange(in.Name, model.EventRestore, in.Body.Snapshot, err)
			return client.Restored{Kept: kept}, err
		})
	arrayStream(s, operation("diff", http.MethodGet, one+"/diff", "List what differs between two workspaces or snapshots"), s.diff)

	route(s, "list-files", http.MethodGet, one+"/files", "List a directory of a workspace or snapshot",
		func(ctx context.Context, in *FilesQuery) ([]client.File, error) {
			return in.page(func(fn func(snapshot.File) error) error {
				return snapshot.ReadDir(ctx, s.workspaces(), in.Name, in.Path, fn)
			})
		})
	byteStream(s, operation("read-file", http.MethodGet, one+"/content", "Read a file of a workspace or snapshot"),
		func(ctx context.Context, in *ContentQuery, out *download) error {
			return in.send(out, func(dst io.Writer) error { return snapshot.ReadFile(ctx, s.workspaces(), in.Name, in.Path, dst) })
		})
	s.transferRoute("import", "Copy ordinary objects into a workspace", snapshot.Import)
	s.transferRoute("export", "Copy a workspace or snapshot to ordinary objects", snapshot.Export)
	route(s, "usage", http.MethodGet, "/usage", "Say what takes up the store, and what a collection would free", s.usage)
	route(s, "gc", http.MethodPost, "/gc", "Free what nothing in the namespace needs", s.collect)
}

type snapshotInput struct {
	Named
	Body struct {
		Name   string            `json:"name"`
		Labels map[string]string `json:"labels,omitempty"`
	}
}

type forkInput struct {
	Named
	Body struct {
		Name      string `json:"name" doc:"Of the new workspace"`
		Unrelated bool   `json:"unrelated,omitempty" doc:"Keep no ancestors, which take space; a merge then needs a base"`
	}
}

type restoreInput struct {
	Named
	Body struct {
		Snapshot string `json:"snapshot"`
	}
}

func (s *server) listWorkspaces(ctx context.Context, _ *struct{}) ([]client.Workspace, error) {
	list, err := s.workspaces().List(ctx)
	return convert(list, func(w fs.Workspace) client.Workspace {
		out := client.Workspace{
			Name: w.Name, Bytes: w.Bytes, Inodes: w.Inodes, Created: w.Created, LastCommit: w.LastCommit,
			Origin: w.Origin, Recovered: w.Recovered,
		}
		if w.Holder != nil {
			out.HeldBy = w.Holder.String()
		}
		return out
	}), err
}

func (s *server) collect(ctx context.Context, in *struct{ Body *client.GCOptions }) (client.Collected, error) {
	opts := snapshot.GCOptions{Grace: snapshot.DefaultGrace}
	if in.Body != nil {
		if opts.PurgeVersions = in.Body.PurgeVersions; opts.PurgeVersions && !callOf(ctx).operator {
			return client.Collected{}, newProblem(client.CodeForbidden, "old versions may be the operator's backup, so only an operator's key can purge them")
		}
		if opts.DryRun = in.Body.DryRun; in.Body.GraceSeconds != nil {
			opts.Grace = time.Duration(*in.Body.GraceSeconds * float64(time.Second))
		}
	}
	result, err := snapshot.GC(ctx, s.workspaces(), opts)
	return client.Collected(result), err
}
