package client

import (
	"context"
	"net/http"
	"net/url"
	"time"
)

// State is a stage in a sandbox's lifecycle.
type State string

// The states of a sandbox.
const (
	Starting State = "starting"
	Running  State = "running"
	Paused   State = "paused"
	Resuming State = "resuming"
	Stopped  State = "stopped"
	Lost     State = "lost" // it was running when its VM or daemon died
	Removing State = "removing"
	// Unreadable shows only in a listing, for a record that is damaged or from a newer release.
	Unreadable State = "unreadable"
)

// WorkspaceMode is how a guest gets its workspace.
type WorkspaceMode string

// The modes of a workspace. By default it is FUSE if the guest's kernel has that.
const (
	// FUSE serves the workspace from the host, one filesystem call at a time.
	FUSE WorkspaceMode = "fuse"
	// Bridge keeps it on the guest's own disk, and mirrors its changes every few seconds.
	// An fsync reaches only that disk.
	Bridge WorkspaceMode = "bridge"
)

// Mount shows the objects under a prefix as files in a guest. The credentials for them stay on the
// host.
type Mount struct {
	Source    string `json:"source" doc:"s3://BUCKET/PREFIX"`
	Path      string `json:"path" doc:"An absolute path in the guest"`
	ReadOnly  bool   `json:"read_only,omitempty"`
	Endpoint  string `json:"endpoint,omitempty" doc:"The daemon's by default; another needs a profile, unless the mount is anonymous"`
	Profile   string `json:"profile,omitempty" doc:"A credential profile on the daemon's host"`
	Region    string `json:"region,omitempty" doc:"The bucket's, if its server does not name it"`
	Anonymous bool   `json:"anonymous,omitempty" doc:"Send no keys, for a public bucket"`
}

// TTLAction is what happens to a sandbox when its time to live runs out.
type TTLAction string

// The actions. After a pause or a stop, the time to live begins again when the sandbox next runs.
const (
	TTLRemove TTLAction = "remove" // the default
	TTLPause  TTLAction = "pause"
	TTLStop   TTLAction = "stop" // ExpirePausedSeconds then applies while it is stopped, too
)

// AutoResume says what wakes a paused sandbox.
type AutoResume string

// The choices.
const (
	ResumeDefault AutoResume = "default" // a connection to a port does, and with an idle time any call that needs the guest
	ResumeAlways  AutoResume = "always"  // both do
	ResumeNever   AutoResume = "never"   // only a resume does
)

// Lifetime says when a sandbox is paused, removed or saved automatically. Zero means never.
type Lifetime struct {
	IdlePauseSeconds    float64 `json:"idle_pause_seconds,omitempty" doc:"Pause it after this long with no API call, no running job and no busy background process; services do not count"`
	TTLSeconds          float64 `json:"ttl_seconds,omitempty" doc:"End it after this much running time, as on_ttl says"`
	ExpirePausedSeconds float64 `json:"expire_paused_seconds,omitempty" doc:"Remove it once it has been paused for this long"`

	OnTTL      TTLAction  `json:"on_ttl,omitempty" enum:"remove,pause,stop" doc:"remove by default. After a pause or stop, the time to live begins again when it next runs."`
	AutoResume AutoResume `json:"auto_resume,omitempty" enum:"default,always,never" doc:"Whether calls and connections to its ports wake it. By default ports do, and with an idle time calls too."`

	CheckpointEverySeconds float64 `json:"checkpoint_every_seconds,omitempty" doc:"Make a checkpoint after each such stretch of running time, and keep the last three"`
	Recover                bool    `json:"recover,omitempty" doc:"If its host dies, go on from the last checkpoint on any host. What it did outside since then may be done again. Needs checkpoint_every_seconds, and with a writable bucket mount share_mounts."`
}

// Spec describes a sandbox to create. Only Name is required.
type Spec struct {
	Name          string            `json:"name"`
	From          string            `json:"from,omitempty" doc:"A checkpoint to start from. Its image, user, hardware and mounts are then the defaults, and the workspace is a fork of its own unless one that exists is named. A warm start needs its env and secrets again."`
	Image         string            `json:"image,omitempty" doc:"An OCI reference or an alias; python:3.11-slim unless the operator sets another default"`
	User          string            `json:"user,omitempty" doc:"The user that jobs run as and that owns the workspace: NAME or UID, with an optional :GROUP; by default the image's"`
	Workspace     string            `json:"workspace,omitempty" doc:"A workspace, which is created if new, WORKSPACE@SNAPSHOT for a private fork, or s3://BUCKET/PREFIX for a bucket mount. By default a private, empty one."`
	ReadOnly      bool              `json:"read_only,omitempty" doc:"Mount WORKSPACE@SNAPSHOT or s3://BUCKET/PREFIX read-only"`
	WorkspaceMode WorkspaceMode     `json:"workspace_mode,omitempty" enum:"fuse,bridge" doc:"With bridge it is on the guest's own disk, and is mirrored every few seconds. By default fuse, if the guest's kernel has it"`
	WorkspacePath string            `json:"workspace_path,omitempty" doc:"Where the workspace is mounted in the guest, /workspace by default"`
	ReadOnlyPaths []string          `json:"read_only_paths,omitempty" doc:"Parts of the workspace that the guest cannot change"`
	Mounts        []Mount           `json:"mounts,omitzero" doc:"If omitted, a copy has those of its source. An empty list means none."`
	ShareMounts   bool              `json:"share_mounts,omitempty" doc:"Allow a writable bucket mount in a copy, or with recover. Two sandboxes, or two runs of one task, may then write to the same objects."`
	Egress        []string          `json:"egress,omitzero" doc:"The hosts that the guest may reach: HOST, *.DOMAIN or a range such as 192.0.2.0/24, adding :PORT or :* for ports other than 80 and 443. If omitted, the operator's default applies. An empty list allows none."`
	Secrets       []string          `json:"secrets,omitzero" doc:"The names of the secrets that go into the environment of every job. If omitted, the operator's default applies."`
	MemoryMiB     int               `json:"memory_mib,omitempty" doc:"512 by default"`
	CPUs          int               `json:"cpus,omitempty" doc:"1 by default"`
	DiskBytes     int64             `json:"disk_bytes,omitempty" doc:"The size of the writable root disk, 10 GiB by default"`
	LocalDisk     bool              `json:"local_disk,omitempty" doc:"Keep writes to the root disk on the host until a pause, stop or checkpoint"`
	TrackJobs     bool              `json:"track_jobs,omitempty" doc:"Record the workspace before and after each job; a copy inherits this"`
	Env           map[string]string `json:"env,omitempty" doc:"Added to the environment of every job"`
	Labels        map[string]string `json:"labels,omitempty"`
	Cold          bool              `json:"cold,omitempty" doc:"Boot it, rather than start from saved memory: that of the image's template, a checkpoint or a fork's source"`
	IfAbsent      bool              `json:"if_absent,omitempty" doc:"If a sandbox of this name exists, return it as it is"`
	Lifetime
}

// Platform is what a VM runs on. Its saved memory can be restored only on a compatible one.
type Platform struct {
	Driver      string `json:"driver"`
	Version     string `json:"version"`
	Accelerator string `json:"accelerator"`
	CPU         string `json:"cpu"`
}

// Sandbox describes a sandbox.
type Sandbox struct {
	Name           string            `json:"name"`
	ID             string            `json:"id" doc:"Differs between two sandboxes that had the same name"`
	State          State             `json:"state" enum:"starting,running,paused,resuming,stopped,lost,removing,unreadable"`
	Reason         string            `json:"reason,omitempty" doc:"Why it is lost or unreadable"`
	Moving         bool              `json:"moving,omitempty" doc:"A drain has paused it, and it will resume automatically"`
	Host           string            `json:"host,omitempty" doc:"The host whose daemon holds it"`
	Image          string            `json:"image"`
	Workspace      string            `json:"workspace,omitempty" doc:"As given at creation"`
	ReadOnly       bool              `json:"read_only,omitempty"`
	WorkspaceMode  WorkspaceMode     `json:"workspace_mode,omitempty"`
	Mounts         []Mount           `json:"mounts,omitempty"`
	User           string            `json:"user,omitempty"`
	WorkspacePath  string            `json:"workspace_path"`
	ReadOnlyPaths  []string          `json:"read_only_paths,omitempty"`
	Egress         []string          `json:"egress,omitempty"`
	Secrets        []string          `json:"secrets,omitempty" doc:"Their names"`
	Problems       []string          `json:"problems,omitempty" doc:"What its bucket mounts cannot show or upload, a full disk on its host, and what the policy no longer allows; not in a listing"`
	Platform       Platform          `json:"platform,omitzero" doc:"What it last ran on"`
	MemoryMiB      int               `json:"memory_mib"`
	CPUs           int               `json:"cpus"`
	DiskBytes      int64             `json:"disk_bytes"`
	Labels         map[string]string `json:"labels,omitempty"`
	EnvNames       []string          `json:"env_names,omitempty" doc:"The names of its variables; never their values"`
	Cold           bool              `json:"cold,omitempty" doc:"It was booted, rather than started from the image's template"`
	LocalDisk      bool              `json:"local_disk,omitempty" doc:"Its root disk is stored only at a pause, stop or checkpoint"`
	TrackJobs      bool              `json:"track_jobs,omitempty" doc:"Its workspace is recorded before and after each job"`
	From           string            `json:"from,omitempty" doc:"The checkpoint that it was created from"`
	ForkedFrom     string            `json:"forked_from,omitempty" doc:"The name of the sandbox that it is a fork of, which may be gone"`
	LastCheckpoint string            `json:"last_checkpoint,omitempty" doc:"The newest warm checkpoint that was made while it ran, or that it was rolled back to, since it booted. A recovery goes on from there."`
	Notices        []string          `json:"notices,omitempty" doc:"What was lost, or kept in another place. The reply to a change of state has the notices that were not reported yet. Other replies have the last 32, each starting with its time."`
	Created        time.Time         `json:"created"`
	Changed        time.Time         `json:"changed" doc:"When its state last changed"`
	RanSeconds     float64           `json:"ran_seconds" doc:"Its running time, as last recorded"`
	TTLLeftSeconds float64           `json:"ttl_left_seconds,omitempty" doc:"The running time until its time to live runs out"`
	Pending        Hardware          `json:"pending,omitzero" doc:"What its next boot changes"`
	Lifetime
}

// Create creates a sandbox, and returns once it accepts commands.
func (c *Client) Create(ctx context.Context, spec Spec) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, route("sandboxes"), spec)
}

// Sandbox describes one sandbox.
func (c *Client) Sandbox(ctx context.Context, name string) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodGet, route("sandboxes", name), nil)
}

// Sandboxes lists the sandboxes of the caller's namespace on all hosts, sorted by name. If labels
// are given, each as K=V or just K, it lists only sandboxes that have all of them.
func (c *Client) Sandboxes(ctx context.Context, labels ...string) ([]Sandbox, error) {
	return call[[]Sandbox](ctx, c, http.MethodGet, route("sandboxes")+"?"+url.Values{"label": labels}.Encode(), nil)
}

// Forks is Sandboxes for the forks of the sandbox that now has a name.
func (c *Client) Forks(ctx context.Context, name string, labels ...string) ([]Sandbox, error) {
	if name == "" {
		return []Sandbox{}, nil // the route would take it for no filter
	}
	return call[[]Sandbox](ctx, c, http.MethodGet, route("sandboxes")+"?"+url.Values{"label": labels, "forked_from": {name}}.Encode(), nil)
}

// Pause moves a sandbox, with its memory and disks, into the store. Like the other changes of
// state, it is idempotent and continues on the daemon if ctx ends.
func (c *Client) Pause(ctx context.Context, name string) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, route("sandboxes", name, "pause"), nil)
}

// Resume continues a paused sandbox on this daemon.
func (c *Client) Resume(ctx context.Context, name string) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, route("sandboxes", name, "resume"), nil)
}

// CheckResume returns the error that Resume would return on this daemon, and changes nothing.
func (c *Client) CheckResume(ctx context.Context, name string) error {
	return c.do(ctx, http.MethodPost, route("sandboxes", name, "check-resume"), nil)
}

// ResumeCold discards a paused sandbox's memory, and boots it on its disks and workspace. If that
// fails, the sandbox stays paused.
func (c *Client) ResumeCold(ctx context.Context, name string) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, route("sandboxes", name, "resume-cold"), nil)
}

// ForkSpec describes the copy of a sandbox. Only Name is required. A field that is zero or nil keeps
// the source's setting, and Env, Labels and ReadOnlyPaths add to the source's.
//
// Workspace names a new workspace for the copy, which otherwise gets a private one. The image and
// the size of the disk cannot change, and From must be empty.
type ForkSpec Spec

// ForkSandbox copies a running or paused sandbox, with its memory, disks and workspace. The copy is
// in the same state. With spec.Cold it has no memory, so it boots, or is stopped if its source is paused.
func (c *Client) ForkSandbox(ctx context.Context, name string, spec ForkSpec) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, route("sandboxes", name, "fork"), spec)
}

// Kill is like Stop, but does not wait for the guest. It keeps only the writes that have reached
// the host.
func (c *Client) Kill(ctx context.Context, name string) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, route("sandboxes", name, "kill"), nil)
}

// Stop ends a sandbox's processes, and keeps its root disk and workspace.
func (c *Client) Stop(ctx context.Context, name string) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, route("sandboxes", name, "stop"), nil)
}

// Start boots a stopped or lost sandbox on this daemon.
func (c *Client) Start(ctx context.Context, name string) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, route("sandboxes", name, "start"), nil)
}

// DeleteOptions says how to remove a sandbox.
type DeleteOptions struct {
	// Force discards what cannot be stored: a bridge's writes that were never persisted.
	// Half-written files that cannot be uploaded stay on the daemon's host.
	Force bool
	// ID, if set, makes the call fail with CodeNotFound unless the sandbox has that ID.
	ID string
}

// Removal is the result of removing a sandbox.
type Removal struct {
	Removed string   `json:"removed" doc:"The sandbox's name"`
	Notices []string `json:"notices,omitempty" doc:"What was lost, or kept in another place"`
}

// Delete removes a sandbox in any state. A named workspace is kept.
func (c *Client) Delete(ctx context.Context, name string, opts DeleteOptions) (Removal, error) {
	query := url.Values{}
	if opts.Force {
		query.Set("force", "true")
	}
	if opts.ID != "" {
		query.Set("id", opts.ID)
	}
	result, err := call[Removal](ctx, c, http.MethodDelete, route("sandboxes", name)+"?"+query.Encode(), nil)
	result.Removed = name // a reply with no notices has no body
	return result, err
}

// Discard is Delete with Force, and without the notices.
func (c *Client) Discard(ctx context.Context, name string) error {
	_, err := c.Delete(ctx, name, DeleteOptions{Force: true})
	return err
}

// Remove is Delete without the notices.
func (c *Client) Remove(ctx context.Context, name string) error {
	_, err := c.Delete(ctx, name, DeleteOptions{})
	return err
}
