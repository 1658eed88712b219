package agent

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Mounting the overlay needs a little room on the writable disk. Without a free
// block the kernel mounts it read-only, and without a few free inodes not at all,
// so nobody could remove the files that fill the disk. This file finds that room.

const (
	// overlayInodes covers the three files that the kernel creates to test the disk, plus one
	// for the index.
	overlayInodes = 4

	// borrowedList is a file in the root of the disk that saves the files whose inodes are
	// borrowed. It is empty unless a boot was interrupted.
	borrowedList = "borrowed.json"

	maxBorrowedSize = 256 << 10
)

// withReservedBlocks lets do use the blocks that ext4 normally reserves even from root: 2% of the
// disk, up to 16 MiB.
func withReservedBlocks(device string, do func() error) error {
	setting := "/sys/fs/ext4/" + filepath.Base(device) + "/reserved_clusters"
	reserve, err := os.ReadFile(setting)
	if err != nil {
		return err
	}
	if err := writeSetting(setting, "0"); err != nil {
		return err
	}
	return errors.Join(do(), writeSetting(setting, string(reserve)))
}

// withFreeInodes runs do with at least overlayInodes free. If they are borrowed, do must leave
// them all free. Nothing else may be using the disk.
//
// ext4 reserves no inodes. If too few are free, this function saves some small files in
// borrowedList, removes them, and recreates them afterwards. The new files differ only in inode
// number and change time. After a crash, the next call restores them.
func withFreeInodes(disk string, do func(borrowed bool) error) error {
	list := filepath.Join(disk, borrowedList)
	var borrowed []borrowedFile
	// No file is removed until the whole list is on the disk.
	if text, _ := os.ReadFile(list); json.Unmarshal(text, &borrowed) != nil {
		var space unix.Statfs_t
		if err := unix.Statfs(disk, &space); err != nil {
			return os.NewSyscallError("measure the disk", err)
		} else if space.Ffree >= overlayInodes {
			return do(false)
		}
		borrowed = findSmallFiles(disk, overlayInodes)
		_ = os.Remove(filepath.Join(disk, "lost+found")) // frees an inode for the list itself, the first time
		if err := saveBorrowed(list, borrowed); err != nil {
			return fmt.Errorf("the root disk has no free inode: %w", err)
		}
	}
	return lendInodes(list, borrowed, func() error { return do(true) })
}

// lendInodes removes the borrowed files, runs do, and restores them.
func lendInodes(list string, borrowed []borrowedFile, do func() error) error {
	for _, f := range borrowed {
		if err := os.Remove(string(f.Path)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	failed := do()
	for _, f := range borrowed {
		if err := f.restore(); err != nil {
			return errors.Join(failed, fmt.Errorf("put %q back: %w", f.Path, err))
		}
	}
	return errors.Join(failed, saveBorrowed(list, nil))
}

// saveBorrowed syncs all earlier changes to the disk, then rewrites the list and syncs that too.
func saveBorrowed(list string, borrowed []borrowedFile) error {
	file, err := os.OpenFile(list, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := unix.Syncfs(int(file.Fd())); err != nil {
		return os.NewSyscallError("sync the disk", err)
	}
	if err = file.Truncate(0); err == nil && len(borrowed) > 0 {
		err = json.NewEncoder(file).Encode(borrowed)
	}
	return errors.Join(err, os.NewSyscallError("sync the disk", unix.Syncfs(int(file.Fd()))))
}

// borrowedFile is everything needed to recreate a file, a symlink or an empty directory.
type borrowedFile struct {
	Path     []byte           `json:"path"`
	Mode     uint32           `json:"mode"`
	UID      uint32           `json:"uid"`
	GID      uint32           `json:"gid"`
	Device   uint64           `json:"device,omitempty"`
	Data     []byte           `json:"data,omitempty"` // or a link's target
	Times    [2]unix.Timespec `json:"times"`
	DirTimes [2]unix.Timespec `json:"dir_times"` // of its parent
}

// findSmallFiles returns up to count files that a borrowedFile can describe.
func findSmallFiles(disk string, count int) (found []borrowedFile) {
	for _, top := range []string{"upper", bridgeDir, layersDir} {
		top = filepath.Join(disk, top)
		_ = filepath.WalkDir(top, func(path string, _ fs.DirEntry, err error) error {
			if len(found) == count {
				return fs.SkipAll
			}
			if err == nil && path != top {
				if f, ok := describeSmallFile(path); ok {
					found = append(found, f)
				}
			}
			return nil // skip what cannot be read
		})
	}
	return found
}

func describeSmallFile(path string) (f borrowedFile, ok bool) {
	var st, dir unix.Stat_t
	if unix.Lstat(path, &st) != nil || unix.Lstat(filepath.Dir(path), &dir) != nil || st.Size > maxBorrowedSize {
		return f, false
	}
	xattrs, err := unix.Llistxattr(path, nil)
	if err != nil || xattrs > 0 || isLocked(path) || isLocked(filepath.Dir(path)) {
		return f, false
	}
	f = borrowedFile{
		Path: []byte(path), Mode: st.Mode, UID: st.Uid, GID: st.Gid, Device: st.Rdev,
		Times: [2]unix.Timespec{st.Atim, st.Mtim}, DirTimes: [2]unix.Timespec{dir.Atim, dir.Mtim},
	}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		entries, err := os.ReadDir(path)
		return f, err == nil && len(entries) == 0
	case unix.S_IFREG:
		// Restoring would fill the holes with zeros, for which there may be no room.
		if st.Blocks*512 < st.Size {
			return f, false
		}
		f.Data, err = os.ReadFile(path)
	case unix.S_IFLNK:
		var target string
		target, err = os.Readlink(path)
		f.Data = []byte(target)
	}
	return f, err == nil && st.Nlink == 1
}

// isLocked reports whether chattr has made a file immutable or append-only.
func isLocked(path string) bool {
	var st unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW, 0, &st)
	return err != nil || st.Attributes&(unix.STATX_ATTR_IMMUTABLE|unix.STATX_ATTR_APPEND) != 0
}

func (f borrowedFile) restore() (err error) {
	path, kind := string(f.Path), f.Mode&unix.S_IFMT
	switch kind {
	case unix.S_IFDIR:
		err = os.Mkdir(path, 0o700)
	case unix.S_IFREG:
		err = os.WriteFile(path, f.Data, 0o600)
	case unix.S_IFLNK:
		err = os.Symlink(string(f.Data), path)
	default:
		err = unix.Mknod(path, kind, int(f.Device))
	}
	if err != nil {
		return err
	}
	// In this order, since a change of owner clears the set-ID bits.
	if err = os.Lchown(path, int(f.UID), int(f.GID)); err == nil && kind != unix.S_IFLNK {
		err = unix.Chmod(path, f.Mode&0o7777)
	}
	return errors.Join(err,
		unix.UtimesNanoAt(unix.AT_FDCWD, path, f.Times[:], unix.AT_SYMLINK_NOFOLLOW),
		unix.UtimesNanoAt(unix.AT_FDCWD, filepath.Dir(path), f.DirTimes[:], 0))
}
