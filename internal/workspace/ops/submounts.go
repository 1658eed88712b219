package ops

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

// newBuilder returns a Builder whose result must pass checkSubmounts.
func (w Workspace) newBuilder(ctx context.Context) (*vfs.Builder, error) {
	b, err := w.FS.NewBuilder(ctx)
	if err != nil {
		return nil, err
	}
	b.Veto = func(before, after volume.Root) error { return w.checkSubmounts(ctx, before, after) }
	return b, nil
}

// checkSubmounts refuses a new tree that removes or replaces a directory on the way to
// a mount beneath w.Mountpoint. The kernel would detach that mount, and what programs
// then write to its path would land in the workspace.
func (w Workspace) checkSubmounts(ctx context.Context, before, after volume.Root) error {
	if w.Mountpoint == "" {
		return nil
	}
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return err
	}
	for _, m := range mounts {
		path, beneath := strings.CutPrefix(m.Mountpoint, w.Mountpoint+"/")
		if !beneath {
			continue
		}
		was, is := uint64(vfs.RootIno), uint64(vfs.RootIno)
		for name := range strings.SplitSeq(path, "/") {
			var errWas, errIs error
			was, errWas = lookup(ctx, vfs.At(w.FS.Store(), before), was, name)
			is, errIs = lookup(ctx, vfs.At(w.FS.Store(), after), is, name)
			if err := errors.Join(errWas, errIs); err != nil {
				return err
			}
			if was == 0 {
				break // the path lies in another mount, or ours hides it
			}
			if was != is {
				return fmt.Errorf("%q is %w as a mount point, and would be removed: unmount it first", m.Mountpoint, volume.ErrInUse)
			}
		}
	}
	return nil
}

// lookup returns the inode number of an entry, or zero if there is none.
func lookup(ctx context.Context, tree *vfs.FS, dir uint64, name string) (uint64, error) {
	n, err := tree.Lookup(ctx, dir, name)
	if errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.ENOTDIR) {
		return 0, nil
	}
	return n.Ino, err
}
