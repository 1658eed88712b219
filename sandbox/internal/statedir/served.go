package statedir

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"wsfs/internal/base/atomicfile"
	"wsfs/internal/storage/volume"
)

// servedFile stands in for DiskFiles in the directory of a VM whose files are served. What this
// host has of its disk is in the journal of its VM workspace.
const servedFile = "served"

// Served is the content of servedFile.
type Served struct {
	// Session differs for each monitor. It is in the head of the VM workspace, and in the names
	// under which the disks are offered.
	Session volume.Token `json:"session"`
	// Journal is the one that got the guest's last writes.
	Journal volume.Token `json:"journal"`
	// MapsMemory is set if the monitor was restored, and so needs its saved memory.
	MapsMemory bool `json:"maps_memory,omitempty"`
}

// IsServed reports whether a directory is that of a VM whose files are served.
func IsServed(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, servedFile))
	return !errors.Is(err, fs.ErrNotExist)
}

// ReadServed returns what WriteServed has left in a directory.
func ReadServed(dir string) (s Served, _ error) {
	text, err := os.ReadFile(filepath.Join(dir, servedFile))
	if err == nil {
		err = json.Unmarshal(text, &s)
	}
	return s, err
}

// WriteServed returns once the file would survive a power cut.
func WriteServed(dir string, s Served) error {
	text, err := json.Marshal(s)
	if err != nil {
		return err
	}
	return atomicfile.WriteFile(filepath.Join(dir, servedFile), text)
}
