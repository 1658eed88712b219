package record

import (
	"cmp"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"
	"wsfs/sandbox/vmm"
)

// The defaults and bounds of a sandbox.
const (
	defaultMemoryMiB, minMemoryMiB, maxMemoryMiB = 512, 192, 64 << 10
	defaultDiskBytes, minDiskBytes, maxDiskBytes = 10 << 30, 64 << 20, 1 << 40

	maxCPUs, maxPath = 64, 1024

	// MaxMounts bounds the bucket mounts, and also the secrets and the read-only paths.
	MaxMounts = 64

	// streamStep rounds the number of streams, so that sandboxes with a few
	// mounts more or less share a template.
	streamStep = 8

	// maxSettings bounds the environment and the labels together, since the
	// record is written at every renewal.
	maxSettings = 64 << 10
)

var accountName = regexp.MustCompile(`^[a-z_][a-z0-9_-]{0,31}$`)

// ChooseName gives a spec with NameByID its name, which New then takes for the ID.
func ChooseName(spec *model.Spec) {
	if spec.NameByID {
		spec.Name = NewID()
	}
}

// New checks a spec, and returns the first record of its sandbox, with the defaults
// filled in. A default that is above a cap is lowered to it.
func New(spec model.Spec, caps policy.Caps) (Record, error) {
	r := Record{
		Name: spec.Name, ID: NewID(), Created: time.Now().UTC(), Initial: InitialPending,
		Image: spec.Image, Workspace: spec.Workspace, ReadOnly: spec.ReadOnly,
		DiskBytes: cmp.Or(spec.DiskBytes, capped(defaultDiskBytes, caps.Disk)), Env: spec.Env, Labels: spec.Labels,
		Mode: spec.WorkspaceMode, Cold: spec.Cold,
		IdlePause: secondsOf(spec.IdlePause), TTL: secondsOf(spec.TTL), ExpirePaused: secondsOf(spec.ExpirePaused),
		CheckpointEvery: secondsOf(spec.CheckpointEvery), Recover: spec.Recover, LocalDisk: spec.LocalDisk, TrackJobs: spec.TrackJobs,
		ExpireStopped: spec.ExpireStopped, RenewedTTL: secondsOf(spec.RenewedTTL), KeepStats: spec.KeepStats,
		User: spec.User, AddUser: spec.AddUser, Egress: spec.Egress, Secrets: spec.Secrets,
		Shape: vmm.Shape{
			MemoryMiB: cmp.Or(spec.MemoryMiB, int(capped(defaultMemoryMiB<<20, caps.Memory)>>20)),
			CPUs:      cmp.Or(spec.CPUs, 1),
		},
	}
	if spec.NameByID {
		r.ID = spec.Name // see ChooseName
	}
	r.Enter(model.Starting)
	if err := volume.CheckName("sandbox", r.Name); err != nil {
		return r, err
	}
	if err := r.setPaths(spec); err != nil {
		return r, err
	}
	if err := r.setMounts(spec.Mounts); err != nil {
		return r, err
	}
	// Besides the mounts, calls have the first stream and the network the last.
	r.Shape.Streams = ((len(r.AllMounts())+1)/streamStep + 1) * streamStep
	if r.Workspace != "" && r.HasWorkspace() {
		if _, err := volume.ParseSpec(r.Workspace); err != nil {
			return r, err
		}
	}
	switch {
	case len(r.Image) > maxPath || len(r.User) > maxPath:
		return r, errcode.Errorf(errcode.Invalid, "an image and a user have at most %d bytes", maxPath)
	case r.AddUser != "" && !accountName.MatchString(r.AddUser):
		return r, errcode.Errorf(errcode.Invalid, "the name of a user to add has up to 32 small letters, digits, '_' and '-', and starts with a letter or '_'")
	case r.ReadOnly && r.HasWorkspace() && !strings.Contains(r.Workspace, "@"):
		return r, errcode.Errorf(errcode.Invalid, "only a snapshot or a bucket can be read-only: give the workspace as WORKSPACE@SNAPSHOT")
	case r.Mode != "" && r.Mode != model.FUSE && r.Mode != model.Bridge:
		return r, errcode.Errorf(errcode.Invalid, "the workspace mode is fuse or bridge")
	case r.Mode == model.Bridge && !r.HasWorkspace():
		return r, errcode.Errorf(errcode.Invalid, "a bucket cannot be bridged; `wsfs import` copies its objects into a workspace")
	case r.TrackJobs && !r.CanTrackJobs():
		return r, errcode.Errorf(errcode.Invalid, "--track-jobs records a workspace's changes, so it takes neither a bucket nor a read-only workspace")
	case !validTime(r.CheckpointEvery):
		return r, errcode.Errorf(errcode.Invalid, "the time between checkpoints is between a second and ten years, or 0 for none")
	case r.Recover && r.CheckpointEvery == 0:
		return r, errcode.Errorf(errcode.Invalid, "--recover goes on from the last checkpoint, so it needs --checkpoint-every")
	case r.Recover && r.WritesBuckets() && !spec.ShareMounts:
		return r, errcode.Errorf(errcode.Invalid, "after a recovery, the task may write to its bucket mounts a second time; --share-mounts allows that")
	}
	if err := r.setChoices(spec.OnTTL, spec.AutoResume); err != nil {
		return r, err
	}
	return r, r.checkBounds()
}

// checkBounds checks the settings that an update can change.
func (r *Record) checkBounds() error {
	switch {
	case len(r.Secrets) > MaxMounts:
		return errcode.Errorf(errcode.Invalid, "a sandbox has at most %d secrets", MaxMounts)
	case len(r.Egress) > policy.MaxEgress:
		return errcode.Errorf(errcode.Invalid, "an egress list has at most %d entries", policy.MaxEgress)
	case !validTime(r.IdlePause) || !validTime(r.TTL) || !validTime(r.RenewedTTL) || !validTime(r.ExpirePaused):
		return errcode.Errorf(errcode.Invalid, "an idle time, a time to live and an expiry are between a second and ten years, or 0 for never")
	case r.Shape.MemoryMiB < minMemoryMiB || r.Shape.MemoryMiB > maxMemoryMiB:
		return errcode.Errorf(errcode.Invalid, "memory must be between %d and %d MiB", minMemoryMiB, maxMemoryMiB)
	case r.Shape.CPUs < 1 || r.Shape.CPUs > maxCPUs:
		return errcode.Errorf(errcode.Invalid, "a sandbox has between 1 and %d CPUs", maxCPUs)
	case r.DiskBytes < minDiskBytes || r.DiskBytes > maxDiskBytes:
		return errcode.Errorf(errcode.Invalid, "the disk must be between 64M and 1T")
	}
	return r.checkSettings()
}

// checkSettings checks the environment and the labels.
func (r *Record) checkSettings() error {
	size, env := 0, r.readableEnv()
	for _, settings := range []map[string]string{env, r.Labels} {
		for name, value := range settings {
			size += len(name) + len(value)
		}
	}
	if size > maxSettings {
		return errcode.Errorf(errcode.Invalid, "environment and labels may have %d bytes together", maxSettings)
	}
	if _, unnamed := r.Labels[""]; unnamed {
		return errcode.Errorf(errcode.Invalid, "a label needs a name")
	}
	return CheckEnv(env)
}

func capped(size int64, limit policy.Size) int64 { return min(size, cmp.Or(int64(limit), size)) }

// mountPoint returns the one spelling of a path that something can be mounted on.
func mountPoint(given string) (string, error) {
	p := path.Clean(given)
	top, _, _ := strings.Cut(strings.TrimPrefix(p, "/"), "/")
	if !path.IsAbs(p) || len(p) > maxPath || strings.ContainsFunc(p, unicode.IsControl) {
		return "", errcode.Errorf(errcode.Invalid, "mount point %.200q: write an absolute path of up to %d bytes, without control characters", p, maxPath)
	} else if slices.Contains([]string{"", "dev", "proc", "sys"}, top) {
		return "", errcode.Errorf(errcode.Invalid, "mount point %q: the guest needs /, /dev, /proc and /sys; choose another", p)
	}
	return p, nil
}

func (r *Record) setPaths(spec model.Spec) (err error) {
	if spec.WorkspacePath != "" {
		if r.WorkspacePath, err = mountPoint(spec.WorkspacePath); err != nil {
			return err
		}
	}
	if r.OwnWorkDir = spec.WorkDir; spec.WorkDir != "" && (!path.IsAbs(spec.WorkDir) || len(spec.WorkDir) > maxPath || strings.Contains(spec.WorkDir, "\x00")) {
		return errcode.Errorf(errcode.Invalid, "a working directory is an absolute path of up to %d bytes", maxPath)
	}
	if len(spec.ReadOnlyPaths) > MaxMounts {
		return errcode.Errorf(errcode.Invalid, "a sandbox has at most %d read-only paths", MaxMounts)
	}
	for _, given := range spec.ReadOnlyPaths {
		clean, err := policy.CleanPath(strings.TrimPrefix(given, r.WorkspaceDir()+"/"))
		if err != nil {
			return errcode.Errorf(errcode.Invalid, "read-only path %.200q: %v", given, err)
		}
		r.ReadOnlyPaths = append(r.ReadOnlyPaths, clean)
	}
	return nil
}

func validTime(seconds Seconds) bool {
	return seconds == 0 || seconds >= 1 && seconds <= 10*365*24*3600
}

// setMounts checks the bucket mounts. One at the workspace's path is the workspace.
func (r *Record) setMounts(given []model.Mount) error {
	mounts := slices.Clone(given)
	if !r.HasWorkspace() {
		mounts = append(mounts, model.Mount{Source: r.Workspace, Path: r.WorkspaceDir(), ReadOnly: r.ReadOnly})
	}
	if len(mounts) > MaxMounts {
		return errcode.Errorf(errcode.Invalid, "a sandbox has at most %d bucket mounts", MaxMounts)
	}
	taken := map[string]bool{r.WorkspaceDir(): r.Workspace != "" && r.HasWorkspace()}
	for _, m := range mounts {
		if _, _, err := objstore.ParseS3URL(m.Source); err != nil {
			return err
		}
		if err := objstore.CheckRegion(m.Region); err != nil {
			return err
		}
		var err error
		if m.Path, err = mountPoint(m.Path); err != nil {
			return err
		}
		switch {
		case taken[m.Path]:
			return errcode.Errorf(errcode.Invalid, "two things are to be mounted at %q; choose another path for one", m.Path)
		case m.Anonymous && m.Profile != "":
			return errcode.Errorf(errcode.Invalid, "the mount at %q is anonymous, so it takes no profile", m.Path)
		case m.Endpoint != "" && m.Profile == "" && !m.Anonymous:
			return errcode.Errorf(errcode.Invalid, "the mount at %q names an endpoint, so it needs a profile too: the daemon's own keys go only to its own", m.Path)
		case strings.Contains(m.Endpoint, "@") || len(m.Endpoint)+len(m.Profile) > maxPath:
			return errcode.Errorf(errcode.Invalid, "the mount at %q: an endpoint is a short URL without keys", m.Path)
		case m.Path == r.WorkspaceDir():
			r.Workspace, r.ReadOnly = m.Source, m.ReadOnly
		}
		taken[m.Path], r.Mounts = true, append(r.Mounts, Mount(m))
	}
	return nil
}

// CheckEnv checks variables. Its error quotes no value, since that may be a secret.
func CheckEnv(env map[string]string) error {
	for name, value := range env {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(value, "\x00") {
			return errcode.Errorf(errcode.Invalid, "an environment variable needs a name without '=', and holds no NUL")
		}
	}
	return nil
}
