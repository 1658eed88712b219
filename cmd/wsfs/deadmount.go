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
func remember(cfg volume.Config, dir string) {
	if data, err := json.Marshal(mountRecord{volume.FormatVersion, cfg.Store, cfg.Namespace}); err == nil {
		_ = os.WriteFile(recordPath(cfg.StateDir, dir), data, 0o600)
	}
}

func forget(cfg volume.Config, dir string) {
	// The directory may have been mounted again already.
	if again, _ := hostmount.IsMount(dir); !again {
		_ = os.Remove(recordPath(cfg.StateDir, dir))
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
	cfg, err := settings.Config()
	if err == nil && !store.IsS3URL(m.Source) && !strings.Contains(m.Source, "@") {
		err = recall(&cfg, dir)
	}
	if err != nil {
		return notStored(m.Source, dir, err)
	}
	return salvage(ctx, cfg, m.Source, dir)
}

// recall sets the store that a mount had.
func recall(cfg *volume.Config, dir string) error {
	var record mountRecord
	data, err := os.ReadFile(recordPath(cfg.StateDir, dir))
	if err == nil {
		err = volume.DecodeVersioned(data, &record)
	}
	cfg.Store, cfg.Namespace = record.Store, record.Namespace
	return err
}

// salvage stores the journal of a mount whose server has died. For a bucket mount
// it fails if that had files which were not uploaded.
func salvage(ctx context.Context, cfg volume.Config, source, dir string) error {
	if store.IsS3URL(source) {
		if left := bucketfs.Abandoned(cfg.StateDir, dir); len(left) > 0 {
			return fmt.Errorf("%s is unmounted, but:\n%s", dir, strings.Join(left, "\n"))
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
	forget(cfg, dir)
	return nil
}

func notStored(source, dir string, cause error) error {
	return fmt.Errorf("%s is unmounted, but the journal of its dead process is not in the store yet. "+
		"Run `wsfs status %s` with the mount's store and state directory to store it: %w", dir, source, cause)
}
