package fs

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"golang.org/x/sys/unix"

	"wsfs/internal/fuse/device"
	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/workspace/control"
)

// ErrDeadMount reports a mount whose serving process has ended. Its journal is
// replayed by the next command on its workspace.
var ErrDeadMount = errors.New("the process that served the mount has ended")

// dialMount connects to the process that serves dir, or a directory above it.
func dialMount(ctx context.Context, dir string) (*control.Client, error) {
	path, err := device.Canonical(dir)
	for ; err == nil; path = filepath.Dir(path) {
		var found bool
		if found, err = device.IsMount(path); found {
			break
		} else if path == "/" {
			return nil, fmt.Errorf("%s is not a wsfs mount: %w: `wsfs status` shows the mounts", dir, ErrNotFound)
		}
	}
	if err != nil {
		return nil, err
	} else if device.Dead(path) {
		return nil, fmt.Errorf("%s: %w: mount it again, or run `wsfs unmount` on it", path, ErrDeadMount)
	}
	socket := make([]byte, unix.PathMax)
	n, err := unix.Getxattr(path, dispatch.ControlXattr, socket)
	var c *control.Client
	if err == nil {
		c, err = control.Dial(ctx, string(socket[:n]))
	}
	if err != nil {
		return nil, fmt.Errorf("reach the process that serves %s (run this as the user who mounted it): %w", path, err)
	}
	return c, nil
}

// Sync returns once everything written to the mount that holds dir is in the
// store or the bucket, pages written through mmap included.
func Sync(ctx context.Context, dir string) error {
	c, err := dialMount(ctx, dir)
	if err == nil {
		err = c.Sync(ctx)
	}
	return err
}

// Unmount is Mount.Unmount for a mount that another process serves.
func Unmount(ctx context.Context, dir string, force bool) error {
	c, err := dialMount(ctx, dir)
	if err != nil {
		return err
	}
	defer c.Close()
	if path, _ := device.Canonical(dir); path != c.Status.Mountpoint {
		return fmt.Errorf("%w: %s is not the top of the mount: give %s", ErrInvalid, dir, c.Status.Mountpoint)
	}
	return c.Unmount(ctx, force)
}

// MountStatus describes the mount that holds dir.
func MountStatus(ctx context.Context, dir string) (Status, error) {
	c, err := dialMount(ctx, dir)
	if err != nil {
		return Status{}, err
	}
	c.Close()
	return c.Status, nil
}
