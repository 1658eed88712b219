package control

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"

	"github.com/moby/sys/mountinfo"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// keepSubmounts refuses a new tree that lacks the very inodes that lead to a
// mount beneath mountpoint. The kernel would detach that mount, and what
// programs write to its path would land in the workspace.
func keepSubmounts(ctx context.Context, s *volume.Store, mountpoint string, before, after volume.Root) error {
	if mountpoint == "" {
		return nil
	}
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return err
	}
	for _, m := range mounts {
		path, beneath := strings.CutPrefix(m.Mountpoint, mountpoint+"/")
		if !beneath {
			continue
		}
		was, is := uint64(vfs.RootIno), uint64(vfs.RootIno)
		for name := range strings.SplitSeq(path, "/") {
			var errWas, errIs error
			was, errWas = lookup(ctx, vfs.At(s, before), was, name)
			is, errIs = lookup(ctx, vfs.At(s, after), is, name)
			if err := errors.Join(errWas, errIs); err != nil {
				return err
			} else if was == 0 {
				break // it lies in another mount, or is hidden by ours
			} else if was != is {
				return fmt.Errorf("%q is %w as a mount point, and would be removed: unmount it first", m.Mountpoint, volume.ErrInUse)
			}
		}
	}
	return nil
}

// lookup returns zero if there is no such entry.
func lookup(ctx context.Context, tree *vfs.FS, dir uint64, name string) (uint64, error) {
	n, err := tree.Lookup(ctx, dir, name)
	if errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.ENOTDIR) {
		return 0, nil
	}
	return n.Ino, err
}
