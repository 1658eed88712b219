package statedir

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"

	"wsfs/internal/base/atomicfile"
	"wsfs/sandbox/internal/record"
)

// markFile, in a VM's directory, holds its Mark.
const markFile = "run"

// Mark says whose disks a VM's directory holds. It is written once the disks are safely
// on the host's own disk, and from then on the guest's flushes keep them so. A directory
// with no mark therefore holds nothing that the store lacks.
type Mark struct {
	Boot    string // of the host. Files other than the disks are valid only within it.
	Sandbox string
	Run     string // equals the record's Run for as long as these disks are the newest
}

var (
	markPattern    = regexp.MustCompile(`^(\S+) ([A-Za-z0-9][A-Za-z0-9._-]*) ([0-9a-f]{16})$`)
	errDamagedMark = errors.New("it is damaged")
)

// ReadMark returns an error that matches fs.ErrNotExist if the VM's directory has no mark.
func (d *Dir) ReadMark(id string) (Mark, error) {
	path := filepath.Join(d.VM(id), markFile)
	text, err := os.ReadFile(path)
	if err != nil {
		return Mark{}, err
	}
	parts := markPattern.FindStringSubmatch(string(text))
	if parts == nil {
		return Mark{}, fmt.Errorf("read %s: %w", path, errDamagedMark)
	}
	return Mark{Boot: parts[1], Sandbox: parts[2], Run: parts[3]}, nil
}

// WriteMark returns once the mark, and the disks beside it, would survive a power cut.
func (d *Dir) WriteMark(id string, mark Mark) error {
	names := []string{".."}
	if !IsServed(d.VM(id)) {
		names = append(names, DiskFiles...)
	}
	for _, name := range names {
		if err := syncPath(filepath.Join(d.VM(id), name)); err != nil {
			return err
		}
	}
	return atomicfile.WriteFile(filepath.Join(d.VM(id), markFile), fmt.Append(nil, mark.Boot, " ", mark.Sandbox, " ", mark.Run))
}

// RemoveMark succeeds if there is no mark.
func (d *Dir) RemoveMark(id string) error { return os.RemoveAll(filepath.Join(d.VM(id), markFile)) }

// HasNewestDisks reports whether a sandbox has run on this host since its disks were last
// stored, and nowhere else since then. A mark that cannot be read counts as yes, because
// a wrong no would delete the disks.
func (d *Dir) HasNewestDisks(r record.Record) bool {
	mark, err := d.ReadMark(r.ID)
	return r.Run != "" && !errors.Is(err, os.ErrNotExist) && (err != nil || mark.Run == r.Run)
}

func syncPath(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}
