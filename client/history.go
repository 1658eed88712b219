package client

import (
	"context"
	"io"
	"iter"
	"maps"
	"net/http"
)

// Created is the name of the snapshot that every sandbox has: its workspace when it was made.
const Created = "created"

// A point in a sandbox's history is the name of a snapshot, or one of these prefixes and then a name or an ID.
const (
	InCheckpoint = "checkpoint:" // and a name: the workspace in that checkpoint
	BeforeJob    = "before-job:" // and the ID of a job; needs Spec.TrackJobs
	AfterJob     = "after-job:"  // likewise, once the job has ended
)

// History has the snapshots of one sandbox's workspace, private or named. Its calls see all that
// the jobs have written, and wake no sandbox. A path is relative to the workspace's root, or
// absolute as in the guest.
type History struct {
	c       *Client
	sandbox string
}

// History returns the history of a sandbox.
func (c *Client) History(sandbox string) History { return History{c, sandbox} }

func (h History) route(parts ...string) string {
	return route(append([]string{"sandboxes", h.sandbox}, parts...)...)
}

// Sync returns once the store has all that the jobs have written to the workspace.
func (h History) Sync(ctx context.Context) error {
	return h.c.do(ctx, http.MethodPost, h.route("sync"), nil)
}

// Snapshot keeps the workspace as it is now.
func (h History) Snapshot(ctx context.Context, name string, labels map[string]string) (Snapshot, error) {
	return call[Snapshot](ctx, h.c, http.MethodPost, h.route("snapshots"), snapshotBody(name, labels))
}

// RemoveSnapshot removes a snapshot, unless the sandbox needs it.
func (h History) RemoveSnapshot(ctx context.Context, name string) error {
	return h.c.do(ctx, http.MethodDelete, h.route("snapshots", name), nil)
}

// Log lists the snapshots, the oldest first. With paths, it lists only those in which one of them changed.
func (h History) Log(ctx context.Context, paths ...string) ([]Snapshot, error) {
	return call[[]Snapshot](ctx, h.c, http.MethodGet, h.route("snapshots")+"?"+query(map[string]any{"path": paths}).Encode(), nil)
}

// RestoreSpec says what History.Restore brings back.
type RestoreSpec struct {
	Snapshot  string   `json:"snapshot,omitempty" doc:"A snapshot, before-job:ID, after-job:ID, or checkpoint:NAME for only the files of its workspace"`
	BeforeJob string   `json:"before_job,omitempty" maxLength:"64" doc:"In place of a snapshot, the start of this job; needs track_jobs"`
	Paths     []string `json:"paths,omitempty" doc:"Only these paths, and all beneath them"`
}

// Restore puts the workspace back to a point, and keeps what that replaces as a snapshot.
func (h History) Restore(ctx context.Context, spec RestoreSpec) (Restored, error) {
	return call[Restored](ctx, h.c, http.MethodPost, h.route("restore"), spec)
}

// Merge is Client.Merge into this sandbox. from and opts.Base are SANDBOX or SANDBOX@SNAPSHOT.
func (h History) Merge(ctx context.Context, from string, opts MergeOptions) (Merged, error) {
	return h.c.merge(ctx, h.route("merge"), from, opts)
}

// DiffSpec says what History.Diff compares. The zero value gives all that the sandbox has changed
// since it was made.
type DiffSpec struct {
	// From is a point in the sandbox's history. The default is Created, or with To its files as they are now.
	From string
	// To is SANDBOX or SANDBOX@POINT. The default is this sandbox's files as they are now.
	To string
	// Job, in place of From and To, gives what changed while that job ran. It needs Spec.TrackJobs.
	Job string
	DiffOptions
}

// Diff is Client.Compare for sandboxes.
func (h History) Diff(ctx context.Context, spec DiffSpec) iter.Seq2[Change, error] {
	q := spec.query()
	maps.Copy(q, query(map[string]any{"from": spec.From, "to": spec.To, "job": spec.Job}))
	return h.c.changes(ctx, h.route("diff"), q)
}

// ReadDir is Client.ReadDir for a point, or without one for the files as they are now. As there, a
// path starts at the workspace's root even if it is absolute.
func (h History) ReadDir(ctx context.Context, point, path string) ([]File, error) {
	return h.c.readDir(ctx, h.route("history", "files"), point, path)
}

// ReadFile is Client.ReadFileStart, with a point and a path as for ReadDir.
func (h History) ReadFile(ctx context.Context, point, path string, dst io.Writer, limit int64) error {
	return h.c.readFile(ctx, h.route("history", "content"), point, path, dst, limit)
}
