package hostmount

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Flush has the kernel send the pages that programs have written through mmap.
// The process that serves dir must not call it: if killed meanwhile, that
// would wait for itself for ever.
func Flush(dir string) error {
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &os.PathError{Op: "open", Path: dir, Err: err}
	}
	err = unix.Syncfs(fd)
	for _, path := range MappedFiles(dir) {
		// One that has gone was flushed when it was unmapped.
		if file, openErr := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); openErr == nil {
			err = errors.Join(err, unix.Close(file))
		}
	}
	// For mappings that this user cannot see, a request follows the queued pages.
	return errors.Join(err, unix.Fstatfs(fd, new(unix.Statfs_t)), unix.Close(fd))
}

// MappedFiles returns a path for each file of the mount on dir that a process
// in sight has mapped shared. On FUSE, syncfs only starts to write their pages;
// closing any descriptor of a file also waits for them.
func MappedFiles(dir string) (paths []string) {
	m, _ := Find(dir)
	if m == nil {
		return nil
	}
	seen := map[string]bool{}
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		maps, _ := os.ReadFile(process + "/maps") // it may have ended, or be another user's
		for line := range strings.Lines(string(maps)) {
			// START-END PERMISSIONS OFFSET MAJOR:MINOR INODE PATH
			f := strings.SplitN(strings.TrimSuffix(line, "\n"), " ", 6)
			if len(f) < 6 || !strings.HasSuffix(f[1], "s") || seen[f[4]] {
				continue
			}
			if major, minor := hexPair(f[3], ":"); major != uint64(m.Major) || minor != uint64(m.Minor) {
				continue
			}
			// Only a privileged user may follow this link, which also works
			// across mount namespaces and for a file without a name.
			start, end := hexPair(f[0], "-")
			path := process + "/map_files/" + strconv.FormatUint(start, 16) + "-" + strconv.FormatUint(end, 16)
			if unix.Access(path, unix.F_OK) != nil {
				path, _ = os.Readlink(path)
			}
			if path != "" {
				seen[f[4]], paths = true, append(paths, path)
			}
		}
	}
	return paths
}

func hexPair(text, separator string) (first, second uint64) {
	a, b, _ := strings.Cut(text, separator)
	first, _ = strconv.ParseUint(a, 16, 64)
	second, _ = strconv.ParseUint(b, 16, 64)
	return first, second
}
