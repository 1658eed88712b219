// Package model has the values that package sandbox takes and returns.
//
// They are not a wire format. The REST API, the stored records and the guest protocol
// each have types of their own, so a change here alters none of those.
package model

import "time"

// State is where a sandbox is in its life.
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

// The modes of a workspace. The default is FUSE, if the guest's kernel has it.
const (
	// FUSE serves the workspace from the host, call by call.
	FUSE WorkspaceMode = "fuse"
	// Bridge keeps the workspace on the guest's own disk, and mirrors its changes every few seconds.
	// An fsync reaches only that disk.
	Bridge WorkspaceMode = "bridge"
)

// Mount shows the objects under a prefix as files in a guest. The keys to the bucket
// stay on the host.
type Mount struct {
	Source    string // s3://BUCKET/PREFIX
	Path      string // an absolute path in the guest
	ReadOnly  bool
	Endpoint  string // the store's by default; another one needs a Profile or Anonymous
	Profile   string // a credential profile on the host
	Region    string // the bucket's, if its server does not name it
	Anonymous bool   // send no keys, for a public bucket
}

// TTLAction is what happens to a sandbox when its time to live runs out.
type TTLAction string

// The actions. After a pause or a stop, the time to live begins again when the sandbox next runs.
const (
	TTLRemove TTLAction = "remove" // the default
	TTLPause  TTLAction = "pause"
	TTLStop   TTLAction = "stop" // ExpirePaused then applies while it is stopped, too
)

// AutoResume says what wakes a paused sandbox.
type AutoResume string

// The choices. One that a drain has paused wakes whatever they say.
const (
	ResumeDefault AutoResume = "default" // a connection to a port does, and with IdlePause any call that needs the guest
	ResumeAlways  AutoResume = "always"  // both do
	ResumeNever   AutoResume = "never"   // only a resume does
)

// Lifetime says when a sandbox pauses, ends or is saved by itself. Zero means never.
//
// The TTL is kept to within a second, the idle time to within half its length, and the expiry
// to within a lease. If a daemon is killed, up to a quarter of a lease of running time is not counted.
type Lifetime struct {
	// IdlePause pauses it after this long with no call, no job, and no background process that uses
	// a tenth of a CPU or writes to a mount. Services do not count.
	IdlePause time.Duration
	// AutoResume says what resumes it.
	AutoResume AutoResume
	// TTL ends it after this much running time, in the way that OnTTL says.
	TTL   time.Duration
	OnTTL TTLAction
	// ExpirePaused removes it once it has been paused for this long.
	ExpirePaused time.Duration
	// ExpireStopped makes that apply while it is stopped too, whatever OnTTL says.
	ExpireStopped bool
	// RenewedTTL is the least that a TTL is when it begins again.
	RenewedTTL time.Duration

	// CheckpointEvery makes a checkpoint after each such stretch of running time.
	CheckpointEvery time.Duration
	// Recover lets it go on from its last checkpoint, on any host, if its own host dies. What it
	// has done outside since then may be done again. It needs CheckpointEvery.
	Recover bool
}

// Spec describes a sandbox to create. Only Name is required.
type Spec struct {
	Name  string
	Image string // an OCI reference, an alias of the policy's, or "busybox:host"
	User  string // NAME or UID, with or without :GROUP; the image's by default

	// NameByID replaces Name with the new sandbox's ID.
	NameByID bool
	// RepeatKey, with NameByID, makes the call return the sandbox that an earlier one with this key has made,
	// unless that is removed. The ID follows from the key, so the key must be as hard to guess.
	RepeatKey string
	// AddUser names an account that a boot makes if the guest lacks it: with the home /home/NAME, the
	// first free UID from 1000, and sudo without a password. A copy inherits it. A new, empty
	// workspace at that home starts with the image's files there.
	AddUser string
	// WorkDir is where jobs start, whatever the image says and wherever the workspace is. A copy inherits it.
	WorkDir string

	// From names a checkpoint to start from. The sandbox has its image, disk, hardware and mounts,
	// and a fork of its workspace. A Workspace that is new starts as that fork, and one that
	// exists is used as it is.
	From string
	// StoreOwners, in a cold start From a checkpoint, rewrites the owners in the private workspace to those
	// that the checkpoint's user saw. They then stay so when the workspace's directory gets another owner.
	StoreOwners bool
	// InheritEnv gives it the checkpoint's variables, where Env has no others, and its secrets.
	InheritEnv bool

	// Workspace names a workspace, which is created if it is new. WORKSPACE@SNAPSHOT gives
	// a private fork, and s3://BUCKET/PREFIX a bucket mount. The default is a private,
	// empty workspace, which is deleted with the sandbox.
	Workspace     string
	ReadOnly      bool // only for a snapshot or a bucket
	WorkspaceMode WorkspaceMode
	WorkspacePath string   // /workspace by default
	ReadOnlyPaths []string // parts of the workspace that the guest cannot change; a bucket mount beneath one goes by its own ReadOnly
	Mounts        []Mount

	// Egress lists the hosts that the guest may reach. Nil means the policy's default,
	// and an empty list means none.
	Egress []string
	// Secrets names the secrets that every job gets as variables. Nil means the
	// policy's default.
	Secrets []string
	// Headers are set in the guest's HTTPS requests. With nil, a fork has those of its source.
	Headers []HeaderRule

	MemoryMiB int   // 512 by default
	CPUs      int   // 1 by default
	DiskBytes int64 // the size of the root disk; 10 GiB by default
	Env       map[string]string
	Labels    map[string]string
	Lifetime

	// ShareMounts allows a writable bucket mount in a copy, and with Recover. Two sandboxes, or two
	// runs of one task, may then write to the same objects.
	ShareMounts bool
	// LocalDisk keeps the root disk on the host while the sandbox runs, and stores it only at a
	// pause, stop or checkpoint, or when the host's journal for it is full.
	LocalDisk bool
	// TrackJobs records the workspace before and after each job. A copy inherits it.
	TrackJobs bool
	// KeepStats measures it regularly, for Manager.StatsHistory. A fork inherits it.
	KeepStats bool

	Cold     bool // boot it, rather than start it from saved memory
	Stored   bool // leave a fork paused or stopped, even if its source runs
	IfAbsent bool // if a sandbox of this name exists, return it as it is
}

// Platform is what a VM runs on, and so what its saved memory needs.
type Platform struct {
	Driver      string
	Version     string
	Accelerator string
	CPU         string
}

// Sandbox describes a sandbox. The fields that it shares with Spec have the defaults
// filled in.
type Sandbox struct {
	Name    string
	ID      string // differs between two sandboxes that had the same name
	State   State
	Reason  string // why it is lost or unreadable
	Moving  bool   // a drain has paused it, and another daemon will resume it
	Host    string // the host whose daemon holds it
	Created time.Time
	Changed time.Time     // when it entered its state
	Ran     time.Duration // its running time, as last recorded
	TTLLeft time.Duration // the running time until its TTL runs out; in a listing, as last recorded
	Expires time.Time     // when ExpirePaused removes it, if that applies in its state

	Image         string
	User          string
	Workspace     string
	ReadOnly      bool
	WorkspaceMode WorkspaceMode
	WorkspacePath string
	ReadOnlyPaths []string
	Mounts        []Mount
	Egress        []string
	Secrets       []string
	HeaderHosts   []string // those of Spec.Headers
	PublicPorts   bool     // all its ports are exposed without a token
	MemoryMiB     int
	CPUs          int
	DiskBytes     int64
	Pending       Hardware // what its next boot changes
	EnvNames      []string // the names of Spec.Env, without their values
	Labels        map[string]string
	Lifetime
	Cold      bool
	LocalDisk bool
	TrackJobs bool
	From      string // the checkpoint that it was created from

	// ForkedFrom and ForkedFromID name the sandbox that it is a fork of, which may be gone.
	ForkedFrom, ForkedFromID string

	// LastCheckpoint is the newest checkpoint of its memory that was made while it ran, or that it
	// was rolled back to, since it last booted. A recovery goes on from there.
	LastCheckpoint string

	Platform Platform // what it last ran on

	// Problems says what its bucket mounts cannot show or upload, whether its host's disk is
	// full, and what the policy no longer allows. A listing leaves it empty.
	Problems []string
	// Notices says what was lost, or kept in an unexpected place. The result of a change
	// of state has those that no result has carried yet. Other results have the last 32,
	// each after its time.
	Notices []string
}

// DeleteOptions configures the removal of a sandbox.
type DeleteOptions struct {
	// Force gives up a bridge's writes that were never persisted. Half-written files that
	// cannot be uploaded stay on the host.
	Force bool
	// ID, if set, makes the call fail with CodeNotFound unless the sandbox has this ID.
	ID string
}

// Removal is the result of removing a sandbox.
type Removal struct {
	Labels  map[string]string // those that it had
	Notices []string          // what was lost, or kept in an unexpected place
}

// Stats is what a sandbox uses. One that does not run uses nothing.
type Stats struct {
	Name             string
	State            State
	CPUPercent       float64 // over a quarter of a second; 100 for each busy CPU
	CPUs             int
	MemoryBytes      int64 // without caches that can be dropped
	MemoryLimitBytes int64
	CacheBytes       int64 // the guest's cache of files
	DiskBytes        int64 // on the root disk
	DiskLimitBytes   int64
	WorkspaceBytes   int64
	Tasks            int64 // the processes and threads of all jobs
}

// Sample is what a sandbox has used at one time.
type Sample struct {
	Time time.Time
	Stats
}

// Health is the result of a check of a sandbox.
type Health struct {
	Name    string
	State   State
	Healthy bool // it runs, its agent and mounts answer, and its root disk can be written
	Problem string
}
