package tracker

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// openForWriting returns the inode numbers of the files on dir's filesystem that some processes or
// loop devices can write to. The value is true if they can do so without an event, as through a
// mapping. A process that has ended is skipped, since the kernel has reported the closing of its files.
func openForWriting(dir *os.File, processes []string) map[uint64]bool {
	found := map[uint64]bool{}
	disk, _ := statAt(int(dir.Fd()), "") // an open directory has attributes
	device := fmt.Sprintf(" %02x:%02x ", disk.Dev_major, disk.Dev_minor)
	loops, _ := filepath.Glob("/sys/block/loop*/loop/backing_file") // the pattern is valid
	for _, loop := range loops {
		var file unix.Statx_t
		path, _ := os.ReadFile(loop) // it may have just been detached
		if unix.Statx(unix.AT_FDCWD, strings.TrimSuffix(string(path), "\n"), unix.AT_STATX_DONT_SYNC, unix.STATX_INO, &file) == nil &&
			file.Dev_major == disk.Dev_major && file.Dev_minor == disk.Dev_minor {
			found[file.Ino] = true
		}
	}
	for _, process := range processes {
		fds, _ := os.ReadDir(process + "/fd")
		for _, fd := range fds {
			// The link's own mode tells how the file is open. AT_STATX_DONT_SYNC keeps FUSE out of it.
			var file, link unix.Statx_t
			path := process + "/fd/" + fd.Name()
			if unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_DONT_SYNC, unix.STATX_INO, &file) == nil &&
				file.Dev_major == disk.Dev_major && file.Dev_minor == disk.Dev_minor &&
				unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_MODE, &link) == nil && link.Mode&unix.S_IWUSR != 0 {
				found[file.Ino] = found[file.Ino] || link.Mode&unix.S_IRUSR != 0
			}
		}
		// A line has the addresses, the permissions, the offset, the device and the inode. A shared
		// mapping that is read-only now may have been writable.
		mappings, _ := os.ReadFile(process + "/maps")
		for line := range strings.Lines(string(mappings)) {
			if before, after, ok := strings.Cut(line, device); ok && strings.Contains(before, "s ") {
				number, _, _ := strings.Cut(after, " ")
				ino, _ := strconv.ParseUint(number, 10, 64) // no file has the number 0
				found[ino] = true
			}
		}
	}
	return found
}
