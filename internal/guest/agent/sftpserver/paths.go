package sftpserver

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// retry repeats a system call that a signal has interrupted.
func retry(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func followFlags(follow bool) int {
	if follow {
		return 0
	}
	return unix.AT_SYMLINK_NOFOLLOW
}

func stat(path string, follow bool) (reply, error) {
	var st unix.Stat_t
	err := retry(func() error { return unix.Fstatat(unix.AT_FDCWD, path, &st, followFlags(follow)) })
	return reply{typeAttrs, appendAttributes(nil, &st)}, err
}

// setStat changes the owner before the mode, since that would clear the set-ID bits.
func setStat(path string, a attributes, follow bool) error {
	if link, err := os.Lstat(path); !follow && err == nil && link.Mode()&fs.ModeSymlink != 0 && a.flags&(hasSize|hasMode) != 0 {
		return errUnsupported
	}
	times := []unix.Timespec{{Sec: int64(a.atime)}, {Sec: int64(a.mtime)}}
	for _, change := range []struct {
		flag uint32
		call func() error
	}{
		{hasSize, func() error { return unix.Truncate(path, int64(a.size)) }},
		{hasOwner, func() error { return unix.Fchownat(unix.AT_FDCWD, path, int(a.uid), int(a.gid), followFlags(follow)) }},
		{hasMode, func() error { return unix.Chmod(path, a.mode) }},
		{hasTimes, func() error { return unix.UtimesNanoAt(unix.AT_FDCWD, path, times, followFlags(follow)) }},
	} {
		if a.flags&change.flag == 0 {
			continue
		}
		if err := retry(change.call); err != nil {
			return err
		}
	}
	return nil
}

func remove(path string, directory bool) error {
	if directory {
		return retry(func() error { return unix.Rmdir(path) })
	}
	return retry(func() error { return unix.Unlink(path) })
}

func makeDir(path string, mode uint32) error {
	return retry(func() error { return unix.Mkdir(path, mode) })
}

func rename(from, to string) error { return retry(func() error { return unix.Rename(from, to) }) }

// renameToNew replaces nothing.
func renameToNew(from, to string) error {
	err := retry(func() error { return unix.Renameat2(unix.AT_FDCWD, from, unix.AT_FDCWD, to, unix.RENAME_NOREPLACE) })
	if !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOSYS) {
		return err
	}
	// The filesystem lacks that flag.
	if _, err := os.Lstat(to); !errors.Is(err, fs.ErrNotExist) {
		return cmp.Or(err, error(unix.EEXIST))
	}
	return rename(from, to)
}

// realPath returns an absolute path without symlinks. Its last component need not exist.
func realPath(path string) (string, error) {
	if !filepath.IsAbs(path) {
		dir, err := unix.Getwd()
		if err != nil {
			return "", err
		}
		path = dir + "/" + path // not cleaned, since ".." may follow a symlink
	}
	resolved, err := filepath.EvalSymlinks(path)
	if errors.Is(err, fs.ErrNotExist) {
		dir, last := filepath.Split(strings.TrimRight(path, "/"))
		resolved, err = filepath.EvalSymlinks(dir)
		resolved = filepath.Join(resolved, last)
	}
	return resolved, err
}

func statFilesystem(path string) (reply, error) {
	var st unix.Statfs_t
	err := retry(func() error { return unix.Statfs(path, &st) })
	id := uint64(uint32(st.Fsid.Val[0]))<<32 | uint64(uint32(st.Fsid.Val[1]))
	return numbersReply(uint64(st.Bsize), uint64(st.Frsize), st.Blocks, st.Bfree, st.Bavail, st.Files, st.Ffree, st.Ffree,
		id, uint64(st.Flags&(unix.ST_RDONLY|unix.ST_NOSUID)), uint64(st.Namelen)), err
}
