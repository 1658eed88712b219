package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/vmm"
)

const (
	recordFormat = 1
	recordPrefix = "sandboxes/"

	// removed is the state of a tombstone. A record is never deleted, because
	// some stores let a conditional PUT on a missing key succeed.
	removed client.State = "removed"
)

// record is a sandbox as the store has it. It changes only by conditional PUT.
type record struct {
	Format int    `json:"format"`
	Seq    uint64 `json:"seq"`
	Writer string `json:"writer"` // the claim that wrote it
	Lease  *lease `json:"lease,omitempty"`

	Name    string       `json:"name"`
	ID      string       `json:"id,omitempty"`
	State   client.State `json:"state"`
	Reason  string       `json:"reason,omitempty"`
	Created time.Time    `json:"created,omitzero"`
	Changed time.Time    `json:"changed"`

	Image         string               `json:"image,omitempty"`
	Root          imageInfo            `json:"root,omitzero"` // what Image stood for at the creation
	User          string               `json:"user,omitempty"`
	WorkspacePath string               `json:"workspace_path,omitempty"`
	ReadOnlyPaths []string             `json:"read_only_paths,omitempty"`
	Egress        []string             `json:"egress,omitempty"`
	Secrets       []string             `json:"secrets,omitempty"` // their names
	Ports         []exposure           `json:"ports,omitempty"`
	Workspace     string               `json:"workspace,omitempty"` // as the user gave it
	ReadOnly      bool                 `json:"read_only,omitempty"`
	Mode          client.WorkspaceMode `json:"workspace_mode,omitempty"` // as the user gave it
	Mounts        []client.Mount       `json:"mounts,omitempty"`         // with the one that is its workspace
	Cold          bool                 `json:"cold,omitempty"`
	Shape         vmm.Shape            `json:"shape,omitzero"`
	DiskBytes     int64                `json:"disk_bytes,omitempty"`
	Env           map[string]string    `json:"env,omitempty"`
	Labels        map[string]string    `json:"labels,omitempty"`
	client.Lifetime

	// These are set each time that it comes up.
	ModeInUse client.WorkspaceMode `json:"mode_in_use,omitempty"`
	Account   account              `json:"account,omitzero"`
	Platform  vmm.Platform         `json:"platform,omitzero"`

	// Ran is the time that it has spent running, up to this write.
	Ran time.Duration `json:"ran_ns,omitempty"`
	// DiskAhead is set if a bridged sandbox was stopped without a persist.
	DiskAhead bool `json:"disk_ahead,omitempty"`
	// PinnedBy is the sandbox whose pin a fork's workspace started with.
	PinnedBy string `json:"pinned_by,omitempty"`

	// Moving is set from a drain's pause until the sandbox is neither paused nor resuming.
	Moving bool `json:"moving,omitempty"`

	// Saved is the ID of the manifest that the last pause or stop stored.
	Saved string `json:"saved,omitempty"`
	// Run marks the local directory whose disks are newer than Saved, and RunHome is
	// the lease's Home of the daemon that has it.
	Run     string `json:"run,omitempty"`
	RunHome string `json:"run_home,omitempty"`
	// LeftBehind are earlier runs whose disks a start on another host did without.
	LeftBehind []hostRun `json:"left_behind,omitempty"`

	// Recovering is set while the sandbox that is to keep such disks does not have them yet.
	Recovering bool `json:"recovering,omitempty"`

	// Notices are oldest first. A tombstone keeps them, and its Reason says why the
	// daemon removed the sandbox by itself.
	Notices []notice `json:"notices,omitempty"`

	etag string // empty if the store has no record
}

// lease is a daemon's hold on a sandbox. Its time only decides when another may
// step in; conditional writes keep the two apart whatever the clocks say.
type lease struct {
	Host    string    `json:"host"`
	Home    string    `json:"home"` // identifies the daemon's state directory
	Expires time.Time `json:"expires"`

	// URL is where other daemons reach it. If that is a loopback address, it holds
	// only in the same Network.
	URL     string `json:"url,omitempty"`
	Network string `json:"network,omitempty"`
}

// lapse is the reason of a sandbox that was lost with its daemon.
func (l *lease) lapse() string {
	return fmt.Sprintf("its daemon on %s ended or lost the store", l.Host)
}

// account is what a sandbox's user is in its guest.
type account proto.Account

func (a account) owner() vfs.Owner { return vfs.Owner{UID: a.UID, GID: a.GID} }

// user returns whom jobs run as unless they say otherwise. Empty is root.
func (r *record) user() string { return cmp.Or(r.User, r.Root.User) }

// root returns where the guest has its workspace.
func (r *record) root() string { return cmp.Or(r.WorkspacePath, defaultRoot) }

// workDir returns where commands start, and what relative paths are relative to.
func (r *record) workDir() string {
	if r.Root.WorkDir == "" || r.Root.WorkDir == "/" || r.WorkspacePath != "" {
		return r.root()
	}
	return r.Root.WorkDir
}

// vmWorkspace names the internal workspace of the disks and the saved state.
func (r *record) vmWorkspace() string { return volume.InternalName("vm", r.ID) }

// hasWorkspace reports false if a bucket mount stands in its place.
func (r *record) hasWorkspace() bool { return !objstore.IsS3URL(r.Workspace) }

// private reports whether the workspace is the sandbox's own, and dies with it.
func (r *record) private() bool {
	return r.hasWorkspace() && (r.Workspace == "" || strings.Contains(r.Workspace, "@"))
}

// named reports whether the workspace is one that outlives the sandbox.
func (r *record) named() bool { return r.hasWorkspace() && !r.private() }

func (r *record) writesBuckets() bool {
	return slices.ContainsFunc(r.Mounts, func(m client.Mount) bool { return !m.ReadOnly })
}

// mounted names the workspace at /workspace.
func (r *record) mounted() string {
	if r.private() {
		return volume.InternalName("private", r.ID)
	}
	return r.Workspace
}

// fresh reports whether the sandbox has never run.
func (r *record) fresh() bool { return r.Saved == "" && r.Run == "" }

func (r *record) enter(state client.State) {
	r.State, r.Reason, r.Changed = state, "", time.Now().UTC()
	r.Moving = r.Moving && (state == client.Paused || state == client.Resuming)
}

// rest enters a state in which the store has all of the sandbox.
func (r *record) rest(state client.State, saved string) {
	r.enter(state)
	r.stored(saved)
}

// stored notes that the store has the newest disks, with the manifest saved.
func (r *record) stored(saved string) { r.Saved, r.Run, r.RunHome = saved, "", "" }

func (r *record) describe() client.Sandbox {
	s := client.Sandbox{
		Name: r.Name, ID: r.ID, State: r.State, Reason: r.Reason, Moving: r.Moving, Created: r.Created, Changed: r.Changed,
		Image: r.Image, Workspace: r.Workspace, ReadOnly: r.ReadOnly, Labels: r.Labels,
		MemoryMiB: r.Shape.MemoryMiB, CPUs: r.Shape.CPUs, DiskBytes: r.DiskBytes,
		User: r.user(), WorkspacePath: r.root(), ReadOnlyPaths: r.ReadOnlyPaths, Egress: r.Egress, Secrets: r.Secrets,
		WorkspaceMode: cmp.Or(r.ModeInUse, r.Mode), Mounts: r.Mounts, Lifetime: r.Lifetime, RanSeconds: r.Ran.Seconds(),
		EnvNames: slices.Sorted(maps.Keys(r.Env)), Cold: r.Cold,
		Platform: client.Platform{Driver: r.Platform.Driver, Version: r.Platform.Version, Accelerator: r.Platform.Accelerator, CPU: cmp.Or(r.Platform.CPU, r.Platform.CPUModel)},
	}
	if r.Lease != nil {
		s.Host = r.Lease.Host
	}
	for _, n := range r.Notices {
		s.Notices = append(s.Notices, n.String())
	}
	return s
}

// fetch returns a record as it is stored. A name that was never used reads as a
// tombstone.
func (m *Manager) fetch(ctx context.Context, name string) (record, error) {
	if err := volume.CheckName("sandbox", name); err != nil {
		return record{}, err
	}
	data, info, err := m.store.Objects().Get(ctx, m.store.Key(recordPrefix+name), objstore.Range{})
	if errors.Is(err, objstore.ErrNotFound) {
		return record{Name: name, State: removed}, nil
	}
	r := record{etag: info.ETag}
	if err != nil {
		return record{}, fmt.Errorf("read the record of sandbox %s: %w", name, err)
	}
	if err = decodeFormat(data, recordFormat, &r); err == nil && r.State == "" {
		err = errors.New("it has no state")
	}
	if err != nil {
		return record{}, fmt.Errorf("%w of sandbox %s: %w", errBadRecord, name, err)
	}
	return r, nil
}

// errBadRecord is for a record that the store has delivered, but that is damaged or newer.
var errBadRecord = errors.New("cannot decode the record")

// decodeFormat decodes JSON whose member "format" is at most newest.
func decodeFormat(data []byte, newest int, into any) error {
	var head struct{ Format int }
	if err := json.Unmarshal(data, &head); err != nil {
		return err
	}
	if head.Format > newest {
		return errcode.Errorf(errcode.Incompatible,
			"it has format %d, and this snapd reads up to %d; upgrade snapd", head.Format, newest)
	}
	return json.Unmarshal(data, into)
}

// current returns a record as it stands: if its holder is gone, it has no
// lease, and the state that this leaves the sandbox in.
func (m *Manager) current(ctx context.Context, name string) (record, error) {
	// A claim that ends during the read must not look like one that died.
	ours := m.claimOn(name)
	r, err := m.fetch(ctx, name)
	defer func() { traceOf(ctx, name).read(r) }()
	if err != nil || r.Lease == nil {
		return r, err
	}
	if r.State == client.Running {
		r.RunHome = r.Lease.Home
	}
	if r.Lease.Home == m.home {
		// The lease of a lost sandbox is only for the upload of its disks, which gives way.
		if r.State != client.Lost && (r.Writer == ours || r.Writer == m.claimOn(name)) {
			return r, nil
		}
	} else if time.Now().Before(r.Lease.Expires) {
		return r, nil
	}
	switch r.State {
	case client.Resuming:
		r.State = client.Paused // it was never thawed, so the saved state holds
	case client.Starting, client.Running:
		r.State, r.Reason = client.Lost, r.Lease.lapse()
	}
	r.Lease = nil
	return r, nil
}

// existing is current for a sandbox that must exist.
func (m *Manager) existing(ctx context.Context, name string) (record, error) {
	r, err := m.current(ctx, name)
	if err == nil && r.State == removed {
		err = r.missing()
	}
	return r, err
}

// missing is the error for a tombstone.
func (r *record) missing() error {
	if r.Reason == "" {
		return errcode.Errorf(errcode.NotFound, "there is no sandbox %s; `snapd list` shows those that exist", r.Name)
	}
	err := errcode.Errorf(errcode.NotFound, "sandbox %s was removed at %s, because %s", r.Name, r.Changed.Format(time.RFC3339), r.Reason)
	return withNotices(err, r.unreported())
}

// Get describes a sandbox.
func (m *Manager) Get(ctx context.Context, name string) (client.Sandbox, error) {
	r, err := m.existing(ctx, name)
	return m.describe(r), err
}

// describe adds to a record's description what only its running VM knows.
func (m *Manager) describe(r record) client.Sandbox {
	s := r.describe()
	if v := m.vm(r.Name); v != nil {
		s.Problems = v.problems()
	}
	return s
}

// refusal says why a sandbox is in no state for what was asked of this daemon.
func refusal(r record) error {
	if r.Lease != nil {
		return errcode.Errorf(errcode.Busy, "sandbox %s is %s on host %q; ask the daemon that holds it, "+
			"or if that has died, wait until %s", r.Name, r.State, r.Lease.Host, r.Lease.Expires.Format(time.RFC3339))
	}
	verb := map[client.State]string{client.Paused: "resume", client.Removing: "rm"}[r.State]
	if verb == "" {
		verb = "start"
	}
	return errcode.Errorf(errcode.WrongState, "sandbox %s is %s; run `snapd %s %s`", r.Name, r.State, verb, r.Name)
}
