package device

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/thread"
)

// The kernel tells a FUSE server of syncfs and umount, and has their callers wait
// for it, only if the mount is on a block device. So root's writable mounts are on
// a loop device over an empty file. Nothing is ever read from it or written to it.

const (
	blockType   = "fuseblk." + subtype
	loopControl = "/dev/loop-control"
	// loopAttempts bounds how often other programs may take a free loop device first.
	loopAttempts = 100
)

// mountOnLoopDevice is unix.Mount for the type fuseblk. The kernel frees the loop device
// when the mount goes, or at once if this fails or the process is killed.
//
// The kernel reads source as the path of the device, but we want the mount table to show
// what is mounted. So the device gets a node with exactly that name, in a temporary
// filesystem that only one thread can see. That also works in a container, whose /dev
// lacks the loop devices that were added after its start.
func mountOnLoopDevice(source, dir string, flags uintptr, options string) error {
	source = strings.TrimRight(source, "/")
	return thread.Spare(func() error {
		if err := enterEmptyDirectory(); err != nil {
			return fmt.Errorf("make a place for the loop device's node: %w", err)
		}
		defer unix.Chdir("/") //nolint:errcheck // the thread ends anyway
		if err := os.MkdirAll(filepath.Dir(source), 0o700); err != nil {
			return err
		}
		loop, err := newLoopDevice(source, dir)
		if err != nil {
			return err
		}
		defer loop.Close()
		return unix.Mount(source, dir, blockType, flags, fmt.Sprintf("%s,blksize=%d", options, os.Getpagesize()))
	})
}

// enterEmptyDirectory gives this thread a working directory of its own, in a new
// tmpfs that is mounted nowhere.
func enterEmptyDirectory() error {
	config, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(config) //nolint:errcheck // nothing was written
	if err := unix.FsconfigCreate(config); err != nil {
		return err
	}
	root, err := unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(root) //nolint:errcheck // as above
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	return unix.Fchdir(root)
}

// newLoopDevice sets up a loop device that lasts while it is open or mounted, and
// makes its node. `losetup` shows dir as a part of the name of its file.
func newLoopDevice(node, dir string) (*os.File, error) {
	control, err := os.Open(loopControl)
	if err != nil {
		return nil, err
	}
	defer control.Close()
	const maxName = 249
	name := subtype + " " + dir
	empty, err := MemoryFile(name[:min(len(name), maxName)])
	if err != nil {
		return nil, err
	}
	defer empty.Close()
	config := unix.LoopConfig{Fd: uint32(empty.Fd()), Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR}}
	for attempt := 1; ; attempt++ {
		loop, err := openFreeLoopDevice(control, node)
		if err == nil {
			if err = unix.IoctlLoopConfigure(int(loop.Fd()), &config); err == nil {
				return loop, nil
			}
			_ = loop.Close() // nothing was written
		}
		if taken := errors.Is(err, unix.EBUSY) || errors.Is(err, unix.ENXIO); !taken || attempt == loopAttempts {
			return nil, fmt.Errorf("set up a loop device: %w", err)
		}
		_ = os.Remove(node) // if this fails, the next attempt reports it
	}
}

func openFreeLoopDevice(control *os.File, node string) (*os.File, error) {
	index, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
	if err != nil {
		return nil, err
	}
	// The minor number is not the index where loop devices may have partitions.
	number, err := os.ReadFile(fmt.Sprintf("/sys/block/loop%d/dev", index))
	if err != nil {
		return nil, err
	}
	var major, minor uint32
	if _, err := fmt.Sscanf(string(number), "%d:%d", &major, &minor); err != nil {
		return nil, err
	}
	if err := unix.Mknod(node, unix.S_IFBLK|0o600, int(unix.Mkdev(major, minor))); err != nil {
		return nil, os.NewSyscallError("mknod", err)
	}
	return os.OpenFile(node, os.O_RDWR, 0)
}
