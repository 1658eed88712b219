package bucketfs

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// spoolsOf returns the directory that has the spool directories of host mounts, and the
// prefix of the names of those for one mount point.
func spoolsOf(stateDir, mountpoint string) (dir, prefix string) {
	return filepath.Join(stateDir, "spool"), fmt.Sprintf("%.8x-", sha256.Sum256([]byte(mountpoint)))
}

// NewSpool makes an Options.Dir for a mount on this host. It counts as in use
// until the returned directory is closed.
func NewSpool(stateDir, mountpoint string) (*os.File, error) {
	dir, prefix := spoolsOf(stateDir, mountpoint)
	err := os.MkdirAll(dir, 0o700)
	if err == nil {
		dir, err = os.MkdirTemp(dir, prefix)
	}
	if err != nil {
		return nil, fmt.Errorf("make the state directory: %w (choose another with --state-dir)", err)
	}
	return lockSpool(dir)
}

func lockSpool(dir string) (*os.File, error) {
	f, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// Abandoned describes the dirty spool files that earlier mounts on a directory have left,
// and removes everything else that they left. Nothing uploads such a file automatically,
// since it may be half of a file whose last version is good.
func Abandoned(stateDir, mountpoint string) (left []string) {
	dir, prefix := spoolsOf(stateDir, mountpoint)
	spools, _ := os.ReadDir(dir)
	for _, e := range spools {
		if !strings.HasPrefix(e.Name(), prefix) {
			continue
		}
		if spool, err := lockSpool(filepath.Join(dir, e.Name())); err == nil {
			left = append(left, Leftovers(spool.Name())...)
			_ = spool.Close() // nothing was written
		}
	}
	if len(left) > maxProblems {
		left = append(left[:maxProblems], fmt.Sprintf("%d more are in %s, each beside a file %s that names its object", len(left)-maxProblems, dir, urlSuffix))
	}
	return left
}

// Leftovers is Abandoned for one spool directory, whose Conn has ended. After it, nobody
// can adopt that Conn.
func Leftovers(spool string) (left []string) {
	files, _ := os.ReadDir(spool)
	// What cannot be removed only takes space.
	for _, e := range files {
		path := filepath.Join(spool, e.Name())
		if spooled, isURLFile := strings.CutSuffix(path, urlSuffix); isURLFile {
			if _, err := os.Stat(spooled); errors.Is(err, os.ErrNotExist) {
				_ = os.Remove(path)
			}
		} else if u, err := readURLFile(path); errors.Is(err, os.ErrNotExist) {
			_ = os.Remove(path)
		} else if u.base > 0 {
			left = append(left, fmt.Sprintf("what was appended to %q may not be uploaded, and may be incomplete: %s has its bytes from %d on", u.url, path, u.base))
		} else {
			left = append(left, fmt.Sprintf("what was written to %q was not uploaded, and may be incomplete: move %s there, or remove it", u.url, path))
		}
	}
	_ = os.Remove(spool)
	return left
}
