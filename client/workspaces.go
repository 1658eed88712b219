package client

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"time"
)

// Workspace describes a workspace as of its last commit.
type Workspace struct {
	Name       string    `json:"name"`
	Bytes      int64     `json:"bytes"`
	Inodes     int64     `json:"inodes"`
	Created    time.Time `json:"created"`
	LastCommit time.Time `json:"last_commit,omitzero"`
	HeldBy     string    `json:"held_by,omitempty" doc:"Who has its lease"`
	Origin     string    `json:"origin,omitempty" doc:"What it was forked or recovered from"`
	Recovered  bool      `json:"recovered,omitempty" doc:"It has the changes that a replaced writer of origin had not committed"`
}

// Snapshot describes a snapshot.
type Snapshot struct {
	Workspace string            `json:"workspace" doc:"Empty if it is a sandbox's private one"`
	Name      string            `json:"name"`
	Kind      string            `json:"kind" doc:"user, scheduled, replaced, takeover, pause or created"`
	Created   time.Time         `json:"created"`
	Labels    map[string]string `json:"labels,omitempty"`
	Bytes     int64             `json:"bytes"`
	Inodes    int64             `json:"inodes"`
}

// File describes a stored file of any type. A Client puts the exact bytes into
// Name and Target.
type File struct {
	Name     string    `json:"name"`
	Type     string    `json:"type" enum:"file,directory,symlink,fifo,socket,device"`
	Mode     uint32    `json:"mode" doc:"The 12 permission bits"`
	UID      uint32    `json:"uid"`
	GID      uint32    `json:"gid"`
	Links    uint32    `json:"links"`
	Size     int64     `json:"size" doc:"For a directory, its number of entries"`
	Modified time.Time `json:"modified"`
	Target   string    `json:"target,omitempty"`

	RawName   []byte `json:"name_base64,omitempty" doc:"The bytes of a name that is not UTF-8"`
	RawTarget []byte `json:"target_base64,omitempty" doc:"The bytes of a target that is not UTF-8"`
}

// GCOptions configures GC. The zero value is ready to use.
type GCOptions struct {
	GraceSeconds *float64 `json:"grace_seconds,omitempty" minimum:"0" maximum:"31536000" doc:"How long garbage stays after it is first found; an hour by default"`
	DryRun       bool     `json:"dry_run,omitempty"`

	PurgeVersions bool `json:"purge_versions,omitempty" doc:"Also remove the old versions of the namespace's objects from a versioned bucket; for operators only"`
}

// Collected is the result of GC.
type Collected struct {
	DryRun       bool      `json:"dry_run"`
	Deleted      int       `json:"deleted" doc:"The number of packs deleted"`
	Compacted    int       `json:"compacted" doc:"The number of packs compacted"`
	FreedBytes   int64     `json:"freed_bytes"`
	Repacked     int       `json:"repacked" doc:"The number of small or sparse packs gathered into larger ones"`
	Waiting      int       `json:"waiting" doc:"Packs with garbage that is within its grace period"`
	WaitingBytes int64     `json:"waiting_bytes"`
	WaitingUntil time.Time `json:"waiting_until,omitzero" doc:"The time from which a collection frees all of that"`
	LiveBytes    int64     `json:"live_bytes"`
	Revoked      []string  `json:"revoked,omitempty" doc:"Workspaces whose unresponsive writer was replaced"`

	Versioning     string `json:"versioning,omitempty" doc:"enabled or suspended if the bucket keeps old versions; freed_bytes is then only what has left the bucket"`
	VersionBytes   int64  `json:"version_bytes,omitempty" doc:"What old versions still keep in the namespace"`
	PurgedVersions int64  `json:"purged_versions,omitempty"`
	VersionsNote   string `json:"versions_note,omitempty" doc:"That in words, with anything that the bucket has refused"`
	LifecycleRule  string `json:"lifecycle_rule,omitempty" doc:"The JSON of a rule that would remove old versions, if the bucket lacks one"`
}

// Restored is the result of Restore.
type Restored struct {
	Kept    string  `json:"kept" doc:"The snapshot of what was replaced; may be empty if nothing differed"`
	Changes *Merged `json:"changes,omitempty" doc:"What a restore of some paths has changed"`
}

// Workspaces lists the workspaces by name. Private ones are not among them.
func (c *Client) Workspaces(ctx context.Context) ([]Workspace, error) {
	return call[[]Workspace](ctx, c, http.MethodGet, route("workspaces"), nil)
}

// RemoveWorkspace deletes a workspace with its snapshots, or only
// WORKSPACE@SNAPSHOT. It refuses what is mounted, or used by a paused sandbox.
func (c *Client) RemoveWorkspace(ctx context.Context, spec string) error {
	return c.do(ctx, http.MethodDelete, route("workspaces", spec), nil)
}

// Snapshot takes a snapshot. It includes everything that a sandbox on this daemon has written to
// the workspace.
func (c *Client) Snapshot(ctx context.Context, workspace, name string, labels map[string]string) (Snapshot, error) {
	return call[Snapshot](ctx, c, http.MethodPost, route("workspaces", workspace, "snapshots"), snapshotBody(name, labels))
}

func snapshotBody(name string, labels map[string]string) map[string]any {
	body := map[string]any{"name": name}
	if labels != nil {
		body["labels"] = labels
	}
	return body
}

// Snapshots lists a workspace's snapshots, the oldest first. With paths, it lists only those in which
// something at or beneath one of them changed.
func (c *Client) Snapshots(ctx context.Context, workspace string, paths ...string) ([]Snapshot, error) {
	return call[[]Snapshot](ctx, c, http.MethodGet, route("workspaces", workspace, "snapshots")+"?"+query(map[string]any{"path": paths}).Encode(), nil)
}

// Fork creates the workspace name as a copy of spec, which is WORKSPACE or WORKSPACE@SNAPSHOT.
func (c *Client) Fork(ctx context.Context, spec, name string) error {
	return c.do(ctx, http.MethodPost, route("workspaces", spec, "fork"), map[string]string{"name": name})
}

// Restore makes a workspace exactly what it was in a snapshot.
func (c *Client) Restore(ctx context.Context, workspace, snapshot string) (Restored, error) {
	return call[Restored](ctx, c, http.MethodPost, route("workspaces", workspace, "restore"), map[string]string{"snapshot": snapshot})
}

// ReadDir lists a directory of spec by name, or describes another kind of file.
// It follows no symbolic link.
func (c *Client) ReadDir(ctx context.Context, spec, path string) ([]File, error) {
	return c.readDir(ctx, route("workspaces", spec, "files"), "", path)
}

func (c *Client) readDir(ctx context.Context, route, point, path string) (all []File, err error) {
	for after := 0; ; after = len(all) {
		q := query(map[string]any{"at": point, "path": path, "skip": after, "limit": MaxFilesPerPage})
		page, err := call[[]File](ctx, c, http.MethodGet, route+"?"+q.Encode(), nil)
		for i, f := range page {
			page[i].Name, page[i].Target = cmp.Or(string(f.RawName), f.Name), cmp.Or(string(f.RawTarget), f.Target)
		}
		all = append(all, page...)
		if err != nil || len(page) < MaxFilesPerPage {
			return all, err
		}
	}
}

// MaxFilesPerPage bounds one page of a listing. The pages of a longer listing are consistent with
// each other only if they are read from a snapshot.
const MaxFilesPerPage = 100_000

// ReadFile copies a regular file of spec to dst. It follows no symbolic link.
func (c *Client) ReadFile(ctx context.Context, spec, path string, dst io.Writer) error {
	return c.ReadFileStart(ctx, spec, path, dst, 0)
}

// ReadFileStart is ReadFile for at most the first limit bytes. Zero means all.
func (c *Client) ReadFileStart(ctx context.Context, spec, path string, dst io.Writer, limit int64) error {
	return c.readFile(ctx, route("workspaces", spec, "content"), "", path, dst, limit)
}

func (c *Client) readFile(ctx context.Context, route, point, path string, dst io.Writer, limit int64) error {
	reply, err := c.send(ctx, http.MethodGet, route+"?"+query(map[string]any{"at": point, "path": path, "limit": limit}).Encode(), nil)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	_, err = io.Copy(dst, reply.Body)
	return err
}

// GC deletes the data that nothing in the daemon's namespace uses.
func (c *Client) GC(ctx context.Context, opts GCOptions) (Collected, error) {
	return call[Collected](ctx, c, http.MethodPost, route("gc"), opts)
}
