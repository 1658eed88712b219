package csi

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"wsfs/internal/base/thread"
	"wsfs/internal/fuse/device"
)

// detachedMount is the descriptor of a mount that is attached nowhere yet.
type detachedMount int

// copyMount copies the mount that path is in, from path down and without the mounts on it. If the
// original is shared, whatever is mounted on the copy propagates to it and to its other copies.
func copyMount(path string) (detachedMount, error) {
	fd, err := unix.OpenTree(unix.AT_FDCWD, path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	return detachedMount(fd), err
}

func (m detachedMount) attach(path string) error {
	return unix.MoveMount(int(m), "", unix.AT_FDCWD, path, unix.MOVE_MOUNT_F_EMPTY_PATH)
}

func (m detachedMount) close() { _ = unix.Close(int(m)) } // nothing was written

// replaceDead puts a live mount of a volume in the place of those at target. The directory is never
// bare meanwhile, or a container could start on it, and write to the node's disk without noticing.
//
// So the live mount goes beneath the dead ones first. MOVE_MOUNT_BENEATH would need Linux 6.5, but
// every kernel puts a mount there that arrives by propagation.
func replaceDead(volume, target string, live detachedMount) error {
	count, err := replaceable(volume, target)
	if err != nil {
		return err
	} else if count == 0 {
		return live.attach(target)
	}
	dir := filepath.Dir(target)
	parent, err := copyMount(dir)
	if err != nil {
		return err
	}
	defer parent.close()
	if err := propagate(parent, dir, live, target); err != nil {
		return fmt.Errorf("mount beneath the dead mount: %w", err)
	}
	// Running containers have their own copies of the dead mounts. Those that take propagation get
	// whatever is mounted on one more copy.
	var removed []detachedMount
	for range count {
		dead, err := copyMount(target)
		if err != nil {
			return err
		}
		defer dead.close()
		if err := device.Unmount(target, true); err != nil {
			return err
		}
		removed = append(removed, dead)
	}
	for _, dead := range removed {
		// As a copy of the target's, it passes the next repair on too.
		cover, err := copyMount(target)
		if err != nil {
			return err
		}
		defer cover.close()
		if err := propagate(dead, target, cover, target); err != nil {
			return fmt.Errorf("pass the new mount on to running containers: %w", err)
		}
	}
	return nil
}

// replaceable returns the number of mounts at target. It returns zero if they can only be covered,
// because one is not the volume's, or their directory does not propagate as the kubelet's does.
func replaceable(volume, target string) (int, error) {
	all, err := mountinfo.GetMounts(nil)
	if err != nil {
		return 0, err
	}
	count := 0
	for _, m := range all {
		if m.Mountpoint != target {
			continue
		}
		onShared := slices.ContainsFunc(all, func(p *mountinfo.Info) bool { return p.ID == m.Parent && strings.Contains(p.Optional, "shared:") })
		if m.Source != volume || !onShared {
			return 0, nil
		}
		count++
	}
	return count, nil
}

// propagate attaches base at basePath, and then top at topPath, which is in base. It does so in a
// mount namespace that ends at once, so only the copies of top that propagation has made remain.
func propagate(base detachedMount, basePath string, top detachedMount, topPath string) error {
	return thread.Spare(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return err
		}
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
			return err
		}
		if err := base.attach(basePath); err != nil {
			return err
		}
		return top.attach(topPath)
	})
}
