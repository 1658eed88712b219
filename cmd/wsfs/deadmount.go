package main

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"wsfs/fs"
	"wsfs/internal/bucketfs"
	"wsfs/internal/hostmount"
	"wsfs/internal/store"
	"wsfs/internal/volume"
)

// mountRecord says which store a mount belongs to, for when its process can no
// longer be asked. It holds no keys.
type mountRecord struct {
	Format    int          `json:"format"`
	Store     store.Config `json:"store"`
	Namespace string       `json:"namespace"`
}

func recordPath(stateDir, mountpoint string) string {
	return filepath.Join(stateDir, "run", fmt.Sprintf("mount-%.8x.json", sha256.Sum256([]byte(mountpoint))))
}

// remember writes the record of a mount. Without it, the flags have to do.
func remember(cfg volume.Config, status fs.Status) (forget func()) {
	path := recordPath(cfg.StateDir, status.Mountpoint)
	if data, err := json.Marshal(mountRecord{volume.FormatVersion, cfg.Store, cfg.Namespace}); err == nil {
		_ = os.WriteFile(path, data, 0o600)
	}
	return func() {
		// The directory may have been mounted again already.
		if again, _ := hostmount.IsMount(status.Mountpoint); !again {
			_ = os.Remove(path)
		}
	}
}

// unmountDead removes a mount whose process has died, and stores its journal.
func unmountDead(ctx context.Context, dir string) error {
	dir, err := hostmount.Canonical(dir)
	if err != nil {
		return err
	}
	m, err := hostmount.Find(dir)
	if err != nil {
		return err
	} else if m == nil {
		return fmt.Errorf("%w: %s is beneath the mount: give its top", fs.ErrInvalid, dir)
	}
	if err := hostmount.Unmount(dir, true); err != nil {
		return err
	}
	if store.IsS3URL(m.Source) {
		return checkLeftovers(dir)
	}
	if err := replayMount(ctx, dir, m.Source); err != nil {
		return fmt.Errorf("%s is unmounted, but the journal of its dead process is not in the store yet. "+
			"Run `wsfs status %s` with the mount's store and state directory to store it: %w", dir, m.Source, err)
	}
	return nil
}

// checkLeftovers fails if a dead bucket mount had files that were not uploaded.
func checkLeftovers(dir string) error {
	cfg, err := settings.Config()
	if err != nil {
		return err
	}
	if left := bucketfs.Abandoned(cfg.StateDir, dir); len(left) > 0 {
		return fmt.Errorf("%s is unmounted, but:\n%s", dir, strings.Join(left, "\n"))
	}
	return nil
}

func replayMount(ctx context.Context, dir, source string) error {
	spec, err := volume.ParseSpec(source)
	if err != nil || spec.Snapshot != "" {
		return err
	}
	cfg, err := settings.Config()
	if err != nil {
		return err
	}
	var record mountRecord
	data, err := os.ReadFile(recordPath(cfg.StateDir, dir))
	if err == nil {
		err = volume.DecodeVersioned(data, &record)
	}
	if err != nil {
		return err
	}
	cfg.Store, cfg.Namespace = record.Store, record.Namespace
	s, err := volume.OpenStore(ctx, cfg)
	if err != nil {
		return err
	}
	defer s.Close()
	if err := s.Replay(ctx, spec.Workspace); err != nil {
		return err
	}
	return os.Remove(recordPath(cfg.StateDir, dir))
}
