package testenv

import (
	"errors"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

const scratchPattern = "wsfs-testenv-*"

// scratch is a temporary directory that is locked while its process lives, so
// that a later run can remove it after a panic, a time-out or a kill.
type scratch struct {
	path string
	lock *os.File
}

func newScratch() (*scratch, error) {
	sweepScratch()
	path, err := os.MkdirTemp("", scratchPattern)
	if err != nil {
		return nil, err
	}
	lock, err := os.Open(path)
	if err != nil {
		return nil, errors.Join(err, os.Remove(path))
	}
	s := &scratch{path, lock}
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return nil, errors.Join(err, s.remove())
	}
	return s, nil
}

func (s *scratch) remove() error { return errors.Join(os.RemoveAll(s.path), s.lock.Close()) }

// sweepScratch spares young directories, whose owner may not have locked them yet.
func sweepScratch() {
	paths, _ := filepath.Glob(filepath.Join(os.TempDir(), scratchPattern))
	for _, path := range paths {
		dir, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
		if err != nil {
			continue
		}
		if st, err := dir.Stat(); err == nil && time.Since(st.ModTime()) > time.Minute &&
			unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
			_ = os.RemoveAll(path)
		}
		_ = dir.Close()
	}
}
