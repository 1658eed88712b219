package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"

	"wsfs/internal/base/atomicfile"
)

// runFile, in a VM's directory, holds its runMark.
const runFile = "run"

// runMark says whose disks a directory holds. It is written once the disks are
// safely on the host's own disk, and from then on the guest's flushes keep them so.
// A directory with no mark therefore holds nothing that the store lacks.
type runMark struct {
	boot string // of the host. Files other than the disks count only within it.
	name string // of the sandbox
	run  string // record.Run, for as long as these disks are the sandbox's newest
}

var (
	markPattern    = regexp.MustCompile(`^(\S+) ([A-Za-z0-9][A-Za-z0-9._-]*) ([0-9a-f]{16})$`)
	errDamagedMark = errors.New("it is damaged")
)

// readMark returns an error that matches fs.ErrNotExist if dir has no mark.
func readMark(dir string) (runMark, error) {
	path := filepath.Join(dir, runFile)
	text, err := os.ReadFile(path)
	if err != nil {
		return runMark{}, err
	}
	parts := markPattern.FindStringSubmatch(string(text))
	if parts == nil {
		return runMark{}, fmt.Errorf("read %s: %w", path, errDamagedMark)
	}
	return runMark{boot: parts[1], name: parts[2], run: parts[3]}, nil
}

// write returns once the mark, and the disks beside it, would survive a power cut.
func (mark runMark) write(dir string) error {
	for _, name := range append([]string{".."}, diskFiles...) {
		if err := syncPath(filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	parent, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer parent.Close()
	draft, err := atomicfile.Begin(int(parent.Fd()), runFile)
	if err != nil {
		return err
	}
	defer draft.Discard()
	if _, err := fmt.Fprint(draft, mark.boot, " ", mark.name, " ", mark.run); err != nil {
		return err
	}
	return draft.CommitDurably()
}

func syncPath(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}
