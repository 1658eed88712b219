package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// maxRunEntries bounds the directories and symlinks that are carried into or out of /run.
const maxRunEntries = 1024

// runDirs are the root disk's /run, and its /var/run if that is another directory. Each lies hidden
// beneath a filesystem in memory, so that no PID file or socket outlives a boot.
//
// Their directories and symlinks do appear in memory. Packages expect theirs, such as
// /run/postgresql, and no init system is here to make them.
type runDirs []*os.Root

// mountRunDirs only logs a failure, since the guest is usable with /run on its disk.
func mountRunDirs() (dirs runDirs) {
	_ = os.Mkdir("/run", 0o755) // most images have it
	mounted := ""
	for _, name := range []string{"/run", "/var/run"} {
		// A link to a directory such as /tmp must not hide that.
		path, err := filepath.EvalSymlinks(name)
		if err != nil || path == mounted || filepath.Base(path) != "run" {
			continue
		}
		mounted = path
		onDisk, err := os.OpenRoot(path)
		if err == nil {
			err = mountAll(mountSpec{"tmpfs", "run", path, unix.MS_NOSUID | unix.MS_NODEV, "size=20%"})
		}
		if err == nil {
			dirs = append(dirs, onDisk)
			err = withRoot(path, func(inMemory *os.Root) error { return copyDirs(onDisk, inMemory) })
		}
		if err != nil {
			log.Printf("prepare %s: %v", name, err)
		}
	}
	if target, _ := os.Readlink("/var/lock"); strings.HasSuffix(target, "/run/lock") && os.Mkdir("/run/lock", 0o755) == nil {
		_ = unix.Chmod("/run/lock", 0o1777) // the directory is new, and in memory
	}
	return dirs
}

// keep has later boots begin with the directories and symlinks that are in memory now.
func (dirs runDirs) keep() error {
	for _, onDisk := range dirs {
		old, err := fs.ReadDir(onDisk.FS(), ".")
		for _, entry := range old {
			err = errors.Join(err, onDisk.RemoveAll(entry.Name()))
		}
		if err == nil {
			err = withRoot(onDisk.Name(), func(inMemory *os.Root) error { return copyDirs(inMemory, onDisk) })
		}
		if err != nil {
			return fmt.Errorf("keep the directories in %s: %w", onDisk.Name(), err)
		}
	}
	return nil
}

func withRoot(path string, do func(*os.Root) error) error {
	root, err := os.OpenRoot(path)
	if err != nil {
		return err
	}
	defer root.Close()
	return do(root)
}

// copyDirs copies directories and symlinks, with their owners and modes, into an empty directory.
// It leaves out what is mounted among them.
func copyDirs(from, to *os.Root) error {
	var device uint64
	count := 0
	return fs.WalkDir(from.FS(), ".", func(name string, entry fs.DirEntry, err error) error {
		if errors.Is(err, fs.ErrInvalid) { // a name that is not UTF-8
			return nil
		} else if err != nil || entry.Type()&(fs.ModeDir|fs.ModeSymlink) == 0 {
			return err
		}
		if count++; count > maxRunEntries {
			return fmt.Errorf("it has more than %d directories and symlinks", maxRunEntries)
		}
		info, err := from.Lstat(name)
		if err != nil {
			return err
		}
		stat, _ := info.Sys().(*syscall.Stat_t)
		switch {
		case name == ".":
			device = stat.Dev
		case !info.IsDir():
			var target string
			if target, err = from.Readlink(name); err == nil {
				err = to.Symlink(target, name)
			}
		case stat.Dev != device:
			return fs.SkipDir
		default:
			err = to.Mkdir(name, 0o700)
		}
		if err == nil {
			err = to.Lchown(name, int(stat.Uid), int(stat.Gid))
		}
		if err == nil && info.IsDir() {
			err = to.Chmod(name, info.Mode())
		}
		return err
	})
}
