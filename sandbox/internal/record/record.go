// Package record keeps the record of each sandbox in the store: its settings, its state,
// and which daemon holds it.
//
// A daemon changes a record only through a Claim, which is its lease on it. Every write
// is a conditional PUT, so two daemons never both succeed, whatever their clocks say.
// The lease's time only decides when another daemon may try.
package record

import (
	"cmp"
	"crypto/rand"
	"encoding/hex"
	"maps"
	"slices"
	"strings"
	"time"

	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/model"
	"wsfs/sandbox/vmm"
)

// Format is the newest version of a record.
const Format = 2

const defaultWorkspacePath = "/workspace"

// Mirrored is a tree, and the point in time at which a bridge's disk had it. Nothing keeps that tree
// from the collector.
type Mirrored struct {
	Point proto.Point `json:"point"`
	Root  volume.Root `json:"root"`
	// Follows is the point that the disk had when the series of Point began.
	Follows proto.Point `json:"follows,omitzero"`
}

// IsAfter reports whether a disk that is at a point is known to be an earlier state of the tree.
func (m Mirrored) IsAfter(disk proto.Point) bool {
	return disk.Before(m.Point) || m.Follows.Series != "" && (disk == m.Follows || disk.Before(m.Follows))
}

// Initial says where the tree is that a sandbox's workspace began with. It is empty in format 1.
type Initial string

// The values of Initial.
const (
	InitialPending Initial = "pending" // the next boot keeps the tree that it finds
	InitialEmpty   Initial = "empty"
	InitialKept    Initial = "snapshot"
)

// Record is a sandbox or a checkpoint, as the store has it. Its JSON is a stored format.
type Record struct {
	Format int    `json:"format"`
	Seq    uint64 `json:"seq"`
	Writer string `json:"writer"` // the token of the claim that wrote it
	Lease  *Lease `json:"lease,omitempty"`

	Name    string      `json:"name"`
	ID      string      `json:"id,omitempty"`
	State   model.State `json:"state"`
	Reason  string      `json:"reason,omitempty"` // why it is lost, or why a daemon removed it by itself
	Created time.Time   `json:"created,omitzero"`
	Changed time.Time   `json:"changed"`

	// These are its settings.
	Image         string              `json:"image,omitempty"`
	Root          Image               `json:"root,omitzero"` // what Image stood for at the creation
	User          string              `json:"user,omitempty"`
	AddUser       string              `json:"add_user,omitempty"`
	OwnWorkDir    string              `json:"work_dir,omitempty"`
	WorkspacePath string              `json:"workspace_path,omitempty"`
	ReadOnlyPaths []string            `json:"read_only_paths,omitempty"`
	Egress        []string            `json:"egress,omitempty"`
	Secrets       []string            `json:"secrets,omitempty"`     // their names
	OwnSecrets    []string            `json:"own_secrets,omitempty"` // those of them that are not the operator's
	Headers       []HeaderRule        `json:"headers,omitempty"`
	Ports         []Exposure          `json:"ports,omitempty"`
	Workspace     string              `json:"workspace,omitempty"` // as the user gave it
	ReadOnly      bool                `json:"read_only,omitempty"`
	Mode          model.WorkspaceMode `json:"workspace_mode,omitempty"` // as the user gave it
	Mounts        []Mount             `json:"mounts,omitempty"`         // including a bucket that stands in for the workspace
	Cold          bool                `json:"cold,omitempty"`
	Shape         vmm.Shape           `json:"shape,omitzero"`
	DiskBytes     int64               `json:"disk_bytes,omitempty"`
	Env           map[string]string   `json:"env,omitempty"`        // see OpenEnv
	SealedEnv     map[string][]byte   `json:"sealed_env,omitempty"` // set only in the stored form
	Labels        map[string]string   `json:"labels,omitempty"`
	IdlePause     Seconds             `json:"idle_pause_seconds,omitempty"`
	TTL           Seconds             `json:"ttl_seconds,omitempty"`
	ExpirePaused  Seconds             `json:"expire_paused_seconds,omitempty"`

	OnTTL         model.TTLAction  `json:"on_ttl,omitempty"`      // empty for the default
	AutoResume    model.AutoResume `json:"auto_resume,omitempty"` // likewise
	ExpireStopped bool             `json:"expire_stopped,omitempty"`
	RenewedTTL    Seconds          `json:"renewed_ttl_seconds,omitempty"`
	// TTLFrom is the value of Ran from which TTL counts.
	TTLFrom time.Duration `json:"ttl_from_ns,omitempty"`
	// Wanted is the hardware that updates have asked for. Shape and DiskBytes are what the VM, its saved
	// memory and its disk have. Wanted stays after a boot has applied it, since a lost host may bring an
	// older disk back.
	Wanted Hardware `json:"wanted,omitzero"`

	CheckpointEvery Seconds `json:"checkpoint_every_seconds,omitempty"`
	Recover         bool    `json:"recover,omitempty"`
	LocalDisk       bool    `json:"local_disk,omitempty"`
	TrackJobs       bool    `json:"track_jobs,omitempty"`
	KeepStats       bool    `json:"keep_stats,omitempty"`
	From            Ref     `json:"from,omitzero"`

	// These are set each time that it starts to run.
	ModeInUse model.WorkspaceMode `json:"mode_in_use,omitempty"`
	Account   Account             `json:"account,omitzero"`
	Platform  vmm.Platform        `json:"platform,omitzero"`

	// Rights is renewed at each boot, pause and stop, unless it names no user. See LastRights.
	Rights *Rights `json:"rights,omitempty"`

	// Authority is set once a job has had a secret that is bound to hosts.
	Authority *Authority `json:"authority,omitempty"`

	Initial Initial `json:"initial,omitempty"`

	// Ran is the time that it has spent running, up to this write.
	Ran time.Duration `json:"ran_ns,omitempty"`
	// DiskAhead is set if a bridged sandbox was stopped without a persist.
	DiskAhead bool `json:"disk_ahead,omitempty"`
	// Mirrored is the tree that a bridge last got from its disk. It is written before the workspace is.
	Mirrored Mirrored `json:"mirrored,omitzero"`
	// ForkedFrom is the sandbox that it is a fork of.
	ForkedFrom Ref `json:"forked_from,omitzero"`
	// PinnedBy, in a fork of format 1, is the ID of the sandbox whose pause snapshot it began with.
	PinnedBy string `json:"pinned_by,omitempty"`
	// JobsFrom is set by a copy or a rollback. See JobsOrigin.
	JobsFrom string `json:"jobs_from,omitempty"`
	// Moving is set from a drain's pause until the sandbox is neither paused nor resuming.
	Moving bool `json:"moving,omitempty"`

	// Indexed is set once the index of IDs has the sandbox.
	Indexed bool `json:"indexed,omitempty"`

	// Periodic names its periodic checkpoints, oldest first. A name is added before it is used.
	Periodic []string `json:"periodic,omitempty"`
	// SpareID is that of one which is gone, and which the next may take. See PeriodicName.
	SpareID string `json:"spare_id,omitempty"`
	// CheckpointedAt is Ran at the last of those.
	CheckpointedAt time.Duration `json:"checkpointed_at_ns,omitempty"`
	// RecoverFrom has the last checkpoints that its memory descends from, oldest first. A recovery
	// goes on from the newest that still exists.
	RecoverFrom []Ref `json:"recover_from,omitempty"`
	// Orphaned is set from when a running sandbox loses its daemon until it has come up again.
	Orphaned bool `json:"orphaned,omitempty"`

	Checkpoint CheckpointInfo `json:"checkpoint,omitzero"`

	// Saved names the stored state of the VM. After a pause or stop, it is the ID of the manifest.
	Saved string `json:"saved,omitempty"`
	// Run is set while a host has newer disks than Saved. It is the ID in the run mark of
	// that directory, and RunHome is the daemon that has the directory.
	Run     string `json:"run,omitempty"`
	RunHome string `json:"run_home,omitempty"`
	// Served is set if that run's root disk is in the VM workspace. The host then has only its
	// last few seconds, in a journal.
	Served bool `json:"served,omitempty"`
	// LeftBehind lists earlier runs whose disks were not used by a start on another host.
	LeftBehind []Run `json:"left_behind,omitempty"`
	// Copying is set on a fork, or a sandbox made from a checkpoint, until it has its workspaces.
	Copying bool `json:"copying,omitempty"`
	// Recovering is set on a sandbox that is made to keep such disks, until it has them.
	Recovering bool `json:"recovering,omitempty"`

	// Notices are oldest first. A tombstone keeps those that are not reported yet.
	Notices []Notice `json:"notices,omitempty"`

	etag      string // empty if the store has no record
	lapsed    *Lapsed
	inherited *Lease // see Inherit
}

// Lease says which daemon holds a sandbox.
type Lease struct {
	Host    string    `json:"host"`
	Home    string    `json:"home"` // the daemon's ID
	Expires time.Time `json:"expires"`

	// URL is where other daemons reach it. A loopback address works only for those in
	// the same Network.
	URL     string `json:"url,omitempty"`
	Network string `json:"network,omitempty"`
}

// Image is what an image's name stood for. It is zero for busybox:host.
type Image struct {
	Digest  string   `json:"digest,omitempty"`
	Env     []string `json:"env,omitempty"`
	User    string   `json:"user,omitempty"`
	WorkDir string   `json:"work_dir,omitempty"`
}

// Mount is a bucket mount.
type Mount struct {
	Source    string `json:"source"`
	Path      string `json:"path"`
	ReadOnly  bool   `json:"read_only,omitempty"`
	Endpoint  string `json:"endpoint,omitempty"`
	Profile   string `json:"profile,omitempty"`
	Region    string `json:"region,omitempty"`
	Anonymous bool   `json:"anonymous,omitempty"`
}

// HeaderRule is a model.HeaderRule, which package secrets seals and opens. It is never changed in place.
type HeaderRule struct {
	Host   string `json:"host"`
	Sealed []byte `json:"sealed,omitempty"` // empty if it sets no header
}

// Account is the sandbox's user, as its guest numbers it.
type Account struct {
	UID uint32 `json:"uid"`
	GID uint32 `json:"gid"`
}

// Rights is a user, with the IDs that a guest has given it.
type Rights struct {
	User string `json:"user"`
	Account
	Groups []uint32 `json:"groups,omitempty"`
}

// Seconds is a duration as records store it.
type Seconds float64

func secondsOf(d time.Duration) Seconds { return Seconds(d) / Seconds(time.Second) }

// Duration converts s.
func (s Seconds) Duration() time.Duration { return time.Duration(s*Seconds(time.Second) + 0.5) }

// NewID returns 16 random hex digits.
func NewID() string {
	var id [8]byte
	_, _ = rand.Read(id[:]) // never fails
	return hex.EncodeToString(id[:])
}

// SameVersion reports whether nobody has written the record between two reads.
func (r *Record) SameVersion(other Record) bool { return r.etag == other.etag }

// EverStored reports whether the store has a record of this name, if only a tombstone.
func (r *Record) EverStored() bool { return r.etag != "" }

// NeverRan reports whether the sandbox has no disks yet.
func (r *Record) NeverRan() bool { return r.Saved == "" && r.Run == "" }

// JobUser returns whom jobs run as, unless they say otherwise. Empty means root.
func (r *Record) JobUser() string { return cmp.Or(r.User, r.Root.User) }

// LastRights returns those of the user as whom its VM last ran jobs.
func (r *Record) LastRights() Rights {
	if r.Rights != nil {
		return *r.Rights
	}
	return Rights{User: r.JobUser(), Account: r.Account}
}

// JobsOrigin returns the ID that its list of jobs has had from the start. A stored list of another
// origin has only come along with a disk, and is not to be shown.
func (r *Record) JobsOrigin() string { return cmp.Or(r.JobsFrom, r.ID) }

// CanTrackJobs reports whether its jobs can change a workspace.
func (r *Record) CanTrackJobs() bool { return r.HasWorkspace() && !r.ReadOnly }

// WorkspaceDir returns where the guest has its workspace.
func (r *Record) WorkspaceDir() string { return cmp.Or(r.WorkspacePath, defaultWorkspacePath) }

// WorkDir returns where commands start, and what relative paths are relative to.
func (r *Record) WorkDir() string {
	if r.OwnWorkDir != "" {
		return r.OwnWorkDir
	} else if r.Root.WorkDir == "" || r.Root.WorkDir == "/" || r.WorkspacePath != "" {
		return r.WorkspaceDir()
	}
	return r.Root.WorkDir
}

// HasWorkspace reports false if a bucket mount stands in for the workspace.
func (r *Record) HasWorkspace() bool { return !objstore.IsS3URL(r.Workspace) }

// HasPrivateWorkspace reports whether the workspace is deleted with the sandbox.
func (r *Record) HasPrivateWorkspace() bool {
	return r.HasWorkspace() && (r.Workspace == "" || strings.Contains(r.Workspace, "@"))
}

// HasNamedWorkspace reports whether the workspace outlives the sandbox.
func (r *Record) HasNamedWorkspace() bool { return r.HasWorkspace() && !r.HasPrivateWorkspace() }

// WorkspaceName names the workspace that the guest sees.
func (r *Record) WorkspaceName() string {
	if r.HasPrivateWorkspace() {
		return volume.InternalName(volume.PrivatePurpose, r.ID)
	}
	return r.Workspace
}

// VMWorkspace names the internal workspace that has the disks and the saved memory.
func (r *Record) VMWorkspace() string { return volume.InternalName(vmPurpose, r.ID) }

const vmPurpose = "vm"

// IDOfVMWorkspace is the reverse of VMWorkspace.
func IDOfVMWorkspace(name string) (id string, ok bool) {
	return strings.CutPrefix(name, volume.InternalName(vmPurpose, ""))
}

// WritesBuckets reports whether it has a writable bucket mount.
func (r *Record) WritesBuckets() bool {
	return slices.ContainsFunc(r.Mounts, func(m Mount) bool { return !m.ReadOnly })
}

// AllMounts returns the bucket mounts and the workspace, outermost first. The workspace
// has no Source. A mount's index in this list names its stream and its spool directory.
func (r *Record) AllMounts() []Mount {
	all := slices.Clone(r.Mounts)
	if r.HasWorkspace() {
		all = append(all, Mount{Path: r.WorkspaceDir(), ReadOnly: r.ReadOnly})
	}
	slices.SortFunc(all, func(a, b Mount) int { return strings.Compare(a.Path, b.Path) })
	return all
}

// MountPointsBeneath returns the mount points beneath dir, relative to it.
func (r *Record) MountPointsBeneath(dir string) (points []string) {
	for _, m := range r.AllMounts() {
		if point, ok := strings.CutPrefix(m.Path, dir+"/"); ok {
			points = append(points, point)
		}
	}
	return points
}

// Describe returns the sandbox as callers see it.
func (r *Record) Describe() model.Sandbox {
	s := model.Sandbox{
		Name: r.Name, ID: r.ID, State: r.State, Reason: r.Reason, Moving: r.Moving,
		Created: r.Created, Changed: r.Changed, Ran: r.Ran, TTLLeft: r.TTLLeft(r.Ran), Pending: r.Pending(),
		Image: r.Image, User: r.JobUser(), Workspace: r.Workspace, ReadOnly: r.ReadOnly,
		WorkspaceMode: cmp.Or(r.ModeInUse, r.Mode), WorkspacePath: r.WorkspaceDir(), ReadOnlyPaths: r.ReadOnlyPaths,
		Egress: r.Egress, Secrets: r.Secrets, MemoryMiB: r.Shape.MemoryMiB, CPUs: r.Shape.CPUs, DiskBytes: r.DiskBytes,
		EnvNames: slices.Sorted(maps.Keys(r.Env)), Labels: r.Labels, Cold: r.Cold,
		LocalDisk: r.LocalDisk, TrackJobs: r.TrackJobs, From: r.From.Name, ForkedFrom: r.ForkedFrom.Name, ForkedFromID: r.ForkedFrom.ID,
		Lifetime: model.Lifetime{
			IdlePause: r.IdlePause.Duration(), TTL: r.TTL.Duration(), ExpirePaused: r.ExpirePaused.Duration(),
			CheckpointEvery: r.CheckpointEvery.Duration(), Recover: r.Recover,
			OnTTL: r.OnTTL, AutoResume: r.AutoResume, ExpireStopped: r.ExpireStopped, RenewedTTL: r.RenewedTTL.Duration(),
		},
		Platform: model.Platform{
			Driver: r.Platform.Driver, Version: r.Platform.Version, Accelerator: r.Platform.Accelerator,
			CPU: cmp.Or(r.Platform.CPU, r.Platform.CPUModel),
		},
	}
	if r.Lease != nil {
		s.Host = r.Lease.Host
	}
	if r.ExpiresIn(r.State) {
		s.Expires = r.Changed.Add(s.ExpirePaused)
	}
	s.PublicPorts = slices.ContainsFunc(r.Ports, func(e Exposure) bool { return e.Port == model.AllPorts && e.Public })
	for _, rule := range r.Headers {
		s.HeaderHosts = append(s.HeaderHosts, rule.Host)
	}
	if n := len(r.RecoverFrom); n > 0 {
		s.LastCheckpoint = r.RecoverFrom[n-1].Name
	}
	for _, m := range r.Mounts {
		s.Mounts = append(s.Mounts, model.Mount(m))
	}
	for _, n := range r.Notices {
		s.Notices = append(s.Notices, n.At.Format(time.RFC3339)+": "+n.Text)
	}
	return s
}

// AuditEntry describes what actor did to the sandbox, with the outcome err.
func (r *Record) AuditEntry(namespace, actor, action string, err error) audit.Entry {
	e := audit.Entry{Namespace: namespace, Actor: actor, Action: action, Sandbox: r.Name, Labels: r.Labels, Outcome: audit.OK}
	if err != nil {
		code := errcode.Of(err).InAPI()
		e.Outcome, e.Code, e.Reason = audit.OutcomeOf(code), string(code), err.Error()
	}
	return e
}
