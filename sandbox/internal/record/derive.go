package record

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"
)

// CopyAs returns the first record of a copy of the sandbox, which has nothing stored yet. Its
// workspace is private.
func (r *Record) CopyAs(name string) Record {
	c := *r
	if c.HasWorkspace() && !c.ReadOnly {
		c.Workspace = ""
	}
	c.Name, c.ID, c.Created, c.Initial = name, NewID(), time.Now().UTC(), InitialPending
	c.JobsFrom = r.JobsOrigin()
	c.Ran, c.PinnedBy, c.Ports, c.Indexed, c.Notices, c.LeftBehind = 0, "", nil, false, nil, nil
	c.TTLFrom, c.ForkedFrom = 0, Ref{}
	c.Periodic, c.SpareID, c.RecoverFrom, c.CheckpointedAt, c.Orphaned = nil, "", nil, 0, false
	c.SetStored("")
	c.Enter(model.Starting)
	return c
}

// DropLifetimes clears all that makes a daemon act on the sandbox by itself.
func (r *Record) DropLifetimes() {
	r.IdlePause, r.TTL, r.ExpirePaused, r.CheckpointEvery, r.Recover = 0, 0, 0, 0, false
	r.OnTTL, r.AutoResume, r.ExpireStopped, r.RenewedTTL = "", "", false, 0
}

// InheritSettings fills in what the spec of a fork leaves open, from the sandbox that is forked.
// Variables and labels are merged.
func (r *Record) InheritSettings(spec *model.Spec) {
	spec.Env, spec.Labels = merged(r.Env, spec.Env), merged(r.Labels, spec.Labels)
	if spec.Egress == nil {
		spec.Egress = append([]string{}, r.Egress...) // not nil, which would ask for the policy's default
	}
	if spec.Secrets == nil {
		spec.Secrets = append([]string{}, r.Secrets...)
	}
	spec.IdlePause = cmp.Or(spec.IdlePause, r.IdlePause.Duration())
	spec.TTL = cmp.Or(spec.TTL, r.TTL.Duration())
	spec.OnTTL, spec.AutoResume = cmp.Or(spec.OnTTL, r.OnTTL), cmp.Or(spec.AutoResume, r.AutoResume)
	spec.ExpirePaused = cmp.Or(spec.ExpirePaused, r.ExpirePaused.Duration())
	spec.CheckpointEvery = cmp.Or(spec.CheckpointEvery, r.CheckpointEvery.Duration())
	spec.Recover, spec.LocalDisk = spec.Recover || r.Recover, spec.LocalDisk || r.LocalDisk
	spec.ExpireStopped, spec.KeepStats = spec.ExpireStopped || r.ExpireStopped, spec.KeepStats || r.KeepStats
	spec.RenewedTTL = cmp.Or(spec.RenewedTTL, r.RenewedTTL.Duration())
}

func merged(base, top map[string]string) map[string]string {
	if len(base) == 0 {
		return top
	}
	all := maps.Clone(base)
	maps.Copy(all, top)
	return all
}

// Derive returns the first record of a sandbox that starts as a copy of r, which is a sandbox or a
// checkpoint. The copy has r's machine and mounts, where the spec names no others, and tracks
// its jobs if r does. With warm it is to get r's memory, and must be fit for that.
func (r *Record) Derive(spec model.Spec, warm bool) (Record, error) {
	wanted := r.Wanted
	if spec.MemoryMiB != 0 {
		wanted.MemoryMiB = 0
	}
	if spec.CPUs != 0 {
		wanted.CPUs = 0
	}
	if spec.InheritEnv {
		spec.Env, spec.Secrets = merged(r.Env, spec.Env), extended(r.Secrets, spec.Secrets)
		withoutEnv := *r
		withoutEnv.Env, r = nil, &withoutEnv // the caller knows that the memory has them, and may replace some
	}
	if err := r.inheritMachine(&spec); err != nil {
		return Record{}, err
	}
	c, err := New(spec, policy.Caps{})
	if err != nil {
		return c, err
	}
	c.Root, c.Cold, c.From, c.Copying, c.Wanted = r.Root, r.Cold, r.From, true, wanted
	if r.Checkpoint.Kind != "" {
		c.From = r.Ref()
	} else {
		c.ForkedFrom = r.Ref()
	}
	c.TakeRunState(*r)
	c.TrackJobs = c.TrackJobs || r.TrackJobs && c.CanTrackJobs()
	if !warm {
		return c, nil
	}
	c.JobsFrom = r.JobsOrigin()
	return c, r.CheckWarm(c)
}

// TakeRunState gives a sandbox what the stored VM that it gets was last run with.
func (r *Record) TakeRunState(from Record) {
	r.Account, r.Platform, r.Rights = from.Account, from.Platform, nil
	if rights := from.LastRights(); from.Rights != nil || rights.User != r.JobUser() {
		r.Rights = &rights
	}
	if r.HasWorkspace() {
		r.ModeInUse, r.DiskAhead, r.Mirrored = from.ModeInUse, from.DiskAhead, from.Mirrored
	}
}

// CheckWarm returns why the memory of r does not suit the sandbox c.
func (r *Record) CheckWarm(c Record) error {
	if why := r.whyNotWarm(c); why != "" {
		return errcode.Errorf(errcode.Invalid, "%s; --cold leaves the memory out, and boots on the disk", why)
	}
	return nil
}

// inheritMachine completes a spec with what belongs to the disks and the mounts of r.
func (r *Record) inheritMachine(spec *model.Spec) error {
	switch {
	case spec.Image != "" && spec.Image != r.Image:
		return errcode.Errorf(errcode.Invalid, "the disk of %s needs the image %s; leave --image out", r.Name, r.Image)
	case spec.DiskBytes != 0 && spec.DiskBytes != r.DiskBytes:
		return errcode.Errorf(errcode.Invalid, "the disk of %s has %d bytes, and a copy has the same; leave --disk out", r.Name, r.DiskBytes)
	}
	spec.Image, spec.DiskBytes, spec.User = r.Image, r.DiskBytes, cmp.Or(spec.User, r.User)
	spec.AddUser, spec.WorkDir = cmp.Or(spec.AddUser, r.AddUser), cmp.Or(spec.WorkDir, r.OwnWorkDir)
	spec.MemoryMiB, spec.CPUs = cmp.Or(spec.MemoryMiB, r.Shape.MemoryMiB), cmp.Or(spec.CPUs, r.Shape.CPUs)
	spec.WorkspaceMode, spec.WorkspacePath = cmp.Or(spec.WorkspaceMode, r.Mode), cmp.Or(spec.WorkspacePath, r.WorkspacePath)
	spec.ReadOnlyPaths = slices.Compact(slices.Sorted(slices.Values(slices.Concat(r.ReadOnlyPaths, spec.ReadOnlyPaths))))
	if spec.Workspace == "" && r.HasWorkspace() && r.ReadOnly {
		spec.Workspace, spec.ReadOnly = r.Workspace, true
	}
	if spec.Mounts != nil {
		return nil
	}
	for _, m := range r.Mounts {
		if m.Path == r.WorkspaceDir() && spec.Workspace != "" {
			continue // it stood in for the workspace
		}
		if !m.ReadOnly && !spec.ShareMounts {
			return errcode.Errorf(errcode.Invalid, "%s has a writable bucket mount, and its copy would write to the same objects; "+
				"--share-mounts allows that", r.Name)
		}
		spec.Mounts = append(spec.Mounts, model.Mount(m))
	}
	return nil
}

func (r *Record) whyNotWarm(c Record) string {
	var missing []string
	for _, name := range slices.Sorted(maps.Keys(r.Env)) {
		if value, given := c.Env[name]; !given || !mayBeEqual(value, r.Env[name]) {
			missing = append(missing, "--env "+name)
		}
	}
	for _, name := range r.Secrets {
		if !slices.Contains(c.Secrets, name) {
			missing = append(missing, "--secret "+name)
		}
	}
	memory := "the memory of " + r.Name
	switch {
	case len(missing) > 0:
		return memory + " may hold the values of " + strings.Join(missing, ", ") + ", so give the same ones again"
	case c.Shape != r.Shape:
		return memory + " fits only its own --memory and --cpus"
	case c.JobUser() != r.JobUser():
		return memory + " fits only its own --user"
	case !slices.Equal(c.AllMounts(), r.AllMounts()):
		return memory + " has its own mounts, and its own place and kind of workspace"
	case c.ReadOnly && c.Workspace != r.Workspace:
		return memory + " fits only its own read-only workspace"
	case c.Mode != "" && c.Mode != r.Mode && c.Mode != r.ModeInUse:
		return memory + " fits only its own --workspace-mode"
	}
	return ""
}
