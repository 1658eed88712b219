package saved

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/link"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/vmm"
)

// Format is the newest version of a Manifest.
const Format = 2

// manifestFile is in a VM workspace. While a pause or stop is being stored, it is in the
// VM's directory too.
const manifestFile = "vm.json"

// Manifest describes the content of a VM workspace. Its JSON is a stored format.
type Manifest struct {
	Format int    `json:"format"`
	ID     string `json:"id"` // equals the record's Saved once the pause or stop is recorded

	// These are set by a pause.
	Platform vmm.Platform `json:"platform,omitzero"`
	Mounts   []*Mount     `json:"mounts,omitempty"` // in the order of the record's AllMounts
	Run      string       `json:"run,omitempty"`    // the record's, when the VM was saved

	Template TemplateInfo `json:"template,omitzero"`

	StoredAt time.Time `json:"-"` // when its disk last changed in the store; set by ReadManifest
	Jobs     []byte    `json:"-"` // the list of jobs to store with it
}

// TemplateInfo says what a template is for. Those of format 1 lack it.
type TemplateInfo struct {
	Image     string    `json:"image"`
	Digest    string    `json:"digest,omitempty"`
	Shape     vmm.Shape `json:"shape"`
	DiskBytes int64     `json:"disk_bytes"`
	Modules   string    `json:"modules,omitempty"` // the ID of its modules disk
}

// Numbered returns the manifest with a new ID, ready to be stored.
func (m Manifest) Numbered() Manifest {
	m.Format, m.ID = Format, record.NewID()
	return m
}

// HasMemory reports false for the manifest of a VM that has ended.
func (m Manifest) HasMemory() bool { return m.Platform.Driver != "" }

// Mount is what a resume needs to serve a mount again.
type Mount struct {
	Snapshot string        `json:"pin,omitempty"`     // the workspace's pause snapshot
	FUSE     []byte        `json:"fuse,omitempty"`    // the state of the kernel connection
	Answers  []link.Answer `json:"answers,omitempty"` // replies that may not have reached the guest
	Files    []string      `json:"files,omitempty"`   // the spool files of a bucket mount
}

// SpoolDir is where, within a VM's directory, a bucket mount keeps half-written files.
func SpoolDir(index int) string { return "mount" + strconv.Itoa(index) }

// SpoolFiles returns the half-written files of the bucket mounts.
func (m Manifest) SpoolFiles() (names []string) {
	for i, mount := range m.Mounts {
		if mount == nil {
			continue
		}
		for _, name := range mount.Files {
			names = append(names, SpoolDir(i)+"/"+name)
		}
	}
	return names
}

// Files returns the files that the VM must have. The kernel is not among them: a paused VM has it in
// memory, and a stopped one boots the host's.
func (m Manifest) Files() []string {
	if !m.HasMemory() {
		return slices.Clone(statedir.DiskFiles)
	}
	return slices.Concat(statedir.DiskFiles, []string{vmm.MemoryFile, vmm.DevicesFile}, m.SpoolFiles())
}

// PauseSnapshot returns the name of the workspace's pause snapshot, if there is one.
func (m Manifest) PauseSnapshot() string {
	for _, mount := range m.Mounts {
		if mount != nil && mount.Snapshot != "" {
			return mount.Snapshot
		}
	}
	return ""
}

// HasMountsOf reports whether the manifest has the state of each of a sandbox's mounts.
func (m Manifest) HasMountsOf(r record.Record) bool {
	return len(m.Mounts) == len(r.AllMounts()) && !slices.Contains(m.Mounts, nil)
}

// WriteLocalManifest comes before the files in a VM's directory are stored for good.
func (s *Store) WriteLocalManifest(dir string, manifest Manifest) error {
	text, err := json.Marshal(manifest)
	if err != nil {
		return err
	}
	return s.Dir.WithRoom("its manifest", func() error { return os.WriteFile(filepath.Join(dir, manifestFile), text, 0o600) })
}

// ReadLocalManifest returns what WriteLocalManifest has left in a VM's directory.
func ReadLocalManifest(dir string) (manifest Manifest, err error) {
	text, err := os.ReadFile(filepath.Join(dir, manifestFile))
	if err == nil {
		err = record.Decode(text, Format, &manifest)
	}
	return manifest, err
}

// RemoveLocalManifest must come before a saved VM runs on. Otherwise a later daemon could
// take the files for a complete pause, after the guest has changed them.
func RemoveLocalManifest(dir string) error { return os.RemoveAll(filepath.Join(dir, manifestFile)) }

// ErrMismatch reports that a VM workspace does not fit the sandbox's record.
var ErrMismatch = errors.New("the stored VM is not the one that its record names")

// BeyondRepair reports whether Fetch has failed because the stored VM is damaged, so that
// it would fail again later and on any other host.
func BeyondRepair(err error) bool {
	causes := []error{ErrMismatch, pack.ErrDamaged, volume.ErrNotFound, os.ErrNotExist}
	return slices.ContainsFunc(causes, func(cause error) bool { return errors.Is(err, cause) })
}

// CannotResume is the error for a paused sandbox whose memory is of no use.
func CannotResume(name string, cause error) error {
	return errcode.Errorf(errcode.Incompatible,
		"%v; `snapd resume --cold %s` gives up its memory, and boots it on its disks and workspace", cause, name)
}

// OtherWorkspace is CannotResume for a workspace that has lost the pause snapshot.
func OtherWorkspace(name string) error {
	return CannotResume(name, errors.New("its workspace is not the one that it was paused with"))
}
