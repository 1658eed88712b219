package api

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"

	"wsfs/client"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

func (s *server) historyRoutes() {
	const one = "/sandboxes/{name}"
	take := operation("take-sandbox-snapshot", http.MethodPost, one+"/snapshots", "Keep a sandbox's workspace as it is now")
	take.DefaultStatus = http.StatusCreated
	register(s, take, jsonReply(func(ctx context.Context, in *snapshotInput) (client.Snapshot, error) {
		entryOf(ctx).Target = in.Body.Name
		info, err := s.Manager.History(in.Name).Snapshot(ctx, in.Body.Name, in.Body.Labels)
		return client.Snapshot(info), err
	}))
	route(s, "list-sandbox-snapshots", http.MethodGet, one+"/snapshots", "List a sandbox's snapshots, the oldest first",
		func(ctx context.Context, in *logInput) ([]client.Snapshot, error) {
			list, err := s.Manager.History(in.Name).Log(ctx, in.Paths...)
			return convert(list, func(i snapshot.Info) client.Snapshot { return client.Snapshot(i) }), err
		})
	action(s, operation("remove-sandbox-snapshot", http.MethodDelete, one+"/snapshots/{snapshot}", "Delete a snapshot of a sandbox"),
		func(ctx context.Context, in *struct {
			Named
			Snapshot string `path:"snapshot"`
		}) error {
			entryOf(ctx).Target = in.Snapshot
			return s.Manager.History(in.Name).RemoveSnapshot(ctx, in.Snapshot)
		})
	route(s, "restore-sandbox", http.MethodPost, one+"/restore", "Make a sandbox's workspace what it was at a point in its history", s.restoreSandbox)
	route(s, "merge-sandbox", http.MethodPost, one+"/merge", "Bring in the changes of another sandbox",
		func(ctx context.Context, in *mergeInput) (client.Merged, error) {
			entryOf(ctx).Target = in.Body.From
			return mergeReply(s.historyWithPeers(ctx, in.Name).Merge(ctx, in.Body.From, snapshot.MergeOptions(in.Body.MergeOptions)))
		})
	arrayStream(s, operation("diff-sandbox", http.MethodGet, one+"/diff", "List what a sandbox has changed, or how it differs from another"), s.diffSandbox)
	route(s, "list-sandbox-files", http.MethodGet, one+"/history/files", "List a directory of a sandbox's workspace at a point in its history",
		func(ctx context.Context, in *struct {
			AtPoint
			FilesQuery
		}) ([]client.File, error) {
			return in.page(func(fn func(snapshot.File) error) error {
				return s.Manager.History(in.Name).ReadDir(ctx, in.At, in.Path, fn)
			})
		})
	byteStream(s, operation("read-sandbox-file", http.MethodGet, one+"/history/content", "Read a file of a sandbox's workspace at a point in its history"),
		func(ctx context.Context, in *struct {
			AtPoint
			ContentQuery
		}, out *download) error {
			return in.send(out, func(dst io.Writer) error { return s.Manager.History(in.Name).ReadFile(ctx, in.At, in.Path, dst) })
		})
	action(s, operation("sync-sandbox", http.MethodPost, one+"/sync", "Wait until the store has all that a sandbox has written to its workspace"),
		func(ctx context.Context, in *Named) error { return s.Manager.History(in.Name).Sync(ctx) })
}

// AtPoint chooses a tree in the history of a path's sandbox.
type AtPoint struct {
	At string `query:"at" doc:"A snapshot, checkpoint:NAME, before-job:ID or after-job:ID; by default its files as they are now"`
}

// historyWithPeers returns a sandbox's history, for a call that may read a second sandbox.
func (s *server) historyWithPeers(ctx context.Context, name string) sandbox.History {
	r := callOf(ctx).forwardable.r
	return s.Manager.History(name).WithPeers(func(_ context.Context, holder *model.HeldElsewhereError) error {
		return s.daemon.peers.sync(r, holder)
	})
}

func (s *server) restoreSandbox(ctx context.Context, in *struct {
	Named
	Body client.RestoreSpec
}) (client.Restored, error) {
	entryOf(ctx).Target, entryOf(ctx).Job = in.Body.Snapshot, in.Body.BeforeJob
	if (in.Body.Snapshot == "") == (in.Body.BeforeJob == "") {
		return client.Restored{}, newProblem(client.CodeInvalid, "give either a snapshot or before_job")
	}
	opts := sandbox.RestoreOptions{Snapshot: cmp.Or(in.Body.Snapshot, sandbox.BeforeJob+in.Body.BeforeJob), Paths: in.Body.Paths}
	result, err := s.Manager.History(in.Name).Restore(ctx, opts)
	restored := client.Restored{Kept: result.Kept}
	if len(in.Body.Paths) > 0 {
		restored.Changes = new(client.Merged(result))
	}
	return restored, err
}

type sandboxDiffInput struct {
	Named
	From string `query:"from" doc:"A point: a snapshot, checkpoint:NAME, before-job:ID or after-job:ID. By default created, or with to its files as they are now"`
	To   string `query:"to" doc:"SANDBOX or SANDBOX@POINT; by default its own files as they are now"`
	Job  string `query:"job" maxLength:"64" doc:"In place of from and to, what changed while this job ran; needs track_jobs"`
	DiffQuery
}

func (s *server) diffSandbox(ctx context.Context, in *sandboxDiffInput, send func(client.Change) error) error {
	if in.Job != "" && in.From+in.To != "" {
		return newProblem(client.CodeInvalid, "a job's diff takes neither from nor to")
	} else if in.Job != "" {
		entryOf(ctx).Job = in.Job
		return s.Manager.History(in.Name).DiffJob(ctx, in.Job, in.options(), func(c sandbox.JobChange) error {
			change := changeOf(c.Change)
			change.OverlappedWith = c.OverlappedWith
			return send(change)
		})
	}
	opts := sandbox.DiffOptions{From: in.From, To: in.To, DiffOptions: in.options()}
	return s.historyWithPeers(ctx, in.Name).Diff(ctx, opts, func(c snapshot.Change) error { return send(changeOf(c)) })
}

// sync has the holder of a sandbox store all that it has written, with the key of the request r.
// If the sandbox has moved on, that daemon forwards the call as it does any other.
func (p *peers) sync(r *http.Request, holder *model.HeldElsewhereError) error {
	if err := p.greet(r, holder); err != nil {
		return &unreachableError{holder, err}
	}
	peer, err := client.New(holder.URL, client.Options{APIKey: bearerOf(r), HTTPClient: &http.Client{
		Transport:     p.transport(holder),
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}})
	if err == nil {
		err = peer.History(holder.Sandbox).Sync(r.Context())
	}
	if refused, ok := errors.AsType[*client.Error](err); ok {
		return (*problem)(refused)
	} else if err != nil {
		return &unreachableError{holder, err}
	}
	return nil
}
