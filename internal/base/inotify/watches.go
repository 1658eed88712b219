package inotify

import (
	"bufio"
	"errors"
	"io"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Past these bounds FindWatches gives up, and takes everything for watched.
const (
	maxWatches     = 32 << 10
	maxDescriptors = 16 << 10
	maxHidden      = 2 // a security module may hide a process or two, such as init, even from root
)

// Watches says what programs watch on one filesystem.
type Watches struct {
	All    bool     `json:"all,omitempty"`   // any file may be watched
	Guess  bool     `json:"guess,omitempty"` // with All: or none
	Inodes []uint64 `json:"inodes,omitempty"`
}

// FindWatches returns the inotify and fanotify watches that processes have on a device. Each process
// is given as its directory in /proc. It sends no request to any filesystem on that device.
func FindWatches(processes []string, device uint64) (w Watches) {
	descriptors, hidden := 0, 0
	for _, process := range processes {
		fds, err := namesIn(process + "/fd")
		descriptors += len(fds)
		for i := 0; i < len(fds) && descriptors <= maxDescriptors && !errors.Is(err, os.ErrPermission); i++ {
			var target string
			if target, err = os.Readlink(process + "/fd/" + fds[i]); target != "anon_inode:inotify" && target != "anon_inode:[fanotify]" {
				continue
			}
			if info, err := os.Open(process + "/fdinfo/" + fds[i]); err == nil {
				w.add(info, device)
				_ = info.Close() // nothing was written
			}
		}
		if errors.Is(err, os.ErrPermission) && os.Geteuid() == 0 { // only root's mounts are open to other users
			hidden++
		}
		if w.All || hidden > maxHidden || descriptors > maxDescriptors {
			return Watches{All: true, Guess: len(w.Inodes) == 0}
		}
	}
	return w
}

func namesIn(path string) ([]string, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return dir.Readdirnames(maxDescriptors + 1)
}

// add reads a descriptor's fdinfo, which has a line for each watch.
func (w *Watches) add(info io.Reader, device uint64) {
	const minorBits = 20 // as the kernel itself keeps a device's number
	ours := " sdev:" + strconv.FormatUint(uint64(unix.Major(device))<<minorBits|uint64(unix.Minor(device)), 16) + " "
	for lines := bufio.NewScanner(info); !w.All && lines.Scan(); {
		before, _, found := strings.Cut(lines.Text(), ours)
		if !found {
			continue
		}
		_, number, _ := strings.Cut(before, " ino:")
		ino, err := strconv.ParseUint(number, 16, 64)
		w.Inodes = append(w.Inodes, ino)
		w.All = err != nil || len(w.Inodes) > maxWatches // a watch of the whole filesystem names no inode
	}
}
