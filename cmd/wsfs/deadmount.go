package main

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"wsfs/fs"
	"wsfs/internal/fuse/bucketfs"
	"wsfs/internal/fuse/device"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
)

// mountRecord says which store a mount belongs to, for when its process can no
// longer be asked. It holds no keys.
type mountRecord struct {
	Format    int             `json:"format"`
	Store     objstore.Config `json:"store"`
	Namespace string          `json:"namespace"`
}

func recordPath(stateDir, mountpoint string) string {
	return filepath.Join(stateDir, "run", fmt.Sprintf("mount-%.8x.json", sha256.Sum256([]byte(mountpoint))))
}

// saveMountRecord writes the record of a mount. A failure is ignored, since the user can
// still name the store with flags.
func saveMountRecord(cfg volume.Config, dir string) {
	if data, err := json.Marshal(mountRecord{volume.FormatVersion, cfg.Store, cfg.Namespace}); err == nil {
		_ = os.WriteFile(recordPath(cfg.StateDir, dir), data, 0o600)
	}
}

func removeMountRecord(cfg volume.Config, dir string) {
	// The directory may have been mounted again already.
	if again, _ := device.IsMount(dir); !again {
		_ = os.Remove(recordPath(cfg.StateDir, dir))
	}
}

// unmountDead removes a mount whose process has died, and stores its journal.
func unmountDead(ctx context.Context, dir string) error {
	dir, err := device.Canonical(dir)
	if err != nil {
		return err
	}
	m, err := device.Find(dir)
	if err != nil {
		return err
	}
	if m == nil {
		return fmt.Errorf("%w: %s is beneath the mount: give its top", fs.ErrInvalid, dir)
	}
	if err := device.Unmount(dir, true); err != nil {
		return err
	}
	var since time.Time
	isWorkspace := !objstore.IsS3URL(m.Source) && !strings.Contains(m.Source, "@")
	cfg, err := settings.Config()
	if err == nil && isWorkspace {
		since, err = loadMountRecord(&cfg, dir)
	}
	if err != nil {
		return notStored(m.Source, dir, err)
	}
	if err := storeDeadJournal(ctx, cfg, m.Source, dir); err != nil || !isWorkspace || !strings.HasPrefix(m.VFSOptions, "rw") || !strings.HasPrefix(m.Options, "rw") {
		return err
	}
	return reportRecovered(ctx, cfg, m.Source, dir, since)
}

// loadMountRecord sets cfg to the store that a mount had, and returns when the mount's
// last server started.
func loadMountRecord(cfg *volume.Config, dir string) (since time.Time, err error) {
	path := recordPath(cfg.StateDir, dir)
	info, err := os.Stat(path)
	if err != nil {
		return since, err
	}
	var record mountRecord
	data, err := os.ReadFile(path)
	if err == nil {
		err = volume.DecodeVersioned(data, &record)
	}
	cfg.Store, cfg.Namespace = record.Store, record.Namespace
	return info.ModTime(), err
}

// reportRecovered fails if changes to a workspace have gone to a recovery workspace since
// a time. The keeper, or any command, may have moved a dead mount's changes there.
func reportRecovered(ctx context.Context, cfg volume.Config, workspace, dir string, since time.Time) error {
	s, err := volume.OpenStore(ctx, cfg)
	var heads []*volume.Head
	if err == nil {
		defer s.Close()
		heads, err = s.Heads(ctx, nil)
	}
	if err != nil {
		return fmt.Errorf("%s is unmounted; run `wsfs list` to see whether its last changes are in a recovery workspace: %w", dir, err)
	}
	var names []string
	for _, h := range heads {
		if h.State == volume.Live && h.Recovered && h.Origin == workspace && h.Created.After(since) {
			names = append(names, h.Name)
		}
	}
	if len(names) > 0 {
		return fmt.Errorf("%s is unmounted, but %w; what was not committed is in workspace %s", dir, volume.ErrLeaseLost, strings.Join(names, " or "))
	}
	return nil
}

// storeDeadJournal stores the journal of a mount whose server has died. For a bucket mount
// it fails if that had files which were not uploaded.
func storeDeadJournal(ctx context.Context, cfg volume.Config, source, dir string) error {
	if objstore.IsS3URL(source) {
		if left := bucketfs.Abandoned(cfg.StateDir, dir); len(left) > 0 {
			return fmt.Errorf("the mount on %s has ended, and:\n%s", dir, strings.Join(left, "\n"))
		}
		return nil
	}
	spec, err := volume.ParseSpec(source)
	if err != nil || spec.Snapshot != "" {
		return err
	}
	s, err := volume.OpenStore(ctx, cfg)
	if err == nil {
		defer s.Close()
		err = s.Replay(ctx, spec.Workspace)
	}
	if err != nil {
		return notStored(source, dir, err)
	}
	removeMountRecord(cfg, dir)
	return nil
}

func notStored(source, dir string, cause error) error {
	return fmt.Errorf("the mount on %s has ended, but the journal of its dead process is not in the store yet. "+
		"Run `wsfs status %s` with the mount's store and state directory to store it: %w", dir, source, cause)
}
