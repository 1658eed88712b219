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

func newScratch() (*scratch, error) { return newScratchIn(os.TempDir()) }

func newScratchIn(parent string) (*scratch, error) {
	sweepScratch(parent)
	path, err := os.MkdirTemp(parent, scratchPattern)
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

// PreferMemory moves temporary files to /dev/shm, unless TMPDIR names a place or
// there is too little room. An emulated guest's memory is a mapped file, whose
// page faults cost far less there than on a disk. Call it before any test runs.
func PreferMemory() {
	_ = os.Setenv("TMPDIR", memoryOrTempDir()) // the name is valid
}

func memoryOrTempDir() string {
	const dir, room = "/dev/shm", 8 << 30
	var st unix.Statfs_t
	if os.Getenv("TMPDIR") == "" && unix.Statfs(dir, &st) == nil && st.Flags&(unix.ST_NOEXEC|unix.ST_NODEV) == 0 &&
		st.Bavail*uint64(st.Bsize) >= room {
		return dir
	}
	return os.TempDir()
}

// sweepScratch removes the directories of processes that have died. It skips new
// directories, whose process may not have locked them yet.
func sweepScratch(parent string) {
	paths, _ := filepath.Glob(filepath.Join(parent, scratchPattern))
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
