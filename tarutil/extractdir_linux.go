package tarutil

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// ExtractOptions configures ExtractDir. The zero value is ready to use.
type ExtractOptions struct {
	ReadOptions
	// Merge keeps existing files that are not in the archive. By default they are removed. It is an
	// error if a path is a directory on only one side.
	Merge bool
}

// ExtractDir makes dir match the archive src. It creates dir if it is missing, but not its parent.
//
// It unpacks into a private directory inside dir and, once the whole archive is validated, renames
// the result into place. dir itself is not replaced, so it may be a mount point or a working
// directory. Nothing outside dir is written, and an error or a cancellation leaves dir unchanged.
// The new files are synced before any old file is removed. Without Merge, [Reader.CheckReplace]
// applies.
//
// Only root restores owners. An owner or an extended attribute that cannot be set is not an error,
// and is reported in Summary.Changed.
//
// It needs /proc. A mount inside dir stops a replace, and a merge that would write into that
// mount.
func ExtractDir(ctx context.Context, src io.Reader, dir string, opts ExtractOptions) (Summary, error) {
	r, err := NewReader(ctx, src, opts.ReadOptions)
	if err != nil {
		return Summary{}, err
	}
	defer r.Close()
	created := false
	if _, err := os.Lstat(dir); errors.Is(err, fs.ErrNotExist) {
		if err := os.Mkdir(dir, 0o777); errors.Is(err, fs.ErrNotExist) {
			return Summary{}, fmt.Errorf("%w; create its parent first", err)
		} else if err != nil {
			return Summary{}, err
		}
		created = true
	}
	if err = extractInto(ctx, r, dir, opts.Merge, nil); err == nil {
		return r.Summary(), nil
	}
	if created {
		err = alsoFailed(err, "remove the new directory", os.Remove(dir))
	}
	return Summary{}, err
}

// alsoFailed adds the error of a failed clean-up to the error that made the clean-up necessary.
func alsoFailed(err error, what string, cleanup error) error {
	if cleanup == nil {
		return err
	}
	return fmt.Errorf("%w; then could not %s: %w", err, what, cleanup)
}

func extractInto(ctx context.Context, r *Reader, dir string, merge bool, u *update) error {
	root, err := openTarget(dir, merge)
	if err != nil {
		return err
	}
	defer closeTarget(root)
	s := &swap{
		ctx: ctx, merge: merge, types: r.policy.types, stageName: stagePrefix + rand.Text()[:stageRandom],
		target: cursor{root: root}, source: cursor{root: root}, buf: make([]byte, maxXattrValue),
	}
	defer s.close()
	if u != nil && u.beside {
		// Usually there is nothing to remove. If something stays, a later step fails.
		s.stageName = besideStage
		_, _ = removeTree(root, s.stageName, s.buf), unix.Unlinkat(root, s.stageName+swapSuffix, 0)
	}
	if err := s.prepare(&r.summary.Changed); err != nil {
		return s.rollBack(fmt.Errorf("write in %s: %w", dir, err))
	}
	occupied := false // a patch leaves alone what it does not name
	if u == nil || u.removed == nil {
		if occupied, err = s.clearLeftovers(); err != nil {
			return s.rollBack(fmt.Errorf("read %s: %w", dir, err))
		}
	}
	plan := s.plan
	if u != nil {
		u.old, s.stage.update, plan = &s.target, u, s.planUpdate
	}
	if err := s.stage.fill(r); err != nil {
		return s.rollBack(err)
	}
	if err := r.CheckReplace(occupied); err != nil && !merge {
		return s.rollBack(err)
	}
	if err := plan("."); err != nil {
		return s.rollBack(err)
	}
	// Without a sync, a power cut could lose both the old files and the new. UpdateDir skips it,
	// because its caller has another copy of the tree.
	if s.displaces && u == nil {
		if err := syncStaged(root); err != nil {
			return s.rollBack(fmt.Errorf("sync %s: %w", dir, err))
		}
	}
	if err := s.move(); err != nil {
		return s.rollBack(err)
	}
	if u != nil {
		s.announceWrites()
	}
	s.commit()
	return nil
}

// syncStaged makes the files that were extracted beneath the directory fd durable.
//
// On FUSE it syncs only the directory, because syncfs on a bucket mount would upload
// files that other programs are still writing. That is enough: a bucket mount uploaded
// each extracted file when it was closed, and on a workspace any fsync covers all
// earlier changes.
func syncStaged(fd int) error {
	var info unix.Statfs_t
	if err := retry(func() error { return unix.Fstatfs(fd, &info) }); err != nil {
		return err
	}
	if info.Type == unix.FUSE_SUPER_MAGIC {
		return retry(func() error { return unix.Fsync(fd) })
	}
	return unix.Syncfs(fd)
}

// openTarget opens dir and locks it against another ExtractDir.
func openTarget(dir string, merge bool) (int, error) {
	fd, err := openRoot(dir)
	if err != nil {
		return -1, err
	}
	// If the filesystem does not support locks, continue without one.
	if errors.Is(unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
		err = fmt.Errorf("%s is locked, probably by another hydrate; wait for that to end", dir)
	} else if !merge {
		err = checkNoMounts(fd)
	}
	if err != nil {
		closeTarget(fd)
		return -1, err
	}
	return fd, nil
}

// closeTarget unlocks fd and closes it. Closing alone would not release the lock while a child
// process that is being started still shares the descriptor.
func closeTarget(fd int) {
	_ = unix.Flock(fd, unix.LOCK_UN) // fails only if locking failed too
	closeFD(fd)
}

// checkNoMounts refuses to replace a tree that has mount points inside it.
func checkNoMounts(fd int) error {
	dir, err := os.Readlink(fdPath(fd))
	if err != nil {
		return fmt.Errorf("%w; /proc must be mounted", err)
	}
	if dir == "/" {
		return errors.New("cannot replace the root directory: name another, or use --merge")
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	if err != nil {
		return fmt.Errorf("list mounts: %w", err)
	}
	for _, m := range mounts {
		if m.Mountpoint != dir {
			return fmt.Errorf("cannot replace %s while something is mounted at %s: unmount it, or use --merge", dir, m.Mountpoint)
		}
	}
	return nil
}
