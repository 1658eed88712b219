package fileworker

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

// openRegular opens a file only if it is regular. Merely opening a FIFO or a device may block or
// have side effects.
func openRegular(name string, flags int) (fd int, stat unix.Stat_t, err error) {
	pathFD, err := unix.Open(name, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, stat, err
	}
	defer unix.Close(pathFD)
	if err = unix.Fstat(pathFD, &stat); err == nil {
		err = proto.RegularOnly(stat.Mode)
	}
	if err != nil {
		return -1, stat, err
	}
	if fd, err = unix.Open(fmt.Sprint("/proc/self/fd/", pathFD), flags|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
		_ = unix.Fstat(fd, &stat) // opening may have refreshed the size
	}
	return fd, stat, err
}

// readFile reads up to the size that the file had when it was opened, so that reading a growing
// file ends. Kernel files, as in /proc, report no size; they are read until a read would block.
func readFile(dst io.Writer, name string, offset, length int64) error {
	fd, stat, err := openRegular(name, unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	left := int64(1<<63 - 1)
	if stat.Size > 0 {
		left = stat.Size - offset
	}
	if length > 0 {
		left = min(left, length)
	}
	if offset > 0 && left > 0 {
		if _, err := unix.Seek(fd, offset, io.SeekStart); err != nil {
			return err
		}
	}
	for buf := make([]byte, max(0, min(left, proto.PipeChunk))); left > 0; {
		n, err := unix.Read(fd, buf[:min(left, int64(len(buf)))])
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case n == 0 || errors.Is(err, unix.EAGAIN):
			return nil
		case err != nil:
			return err
		}
		if _, err := dst.Write(buf[:n]); err != nil {
			return err
		}
		left -= int64(n)
	}
	return nil
}

// resolve returns an absolute path without symlinks, as realpath -m does. From the first missing
// component on, it resolves the path lexically.
func resolve(name string, followLast bool) (string, error) {
	const maxLinks = 40
	done, links := "/", 0
	for rest, more := name, true; more; {
		var part string
		part, rest, more = strings.Cut(rest, "/")
		next := path.Join(done, part)
		if part == "" || part == "." || part == ".." || !more && !followLast {
			done = next
			continue
		}
		switch target, err := os.Readlink(next); {
		case errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT):
			done = next
		case err != nil:
			return "", err
		case links == maxLinks:
			return "", unix.ELOOP
		default:
			links++
			if path.IsAbs(target) {
				done = "/"
			}
			if more {
				target += "/" + rest
			}
			rest, more = target, true
		}
	}
	return done, nil
}

func describe(name string, follow bool) (proto.FileInfo, error) {
	var st unix.Stat_t
	flags := unix.AT_SYMLINK_NOFOLLOW
	if follow {
		flags = 0
	}
	if err := unix.Fstatat(unix.AT_FDCWD, name, &st, flags); err != nil {
		return proto.FileInfo{}, err
	}
	info := proto.FileInfo{Mode: st.Mode, Size: st.Size, UID: st.Uid, GID: st.Gid, ModTime: proto.UnixTime{st.Mtim.Sec, st.Mtim.Nsec}}
	if st.Mode&unix.S_IFMT == unix.S_IFLNK {
		target, _ := os.Readlink(name) // some links in /proc are not readable by every user
		info.Target = []byte(target)
	}
	return info, nil
}

func statFile(name string, follow, missingOK bool) (proto.FileInfo, error) {
	info, err := describe(name, follow)
	if err != nil && (!missingOK || !errors.Is(err, unix.ENOENT)) {
		return info, err
	}
	resolved, err := resolve(name, follow)
	info.Path = []byte(resolved)
	return info, err
}

// listDir writes one page of a directory listing. It reads the whole directory for each page, but
// keeps at most two pages of names in memory.
func listDir(dst io.Writer, name, after string, limit int) error {
	dir, err := os.OpenFile(name, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer dir.Close()
	var names []string
	for {
		batch, err := dir.Readdirnames(proto.MaxListing)
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		names = append(names, slices.DeleteFunc(batch, func(n string) bool { return n <= after })...)
		slices.Sort(names)
		names = names[:min(len(names), limit+1)]
	}
	resolved, err := resolve(name, true)
	if err != nil {
		return err
	}
	listing := proto.Listing{Dir: []byte(resolved)}
	if len(names) > limit {
		names, listing.Next = names[:limit], []byte(names[limit-1])
	}
	for _, entry := range names {
		info, err := describe(fdPath(dir)+"/"+entry, false)
		if errors.Is(err, unix.ENOENT) {
			continue
		} else if err != nil {
			return fmt.Errorf("at %q: %w", entry, err)
		}
		info.Path = []byte(entry)
		listing.Entries = append(listing.Entries, info)
	}
	return json.NewEncoder(dst).Encode(listing)
}

// makeDir creates a directory. It never changes the mode of one that already exists.
func makeDir(name string, mode *uint32, parents bool) error {
	first := uint32(0o777)
	if mode != nil {
		first = *mode
	}
	err := unix.Mkdir(name, first)
	if parents && errors.Is(err, unix.ENOENT) {
		above, _ := path.Split(strings.TrimRight(name, "/"))
		if err = os.MkdirAll(above, 0o777); err == nil {
			err = unix.Mkdir(name, first)
		}
	}
	if err == nil && mode != nil {
		return unix.Chmod(name, *mode)
	} else if err != nil && parents {
		if info, missing := os.Stat(name); missing == nil && info.IsDir() {
			return nil
		}
	}
	return err
}

// removeFile removes name without following a symlink there. It refuses to remove a tree that has a
// mount point in it.
func removeFile(name string, recursive bool) error {
	name = strings.TrimRight(name, "/")
	if _, last := path.Split(name); last == "" || last == "." || last == ".." {
		return proto.Errorf(proto.CodeBadPath, `the root, "." and ".." cannot be removed; give the directory's own name`)
	}
	err := os.Remove(name)
	if !recursive || !errors.Is(err, unix.ENOTEMPTY) {
		return err
	}
	resolved, err := resolve(name, false)
	if err != nil {
		return err
	}
	if err := refuseMounts(resolved); err != nil {
		return err
	}
	return os.RemoveAll(resolved)
}

// refuseMounts fails if a tree that is to be removed has a mount point in it.
func refuseMounts(resolved string) error {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(resolved))
	if len(mounts) > 0 {
		return proto.Errorf(proto.CodeBadPath, "a filesystem is mounted at %q; remove what is in it or beside it", mounts[0].Mountpoint)
	}
	return err
}

func fdPath(f *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", f.Fd()) }
