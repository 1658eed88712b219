package csi

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"wsfs/internal/base/atomicfile"
	"wsfs/internal/storage/volume"
)

// staged is what a node must know of a volume to mount it again. It is kept in
// the state directory, and written before the mounts that it describes.
type staged struct {
	Format   int    `json:"format"`
	Volume   string `json:"volume"`
	Path     string `json:"path"`
	ReadOnly bool   `json:"read_only,omitempty"`
	// Parameters are as parseParameters returns them.
	Parameters map[string]string `json:"parameters,omitempty"`
	// Journal identifies the journal that the mount writes to.
	Journal volume.Token `json:"journal,omitempty"`
	// Targets are the paths at which the volume is published.
	Targets map[string]access `json:"targets"`
}

const stagedSuffix = ".json"

func (n *node) stagedDir() string {
	cfg := n.store.Config()
	return filepath.Join(cfg.StateDir, "csi", n.store.ID(), cfg.Namespace)
}

// stagedIDs returns the IDs of the volumes that are staged.
func (n *node) stagedIDs() (ids []string) {
	entries, _ := os.ReadDir(n.stagedDir()) // the directory does not exist before the first volume
	for _, e := range entries {
		if id, ok := strings.CutSuffix(e.Name(), stagedSuffix); ok && !strings.HasPrefix(id, ".") {
			ids = append(ids, id)
		}
	}
	return ids
}

// load returns a volume's staging record, or nil if it is not staged.
func (n *node) load(id string) (*staged, error) {
	if _, err := volume.ParseSpec(id); err != nil {
		return nil, nil
	}
	path := filepath.Join(n.stagedDir(), id+stagedSuffix)
	v := &staged{Targets: map[string]access{}}
	data, err := os.ReadFile(path)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	} else if err == nil {
		err = volume.DecodeVersioned(data, v)
	}
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	return v, nil
}

func (n *node) save(v *staged) error {
	if err := os.MkdirAll(n.stagedDir(), 0o700); err != nil {
		return err
	}
	v.Format = volume.FormatVersion
	text, err := json.Marshal(v)
	if err == nil {
		err = atomicfile.WriteFile(filepath.Join(n.stagedDir(), v.Volume+stagedSuffix), text)
	}
	if err != nil {
		return fmt.Errorf("record volume %s in %s: %w", v.Volume, n.stagedDir(), err)
	}
	return nil
}

func (n *node) forget(v *staged) error {
	return os.Remove(filepath.Join(n.stagedDir(), v.Volume+stagedSuffix))
}
